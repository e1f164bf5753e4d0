"""The similarities that are returned. They are computed in float64, so that neither cancellation nor the order in
which a kernel adds can change them, and then rounded to float32."""

from __future__ import annotations

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.index import Metric
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT64


def top(scores: Value, count: Value, largest: bool = True) -> list[Value]:
    """Values and places along the last axis, ties to the earlier place. `count` must not exceed its length."""
    return scores.graph.ops("TopK", scores, count, dtypes=[None, INT64], largest=int(largest))


def pick(values: Value, places: Value) -> Value:
    return values.op("GatherElements", places, axis=-1)


def squared_length(vectors: Value) -> Value:
    return vectors.op("ReduceSumSquare", [-1])


def similarities(metric: Metric, queries: Value, vectors: Value) -> Value:
    """`[queries, items]`, from `[queries, width]` and `[queries, items, width]`."""
    queries, vectors = queries.cast(FLOAT64), vectors.cast(FLOAT64)
    if metric == "l2":
        scores = queries.like(0) - squared_length(vectors - queries.unsqueeze(1))
    else:
        scores = vectors.op("MatMul", queries.unsqueeze(2))
    return scores.op("Squeeze", [2]).cast(FLOAT32)
