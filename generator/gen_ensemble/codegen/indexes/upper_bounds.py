"""Emits the quick scans of exact search. Each gives, for every item, a number that its similarity cannot exceed.

A bound is a dot product in float32 or in 8 bits, plus the most that rounding can have taken from it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.indexes.index import Metric
from gen_ensemble.codegen.indexes.quantizing import (
    integer_products,
    median_point,
    product_excess,
    quantized,
    query_step,
    squared_lengths,
)
from gen_ensemble.codegen.indexes.rescoring import similarities, squared_length
from gen_ensemble.data.columns import FLOAT32, FLOAT64, Array

# This is more than underflow can take from a sum of products.
_TINY = 1e-35


@dataclass(frozen=True)
class UpperBounds:
    """The bounds of a scan, each of which is `values * unit + offset`.

    `values` are in the same order as the bounds, so only the few that matter need to be converted.
    """

    # This is `[queries, items]` float32.
    values: Value
    # Each of these is `[queries, 1]` float64.
    offset: Value
    unit: Value | None = None

    def as_similarities(self, values: Value) -> Value:
        """Convert some of `values` to bounds that can be compared with similarities."""
        values = values.cast(FLOAT64)
        return ((values * self.unit if self.unit else values) + self.offset).cast(FLOAT32)


def _relative_error(width: int) -> float:
    """Return the error of a float32 dot product and a few steps around it, as a share of the lengths' product."""
    return (width + 16) * 2.0**-24


class FloatVectors:
    """The items' vectors, each with one more coordinate that turns a dot product into an upper bound."""

    def __init__(self, graph: Graph, values: Array, metric: Metric) -> None:
        self._metric = metric
        self._count = len(values)
        self._width = values.shape[1]
        self._error = _relative_error(values.shape[1])
        self._origin = _exact_origin(values) if metric == "l2" else np.zeros(self._width, np.float32)
        table = np.empty((len(values), self._width + 1), np.float32)
        lengths = squared_lengths(np.subtract(values, self._origin, out=table[:, :-1]))
        table[:, -1] = lengths * (1.5 * self._error - 0.5) if metric == "l2" else np.sqrt(lengths) * self._error
        self._table = graph.constant(table)

    def __len__(self) -> int:
        return self._count

    def _centred(self, queries: Value) -> Value:
        return queries.cast(FLOAT64) - self._origin if self._origin.any() else queries.cast(FLOAT64)

    def upper_bounds(self, queries: Value) -> UpperBounds:
        queries = self._centred(queries)
        lengths = squared_length(queries)
        columns = queries.op("Transpose", perm=[1, 0])
        # The Transpose comes first. Fused into the product, it would lose the quick kernel for one query.
        if self._metric == "l2":
            weights = columns.op("Pad", [0, 0, 1, 0], 1.0) * 2
            offset = lengths * (2 * self._error - 1) + _TINY
        else:
            weights = columns.append(lengths.op("Sqrt").reshape(1, -1))
            offset = lengths * 0 + _TINY
        # As the right operand, the table would be copied into each instance's memory.
        product = self._table.op("MatMul", weights.cast(FLOAT32))
        return UpperBounds(product.op("Transpose", perm=[1, 0]), offset)

    def similarities(self, queries: Value, indices: Value) -> Value:
        """Return the precise similarities of each query's own items, `[queries, items]`."""
        return similarities(self._metric, self._centred(queries), self._table.take(indices).slice(0, self._width, 2))


def _exact_origin(values: Array) -> Array:
    """Return the vectors' median, with 0 in each coordinate from which it cannot be subtracted without rounding.

    Subtracting it makes the bounds tighter where all the vectors are far from zero.
    """
    origin = median_point(values)
    exact = np.ones(len(origin), bool)
    for part in np.array_split(values, len(values) // 4096 + 1):
        moved = part - origin
        exact &= ((moved + origin == part) & (part - moved == origin)).all(0)
    return origin * exact


def int8_upper_bounds(values: Array, metric: Metric, query: Value) -> UpperBounds:
    """Return looser bounds for one query, from a copy of the vectors in 8 bits.

    The search of one query mostly waits for memory, and this reads a quarter as much as the floats.
    """
    graph = query.graph
    origin = median_point(values)
    error = _relative_error(values.shape[1])
    centred = values - origin
    levels, steps, rounding_error = quantized(centred, limit_lengths=True)
    longest = np.sqrt(squared_lengths(levels).max())
    query = query.cast(FLOAT64)
    if metric == "l2":
        weights = (query - origin) * 2
        offset = squared_length(query - origin) * (error - 1)
    else:
        weights = query
        offset = (query * origin + (query * origin).op("Abs") * error).sum(1, keep=True)
    unit = query_step(weights)
    weights = weights / unit
    rounded = weights.op("Round")
    # The slack is what rounding the items, the query and the arithmetic can have cost, in the product's own units.
    slack = squared_length(weights).op("Sqrt") * (rounding_error + error * longest)
    slack += squared_length(weights - rounded).op("Sqrt") * longest
    # With two axes, the table would be copied into each instance's memory.
    product = integer_products(rounded, graph.constant(np.ascontiguousarray(levels.T)[None])) - product_excess(levels)
    upper_bounds = (product.cast(FLOAT32) + slack) * steps
    if metric == "l2":
        # Dividing the lengths by a small unit could overflow.
        upper_bounds = upper_bounds * unit - squared_lengths(centred) * (1 - error)
    return UpperBounds(upper_bounds.reshape(1, -1), offset + _TINY, None if metric == "l2" else unit)
