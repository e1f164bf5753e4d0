"""One user's result, walked in plain Python: the pins, then the items that rank, then the fallbacks, under the caps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.data.tolerance import mismatches


@dataclass(frozen=True)
class PinsAndFallbacks:
    """By source, the positions of its first items; and the sources that only fill up a result."""

    pins: Mapping[str, Sequence[int]]
    fallbacks: Sequence[str]

    def pinned(self, proposals: Mapping[str, Sequence[int]]) -> dict[int, int]:
        """Returns the candidate that each position is meant for, in order. `proposals` are each source's own."""
        chosen: dict[int, int] = {}
        for source, wanted in self.pins.items():
            free = [row for row in proposals[source] if row not in chosen.values()]
            chosen |= zip(sorted(wanted), free, strict=False)
        return dict(sorted(chosen.items()))

    def spare(self, proposals: Mapping[str, Sequence[int]]) -> list[int]:
        """Returns what the fallbacks propose, in the order in which it fills up a result."""
        return [row for source in self.fallbacks for row in proposals[source]]


@dataclass
class ReferenceWalk:
    """Takes candidates one by one. Each cap is every candidate's set of values, and how many results may share one."""

    caps: Sequence[tuple[Array, int]]
    taken: set[int] = field(default_factory=set)
    _counts: Counter[tuple[int, Any]] = field(default_factory=Counter)

    def _values(self, row: int) -> Iterable[tuple[int, Any]]:
        return ((cap, value) for cap, (sets, _) in enumerate(self.caps) for value in sets[row])

    def fits(self, row: int) -> bool:
        is_capped = any(self._counts[cap, value] >= self.caps[cap][1] for cap, value in self._values(row))
        return not is_capped and row not in self.taken

    def take(self, row: int) -> bool:
        """Returns whether the caps let it in."""
        if not self.fits(row):
            return False
        self.taken.add(row)
        self._counts.update(self._values(row))
        return True

    def best(self, rows: Array, priority: Array, served: Sequence[int], k: int) -> list[int]:
        """Takes the best `k` of these rows. It follows what was served at a near tie, which changes all after it."""
        rows = rows[priority[rows] > -np.inf]
        may_rank = set(rows.tolist())
        chosen: list[int] = []
        for best in rows[np.argsort(-priority[rows], kind="stable")].tolist():
            while len(chosen) < k and self.fits(best):
                row = served[len(chosen)] if len(chosen) < len(served) else best
                if row != best and not (row in may_rank and self.fits(row) and _nearly_tie(priority, rows, row, best)):
                    row = best
                self.take(row)
                chosen.append(row)
        return chosen


def _nearly_tie(priority: Array, rows: Array, row: int, other: int) -> bool:
    """Rounding is measured against all of a user's scores."""
    swapped = np.where(rows == row, other, rows)
    return not mismatches(priority[swapped], priority[rows]).any()


def expected_result(
    walk: ReferenceWalk,
    pins: Mapping[int, int],
    rows: Array,
    priority: Array,
    spare: Sequence[int],
    served: Sequence[int],
    k: int,
) -> list[int]:
    """`rows` are the candidates that may rank, and `spare` those that fill up the result."""
    placed = {position: row for position, row in pins.items() if walk.take(row)}
    room = k - len(placed)
    result = walk.best(rows, priority, [row for row in served if row not in walk.taken], room)
    for row in spare:
        if len(result) < room and walk.take(row):
            result.append(row)
    for position, row in placed.items():
        result.insert(position - 1, row)
    return result
