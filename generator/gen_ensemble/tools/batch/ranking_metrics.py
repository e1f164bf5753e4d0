"""Recall, NDCG and MRR, from the ranks that the right items got."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from gen_ensemble.data.columns import Array


class RankingMetrics:
    """Means over rankings, which arrive in batches. A ranking without a right item is left out."""

    def __init__(self, k: int) -> None:
        self.k = k
        self.rankings = 0
        self._sums: dict[str, list[float]] = defaultdict(list)

    def add(self, rankings: Array, ranks: Array, gains: Array) -> None:
        """Takes an entry for each right item: its ranking's number, its rank, and its gain, which is above 0.

        Ranks count from 1, and are infinite for an item that was not returned. A batch holds whole rankings.
        """
        numbers, owners = np.unique(rankings, return_inverse=True)
        count = len(numbers)
        is_hit = ranks <= self.k

        def discounted_gain(at: Array) -> Array:
            return np.bincount(owners, np.where(at <= self.k, gains / np.log2(at + 1), 0), count)

        reciprocal_ranks = np.zeros(count)
        np.maximum.at(reciprocal_ranks, owners[is_hit], 1 / ranks[is_hit])
        values = {
            "recall": np.bincount(owners, is_hit, count) / np.bincount(owners, minlength=count),
            "ndcg": discounted_gain(ranks) / discounted_gain(ranks_within(gains, owners)),
            "mrr": reciprocal_ranks,
        }
        self.rankings += count
        for name, per_ranking in values.items():
            self._sums[name].append(float(per_ranking.sum()))

    def means(self, *names: str) -> dict[str, float]:
        return {f"{name}@{self.k}": math.fsum(self._sums[name]) / self.rankings for name in names}


def ranks_within(values: Array, groups: Array) -> Array:
    """Returns each value's rank in its group, from 1.

    The largest is first, NaN is last, and ties go to the earlier row.
    """
    order = np.lexsort((-values, groups))
    sorted_groups = groups[order]
    ranks = np.empty(len(values))
    ranks[order] = np.arange(len(values)) - np.searchsorted(sorted_groups, sorted_groups) + 1
    return ranks
