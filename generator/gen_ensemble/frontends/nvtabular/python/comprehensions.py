"""Models `[f(value) for value in column]`, which means the same as `apply`.

The body of the loop is interpreted once, on a symbol that stands for any row's value.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gen_ensemble.frontends.nvtabular.python.objects import TranslationError, Unknown, across_rows
from gen_ensemble.frontends.nvtabular.python.paths import State
from gen_ensemble.frontends.nvtabular.python.series import RowList, Series


@dataclass(frozen=True, eq=False)
class InRow:
    """Stands in for the iterator on the stack while the body of a loop over rows is interpreted."""

    rows: Series
    variables: dict[str, Any]
    outer_scope: object


def begin(state: State, values: RowList) -> None:
    """Enter the body of the loop. The comprehension's empty list must be just under its iterator on the stack."""
    trace = values.rows.trace
    stack = state.stack
    if not stack or not isinstance(stack[-1], list) or stack[-1] or values.rows.mask is not None:
        values.refuse()
    loop = InRow(values.rows, dict(state.variables), trace.enter_row())
    stack[-1:] = trace.track_new([]), loop, values.value


def end(state: State, loop: InRow) -> None:
    """Leave the loop, and replace its list of one element with a list that has an element for each row."""
    loop.rows.trace.leave_row(loop.outer_scope)
    if len(state.stack[-1]) != 1:
        raise TranslationError("makes a list that does not have one element for each row")
    for name, value in state.variables.items():
        if name not in loop.variables:
            state.variables[name] = Unknown(across_rows("what a loop left of its last row"))
        elif value is not loop.variables[name]:
            raise across_rows(f"`{name}` from one row in the next")
    state.stack[-1] = RowList(loop.rows, state.stack[-1][0])
