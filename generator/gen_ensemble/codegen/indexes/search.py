"""Each user's nearest items, found for a few users at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.index import LARGEST, Excluded, Index, Metric
from gen_ensemble.codegen.indexes.pairs import Pairs
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT32, INT64

# How many items one round finds in all, unless a lone user needs more.
_CANDIDATES = 1 << 15


def search(
    index: Index,
    metric: Metric,
    queries: Value,
    k: int,
    excluded: Pairs | None = None,
    allows: Callable[[Value, Value], Value] | None = None,
) -> tuple[Pairs, Value]:
    """Up to k pairs for each of `queries`, `[users, width]` float32, and their similarities.

    `allows` takes some users' numbers, and then what an index gives its own. A query that is not finite finds nothing.
    """
    graph, users, chunk = queries.graph, queries.size(), max(1, min(index.chunk, _CANDIDATES // k))
    usable = (queries.op("Abs") <= LARGEST).cast(INT32).op("ReduceMin", [1]) > 0
    queries = queries.replace(~usable, 0)
    if metric == "cosine":
        queries = queries.cast(FLOAT64).op("LpNormalization", axis=1).cast(FLOAT32)
    if excluded:
        lengths = ragged.scatter(users, excluded.users, excluded.users * 0 + 1, "add")
        offsets = ragged.offsets_of(lengths)
    # Every round gives this shape.
    shape = users.at_most(chunk).append([k]) if chunk > 1 else users.like([1, k])

    def find(_: Value, start: Value) -> tuple[Value, list[Value]]:
        end = (start + chunk).at_most(users) if chunk > 1 else start + 1
        own_excluded = None
        if excluded:
            size, most = _round(lengths.slice(start, end) + k, chunk)
            end = start + size
            first, last = offsets.take(start), offsets.take(end)
            own_excluded = Excluded(
                excluded.users.slice(first, last) - start, excluded.items.slice(first, last), most - k
            )
        own_allows = functools.partial(allows, (end - start).arange() + start) if allows else None
        scores, rows = index.nearest(queries.slice(start, end), k, own_allows, own_excluded)
        pads = users.like([0, 0]).append(shape - scores.op("Shape", dtype=INT64))
        padded = [scores.op("Pad", pads, scores.like(-math.inf)), rows.op("Pad", pads)]
        return (end < users).op("Squeeze"), [end, start, *padded]

    _, starts, scores, rows = graph.loop(users.op("Squeeze"), [users.like([0])], find)
    scores, rows = scores.reshape(-1), rows.reshape(-1)
    places = (scores > -math.inf).op("NonZero", dtype=INT64).reshape(-1)
    owners = places.op("Div", k)
    if excluded and chunk > 1:  # some rounds are not full
        owners = (starts.reshape(-1, 1) + shape.take(0).arange()).reshape(-1).take(owners)
    kept = usable.reshape(-1).take(owners)
    owners, places = owners.compress(kept), places.compress(kept)
    return Pairs(owners.shaped(-1), rows.take(places).shaped(-1)), scores.take(places).shaped(-1)


def _round(counts: Value, chunk: int) -> tuple[Value, Value]:
    """How many of the next users to search for together, and how many items to find for each of them."""
    if chunk == 1:
        return counts.like([1]), counts
    size = counts.size()
    so_far = counts.op("Expand", size.append(size)).op("Trilu", upper=0)
    most = so_far.cast(INT32).op("ReduceMax", [1], keepdims=0).cast(INT64)
    size = (most * (size.arange() + 1) <= _CANDIDATES).cast(INT64).sum(0, keep=True).at_least(1)
    return size, most.take(size - 1)
