"""Emits the index arithmetic that the lowerings share.

All of it holds for empty tensors. A count has the shape `[1]`. TensorFlow calls a ragged list's offsets its splits.
"""

from __future__ import annotations

from collections.abc import Sequence

from gen_ensemble.codegen.graph import Operand, Value
from gen_ensemble.data.columns import INT64, DType


def shape_of(value: Value) -> Value:
    return value.op("Shape", dtype=INT64)


def reshaped(value: Value, shape: Value) -> Value:
    return value.op("Reshape", shape, allowzero=1)


def filled(shape: Value, value: Operand, dtype: DType = INT64) -> Value:
    return (value if isinstance(value, Value) else shape.graph.constant(value, dtype)).op("Expand", shape)


def sizes_of(shape: Value, rank: int) -> list[Value]:
    return [shape.take([axis]) for axis in range(rank)]


def columns_of(indices: Value, rank: int) -> list[Value]:
    return [indices.take(axis, axis=1) for axis in range(rank)]


def stacked(columns: Sequence[Value]) -> Value:
    first, *others = (column.unsqueeze(1) for column in columns)
    return first.append(*others, axis=1)


def product(factors: Sequence[Value]) -> Value:
    return factors[0] * product(factors[1:]) if factors[1:] else factors[0]


def largest(values: Value, floor: int) -> Value:
    """Return a vector's maximum, or `floor` if that is larger.

    It scatters, since some runtimes miscompute ReduceMax.
    """
    start = values.graph.constant([floor], values.dtype)
    return start.op("ScatterElements", filled(values.size(), 0), values, reduction="max")


def tally(index: Value, count: Value, weights: Value | None = None) -> Value:
    """Return `count` sums, each of the weights that `index` sends to it. The default weight is 1."""
    weights = weights or filled(index.size(), 1)
    return filled(count, 0, weights.dtype).op("ScatterElements", index, weights, reduction="add")


def splits_of(lengths: Value) -> Value:
    return lengths.like([0]).append(lengths).op("CumSum", 0)


def lengths_of(splits: Value) -> Value:
    return splits.slice(1) - splits.slice(0, -1)


def owners(splits: Value) -> Value:
    """Return the row that each element belongs to."""
    total = splits.slice(-1)
    return tally(splits.slice(1), total + 1).op("CumSum", 0).slice(0, total)


def ravel(columns: Sequence[Value], sizes: Sequence[Value]) -> Value:
    """Turn coordinates into flat indices, as `numpy.ravel_multi_index` does."""
    flat = columns[0]
    for column, size in zip(columns[1:], sizes[1:], strict=True):
        flat = flat * size + column
    return flat


def unravel(flat: Value, sizes: Sequence[Value]) -> list[Value]:
    """Turn flat indices into coordinates, as `numpy.unravel_index` does."""
    columns = []
    for size in reversed(sizes[1:]):
        quotient = flat.op("Div", size.at_least(1))
        columns.append(flat - quotient * size)
        flat = quotient
    return [flat, *reversed(columns)]


def ascending(columns: Sequence[Value]) -> Value:
    """Return the stable order that sorts by these keys, of which the first is the most significant."""
    order = columns[0].size().arange()
    for column in reversed(columns):
        ranked = column.graph.ops("TopK", column.take(order), order.size(), dtypes=[None, INT64], largest=0)
        order = order.take(ranked[1])
    return order


def distinct(values: Value) -> list[Value]:
    """Return the sorted distinct values, where each first occurs, and which of them each value is."""
    return values.graph.ops("Unique", values, dtypes=[None, INT64, INT64])


def scatter_rows(start: Value, rows: Value, matrix: Value, reduction: str = "add") -> Value:
    """Reduce each row of `matrix` into its row of `start`.

    ScatterND is not used: its threads race on a repeated row.
    """
    index = rows.unsqueeze(1).op("Expand", shape_of(matrix))
    return start.op("ScatterElements", index, matrix, reduction=reduction)
