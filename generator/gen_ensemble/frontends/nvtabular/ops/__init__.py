"""One module per family of operators. Importing this package registers them all."""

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
