"""Holds the table of the NVTabular operators that can be compiled. The modules in `ops/` fill it."""

from __future__ import annotations

from collections.abc import Callable

from gen_ensemble.frontends.nvtabular.lower import ChangeRows, Lower, Operator

OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, leaks: bool = False, rows: ChangeRows | None = None, row_wise: bool = True
) -> Callable[[Lower], Lower]:
    """Register a function that computes one output column of the named operators.

    The function's docstring goes into the manual. `leaks` says that the operator also passes on columns that it does
    not declare. `rows` computes the new rows of an operator that drops, repeats or groups them. `row_wise` is false
    for one that reads other rows.
    """

    def register(lower: Lower) -> Lower:
        summary = " ".join((lower.__doc__ or "").split())
        OPERATORS.update(dict.fromkeys(names, Operator(lower, summary, leaks, rows, row_wise)))
        return lower

    return register
