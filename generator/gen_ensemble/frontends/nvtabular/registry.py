"""The operators that can be compiled."""

from __future__ import annotations

from collections.abc import Callable

from gen_ensemble.frontends.nvtabular.lower import ChangeRows, Lower, Operator

OPERATORS: dict[str, Operator] = {}


def operator(*names: str, leaks: bool = False, rows: ChangeRows | None = None) -> Callable[[Lower], Lower]:
    """Register a function that computes one output column. Its docstring goes into the manual."""

    def register(lower: Lower) -> Lower:
        summary = " ".join((lower.__doc__ or "").split())
        OPERATORS.update(dict.fromkeys(names, Operator(lower, summary, leaks, rows)))
        return lower

    return register
