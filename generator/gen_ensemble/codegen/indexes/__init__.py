"""Nearest-neighbour search as ONNX nodes. `search.search` is the entry point, over an `Exact` or an `Ivf` index."""
