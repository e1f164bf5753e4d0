"""Follows a ranking from its best row down, and says why each row was taken or not."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import CAPPED
from gen_ensemble.runtime.explain.sections import ExplainSection

Fate = Literal[
    "returned", "unknown", "excluded", "filtered", "not_retrieved", "not_shortlisted", "no_score", "capped", "outranked"
]


@dataclass(frozen=True)
class Verdict:
    fate: Fate
    reason: str


class Walk:
    """The rows of one result. They may come from several requests, each with a section of its own."""

    def __init__(self, parts: Sequence[tuple[ExplainSection, Array]], barred: Array | None = None) -> None:
        """Each part is a section and some of its rows. `barred` masks rows that may not be taken."""
        self._sections = [section for section, rows in parts for _ in rows] if len(parts) > 1 else None
        self._first = first = parts[0][0]
        self._rows = np.concatenate([rows for _, rows in parts])
        self.k = int(first["k"][0])
        self._caps = {name.removeprefix(CAPPED): name for name in first.names if name.startswith(CAPPED)}

        def joined(name: str) -> Array:
            return np.concatenate([section[name][rows] for section, rows in parts])

        priority = np.nan_to_num(
            joined("priority").astype(np.float64), nan=-math.inf, posinf=math.inf, neginf=-math.inf
        )
        self._alive = joined("alive") if "alive" in first else priority > -math.inf
        self._alive = self._alive & ~barred if barred is not None else self._alive
        self._tiers = joined("tier") if "tier" in first else np.full(len(priority), self.k + 1)
        order = np.lexsort((-priority, self._tiers))
        self._order = order[self._alive[order]]
        self.ranked_count = len(self._order)
        self._taken: list[int] = []
        self._capped: dict[int, str] = {}
        self._walk()

    def _cell(self, name: str, row: int) -> Any:
        return (self._sections[row] if self._sections else self._first).cell(name, self._rows[row])

    def _walk(self) -> None:
        shares = Counter[tuple[str, Any]]()
        for row in map(int, self._order):
            if len(self._taken) == self.k:
                return
            values = [
                (name, value) for name, column in self._caps.items() for value in _distinct(self._cell(column, row))
            ]
            full = [(name, value) for name, value in values if shares[name, value] >= self._first[f"most {name}"][0]]
            if full:
                name, value = full[0]
                count = shares[name, value]
                self._capped[row] = (
                    f"The result already has {count} with {name} {value!r}, which is all that max_per allows."
                )
            else:
                shares.update(values)
                self._taken.append(row)

    def score(self, row: int) -> float | None:
        score = self._cell("score", row)
        return score if score is not None and math.isfinite(score) else None

    def verdict(self, row: int) -> Verdict:
        if not self._alive[row]:
            return Verdict(
                "no_score",
                "It has no score, and is neither a pin nor a fallback."
                if "tier" in self._first
                else "It has no score.",
            )
        if row in self._capped:
            return Verdict("capped", self._capped[row])
        rank = int(np.flatnonzero(self._order == row)[0]) + 1
        tier = self._tiers[row]
        if row in self._taken:
            if tier <= self.k:
                return Verdict("returned", f"It is pinned at position {tier}.")
            return Verdict(
                "returned",
                "It fills up the result, as a fallback." if tier > self.k + 1 else f"It is {self._standing(rank)}.",
            )
        if tier > self.k + 1:
            return Verdict("outranked", "It is only a fallback, and the result was full without it.")
        return Verdict("outranked", f"It is {self._standing(rank)}, and the result was full at {self.k}.")

    def _standing(self, rank: int) -> str:
        """Pins and fallbacks are not ranked by score, and so do not count."""
        pins = int((self._alive & (self._tiers <= self.k)).sum())
        ranking = int((self._alive & (self._tiers == self.k + 1)).sum())
        return f"number {rank - pins:,} of {ranking:,} by score"

    def rank(self, row: int) -> int | None:
        """Returns its place from 1 among the rows that may be taken."""
        return next((int(index) + 1 for index in np.flatnonzero(self._order == row)), None)


def _distinct(cell: Any) -> list[Any]:
    return [value for value in dict.fromkeys(cell if isinstance(cell, list) else [cell]) if value is not None]
