"""The operators that can be compiled."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gen_ensemble.graph.column import Column, Rows

if TYPE_CHECKING:
    from gen_ensemble.workflow.lower import Site

Lower = Callable[["Site", str], Column]
ChangeRows = Callable[["Site"], Rows | None]


@dataclass(frozen=True)
class Operator:
    lower: Lower
    summary: str
    # NVTabular's own passes on the columns that it was given but does not declare.
    leaks: bool
    # The rows that it leaves, or None where they are those that it got.
    rows: ChangeRows | None


OPERATORS: dict[str, Operator] = {}
# Stands for every operator that is not NVTabular's own.
CUSTOM = "your own operators"


def operator(*names: str, leaks: bool = False, rows: ChangeRows | None = None) -> Callable[[Lower], Lower]:
    """Register a function that computes one output column. Its docstring goes into the manual."""

    def register(lower: Lower) -> Lower:
        summary = " ".join((lower.__doc__ or "").split())
        OPERATORS.update(dict.fromkeys(names, Operator(lower, summary, leaks, rows)))
        return lower

    return register
