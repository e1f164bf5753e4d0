"""Compiles NVTabular's operators, with one module for each family. Importing this package registers them all.

An operator's function takes a `Site`, which is one node of the workflow, and the name of an output. It returns that
output as a column.
"""

from gen_ensemble.frontends.nvtabular.ops import (
    categorify,
    continuous,
    functions,
    groupby,
    hashed,
    join,
    lists,
    rows,
    selection,
)

__all__ = ["categorify", "continuous", "functions", "groupby", "hashed", "join", "lists", "rows", "selection"]
