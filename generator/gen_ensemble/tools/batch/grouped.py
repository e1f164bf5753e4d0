"""NDCG and MRR of scored rows within their groups, such as the candidates of each request."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import Array
from gen_ensemble.data.grouping import group_rows, has_key
from gen_ensemble.data.sorting import sort_on_disk
from gen_ensemble.data.source import NUMBER
from gen_ensemble.tools.batch.ranking_metrics import at_each, ranking_metrics, ranks_within
from gen_ensemble.tools.batch.tally import Tallies, check_slices

# Each row's score and label, both NaN where it has none, and its group.
SCORE, LABEL, GROUP = (f"__gen_ensemble_{name}__" for name in ("score", "label", "group"))
# The number of the first row of its group, or else its own. The bootstrap keeps such rows together.
USER = "__gen_ensemble_user__"


@dataclass
class GroupedMetrics:
    # The column of the groups.
    by: str
    cutoffs: Sequence[int]
    # Gives the positions of one group's winners, best first, where scores alone do not decide.
    serve: Callable[[pa.Table], Array] | None = None
    counts: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(("groups", "without_positive", "ungrouped_rows"), 0)
    )

    @property
    def names(self) -> list[str]:
        return at_each(("ndcg", "mrr"), self.cutoffs)

    def measure(self, tables: Iterator[pa.Table], tallies: Tallies) -> Iterator[pa.Table]:
        """Passes the rows on, in another order, with their group's number as `USER`."""
        held: list[pa.Table] = []
        for table in sort_on_disk(tables, [GROUP, NUMBER]):
            is_keyed = has_key(table, [GROUP])
            self.counts["ungrouped_rows"] += int((~is_keyed).sum())
            yield table.filter(~is_keyed)
            if is_keyed.any():  # its last group may go on in the next
                rows = pa.concat_tables([*held, table.filter(is_keyed)])
                cuts = group_rows(rows, [GROUP])[1]
                yield self._add(rows.slice(0, cuts[-2]), cuts[:-1], tallies)
                held = [rows.slice(cuts[-2])]
        for rows in held:
            yield self._add(rows, np.array([0, len(rows)]), tallies)

    def _add(self, rows: pa.Table, cuts: Array, tallies: Tallies) -> pa.Table:
        check_slices(rows, [GROUP], list(tallies.slices))
        gains = rows[LABEL].to_numpy().astype(np.float64)
        groups = np.repeat(np.arange(len(cuts) - 1), np.diff(cuts))
        is_right = gains > 0
        ranks = self._ranks(rows, groups, cuts)
        values = ranking_metrics(groups[is_right], ranks[is_right], gains[is_right], self.cutoffs)
        first_rows = rows.take(cuts[np.unique(groups[is_right])])
        tallies.add(first_rows, first_rows[NUMBER].to_numpy(), {name: values[name] for name in self.names})
        self.counts["groups"] += len(first_rows)
        self.counts["without_positive"] += len(cuts) - 1 - len(first_rows)
        return rows.drop_columns(USER).append_column(USER, rows[NUMBER].take(cuts[groups]))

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
