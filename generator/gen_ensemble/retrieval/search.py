"""Each user's nearest items, found for a few users at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from gen_ensemble.columns import INT32, INT64
from gen_ensemble.graph import ragged
from gen_ensemble.graph.builder import Value
from gen_ensemble.graph.topk import without
from gen_ensemble.retrieval.index import LARGEST, Index, Metric

# Catalogues have fewer rows.
ROWS_END = 2**31


@dataclass(frozen=True)
class Pairs:
    """Users by their number in the request, which never decreases, each with a row of the catalogue. Both are 1-D."""

    users: Value
    items: Value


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
    graph, users, chunk = queries.graph, queries.size(), index.chunk
    usable = (queries.op("Abs") <= LARGEST).cast(INT32).op("ReduceMin", [1]) > 0
    queries = queries.replace(~usable, 0)
    if metric == "cosine":
        queries = queries.op("LpNormalization", axis=1)
    if excluded:
        lengths = ragged.scatter(users, excluded.users, excluded.users * 0 + 1, "add")
        offsets = ragged.offsets_of(lengths)

    def find(number: Value) -> tuple[None, list[Value]]:
        start = number.reshape(1) * chunk
        end = (start + chunk).at_most(users)
        count = users.like([k])
        if excluded:
            count += lengths.slice(start, end).cast(INT32).op("ReduceMax").cast(INT64)
        own = functools.partial(allows, (end - start).arange() + start) if allows else None
        scores, rows = index.nearest(queries.slice(start, end), count, own)
        if excluded:
            first, last = offsets.take(start), offsets.take(end)
            owners, unwanted = excluded.users.slice(first, last) - start, excluded.items.slice(first, last)
            scores = without(scores, rows, owners, unwanted, ROWS_END)
            scores, places = graph.ops("TopK", scores, scores.size(1).at_most(k), dtypes=[None, INT64], axis=1)
            rows = rows.op("GatherElements", places, axis=1)
        # Every round gives the same shape.
        pads = users.like([0, 0]).append(start + chunk - end, users.like([k]) - scores.size(1))
        return None, [scores.op("Pad", pads, scores.like(-math.inf)), rows.op("Pad", pads)]

    rounds = (users + (chunk - 1)).op("Div", chunk).op("Squeeze")
    scores, rows = (one.reshape(-1, k).slice(0, users) for one in graph.loop(rounds, [], find))
    places = (users * k).arange().compress(((scores > -math.inf) & usable).reshape(-1))
    pairs = Pairs(places.op("Div", k).shaped(-1), rows.reshape(-1).take(places).shaped(-1))
    return pairs, scores.reshape(-1).take(places).shaped(-1)
