"""Emits the loop that finds each user's nearest items in an index, a few users at a time to bound the memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.index import LARGEST, Excluded, Index, Metric
from gen_ensemble.codegen.indexes.pairs import Pairs
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT32, INT64

# One round of the loop finds at most this many items in all, unless a lone user needs more.
_CANDIDATES = 1 << 15


def search(
    index: Index,
    metric: Metric,
    queries: Value,
    k: int,
    excluded: Pairs | None = None,
    allows: Callable[[Value, Value], Value] | None = None,
) -> tuple[Pairs, Value]:
    """Return up to k pairs for each of `queries`, `[users, width]` float32, and the pairs' similarities.

    `excluded` has the items that each user must not get. `allows` takes some users' numbers and some items' codes, and
    says which of the items each user may have. A query that is not finite finds nothing.
    """
    width = queries.shape[1]
    queries, usable = _prepared(queries, metric)
    user_count = queries.size()

    def for_one() -> list[Value]:
        only_user = queries.graph.constant([0])
        own_excluded = Excluded(excluded.users, excluded.items, excluded.users.size()) if excluded else None
        own_allows = functools.partial(allows, only_user) if allows else None
        scores, rows = index.nearest(queries.reshape(1, width).shaped(1, width), k, own_allows, own_excluded)
        is_found = ((scores > -math.inf) & usable).reshape(-1)
        rows = rows.op("Compress", is_found)
        return [rows * 0, rows, scores.op("Compress", is_found)]

    def for_several() -> list[Value]:
        return _in_rounds(index, queries, width, usable, k, excluded, allows)

    # Most requests are for one user, who needs none of the loop's bookkeeping.
    users, rows, scores = (
        result.shaped(-1) for result in queries.graph.choose(user_count.equals(1), for_one, for_several)
    )
    return Pairs(users, rows), scores


def every_similarity(index: Index, metric: Metric, query: Value) -> tuple[Value, Value]:
    """Return the catalogue's rows that the index holds, and their similarities to a `[1, width]` query.

    For a query that is not finite there are none.
    """
    query, usable = _prepared(query, metric)
    rows, scores = index.all_similarities(query)
    count = rows.size() * usable.reshape(1)
    return rows.slice(0, count), scores.reshape(-1).slice(0, count)


def _prepared(queries: Value, metric: Metric) -> tuple[Value, Value]:
    """Return the queries as an index takes them, and whether each is finite, as `[queries, 1]`."""
    usable = (queries.op("Abs") <= LARGEST).cast(INT32).op("ReduceMin", [1]) > 0
    queries = queries.replace(~usable, 0)
    if metric == "cosine":
        queries = queries.cast(FLOAT64).op("LpNormalization", axis=1).cast(FLOAT32)
    return queries, usable


def _in_rounds(
    index: Index,
    queries: Value,
    width: int,
    usable: Value,
    k: int,
    excluded: Pairs | None,
    allows: Callable[[Value, Value], Value] | None,
) -> list[Value]:
    """Return the users, catalogue rows and similarities of the pairs that are found."""
    graph = queries.graph
    user_count = queries.size()
    chunk = max(1, min(index.chunk, _CANDIDATES // k))
    if excluded:
        lengths = ragged.scatter(user_count, excluded.users, excluded.users * 0 + 1, "add")
        offsets = ragged.offsets_of(lengths)
    # A loop can only stack results of one shape, so every round is padded to this one.
    round_shape = user_count.at_most(chunk).append([k]) if chunk > 1 else user_count.like([1, k])

    def search_round(_: Value, start: Value) -> tuple[Value, list[Value]]:
        end = (start + chunk).at_most(user_count) if chunk > 1 else start + 1
        round_excluded = None
        if excluded:
            round_size, item_count = _plan_round(lengths.slice(start, end) + k, chunk)
            end = start + round_size
            first = offsets.take(start)
            last = offsets.take(end)
            round_excluded = Excluded(
                excluded.users.slice(first, last) - start, excluded.items.slice(first, last), item_count - k
            )
        round_queries = queries.slice(start, end).shaped(1 if chunk == 1 else -1, width)
        round_allows = functools.partial(allows, (end - start).arange() + start) if allows else None
        scores, rows = index.nearest(round_queries, k, round_allows, round_excluded)
        pads = user_count.like([0, 0]).append(round_shape - scores.op("Shape", dtype=INT64))
        padded = [scores.op("Pad", pads, scores.like(-math.inf)), rows.op("Pad", pads)]
        return (end < user_count).op("Squeeze"), [end, start, *padded]

    _, starts, scores, rows = graph.loop(user_count.op("Squeeze"), [user_count.like([0])], search_round)
    scores = scores.reshape(-1)
    rows = rows.reshape(-1)
    found = (scores > -math.inf).op("NonZero", dtype=INT64).reshape(-1)
    owners = found.op("Div", k)
    if excluded and chunk > 1:  # some rounds are not full
        owners = (starts.reshape(-1, 1) + round_shape.take(0).arange()).reshape(-1).take(owners)
    kept = usable.reshape(-1).take(owners)
    owners = owners.compress(kept)
    found = found.compress(kept)
    return [owners, rows.take(found), scores.take(found)]


def _plan_round(counts: Value, chunk: int) -> tuple[Value, Value]:
    """Return how many of the next users to search for together, and how many items to find for each of them.

    `counts` has the number of items that each of those users needs.
    """
    if chunk == 1:
        return counts.like([1]), counts
    available = counts.size()
    # Row i of this triangle has the counts of users 0 to i, so its maximum is the running maximum.
    triangle = counts.op("Expand", available.append(available)).op("Trilu", upper=0)
    running_max = triangle.cast(INT32).op("ReduceMax", [1], keepdims=0).cast(INT64)
    fits = running_max * (available.arange() + 1) <= _CANDIDATES
    size = fits.cast(INT64).sum(0, keep=True).at_least(1)
    return size, running_max.take(size - 1)
