"""Emits HugeCTR's dense layers as ONNX. Each takes its weights from the dense file, in the graph's order.

To support another layer, write a function for it here and register it with `@_layer`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT32, Array
from gen_ensemble.models.hugectr.network import Layer


@dataclass(frozen=True)
class Blob:
    """A tensor with its shape after the first axis. That axis is not always the batch."""

    value: Value
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.shape[-1]

    def with_value(self, value: Value, width: int | None = None) -> Blob:
        """Return a blob of the same shape, or of another `width`, that holds `value`."""
        return Blob(value, (*self.shape[:-1], width or self.width))

    def reshape(self, *shape: int) -> Blob:
        return Blob(self.value.reshape(-1, *shape), shape)


@dataclass
class Weights:
    """Reads the dense file from start to end, and counts the floats that have been `used`."""

    values: Array
    statistics: Iterator[dict[str, Any]]
    used: int = 0

    def take(self, *shape: int) -> Array:
        """Return the next block. Past the end it is zeros, so that the full size needed can still be reported."""
        start = self.used
        self.used += math.prod(shape)
        if self.used > len(self.values):
            return np.broadcast_to(np.float32(0), shape)
        return self.values[start : self.used].reshape(shape)


Convert = Callable[[Layer, list[Blob], Weights], Blob | list[Blob]]
LAYERS: dict[str, Convert] = {}
LOSSES = ("BinaryCrossEntropyLoss", "MultiCrossEntropyLoss", "CrossEntropyLoss")


def _layer(*kinds: str) -> Callable[[Convert], Convert]:
    def register(convert: Convert) -> Convert:
        LAYERS.update(dict.fromkeys(kinds, convert))
        return convert

    return register


def _affine(blob: Blob, width: int, weights: Weights, bias: bool = True, relu: bool = False) -> Blob:
    result = blob.value.op("MatMul", weights.take(blob.width, width))
    # The file holds a bias even for a layer that does not use it.
    bias_values = weights.take(width)
    if bias:
        result = result + bias_values
    return blob.with_value(result.op("Relu") if relu else result, width)


@_layer("InnerProduct", "FusedInnerProduct")
def _inner_product(layer: Layer, inputs: list[Blob], weights: Weights) -> Blob:
    relu = layer["type"] == "FusedInnerProduct" and layer.get("activation") != "None"
    return _affine(inputs[0], layer["fc_param"]["num_output"], weights, relu=relu)


@_layer("MLP")
def _mlp(layer: Layer, inputs: list[Blob], weights: Weights) -> Blob:
    settings = layer["mlp_param"]
    result = inputs[0]
    widths = settings["num_outputs"]
    activations = settings.get("activations") or [settings.get("activation", "Relu")] * len(widths)
    biases = settings.get("biases") or [settings.get("use_bias", True)] * len(widths)
    for width, activation, bias in zip(widths, activations, biases, strict=True):
        result = _affine(result, width, weights, bias, {"Relu": True, "None": False}[activation])
    return result


@_layer("ReLU", "Sigmoid", "Softmax", "Dropout", *LOSSES)
def _activation(layer: Layer, inputs: list[Blob], weights: Weights) -> Blob:
    if layer["type"] == "Softmax" and len(inputs) > 1:
        raise ValueError("a masked Softmax is not supported")
    kinds = {"ReLU": "Relu", "Dropout": "Identity", "Softmax": "Softmax", "CrossEntropyLoss": "Softmax"}
    return inputs[0].with_value(inputs[0].value.op(kinds.get(layer["type"], "Sigmoid")))


@_layer("ELU")
def _elu(layer: Layer, inputs: list[Blob], weights: Weights) -> Blob:
    return inputs[0].with_value(inputs[0].value.op("Elu", alpha=float(layer["elu_param"]["alpha"])))


@_layer("BatchNorm")
def _batch_norm(layer: Layer, inputs: list[Blob], weights: Weights) -> Blob:
    gamma = weights.take(inputs[0].width)
    beta = weights.take(inputs[0].width)
    trained = next(weights.statistics, {})
    mean, variance = (np.array(trained.get(name, []), np.float64) for name in ("mean", "var"))
    if mean.shape != gamma.shape or variance.shape != gamma.shape:
        raise ValueError(f"the .ntp.json file holds no statistics of width {inputs[0].width} for it")
    return inputs[0].with_value(
        (inputs[0].value - mean) * (gamma / np.sqrt(variance + layer["bn_param"]["eps"])) + beta
    )


@_layer("Reshape")
def _reshape(layer: Layer, inputs: list[Blob], weights: Weights) -> Blob:
    if layer.get("selected"):
        return (
            inputs[0]
            .with_value(inputs[0].value.take(layer["selected"], axis=1))
            .reshape(len(layer["selected"]) * inputs[0].width)
        )
    steps = layer.get("time_step")
    width = layer["leading_dim"]
    return inputs[0].reshape(steps, width) if steps else inputs[0].reshape(width)


@_layer("Slice")
def _slice(layer: Layer, inputs: list[Blob], weights: Weights) -> list[Blob]:
    if not all(0 <= start < end <= inputs[0].width for start, end in layer["ranges"]):
        raise ValueError(f"its ranges do not fit a width of {inputs[0].width}")
    return [
        inputs[0]
        if end - start == inputs[0].width
        else inputs[0].with_value(inputs[0].value.slice(start, end, axis=-1), end - start)
        for start, end in layer["ranges"]
    ]


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    if not 0 < axis <= len(shape):
        raise ValueError(f"axis {axis} would mix rows or does not exist")
    return (*shape[: axis - 1], size, *shape[axis:])


@_layer("Concat")
def _concat(layer: Layer, inputs: list[Blob], weights: Weights) -> Blob:
    axis = layer.get("axis", 1)
    shape = _resized(inputs[0].shape, axis, sum(blob.shape[axis - 1] for blob in inputs))
    return Blob(inputs[0].value.append(*(blob.value for blob in inputs[1:]), axis=axis), shape)


@_layer("Add", "Sub", "ElementwiseMultiply")
def _elementwise(layer: Layer, inputs: list[Blob], weights: Weights) -> Blob:
    if len({blob.shape for blob in inputs}) > 1:
        raise ValueError("its inputs differ in shape")
    result = inputs[0].value
    for other in inputs[1:]:
        result = result.op(layer["type"].replace("ElementwiseMultiply", "Mul"), other.value)
    return inputs[0].with_value(result)


@_layer("ReduceSum", "ReduceMean")
def _reduce(layer: Layer, inputs: list[Blob], weights: Weights) -> Blob:
    return Blob(inputs[0].value.op(layer["type"], [layer["axis"]]), _resized(inputs[0].shape, layer["axis"], 1))


@_layer("Scale")
def _scale(layer: Layer, inputs: list[Blob], weights: Weights) -> Blob:
    """Repeat each column in place on axis 0, or each row on axis 1. Despite its name, the layer scales nothing."""
    times = int(layer["scale_param"]["factor"])
    columns = np.arange(inputs[0].width)
    if layer["scale_param"]["axis"] == 0:
        return inputs[0].with_value(inputs[0].value.take(np.repeat(columns, times), axis=1), inputs[0].width * times)
    return inputs[0].with_value(inputs[0].value.take(np.tile(columns, times), axis=1)).reshape(inputs[0].width)


@_layer("WeightMultiply")
def _weight_multiply(layer: Layer, inputs: list[Blob], weights: Weights) -> Blob:
    rows, width = layer["weight_dims"]
    return inputs[0].with_value(inputs[0].value.unsqueeze(2) * weights.take(rows, width)).reshape(rows * width)


@_layer("FmOrder2")
def _fm_order2(layer: Layer, inputs: list[Blob], weights: Weights) -> Blob:
    """Compute a factorization machine's second-order term."""
    width = layer["out_dim"]
    fields = inputs[0].value.reshape(-1, inputs[0].width // width, width)
    total = fields.sum(1)
    return Blob((total * total - (fields * fields).sum(1)) * 0.5, (width,))


@_layer("MultiCross")
def _multi_cross(layer: Layer, inputs: list[Blob], weights: Weights) -> Blob:
    """Compute the cross layers of DCN, or those of DCN v2 if there is a `projection_dim`."""
    first = inputs[0].value
    width = inputs[0].width
    rank = layer["mc_param"].get("projection_dim", 0)
    result = first
    for _ in range(layer["mc_param"]["num_layers"]):
        if rank:
            projected = result.op("MatMul", weights.take(width, rank)).op("MatMul", weights.take(rank, width))
            result = first * (projected + weights.take(width)) + result
        else:
            result = first * result.op("MatMul", weights.take(width, 1)) + weights.take(width) + result
    return inputs[0].with_value(result)


@_layer("Interaction")
def _interaction(layer: Layer, inputs: list[Blob], weights: Weights) -> Blob:
    """Compute DLRM's interaction: the dense vector, followed by the dot product of every pair of vectors."""
    stacked = inputs[0].value.unsqueeze(1).append(inputs[1].value, axis=1)
    count = inputs[1].shape[0] + 1
    products = stacked.op("MatMul", stacked.op("Transpose", perm=[0, 2, 1])).reshape(-1, count * count)
    rows, columns = np.tril_indices(count, -1)
    joined = inputs[0].value.append(products.take(rows * count + columns, axis=1), axis=1)
    # HugeCTR adds one zero column, for alignment.
    return Blob(joined.op("Pad", [0, 0, 0, 1], np.zeros((), FLOAT32)), (inputs[0].width + len(rows) + 1,))
