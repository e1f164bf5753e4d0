"""`[f(value) for value in column]`, which is `apply` in other words. The loop is followed once, for any row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gen_ensemble.frontends.nvtabular.python.objects import Refusal, Unknown, across_rows
from gen_ensemble.frontends.nvtabular.python.paths import State
from gen_ensemble.frontends.nvtabular.python.series import RowList, Series


@dataclass(frozen=True, eq=False)
class InRow:
    """Takes the iterator's place on the stack."""

    rows: Series
    variables: dict[str, Any]
    outer: object


def begin(state: State, values: RowList) -> None:
    """A comprehension's list lies under its iterator."""
    trace = values.rows.trace
    stack = state.stack
    if not stack or not isinstance(stack[-1], list) or stack[-1] or values.rows.mask is not None:
        values.refuse()
    loop = InRow(values.rows, dict(state.variables), trace.enter_row())
    stack[-1:] = trace.born([]), loop, values.value


def end(state: State, loop: InRow) -> None:
    loop.rows.trace.leave_row(loop.outer)
    if len(state.stack[-1]) != 1:
        raise Refusal("makes a list that does not have one element for each row")
    for name, value in state.variables.items():
        if name not in loop.variables:
            state.variables[name] = Unknown(across_rows("what a loop left of its last row"))
        elif value is not loop.variables[name]:
            raise across_rows(f"`{name}` from one row in the next")
    state.stack[-1] = RowList(loop.rows, state.stack[-1][0])
