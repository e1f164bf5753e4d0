"""Operations that tf2onnx converts, but wrongly for negative or huge integers or for empty tensors."""

from __future__ import annotations

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT64
from gen_ensemble.models.tensorflow import indexing as ix
from gen_ensemble.models.tensorflow.site import Declined, Site, lowers


@lowers("Maximum", "Minimum")
def extreme(op: Site) -> list[Value]:
    first, second = op.integers(0, 1)
    return [first.at_least(second) if op.kind == "Maximum" else first.at_most(second)]


@lowers("ClipByValue")
def clip(op: Site) -> list[Value]:
    values, low, high = op.integers(0, 1, 2)
    return [values.at_most(high).at_least(low)]


@lowers("Sign")
def sign(op: Site) -> list[Value]:
    return [op.integers(0)[0].at_most(1).at_least(-1)]


@lowers("Max", "Min")
def reduce_extreme(op: Site) -> list[Value]:
    (values,), given, rank = op.integers(0), op.constant(1), op.rank(0)
    if given is None or not rank:
        raise Declined
    axes = sorted({int(axis) % rank for axis in given.flat})
    kept = [axis for axis in range(rank) if axis not in axes]
    matrix = values.cast(INT64).op("Transpose", perm=axes + kept).op("Flatten", axis=len(axes))
    neutral = np.iinfo(values.dtype).min if op.kind == "Max" else np.iinfo(values.dtype).max
    start = ix.filled(matrix.like([1]).append(matrix.size(1)), neutral)
    result = ix.scatter_rows(start, ix.filled(matrix.size(), 0), matrix, op.kind.lower())
    result = ix.reshaped(result, ix.shape_of(values).take(np.array(kept, INT64)))
    return [result.op("Unsqueeze", axes) if axes and op.attributes.get("keep_dims") else result]


@lowers("FloorMod", "FloorDiv")
def floor_division(op: Site) -> list[Value]:
    number, divisor = op.integers(0, 1)
    # Dividing by 0, or the lowest integer by -1, kills the process.
    safe = divisor.replace(divisor.equals(0) | divisor.equals(-1), 1)
    safe = safe.unless(divisor.equals(0), f"{op.layer} divides by zero")
    if op.kind == "FloorMod":
        return [number.op("Mod", safe)]
    quotient = number.op("Div", safe)
    rounded_up = ~(quotient * safe).equals(number) & (number < 0).op("Xor", safe < 0)
    return [(quotient - rounded_up).replace(divisor.equals(-1), number * -1)]


def _strict(index: Value) -> Value:
    """ONNX would read a negative id from the table's end. Moved far past it, it fails as in TensorFlow."""
    return index.replace(index < 0, np.iinfo(index.dtype).max)


@lowers("GatherV2")
def gather(op: Site) -> list[Value]:
    axis, batch_dims = op.constant(2), op.attributes.get("batch_dims") or 0
    if axis is None or op.constant(1) is not None:
        raise Declined
    (index,) = op.integers(1)
    if not batch_dims:
        return [op.inputs[0].take(_strict(index.wide), axis=int(axis))]
    if batch_dims < 0:
        batch_dims += op.rank(1)
    if int(axis) % op.rank(0) != batch_dims:
        raise Declined
    return [op.inputs[0].op("GatherND", _strict(index.cast(INT64)).unsqueeze(-1), batch_dims=batch_dims)]


@lowers("GatherNd")
def gather_cells(op: Site) -> list[Value]:
    if op.constant(1) is not None:
        raise Declined
    return [op.inputs[0].op("GatherND", _strict(op.inputs[1].cast(INT64)))]


@lowers("Reshape")
def reshape(op: Site) -> list[Value]:
    """To ONNX a size of 0 means the input's, and leaves no way to work out a -1."""
    if op.constant(1) is not None:
        raise Declined
    values, wanted = op.inputs[0], op.inputs[1].cast(INT64).reshape(-1)
    given = ix.shape_of(values)
    given = given.replace(given.equals(0) & (wanted.equals(0).cast(INT64).sum(0) > 0), 1)
    whole, known = (one.append([1]).op("ReduceProd") for one in (given, wanted.at_least(1)))
    return [ix.reshaped(values, wanted.replace(wanted < 0, whole.op("Div", known)))]
