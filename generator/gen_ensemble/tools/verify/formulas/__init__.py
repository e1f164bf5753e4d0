"""A second implementation of the expression language, in NumPy, Arrow and plain Python.

`verify` holds `top_k.score` and `retrieve.where` against it, so it must import nothing from `expressions`.
"""
