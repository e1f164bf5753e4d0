"""Lowers the operations that tf2onnx converts wrongly for negative or huge integers, or for empty tensors."""

from __future__ import annotations

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT64
from gen_ensemble.models.tensorflow import indexing as ix
from gen_ensemble.models.tensorflow.site import Declined, TensorFlowOp, lowers


@lowers("Maximum", "Minimum")
def extreme(op: TensorFlowOp) -> list[Value]:
    first, second = op.integers(0, 1)
    return [first.at_least(second) if op.kind == "Maximum" else first.at_most(second)]


@lowers("ClipByValue")
def clip(op: TensorFlowOp) -> list[Value]:
    values, low, high = op.integers(0, 1, 2)
    return [values.at_most(high).at_least(low)]


@lowers("Sign")
def sign(op: TensorFlowOp) -> list[Value]:
    return [op.integers(0)[0].at_most(1).at_least(-1)]


@lowers("Max", "Min")
def reduce_extreme(op: TensorFlowOp) -> list[Value]:
    """Reduce by scattering, since some runtimes miscompute ReduceMax and ReduceMin."""
    (values,) = op.integers(0)
    stated_axes = op.constant(1)
    rank = op.rank(0)
    if stated_axes is None or not rank:
        raise Declined
    axes = sorted({int(axis) % rank for axis in stated_axes.flat})
    kept = [axis for axis in range(rank) if axis not in axes]
    matrix = values.cast(INT64).op("Transpose", perm=axes + kept).op("Flatten", axis=len(axes))
    neutral = np.iinfo(values.dtype).min if op.kind == "Max" else np.iinfo(values.dtype).max
    start = ix.filled(matrix.like([1]).append(matrix.size(1)), neutral)
    result = ix.scatter_rows(start, ix.filled(matrix.size(), 0), matrix, op.kind.lower())
    result = ix.reshaped(result, ix.shape_of(values).take(np.array(kept, INT64)))
    return [result.op("Unsqueeze", axes) if axes and op.attributes.get("keep_dims") else result]


@lowers("FloorMod", "FloorDiv")
def floor_division(op: TensorFlowOp) -> list[Value]:
    number, divisor = op.integers(0, 1)
    # Dividing by 0, or the lowest integer by -1, kills the process.
    safe = divisor.replace(divisor.equals(0) | divisor.equals(-1), 1)
    safe = safe.unless(divisor.equals(0), f"{op.layer} divides by zero")
    if op.kind == "FloorMod":
        return [number.op("Mod", safe)]
    quotient = number.op("Div", safe)
    rounded_up = ~(quotient * safe).equals(number) & (number < 0).op("Xor", safe < 0)
    return [(quotient - rounded_up).replace(divisor.equals(-1), number * -1)]


def _fail_if_negative(index: Value) -> Value:
    """Move a negative id far past the table's end, so that it fails as in TensorFlow.

    ONNX would count it from the end.
    """
    return index.replace(index < 0, np.iinfo(index.dtype).max)


@lowers("GatherV2")
def gather(op: TensorFlowOp) -> list[Value]:
    axis = op.constant(2)
    batch_dims = op.attributes.get("batch_dims") or 0
    if axis is None or op.constant(1) is not None:
        raise Declined
    (index,) = op.integers(1)
    if not batch_dims:
        return [op.inputs[0].take(_fail_if_negative(index.wide), axis=int(axis))]
    if batch_dims < 0:
        batch_dims += op.rank(1)
    if int(axis) % op.rank(0) != batch_dims:
        raise Declined
    return [op.inputs[0].op("GatherND", _fail_if_negative(index.cast(INT64)).unsqueeze(-1), batch_dims=batch_dims)]


@lowers("GatherNd")
def gather_cells(op: TensorFlowOp) -> list[Value]:
    if op.constant(1) is not None:
        raise Declined
    return [op.inputs[0].op("GatherND", _fail_if_negative(op.inputs[1].cast(INT64)))]


@lowers("Reshape")
def reshape(op: TensorFlowOp) -> list[Value]:
    """Work out the new shape here, since ONNX reads a size of 0 as the input's, or else cannot work out a -1."""
    if op.constant(1) is not None:
        raise Declined
    values = op.inputs[0]
    wanted = op.inputs[1].cast(INT64).reshape(-1)
    input_shape = ix.shape_of(values)
    input_shape = input_shape.replace(input_shape.equals(0) & (wanted.equals(0).cast(INT64).sum(0) > 0), 1)
    element_count, known_count = (sizes.append([1]).op("ReduceProd") for sizes in (input_shape, wanted.at_least(1)))
    return [ix.reshaped(values, wanted.replace(wanted < 0, element_count.op("Div", known_count)))]
