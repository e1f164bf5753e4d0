"""Vectors as small integers, each with a step of its own, so that an outlier costs the others no precision."""

from __future__ import annotations

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT32, Array

# AVX2 adds pairs of 8-bit products in 16 bits, which a wider query could saturate.
_QUERY_LEVELS = 63
_LEVELS = 127


def squares(values: Array) -> Array:
    """Each vector's squared length, in float64."""
    return np.einsum("ij,ij->i", values, values, dtype=np.float64)


def middle(values: Array) -> Array:
    """A median of each coordinate."""
    return np.quantile(values[:: len(values) // 4096 + 1], 0.5, axis=0, method="lower")


def quantized(values: Array, even: bool = False) -> tuple[Array, Array, float]:
    """int8 levels, each vector's step, and the furthest that any vector is from its levels, in steps.

    With `even`, no vector is many more steps long than most.
    """
    steps = np.maximum(np.maximum(values.max(1), -values.min(1)) / _LEVELS, np.float32(1e-30))
    if even:
        lengths = np.sqrt(squares(values))
        steps = np.maximum(steps, lengths / max(np.median(lengths / steps), _LEVELS)).astype(np.float32)
    scaled = values / steps[:, None]
    levels = np.rint(scaled).astype(np.int8)
    scaled -= levels
    return levels, steps, float(np.sqrt(squares(scaled).max()))


def query_step(queries: Value) -> Value:
    """`[queries, 1]`, never 0."""
    return queries.op("Abs").op("ReduceMax", [1]) / _QUERY_LEVELS + 1e-20


def products(rounded: Value, levels: Value) -> Value:
    """Of a query in steps, `[..., 1, width]`, and levels, `[..., width, items]`. Each is too large by its `excess`."""
    # The quick kernel for one query wants it unsigned, with no zero point.
    return (rounded + _QUERY_LEVELS).cast(np.dtype(np.uint8)).op("MatMulInteger", levels, dtype=INT32)


def excess(levels: Array) -> Array:
    return levels.sum(1, dtype=np.int32) * _QUERY_LEVELS
