"""Lowers TensorFlow's operations on sparse tensors, and its reductions over segments."""

from __future__ import annotations

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT64
from gen_ensemble.models.tensorflow import indexing as ix
from gen_ensemble.models.tensorflow.site import Declined, TensorFlowOp, lowers


@lowers("SparseReshape")
def sparse_reshape(op: TensorFlowOp) -> list[Value]:
    indices, shape, wanted = op.inputs
    old_sizes = ix.sizes_of(shape, op.length(1))
    rank = op.length(2)
    known = ix.product(ix.sizes_of(wanted.at_least(1), rank))
    wanted = wanted.replace(wanted < 0, ix.product(old_sizes).op("Div", known))
    flat = ix.ravel(ix.columns_of(indices, len(old_sizes)), old_sizes)
    return [ix.stacked(ix.unravel(flat, ix.sizes_of(wanted, rank))), wanted]


@lowers("SparseFillEmptyRows")
def fill_empty_rows(op: TensorFlowOp) -> list[Value]:
    indices, values, shape, default = op.inputs
    count = shape.take([0])
    empty = ix.tally(indices.take(0, axis=1), count).equals(0)
    added = count.arange().compress(empty)
    indices = indices.append(added.unsqueeze(1) * shape.size().arange().equals(0).cast(INT64))
    order = ix.ascending([indices.take(0, axis=1)])
    moved = ix.ascending([order]).slice(0, values.size())
    return [indices.take(order), values.append(ix.filled(added.size(), default)).take(order), empty, moved]


def _reordered(indices: Value, values: Value, rank: int) -> list[Value]:
    order = ix.ascending(ix.columns_of(indices, rank))
    return [indices.take(order), values.take(order)]


@lowers("SparseReorder")
def sparse_reorder(op: TensorFlowOp) -> list[Value]:
    return _reordered(op.inputs[0], op.inputs[1], op.length(2))


@lowers("SparseConcat")
def sparse_concat(op: TensorFlowOp) -> list[Value]:
    count = len(op.inputs) // 3
    rank = op.length(-1)
    indices, values, shapes = (op.inputs[start : start + count] for start in (0, count, 2 * count))
    along = np.eye(rank, dtype=INT64)[op.attributes["concat_dim"]]
    total = shapes[0]
    shifted = []
    for part_indices, shape in zip(indices[1:], shapes[1:], strict=True):
        shifted.append(part_indices + total * along)
        total = total + shape * along
    return [*_reordered(indices[0].append(*shifted), values[0].append(*values[1:]), rank), total]


@lowers("SparseToDense")
def sparse_to_dense(op: TensorFlowOp) -> list[Value]:
    if op.rank(0) != 2:
        raise Declined
    indices, shape, values, default = op.inputs
    indices = indices.cast(INT64)
    shape = shape.cast(INT64)
    sizes = ix.sizes_of(shape, op.length(1))
    flat = ix.ravel(ix.columns_of(indices, len(sizes)), sizes)
    dense = ix.filled(ix.product(sizes), default).op("ScatterElements", flat, ix.filled(flat.size(), values))
    return [ix.reshaped(dense, shape)]


@lowers("SparseTensorDenseMatMul")
def sparse_product(op: TensorFlowOp) -> list[Value]:
    indices, values, shape, matrix = op.inputs
    rows, columns = (1, 0) if op.attributes.get("adjoint_a") else (0, 1)
    if op.attributes.get("adjoint_b"):
        matrix = matrix.op("Transpose")
    terms = matrix.take(indices.take(columns, axis=1)) * values.unsqueeze(1)
    zeros = ix.filled(shape.take([rows]).append(matrix.size(1)), 0, matrix.dtype)
    return [ix.scatter_rows(zeros, indices.take(rows, axis=1), terms)]


_REDUCTIONS = {"Sum": "add", "Mean": "add", "SqrtN": "add", "Prod": "mul", "Max": "max", "Min": "min"}


@lowers(
    *(f"Segment{reduction}" for reduction in ("Sum", "Mean", "Prod", "Max", "Min")),
    *(f"UnsortedSegment{reduction}" for reduction in ("Sum", "Prod", "Max", "Min")),
    *(f"SparseSegment{reduction}{end}" for reduction in ("Sum", "Mean", "SqrtN") for end in ("", "WithNumSegments")),
)
def segment(op: TensorFlowOp) -> list[Value]:
    family, _, reduction = op.kind.removesuffix("WithNumSegments").partition("Segment")
    data, *rest = op.inputs
    if family == "Sparse":
        data = data.take(rest.pop(0))
    axes = op.rank(1) if family == "Unsorted" else 1
    ids = rest[0].cast(INT64).reshape(-1)
    count = rest[1].cast(INT64).reshape(1) if rest[1:] else ix.largest(ids, -1) + 1
    # A negative id drops its row, so one more segment takes those.
    ids = ids.at_least(-1) + 1
    matrix = data.op("Flatten", axis=axes)
    limits = np.finfo(data.dtype) if data.dtype.kind == "f" else np.iinfo(data.dtype)
    neutral = {"Prod": 1, "Max": limits.min, "Min": limits.max}.get(reduction, 0)
    start = ix.filled((count + 1).append(matrix.size(1)), np.array(neutral), data.dtype)
    result = ix.scatter_rows(start, ids, matrix, _REDUCTIONS[reduction])
    members = ix.tally(ids, count + 1).unsqueeze(1)
    if reduction in ("Mean", "SqrtN"):
        divisor = members.at_least(1).cast(data.dtype)
        result = result.op("Div", divisor if reduction == "Mean" else divisor.op("Sqrt"))
    elif reduction in ("Max", "Min") and not family:
        result = result.replace(members.equals(0), 0)
    return [ix.reshaped(result.slice(1), count.append(ix.shape_of(data).slice(axes)))]


@lowers("SparseDenseCwiseMul")
def sparse_scale(op: TensorFlowOp) -> list[Value]:
    indices, values, _, dense = op.inputs
    rank = op.rank(3)
    if not rank:
        return [values * dense]
    sizes = ix.sizes_of(ix.shape_of(dense), rank)
    # An axis of size 1 is broadcast.
    columns = [indices.take(axis - rank, axis=1).at_most(size - 1) for axis, size in enumerate(sizes)]
    return [values * dense.reshape(-1).take(ix.ravel(columns, sizes))]
