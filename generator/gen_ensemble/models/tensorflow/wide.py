"""Rewrites a wide encoding that feeds a dense layer as a sum of that layer's rows.

A one-hot or multi-hot vector with thousands of bins is nearly all zeros. After the rewrite it is never written out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.runtime.runners.tensorflow_runner import tf

# Up to this width, a dense row is as quick.
_NARROW = 1024
# Such a function takes a matrix, and emits some tensor's product with it without computing that tensor.
_Product = Callable[[Array], Any]


def fix_widths(definition: Any) -> None:
    """Give `bincount` a constant width where it clamps its width between two equal constants."""
    nodes = {node.name: node for node in definition.node}

    def constants(node: Any) -> list[Any]:
        found = [nodes[name] for name in node.input if name in nodes and nodes[name].op == "Const"]
        return [constant for constant in found if not constant.attr["value"].tensor.tensor_shape.dim]

    for node in definition.node:
        clamp = nodes.get(node.input[1]) if node.op == "DenseBincount" else None
        if clamp is None or clamp.op != "Minimum":
            continue
        lows = [
            low
            for name in clamp.input
            if name in nodes and nodes[name].op == "Maximum"
            for low in constants(nodes[name])
        ]
        for high in constants(clamp):
            if any(low.attr["value"] == high.attr["value"] for low in lows):
                node.input[1] = high.name


def sparsify(definition: Any) -> Any:
    """Return the graph with each product of a wide encoding and a constant matrix rewritten."""
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(definition, name="")
        replaced = {}
        for op in graph.get_operations():
            if op.type != "MatMul" or op.get_attr("transpose_a") or not (product := _product(op.inputs[0])):
                continue
            if (kernel := tf.get_static_value(op.inputs[1])) is not None:
                with tf.name_scope(f"{op.name}_sparse/"):
                    replaced[op.name] = product(kernel.T if op.get_attr("transpose_b") else kernel)
    definition = graph.as_graph_def(add_shapes=True)
    for node in definition.node:
        if node.name in replaced:
            node.op = "Identity"
            node.input[:] = [replaced[node.name].name]
            for name in set(node.attr) - {"T", "_output_shapes"}:
                del node.attr[name]
    return definition


def _product(tensor: Any) -> _Product | None:
    """Return the function that multiplies this tensor by a matrix, or None unless the tensor holds a wide encoding."""
    op = tensor.op
    if tensor.shape.rank is None or tensor.shape.rank < 2 or (tensor.shape[-1] or 0) <= _NARROW:
        return None
    if op.type == "Identity" or (op.type == "Cast" and tensor.dtype in (tf.float32, tf.float64)):
        return _product(op.inputs[0])
    if op.type == "OneHot":
        return _one_hot(op)
    if op.type in ("Reshape", "Squeeze", "Sum") and op.inputs[0].shape[-1:] == tensor.shape[-1:]:
        return _regrouped(op)
    if tensor.shape.rank != 2:
        return None
    if op.type == "ConcatV2":
        return _joined(op)
    if op.type in ("Mul", "AddV2"):
        return _scaled(op)
    if op.type == "DenseBincount":
        return _counted(op)
    if op.type == "SparseToDense" and tf.get_static_value(op.inputs[3]) == 0 and op.inputs[2].shape.rank == 1:
        return lambda kernel: _times(op.inputs[0], op.inputs[2], op.inputs[1], kernel)
    return None


def _times(indices: Any, values: Any, shape: Any, kernel: Array) -> Any:
    values = tf.cast(values, kernel.dtype)
    shape = tf.cast(shape, tf.int64)
    return tf.raw_ops.SparseTensorDenseMatMul(a_indices=indices, a_values=values, a_shape=shape, b=kernel)


def _counted(op: Any) -> _Product:
    def product(kernel: Array) -> Any:
        indices, values, shape = tf.raw_ops.DenseCountSparseOutput(
            values=op.inputs[0], weights=op.inputs[2], binary_output=op.get_attr("binary_output"), maxlength=len(kernel)
        )
        return _times(indices, values, shape, kernel)

    return product


def _one_hot(op: Any) -> _Product | None:
    if op.get_attr("axis") not in (-1, op.inputs[0].shape.rank) or [*map(tf.get_static_value, op.inputs[2:])] != [1, 0]:
        return None

    def product(kernel: Array) -> Any:
        index = tf.cast(op.inputs[0], tf.int64)
        index = tf.where((index >= 0) & (index < len(kernel)), index, len(kernel))
        return tf.gather(np.pad(kernel, [(0, 1), (0, 0)]), index)

    return product


def _regrouped(op: Any) -> _Product | None:
    """Move a reshape or a sum after the product. That is the same if it touches only the axes before the bins."""
    inner = _product(op.inputs[0])
    if inner is None:
        return None
    if op.type == "Sum":
        axes = tf.get_static_value(op.inputs[1])
        keep = op.get_attr("keep_dims")
        if axes is None or np.isin(axes, [-1, op.inputs[0].shape.rank - 1]).any():
            return None
        return lambda kernel: tf.reduce_sum(inner(kernel), axes, keep)
    if op.outputs[0].shape.rank != 2:
        return None
    return lambda kernel: tf.reshape(inner(kernel), [-1, kernel.shape[1]])


def _joined(op: Any) -> _Product | None:
    """Multiply each part of a concatenation by its own rows of the matrix."""
    *parts, axis = op.inputs
    widths = [part.shape[1] for part in parts]
    if tf.get_static_value(axis) not in (1, -1) or None in widths:
        return None
    products = [_product(part) for part in parts]
    if not any(products):
        return None

    def product(kernel: Array) -> Any:
        blocks = zip(parts, products, np.split(kernel, np.cumsum(widths)[:-1]), strict=True)
        return tf.add_n(
            [multiply(block) if multiply else tf.cast(part, block.dtype) @ block for part, multiply, block in blocks]
        )

    return product


def _scaled(op: Any) -> _Product | None:
    """Fold a constant factor or term for each bin, as from batch normalization or TF-IDF, into the product."""
    for tensor, other in (op.inputs, op.inputs[::-1]):
        constant = tf.get_static_value(other)
        width = op.outputs[0].shape[1]
        if constant is None or np.shape(constant) not in ((), (width,), (1, width)):
            continue
        if (inner := _product(tensor)) is None:
            return None
        row = np.broadcast_to(constant, (1, width))
        if op.type == "Mul":
            return lambda kernel: inner(kernel * row.T)
        return lambda kernel: inner(kernel) + (row.astype(np.float64) @ kernel).astype(kernel.dtype)
    return None
