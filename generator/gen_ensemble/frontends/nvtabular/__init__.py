"""A saved NVTabular folder to an operator graph, and that graph to ONNX."""
