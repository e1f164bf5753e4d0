"""Finds out which ids a model takes in a column, by running it on them. A model's file seldom tells."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.models.probe import Trial
from gen_ensemble.models.signature import Tensors
from gen_ensemble.models.worker import Failed

# A model that takes this id is taken to have no table for it. A larger one could make it allocate too much.
BEYOND_TABLES = 2**27


def with_ids(trial: Trial, ids: Mapping[str, int]) -> Trial:
    """Return the trial with each of these columns filled with one id."""
    cells = trial.sample.cells
    return trial.with_cells(
        {
            name: replace(cells[name], values=np.full_like(cells[name].values, id_value))
            for name, id_value in ids.items()
        }
    )


def first_refused(accepts: Callable[[int], bool], low: int, high: int) -> int:
    return low + bisect.bisect_left(range(low, high), True, key=lambda id_value: not accepts(id_value))


@dataclass(frozen=True)
class IdProbe:
    """Runs the model on the sample, with one id in every cell of some columns."""

    _trial: Trial
    _inputs: Tensors
    # For each input that the columns reach, the mask of the cells that they fill.
    _cells: Tensors

    @classmethod
    def of(cls, trial: Trial, names: Sequence[str]) -> IdProbe | None:
        """Return None if no element of the columns reaches the model, or if the model fails even on the id 1."""
        ones = with_ids(trial, dict.fromkeys(names, 1)).inputs(trial.rows)
        twos = with_ids(trial, dict.fromkeys(names, 2)).inputs(trial.rows)
        # The cells that follow the id are those that the columns fill.
        masks = {key: (array == 1) & (twos[key] == 2) for key, array in ones.items() if array.dtype.kind in "iuf"}
        probe = cls(trial, ones, {key: mask for key, mask in masks.items() if mask.any()})
        return probe if probe._cells and probe.accepts(1) else None

    def _answer(self, id_value: int) -> Tensors | None:
        changed = {key: _filled(self._inputs[key], mask, id_value) for key, mask in self._cells.items()}
        try:
            return self._trial.call(self._inputs | changed)
        except Failed:
            return None

    def accepts(self, id_value: int) -> bool:
        return self._answer(id_value) is not None

    @functools.cached_property
    def end(self) -> int | None:
        """The first id beyond the model's table, or None if it takes any."""
        return None if self.accepts(BEYOND_TABLES) else first_refused(self.accepts, 1, BEYOND_TABLES)

    @functools.cached_property
    def _lowest_accepted(self) -> int | None:
        if not self.accepts(-1):
            return 0
        if self.accepts(-BEYOND_TABLES):
            return None
        return 1 - first_refused(lambda distance: self.accepts(-distance), 1, BEYOND_TABLES)

    def alias(self, id_value: int) -> int | None:
        """Return the id whose answer a negative one gets, if the model counts it from the end of a table."""
        lowest = self._lowest_accepted
        if lowest is None or not lowest <= id_value < 0:
            return None
        answer = self._answer(id_value)
        # Keras 3 adds the table's size to a negative id itself, and so takes three times as many ids as it has rows.
        others = [id_value + rows for rows in (self._table_rows(lowest), self.end) if rows]
        return next((other for other in others if _same(answer, self._answer(other))), None)

    def _table_rows(self, lowest: int) -> int:
        """A lookup that counts from the end takes twice as many ids as its table has rows."""
        return -lowest if self.end is None else (self.end - lowest) // 2

    @functools.cached_property
    def start(self) -> int | None:
        """The lowest id, at most 0, that has an answer of its own. It is None if the model takes any."""
        lowest = self._lowest_accepted
        if not lowest:
            return lowest
        # This id has the table's first row. It is below 0 where the model adds an offset to the ids.
        first = min(0, lowest + self._table_rows(lowest))
        # A model may replace just the id -1, as a marker, and count the others from the end.
        starts = sorted({0, -1, first, first - 1}, reverse=True)
        return next((start for start in starts if self.alias(start - 1) is not None), lowest)

    @property
    def counts_from_the_end(self) -> bool:
        return self.start != self._lowest_accepted


def _filled(array: Array, cells: Array, id_value: int) -> Array:
    """A narrow type gets the nearest id that it can hold."""
    limits = np.finfo(array.dtype) if array.dtype.kind == "f" else np.iinfo(array.dtype)
    filled = array.copy()
    filled[cells] = min(max(id_value, int(limits.min)), int(limits.max))
    return filled


def _same(first: Tensors | None, second: Tensors | None) -> bool:
    if first is None or second is None:
        return False
    return all(np.array_equal(array, second[name], equal_nan=array.dtype.kind == "f") for name, array in first.items())
