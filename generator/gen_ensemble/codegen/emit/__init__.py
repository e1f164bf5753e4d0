"""Emits the ONNX nodes of each kind of plan node."""
