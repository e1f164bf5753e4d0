"""One request to a recommender, and the pairs of a user and an item that each of its stages made."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.frontends.retrieval.matching import positions
from gen_ensemble.repository.stages import CANDIDATES, SHORTLISTED, SOURCE
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.stages import TracedRequest
from gen_ensemble.tools.verify.formulas.cells import Cells
from gen_ensemble.tools.verify.formulas.formula import Finder
from gen_ensemble.tools.verify.report import tolerance_of
from gen_ensemble.tools.verify.stages import Columns, Fault, differences


@dataclass(frozen=True)
class Served:
    request: Tensors
    traced: TracedRequest
    # The request's row that each user stands for, and what that row is called.
    places: Array
    numbers: Array
    # Gives the raw columns of the request's rows.
    raw: Finder
    # The catalogue's. An item goes by its row.
    ids: Array

    def has(self, stage: str, column: str) -> bool:
        """A repository does not compute a column that nothing reads."""
        return column in self.traced.stages.get(stage, {})

    def values(self, stage: str, column: str) -> Array:
        return self.traced.stages[stage][column]["values"].ravel()

    def pairs(self, stage: str) -> Array:
        """Returns one number for each of a stage's pairs."""
        return self.values(stage, "user") * len(self.ids) + self.values(stage, "item")

    @property
    def last_candidates(self) -> str:
        """The stage whose pairs the ranker scores."""
        return SHORTLISTED if SHORTLISTED in self.traced.stages else CANDIDATES

    def ranks(self, source: str) -> Array:
        """Returns the rank of each of a source's proposals."""
        stage = f"{SOURCE} {source}"
        if self.has(stage, "rank"):
            return self.values(stage, "rank")
        users = self.values(stage, "user")
        return np.arange(len(users)) - np.searchsorted(users, users) + 1

    def source_column(self, name: str) -> Cells | None:
        """Returns a source's rank or similarity for every candidate."""
        source, _, part = name.rpartition("_")
        stage = f"{SOURCE} {source}"
        if part not in ("rank", "similarity") or not self.has(stage, "user" if part == "rank" else part):
            return None
        proposed = self.ranks(source) if part == "rank" else self.values(stage, part)
        rows = positions(self.pairs(CANDIDATES), self.pairs(stage))
        return Cells.of(np.append(proposed, np.zeros(1, proposed.dtype))[rows], rows < 0)

    def differences(self, ours: Columns, theirs: Columns, stage: str, pairs: Array) -> Iterator[Fault]:
        """Yields where two sets of columns with a row for each of these pairs differ, told by user and item."""
        for column, row, mine, other in differences(ours, theirs, tolerance_of(stage)):
            if row is None or len(ours[column]) != len(pairs):
                yield column, None, mine, other
            else:
                user, item = divmod(int(pairs[row]), len(self.ids))
                yield column, int(self.numbers[user]), f"{mine} for the item {self.ids[item]}", other
