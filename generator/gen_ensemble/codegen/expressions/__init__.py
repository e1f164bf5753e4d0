"""Compiles expression trees, which `ir.expressions` defines and parses, to ONNX.

`compile.py` walks a tree, and finds each call in the table of `operators.py` or of `functions.py`. `terms.py` holds the
rules for types and nulls. The other modules implement one family of functions each.
"""
