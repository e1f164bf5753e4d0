"""NDCG and MRR of scored rows within their groups, such as the candidates of each request."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from gen_ensemble.batch.sorting import sort_on_disk
from gen_ensemble.columns import Array
from gen_ensemble.data.source import NUMBER
from gen_ensemble.errors import Error
from gen_ensemble.runtime.division import arrange, has_key

# Each row's score and label, both NaN where it has none, and its group.
SCORE, LABEL, GROUP = (f"__gen_ensemble_{name}__" for name in ("score", "label", "group"))


@dataclass
class Grouped:
    # The column of the groups.
    by: str
    k: int
    # Gives the positions of one group's winners, best first, where scores alone do not decide.
    serve: Callable[[pa.Table], Array] | None = None
    counts: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(("groups", "without_positive", "ungrouped_rows"), 0)
    )
    _ndcg: list[float] = field(default_factory=list)
    _mrr: list[float] = field(default_factory=list)

    def measure(self, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        """Passes the rows on, in another order."""
        held: list[pa.Table] = []
        for table in sort_on_disk(tables, [GROUP, NUMBER]):
            yield table
            keyed = table.filter(has_key(table, [GROUP]))
            self.counts["ungrouped_rows"] += len(table) - len(keyed)
            if len(keyed):  # its last group may go on in the next
                rows = pa.concat_tables([*held, keyed])
                cuts = arrange(rows, [GROUP])[1]
                self._add(rows.slice(0, cuts[-2]), cuts[:-1])
                held = [rows.slice(cuts[-2])]
        for rows in held:
            self._add(rows, np.array([0, len(rows)]))

    def metrics(self) -> dict[str, float]:
        if not self.counts["groups"]:
            raise Error(f"no group of {self.by} has a label above 0", "Name other columns with --label and --group.")
        sums = {"ndcg": self._ndcg, "mrr": self._mrr}
        return {f"{name}@{self.k}": math.fsum(parts) / self.counts["groups"] for name, parts in sums.items()}

    def _add(self, rows: pa.Table, cuts: Array) -> None:
        count, gains = len(cuts) - 1, np.nan_to_num(rows[LABEL].to_numpy().astype(np.float64))
        groups = np.repeat(np.arange(count), np.diff(cuts))

        def discounted(ranks: Array) -> Array:
            return np.bincount(groups, np.where(ranks <= self.k, gains / np.log2(ranks + 1), 0), count)

        ranks, ideal = self._ranks(rows, groups, cuts), discounted(_ranks_by(gains, groups, cuts))
        reciprocals, hits = np.zeros(count), (gains > 0) & (ranks <= self.k)
        np.maximum.at(reciprocals, groups[hits], 1 / ranks[hits])
        self._ndcg.append(float((discounted(ranks)[ideal > 0] / ideal[ideal > 0]).sum()))
        self._mrr.append(float(reciprocals.sum()))
        self.counts["groups"] += int((ideal > 0).sum())
        self.counts["without_positive"] += int((ideal == 0).sum())

    def _ranks(self, rows: pa.Table, groups: Array, cuts: Array) -> Array:
        """From 1, and infinite for a row that is not ranked."""
        scores = rows[SCORE].to_numpy()
        rankable = scores > -np.inf
        if self.serve is None:
            return np.where(rankable, _ranks_by(scores, groups, cuts), np.inf)
        ranks = np.full(len(rows), np.inf)
        for start, end in itertools.pairwise(cuts):
            own = np.flatnonzero(rankable[start:end])
            if len(own):
                winners = own[self.serve(rows.slice(start, end - start).take(own))]
                ranks[start + winners] = np.arange(1, len(winners) + 1)
        return ranks


def _ranks_by(values: Array, groups: Array, cuts: Array) -> Array:
    """The largest is first, NaN is last, and ties go to the earlier row."""
    ranks = np.empty(len(values))
    ranks[np.lexsort((-values, groups))] = np.arange(len(values)) - cuts[groups] + 1
    return ranks
