"""HugeCTR's dense layers as ONNX. Each takes its block from the dense file, in graph order."""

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
    """A tensor and its shape past the first axis, which is not always the batch."""

    value: Value
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.shape[-1]

    def but(self, value: Value, width: int | None = None) -> Blob:
        return Blob(value, (*self.shape[:-1], width or self.width))

    def reshape(self, *shape: int) -> Blob:
        return Blob(self.value.reshape(-1, *shape), shape)


@dataclass
class Weights:
    values: Array
    statistics: Iterator[dict[str, Any]]
    used: int = 0

    def take(self, *shape: int) -> Array:
        """The next block. Past the end it is zeros, so that the full size needed can still be reported."""
        start, self.used = self.used, self.used + math.prod(shape)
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


def _affine(x: Blob, width: int, weights: Weights, bias: bool = True, relu: bool = False) -> Blob:
    y, b = x.value.op("MatMul", weights.take(x.width, width)), weights.take(width)
    y = y + b if bias else y
    return x.but(y.op("Relu") if relu else y, width)


@_layer("InnerProduct", "FusedInnerProduct")
def _inner_product(layer: Layer, x: list[Blob], weights: Weights) -> Blob:
    relu = layer["type"] == "FusedInnerProduct" and layer.get("activation") != "None"
    return _affine(x[0], layer["fc_param"]["num_output"], weights, relu=relu)


@_layer("MLP")
def _mlp(layer: Layer, x: list[Blob], weights: Weights) -> Blob:
    settings, y = layer["mlp_param"], x[0]
    widths = settings["num_outputs"]
    activations = settings.get("activations") or [settings.get("activation", "Relu")] * len(widths)
    biases = settings.get("biases") or [settings.get("use_bias", True)] * len(widths)
    for width, activation, bias in zip(widths, activations, biases, strict=True):
        y = _affine(y, width, weights, bias, {"Relu": True, "None": False}[activation])
    return y


@_layer("ReLU", "Sigmoid", "Softmax", "Dropout", *LOSSES)
def _activation(layer: Layer, x: list[Blob], weights: Weights) -> Blob:
    if layer["type"] == "Softmax" and len(x) > 1:
        raise ValueError("a masked Softmax is not supported")
    kinds = {"ReLU": "Relu", "Dropout": "Identity", "Softmax": "Softmax", "CrossEntropyLoss": "Softmax"}
    return x[0].but(x[0].value.op(kinds.get(layer["type"], "Sigmoid")))


@_layer("ELU")
def _elu(layer: Layer, x: list[Blob], weights: Weights) -> Blob:
    return x[0].but(x[0].value.op("Elu", alpha=float(layer["elu_param"]["alpha"])))


@_layer("BatchNorm")
def _batch_norm(layer: Layer, x: list[Blob], weights: Weights) -> Blob:
    gamma, beta, trained = weights.take(x[0].width), weights.take(x[0].width), next(weights.statistics, {})
    mean, variance = (np.array(trained.get(name, []), np.float64) for name in ("mean", "var"))
    if mean.shape != gamma.shape or variance.shape != gamma.shape:
        raise ValueError(f"the .ntp.json file holds no statistics of width {x[0].width} for it")
    return x[0].but((x[0].value - mean) * (gamma / np.sqrt(variance + layer["bn_param"]["eps"])) + beta)


@_layer("Reshape")
def _reshape(layer: Layer, x: list[Blob], weights: Weights) -> Blob:
    if layer.get("selected"):
        return x[0].but(x[0].value.take(layer["selected"], axis=1)).reshape(len(layer["selected"]) * x[0].width)
    steps, width = layer.get("time_step"), layer["leading_dim"]
    return x[0].reshape(steps, width) if steps else x[0].reshape(width)


@_layer("Slice")
def _slice(layer: Layer, x: list[Blob], weights: Weights) -> list[Blob]:
    if not all(0 <= start < end <= x[0].width for start, end in layer["ranges"]):
        raise ValueError(f"its ranges do not fit a width of {x[0].width}")
    return [
        x[0] if end - start == x[0].width else x[0].but(x[0].value.slice(start, end, axis=-1), end - start)
        for start, end in layer["ranges"]
    ]


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    if not 0 < axis <= len(shape):
        raise ValueError(f"axis {axis} would mix rows or does not exist")
    return (*shape[: axis - 1], size, *shape[axis:])


@_layer("Concat")
def _concat(layer: Layer, x: list[Blob], weights: Weights) -> Blob:
    axis = layer.get("axis", 1)
    shape = _resized(x[0].shape, axis, sum(blob.shape[axis - 1] for blob in x))
    return Blob(x[0].value.append(*(blob.value for blob in x[1:]), axis=axis), shape)


@_layer("Add", "Sub", "ElementwiseMultiply")
def _elementwise(layer: Layer, x: list[Blob], weights: Weights) -> Blob:
    if len({blob.shape for blob in x}) > 1:
        raise ValueError("its inputs differ in shape")
    y = x[0].value
    for other in x[1:]:
        y = y.op(layer["type"].replace("ElementwiseMultiply", "Mul"), other.value)
    return x[0].but(y)


@_layer("ReduceSum", "ReduceMean")
def _reduce(layer: Layer, x: list[Blob], weights: Weights) -> Blob:
    return Blob(x[0].value.op(layer["type"], [layer["axis"]]), _resized(x[0].shape, layer["axis"], 1))


@_layer("Scale")
def _scale(layer: Layer, x: list[Blob], weights: Weights) -> Blob:
    """Despite its name, it repeats: each column in place on axis 0, and each row on axis 1."""
    times, columns = int(layer["scale_param"]["factor"]), np.arange(x[0].width)
    if layer["scale_param"]["axis"] == 0:
        return x[0].but(x[0].value.take(np.repeat(columns, times), axis=1), x[0].width * times)
    return x[0].but(x[0].value.take(np.tile(columns, times), axis=1)).reshape(x[0].width)


@_layer("WeightMultiply")
def _weight_multiply(layer: Layer, x: list[Blob], weights: Weights) -> Blob:
    rows, width = layer["weight_dims"]
    return x[0].but(x[0].value.unsqueeze(2) * weights.take(rows, width)).reshape(rows * width)


@_layer("FmOrder2")
def _fm_order2(layer: Layer, x: list[Blob], weights: Weights) -> Blob:
    width = layer["out_dim"]
    fields = x[0].value.reshape(-1, x[0].width // width, width)
    total = fields.sum(1)
    return Blob((total * total - (fields * fields).sum(1)) * 0.5, (width,))


@_layer("MultiCross")
def _multi_cross(layer: Layer, x: list[Blob], weights: Weights) -> Blob:
    first, width, rank = x[0].value, x[0].width, layer["mc_param"].get("projection_dim", 0)
    y = first
    for _ in range(layer["mc_param"]["num_layers"]):
        if rank:
            projected = y.op("MatMul", weights.take(width, rank)).op("MatMul", weights.take(rank, width))
            y = first * (projected + weights.take(width)) + y
        else:
            y = first * y.op("MatMul", weights.take(width, 1)) + weights.take(width) + y
    return x[0].but(y)


@_layer("Interaction")
def _interaction(layer: Layer, x: list[Blob], weights: Weights) -> Blob:
    stacked, count = x[0].value.unsqueeze(1).append(x[1].value, axis=1), x[1].shape[0] + 1
    products = stacked.op("MatMul", stacked.op("Transpose", perm=[0, 2, 1])).reshape(-1, count * count)
    rows, columns = np.tril_indices(count, -1)
    joined = x[0].value.append(products.take(rows * count + columns, axis=1), axis=1)
    # HugeCTR adds one zero column, for alignment.
    return Blob(joined.op("Pad", [0, 0, 0, 1], np.zeros((), FLOAT32)), (x[0].width + len(rows) + 1,))
