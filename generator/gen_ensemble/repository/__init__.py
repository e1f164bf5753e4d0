"""The Triton model repository on disk."""
