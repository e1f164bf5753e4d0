"""Reads XGBoost and LightGBM models from their own files, and converts them to ONNX, which is how they are served."""
