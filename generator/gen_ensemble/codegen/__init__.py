"""Turns a plan into ONNX graphs, and those into Triton's steps."""
