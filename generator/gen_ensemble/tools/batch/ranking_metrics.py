"""Recall, NDCG and MRR, from the ranks that the right items got."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gen_ensemble.data.columns import Array


def at_each(names: Sequence[str], cutoffs: Sequence[int]) -> list[str]:
    return [f"{name}@{k}" for name in names for k in cutoffs]


def ranking_metrics(rankings: Array, ranks: Array, gains: Array, cutoffs: Sequence[int]) -> dict[str, Array]:
    """Returns each metric's value for each ranking that has a right item, in the order of their numbers.

    It takes an entry for each right item: its ranking's number, its rank, and its gain, which is above 0.
    Ranks count from 1, and are infinite for an item that was not returned.
    """
    numbers, owners = np.unique(rankings, return_inverse=True)
    count = len(numbers)
    ideal_ranks = ranks_within(gains, owners)

    def discounted_gain(at: Array, k: int) -> Array:
        return np.bincount(owners, np.where(at <= k, gains / np.log2(at + 1), 0), count)

    values = {}
    for k in cutoffs:
        is_hit = ranks <= k
        reciprocal_ranks = np.zeros(count)
        np.maximum.at(reciprocal_ranks, owners[is_hit], 1 / ranks[is_hit])
        values[f"recall@{k}"] = np.bincount(owners, is_hit, count) / np.bincount(owners, minlength=count)
        values[f"ndcg@{k}"] = discounted_gain(ranks, k) / discounted_gain(ideal_ranks, k)
        values[f"mrr@{k}"] = reciprocal_ranks
    return values


def ranks_within(values: Array, groups: Array) -> Array:
    """Returns each value's rank in its group, from 1.

    The largest is first, NaN is last, and ties go to the earlier row.
    """
    order = np.lexsort((-values, groups))
    sorted_groups = groups[order]
    ranks = np.empty(len(values))
    ranks[order] = np.arange(len(values)) - np.searchsorted(sorted_groups, sorted_groups) + 1
    return ranks
