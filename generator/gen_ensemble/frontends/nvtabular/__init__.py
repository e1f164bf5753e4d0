"""Reads a saved NVTabular workflow and compiles its operators to ONNX.

`read.py` opens the folder and returns the plain data of `saved.py`. `lower.py` walks that graph, and calls the function
in `ops/` that is registered for each operator. `python/` translates the user's own functions.
"""
