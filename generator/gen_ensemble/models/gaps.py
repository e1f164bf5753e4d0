"""Handles rows that a model cannot take through no fault of the client's, such as those of an unknown user.

Such a row is fed a filler, so that the request's other rows are answered. Its own answers are discarded after the call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.model_interface import Unanswered

_MOST_REASONS = 4


@dataclass(frozen=True)
class Gaps:
    """Collects the rows of one model that get a filler."""

    # By what is wrong with the rows, a `[rows, 1]` mask.
    _masks: dict[str, Value] = field(default_factory=dict)

    def without_nulls(self, name: str, column: Column) -> Value:
        """Return the column's values, with 0 for null."""
        if column.null is None:
            return column.values
        if column.offsets:
            what = "an unknown value" if column.may_lack_a_code else "a null"
            self._masks[f"{name} holds {what}"] = (ragged.sums(column.null, column.offsets) > 0).unsqueeze(1)
        else:
            self._masks[f"{name} is {'unknown' if column.may_lack_a_code else 'null'}"] = column.null
        return column.values.replace(column.null, 0)

    def within(self, name: str, ids: Value, valid: range) -> Value:
        """Return `[rows, 1]` ids, with 0 for those that the model's table lacks."""
        outside = (ids < valid.start) | (ids >= valid.stop)
        self._masks[f"{name} is outside {valid.start:,} to {valid.stop - 1:,}"] = outside
        return ids.replace(outside, 0)

    def recorder_of_empty(self, name: str) -> Callable[[Value], None]:
        """Return a function that is given the 1-D mask of the rows whose list is empty."""
        return lambda is_empty: self._masks.update({f"{name} is empty": is_empty.unsqueeze(1)})

    def unanswered(self, rows_interact: bool = False) -> Unanswered | None:
        if not self._masks:
            return None
        mask = functools.reduce(Value.__or__, dict.fromkeys(self._masks.values()))
        reason = " or ".join(list(self._masks)[:_MOST_REASONS]) + (
            ", and so on" if len(self._masks) > _MOST_REASONS else ""
        )
        if rows_interact:  # A filler would change the other rows' answers.
            message = f"the model's rows interact, so it cannot leave out just those in which {reason}"
            mask = mask.unless(mask ^ mask.slice(0, 1), message)
        return Unanswered(mask, reason)
