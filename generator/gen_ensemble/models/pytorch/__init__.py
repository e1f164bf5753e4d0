"""Serves PyTorch models, from TorchScript files (`script.py`) and `torch.export` archives (`exported.py`)."""
