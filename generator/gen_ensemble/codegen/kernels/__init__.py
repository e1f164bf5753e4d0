"""Building blocks that ONNX lacks, made of the operators that it has."""
