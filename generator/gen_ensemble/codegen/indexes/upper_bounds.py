"""Quick scans of some vectors. Each gives, for every item, a number that its similarity cannot exceed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.indexes.index import Metric
from gen_ensemble.codegen.indexes.quantizing import excess, middle, products, quantized, query_step, squares
from gen_ensemble.codegen.indexes.rescoring import similarities, squared_length
from gen_ensemble.data.columns import FLOAT32, FLOAT64, Array

# More than underflow can take from a sum of products.
_TINY = 1e-35


@dataclass(frozen=True)
class Ceilings:
    # `[queries, items]` float32. They are in the ceilings' order, and the few that matter are converted.
    values: Value
    # Each is `[queries, 1]` float64.
    offset: Value
    unit: Value | None = None

    def of(self, values: Value) -> Value:
        values = values.cast(FLOAT64)
        return ((values * self.unit if self.unit else values) + self.offset).cast(FLOAT32)


def _rounding(width: int) -> float:
    """The error of a float32 dot product and a few steps around it, as a share of the product of the lengths."""
    return (width + 16) * 2.0**-24


class Floats:
    """The vectors themselves, each with one more coordinate that turns a dot product into a ceiling."""

    def __init__(self, graph: Graph, values: Array, metric: Metric) -> None:
        self._metric, self._width, self._error = metric, values.shape[1], _rounding(values.shape[1])
        self._origin = _exact_origin(values) if metric == "l2" else np.zeros(self._width, np.float32)
        table = np.empty((len(values), self._width + 1), np.float32)
        lengths = squares(np.subtract(values, self._origin, out=table[:, :-1]))
        table[:, -1] = lengths * (1.5 * self._error - 0.5) if metric == "l2" else np.sqrt(lengths) * self._error
        self._table = graph.constant(table)

    def _moved(self, queries: Value) -> Value:
        return queries.cast(FLOAT64) - self._origin if self._origin.any() else queries.cast(FLOAT64)

    def ceilings(self, queries: Value) -> Ceilings:
        queries = self._moved(queries)
        lengths, columns = squared_length(queries), queries.op("Transpose", perm=[1, 0])
        # The Transpose comes first. Fused into the product, it would lose the quick kernel for one query.
        if self._metric == "l2":
            weights, offset = columns.op("Pad", [0, 0, 1, 0], 1.0) * 2, lengths * (2 * self._error - 1) + _TINY
        else:
            weights, offset = columns.append(lengths.op("Sqrt").reshape(1, -1)), lengths * 0 + _TINY
        # As the right operand, the table would be copied into each instance's memory.
        product = self._table.op("MatMul", weights.cast(FLOAT32))
        return Ceilings(product.op("Transpose", perm=[1, 0]), offset)

    def similarities(self, queries: Value, places: Value) -> Value:
        return similarities(self._metric, self._moved(queries), self._table.take(places).slice(0, self._width, 2))


def _exact_origin(values: Array) -> Array:
    """The middle, in the coordinates from which it can be subtracted without rounding, as where all are large."""
    origin = middle(values)
    exact = np.ones(len(origin), bool)
    for part in np.array_split(values, len(values) // 4096 + 1):
        moved = part - origin
        exact &= ((moved + origin == part) & (part - moved == origin)).all(0)
    return origin * exact


def byte_ceilings(values: Array, metric: Metric, query: Value) -> Ceilings:
    """Looser, from a copy in 8 bits. One query waits for memory, and this reads a quarter as much."""
    graph, origin, error = query.graph, middle(values), _rounding(values.shape[1])
    moved = values - origin
    levels, steps, lost = quantized(moved, even=True)
    longest = np.sqrt(squares(levels).max())
    query = query.cast(FLOAT64)
    if metric == "l2":
        weights, offset = (query - origin) * 2, squared_length(query - origin) * (error - 1)
    else:
        weights, offset = query, (query * origin + (query * origin).op("Abs") * error).sum(1, keep=True)
    unit = query_step(weights)
    weights = weights / unit
    rounded = weights.op("Round")
    # In steps of both: what rounding the items, the query and the arithmetic can each have cost.
    slack = squared_length(weights).op("Sqrt") * (lost + error * longest)
    slack += squared_length(weights - rounded).op("Sqrt") * longest
    # With two axes, the table would be copied into each instance's memory.
    product = products(rounded, graph.constant(np.ascontiguousarray(levels.T)[None])) - excess(levels)
    ceilings = (product.cast(FLOAT32) + slack) * steps
    if metric == "l2":
        # Dividing the lengths by a small unit could overflow.
        ceilings = ceilings * unit - squares(moved) * (1 - error)
    return Ceilings(ceilings.reshape(1, -1), offset + _TINY, None if metric == "l2" else unit)
