"""Translates a pickled Python function into an expression, without running any of it.

The function's bytecode is interpreted symbolically: its arguments are symbols that stand for columns, and each
operation on a symbol adds a node to an expression tree. Read the modules in this order:

- `translate.py` is the entry point.
- `loading.py` and `bytecode.py` turn the pickle into the objects of `objects.py`.
- `machine.py` interprets the instructions, `paths.py` merges branches, and `tracing.py` holds the tree.
- `series.py`, `frames.py` and `scalars.py` define the symbols for a column, a DataFrame and one row's value.
- `calls.py`, `attributes.py` and `operators.py` dispatch to the other modules, which model library functions.

A function that models one of a library's keeps the library's parameter names, because the user's code may pass them by
keyword.
"""
