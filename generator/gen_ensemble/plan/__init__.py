"""What a build decided: steps, tensors and their wiring."""
