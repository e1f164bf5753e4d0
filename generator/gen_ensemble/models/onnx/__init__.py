"""Serves the user's own ONNX files. `models/onnx_file.py` reads them, as it does conversions."""
