"""Computes the similarities that a search returns, and picks the best of them.

They are computed in float64 and then rounded to float32, so that neither cancellation nor the order in which a kernel
adds can change them.
"""

from __future__ import annotations

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.index import Metric
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT64


def top(scores: Value, count: Value, largest: bool = True) -> list[Value]:
    """Return the best `count` values along the last axis, and their indices. Ties go to the earlier index.

    `count` must not exceed the length of that axis.
    """
    return scores.graph.ops("TopK", scores, count, dtypes=[None, INT64], largest=int(largest))


def pick(values: Value, indices: Value) -> Value:
    """Return the values at each row's own indices along the last axis."""
    return values.op("GatherElements", indices, axis=-1)


def squared_length(vectors: Value) -> Value:
    return vectors.op("ReduceSumSquare", [-1])


def similarities(metric: Metric, queries: Value, vectors: Value) -> Value:
    """Return `[queries, items]` similarities, from `[queries, width]` and `[queries, items, width]`.

    For `l2` the similarity is the negated squared distance, so that larger is better under every metric.
    """
    queries = queries.cast(FLOAT64)
    vectors = vectors.cast(FLOAT64)
    if metric == "l2":
        scores = queries.like(0) - squared_length(vectors - queries.unsqueeze(1))
    else:
        scores = vectors.op("MatMul", queries.unsqueeze(2))
    return scores.op("Squeeze", [2]).cast(FLOAT32)
