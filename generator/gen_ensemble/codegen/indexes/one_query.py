"""Finds one query's best items from an upper bound on each item's similarity, without sorting all the bounds.

The items are divided into groups, and a threshold is taken from the groups' highest bounds. Only the items above it are
scored precisely. If the threshold is below the last score that is wanted, no other item can matter.
"""

from __future__ import annotations

import math

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.rescoring import pick, top
from gen_ensemble.codegen.indexes.upper_bounds import FloatVectors, UpperBounds
from gen_ensemble.data.columns import INT64

_LARGEST_GROUP = 32
# With so many groups for each shortlisted item, few groups hold two of them.
_GROUPS_PER_ITEM = 4


def best_of_one(
    vectors: FloatVectors, query: Value, bounds: UpperBounds, k: int, shortlist: int, excluded: Value | None
) -> tuple[Value, Value, Value]:
    """Return the similarities and indices of the best items, each `[1, k]`, and whether those are certainly the best.

    About `shortlist` items are scored. `excluded` are indices, of which `len(vectors)` stands for no item.
    """
    graph = query.graph
    group_size = min(max(len(vectors) // (shortlist * _GROUPS_PER_ITEM), 1), _LARGEST_GROUP)
    # There is always a spare cell at the end, and enough groups for the shortlist.
    group_count = max(len(vectors) // group_size + 1, shortlist)
    lowest = bounds.values.like(-math.inf)
    cells = bounds.values.reshape(-1).op("Pad", [0, group_size * group_count - len(vectors)], lowest)
    if excluded:
        cells = cells.op("ScatterElements", excluded, lowest.op("Expand", excluded.size()))

    by_group = cells.reshape(group_count, group_size)
    highest = by_group.op("ReduceMax", [1], keepdims=0)
    threshold = _nth_highest(highest, shortlist)
    groups = (highest > threshold).op("NonZero", dtype=INT64).reshape(-1, 1)
    member_bounds = by_group.take(groups)
    is_above = (member_bounds > threshold).reshape(-1)
    # These are in ascending order, which sends ties to the earlier row.
    indices = (groups * group_size + np.arange(group_size)).op("Compress", is_above)
    # Where similar items are neighbours in the catalogue, whole groups pass. So the threshold is raised again.
    member_bounds = member_bounds.op("Compress", is_above)
    threshold = _nth_highest(member_bounds.append(threshold.op("Expand", [shortlist])), shortlist)
    indices = indices.compress(member_bounds > threshold)

    # The first item is appended so that there is something to score, and its score is cut off again.
    indices = indices.op("Pad", [0, 1]).unsqueeze(0)
    scores = vectors.similarities(query, indices).slice(0, -1, axis=1).op("Pad", [0, 0, 0, k], lowest)
    scores, order = top(scores, graph.constant([k]))
    is_certain = (bounds.as_similarities(threshold) < scores.slice(-1, axis=1)) | threshold.equals(lowest)
    return scores, pick(indices.op("Pad", [0, 0, 0, k]), order), is_certain


def _nth_highest(values: Value, n: int) -> Value:
    return values.graph.ops("TopK", values, [n], dtypes=[None, INT64], sorted=0)[0].op("ReduceMin")
