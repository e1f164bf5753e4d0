"""XGBoost and LightGBM, read from their own files and always served as ONNX."""
