"""Rounds vectors to 8-bit integers, which are quicker to scan than floats.

A vector is approximately its integer `levels` times its `step`. Each vector has a step of its own, so that an outlier
costs the others no precision.
"""

from __future__ import annotations

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT32, Array

# AVX2 adds pairs of 8-bit products in 16 bits, which a wider query could saturate.
_QUERY_LEVELS = 63
_LEVELS = 127


def squared_lengths(values: Array) -> Array:
    """Return each vector's squared length, in float64."""
    return np.einsum("ij,ij->i", values, values, dtype=np.float64)


def median_point(values: Array) -> Array:
    """Return the median of each coordinate, over a sample of the vectors."""
    return np.quantile(values[:: len(values) // 4096 + 1], 0.5, axis=0, method="lower")


def quantized(values: Array, limit_lengths: bool = False) -> tuple[Array, Array, float]:
    """Return the int8 levels, each vector's step, and the largest rounding error of any vector, in steps.

    With `limit_lengths`, a vector that would be many more steps long than most gets a larger step.
    """
    steps = np.maximum(np.maximum(values.max(1), -values.min(1)) / _LEVELS, np.float32(1e-30))
    if limit_lengths:
        lengths = np.sqrt(squared_lengths(values))
        steps = np.maximum(steps, lengths / max(np.median(lengths / steps), _LEVELS)).astype(np.float32)
    scaled = values / steps[:, None]
    levels = np.rint(scaled).astype(np.int8)
    scaled -= levels
    return levels, steps, float(np.sqrt(squared_lengths(scaled).max()))


def query_step(queries: Value) -> Value:
    """Return each query's step, `[queries, 1]`, which is never 0."""
    return queries.op("Abs").op("ReduceMax", [1]) / _QUERY_LEVELS + 1e-20


def integer_products(rounded: Value, levels: Value) -> Value:
    """Multiply a query in steps, `[..., 1, width]`, by the items' levels, `[..., width, items]`.

    Each product is too large by its item's `product_excess`, which the caller subtracts.
    """
    # The quick kernel for one query wants it unsigned, with no zero point.
    return (rounded + _QUERY_LEVELS).cast(np.dtype(np.uint8)).op("MatMulInteger", levels, dtype=INT32)


def product_excess(levels: Array) -> Array:
    """Return what `integer_products` adds to each item's product by shifting the query to be unsigned."""
    return levels.sum(1, dtype=np.int32) * _QUERY_LEVELS
