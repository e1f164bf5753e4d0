"""Lowers TensorFlow's ragged operations. tf2onnx's own conversions of these fail when every list is empty."""

from __future__ import annotations

from collections.abc import Sequence

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT64
from gen_ensemble.models.tensorflow import indexing as ix
from gen_ensemble.models.tensorflow.site import Declined, TensorFlowOp, lowers


def _coordinates(nested: Sequence[Value], values: Value, rank: int) -> tuple[list[Value], list[Value]]:
    """Return, for each axis of a ragged tensor, every element's position along it, and the size that holds them all."""
    sizes = ix.sizes_of(ix.shape_of(values), rank)
    position, *columns = ix.unravel(ix.product(sizes).arange(), sizes)
    sizes = sizes[1:]
    for nested_splits in reversed(nested):
        splits = nested_splits.cast(INT64)
        row = ix.owners(splits).take(position)
        columns = [position - splits.take(row), *columns]
        position = row
        sizes = [ix.largest(ix.lengths_of(splits), 0), *sizes]
    return [position, *columns], [nested[0].size() - 1, *sizes]


@lowers("RaggedTensorToSparse")
def to_sparse(op: TensorFlowOp) -> list[Value]:
    *nested, values = op.inputs
    columns, sizes = _coordinates(nested, values, op.rank(-1))
    return [ix.stacked(columns), values.reshape(-1), sizes[0].append(*sizes[1:])]


@lowers("RaggedTensorToTensor")
def to_dense(op: TensorFlowOp) -> list[Value]:
    wanted, values, default, *partitions = op.inputs
    nested = []
    for kind, partition in zip(op.attributes["row_partition_types"], partitions, strict=True):
        if kind == b"FIRST_DIM_SIZE":
            count = partition.cast(INT64).reshape(1)
        elif kind == b"VALUE_ROWIDS":
            nested.append(ix.splits_of(ix.tally(partition.cast(INT64), count)))
            count = partition.size()
        else:
            nested.append(partition)
            count = partition.cast(INT64).slice(-1)
    columns, sizes = _coordinates(nested, values, op.rank(1))
    shape = sizes[0].append(*sizes[1:]).replace(wanted >= 0, wanted)
    sizes = ix.sizes_of(shape, len(sizes))
    kept = columns[0] < shape.take([0])
    for column, size in zip(columns[1:], sizes[1:], strict=True):
        kept &= column < size
    flat_indices = ix.ravel(columns, sizes).compress(kept)
    elements = values.reshape(-1).compress(kept)
    return [ix.reshaped(ix.filled(shape, default).reshape(-1).op("ScatterElements", flat_indices, elements), shape)]


def _ranges(starts: Value, lengths: Value, steps: Value | None = None) -> tuple[Value, Value]:
    """Return the splits and the values of a ragged tensor whose rows are these ranges."""
    splits = ix.splits_of(lengths)
    rows = ix.owners(splits)
    positions = rows.size().arange() - splits.take(rows)
    return splits, starts.take(rows) + (positions * steps.take(rows) if steps else positions)


@lowers("RaggedRange")
def ranges(op: TensorFlowOp) -> list[Value]:
    starts, limits, steps = (operand.cast(INT64).reshape(-1) for operand in op.integers(0, 1, 2))
    direction = steps.at_most(1).at_least(-1)
    stride = (steps * direction).at_least(1)
    lengths = (((limits - starts) * direction).at_least(0) + stride - 1).op("Div", stride)
    return list(_ranges(ix.filled(lengths.size(), starts), lengths, ix.filled(lengths.size(), steps)))


@lowers("RaggedGather")
def gather(op: TensorFlowOp) -> list[Value]:
    *nested, values, indices = op.inputs
    if not op.rank(-1):
        raise Declined
    sizes = ix.sizes_of(ix.shape_of(indices), op.rank(-1))
    results = [(ix.product(sizes[:axis]) + 1).arange() * sizes[axis] for axis in range(1, len(sizes))]
    chosen = indices.cast(INT64).reshape(-1).unless(indices < 0, f"{op.layer} has no row with a negative number")
    for nested_splits in nested:
        splits = nested_splits.cast(INT64)
        chosen_splits, chosen = _ranges(splits.take(chosen), ix.lengths_of(splits).take(chosen))
        results.append(chosen_splits)
    return [*results, values.take(chosen)]
