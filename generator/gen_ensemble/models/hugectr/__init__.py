"""Serves a HugeCTR dump, either on Triton's `hugectr` backend or converted to ONNX."""
