"""Reads CatBoost's files without the library, and converts them to ONNX."""
