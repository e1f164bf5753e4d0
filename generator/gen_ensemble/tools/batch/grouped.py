"""NDCG and MRR of scored rows within their groups, such as the candidates of each request."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import Array
from gen_ensemble.data.grouping import group_rows, has_key
from gen_ensemble.data.sorting import sort_on_disk
from gen_ensemble.data.source import NUMBER
from gen_ensemble.errors import Error
from gen_ensemble.tools.batch.ranking_metrics import RankingMetrics, ranks_within

# Each row's score and label, both NaN where it has none, and its group.
SCORE, LABEL, GROUP = (f"__gen_ensemble_{name}__" for name in ("score", "label", "group"))


@dataclass
class GroupedMetrics:
    # The column of the groups.
    by: str
    k: int
    # Gives the positions of one group's winners, best first, where scores alone do not decide.
    serve: Callable[[pa.Table], Array] | None = None
    counts: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(("groups", "without_positive", "ungrouped_rows"), 0)
    )

    def __post_init__(self) -> None:
        self._ranking = RankingMetrics(self.k)

    def measure(self, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        """Passes the rows on, in another order."""
        held: list[pa.Table] = []
        for table in sort_on_disk(tables, [GROUP, NUMBER]):
            yield table
            keyed = table.filter(has_key(table, [GROUP]))
            self.counts["ungrouped_rows"] += len(table) - len(keyed)
            if len(keyed):  # its last group may go on in the next
                rows = pa.concat_tables([*held, keyed])
                cuts = group_rows(rows, [GROUP])[1]
                self._add(rows.slice(0, cuts[-2]), cuts[:-1])
                held = [rows.slice(cuts[-2])]
        for rows in held:
            self._add(rows, np.array([0, len(rows)]))

    def metrics(self) -> dict[str, float]:
        if not self.counts["groups"]:
            raise Error(f"no group of {self.by} has a label above 0", "Name other columns with --label and --group.")
        return self._ranking.means("ndcg", "mrr")

    def _add(self, rows: pa.Table, cuts: Array) -> None:
        gains = rows[LABEL].to_numpy().astype(np.float64)
        groups = np.repeat(np.arange(len(cuts) - 1), np.diff(cuts))
        is_right = gains > 0
        self._ranking.add(groups[is_right], self._ranks(rows, groups, cuts)[is_right], gains[is_right])
        with_positive = len(np.unique(groups[is_right]))
        self.counts["groups"] += with_positive
        self.counts["without_positive"] += len(cuts) - 1 - with_positive

    def _ranks(self, rows: pa.Table, groups: Array, cuts: Array) -> Array:
        """Ranks count from 1, and are infinite for a row that is not ranked."""
        scores = rows[SCORE].to_numpy()
        rankable = scores > -np.inf
        if self.serve is None:
            return np.where(rankable, ranks_within(scores, groups), np.inf)
        ranks = np.full(len(rows), np.inf)
        for start, end in itertools.pairwise(cuts):
            own = np.flatnonzero(rankable[start:end])
            if len(own):
                winners = own[self.serve(rows.slice(start, end - start).take(own))]
                ranks[start + winners] = np.arange(1, len(winners) + 1)
        return ranks
