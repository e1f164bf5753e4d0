"""HugeCTR dumps, served natively or converted to ONNX."""
