"""HugeCTR's dense layers in NumPy. They share nothing with the ONNX conversion, so each checks the other."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from .base import Unloadable

if TYPE_CHECKING:
    from .base import Array

    Layer = dict[str, Any]
    Take = Callable[..., Array]


def _names(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _sigmoid(x: Array) -> Any:
    return 0.5 + 0.5 * np.tanh(x / 2)


def _softmax(x: Array) -> Any:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def _dense(x: Array, width: int, take: Take, activation: str = "None", bias: bool = True) -> Any:
    y = x @ take(x.shape[-1], width)
    stored = take(width)
    if bias:
        y = y + stored
    return y if activation == "None" else np.maximum(y, 0)


def _mlp(layer: Layer, take: Take, x: Array) -> Array:
    settings = layer["mlp_param"]
    for stage, width in enumerate(settings["num_outputs"]):
        activation = (
            settings["activations"][stage] if settings.get("activations") else settings.get("activation", "Relu")
        )
        bias = settings["biases"][stage] if settings.get("biases") else settings.get("use_bias", True)
        x = _dense(x, width, take, activation, bias)
    return x


def _reshape(layer: Layer, take: Take, x: Array) -> Array:
    if layer.get("selected"):
        return x[:, layer["selected"]].reshape(len(x), -1)
    steps = [layer["time_step"]] if layer.get("time_step") else []
    return x.reshape(-1, *steps, layer["leading_dim"])


def _fm_order2(layer: Layer, take: Take, x: Array) -> Any:
    fields = x.reshape(len(x), -1, layer["out_dim"])
    return 0.5 * (fields.sum(axis=1) ** 2 - (fields**2).sum(axis=1))


def _multi_cross(layer: Layer, take: Take, x: Array) -> Array:
    y = x
    width = x.shape[1]
    rank = layer["mc_param"].get("projection_dim")
    for _ in range(layer["mc_param"]["num_layers"]):
        if rank:
            y = x * (y @ take(width, rank) @ take(rank, width) + take(width)) + y
        else:
            y = x * (y @ take(width, 1)) + take(width) + y
    return y


def _interaction(layer: Layer, take: Take, x: Array, slots: Array) -> Array:
    z = np.concatenate([x[:, None], slots], axis=1)
    pairs = [np.einsum("nv,njv->nj", z[:, i], z[:, :i]) for i in range(1, z.shape[1])]
    return np.concatenate([x, *pairs, np.zeros_like(x[:, :1])], axis=1)


_LOSSES = {
    "BinaryCrossEntropyLoss": _sigmoid,
    "MultiCrossEntropyLoss": _sigmoid,
    "CrossEntropyLoss": _softmax,
}
_LAYERS: dict[str, Any] = {
    "InnerProduct": lambda layer, take, x: _dense(x, layer["fc_param"]["num_output"], take),
    "FusedInnerProduct": lambda layer, take, x, *_: _dense(
        x, layer["fc_param"]["num_output"], take, layer.get("activation", "Relu")
    ),
    "MLP": _mlp,
    "ReLU": lambda layer, take, x: np.maximum(x, 0),
    "Sigmoid": lambda layer, take, x: _sigmoid(x),
    "ELU": lambda layer, take, x: np.where(x < 0, layer["elu_param"]["alpha"] * np.expm1(np.minimum(x, 0)), x),
    "Dropout": lambda layer, take, x: x,
    "Softmax": lambda layer, take, x: _softmax(x),
    "Reshape": _reshape,
    "Slice": lambda layer, take, x: [x[..., start:end] for start, end in layer["ranges"]],
    "Concat": lambda layer, take, *xs: np.concatenate(xs, axis=layer.get("axis", 1)),
    "Add": lambda layer, take, *xs: functools.reduce(np.add, xs),
    "Sub": lambda layer, take, x, y: x - y,
    "ElementwiseMultiply": lambda layer, take, *xs: functools.reduce(np.multiply, xs),
    "ReduceSum": lambda layer, take, x: x.sum(axis=layer["axis"], keepdims=True),
    "ReduceMean": lambda layer, take, x: x.mean(axis=layer["axis"], keepdims=True),
    "Scale": lambda layer, take, x: np.repeat(x, int(layer["scale_param"]["factor"]), 1 - layer["scale_param"]["axis"]),
    "WeightMultiply": lambda layer, take, x: (x[:, :, None] * take(*layer["weight_dims"])).reshape(len(x), -1),
    "FmOrder2": _fm_order2,
    "MultiCross": _multi_cross,
    "Interaction": _interaction,
}


_ONLY_MIXED = {"FusedInnerProduct"}
_NEVER_MIXED = {"ReduceMean", "Scale", "Softmax", "Sub"}


def check_layers(layers: list[Layer], mixed_precision: bool) -> None:
    for layer in layers:
        kind = layer["type"]
        if kind not in _LAYERS and kind not in _LOSSES:
            raise Unloadable(f"the hugectr backend does not serve {kind} layers as they were trained")
        if kind in (_NEVER_MIXED if mixed_precision else _ONLY_MIXED):
            raise Unloadable(f"there is no {kind} layer {'with' if mixed_precision else 'without'} mixed precision")


def forward(layers: list[Layer], tensors: dict[str, Array], weights: Array) -> Array:
    used = 0

    def take(*shape: int) -> Array:
        nonlocal used
        start = used
        used = used + int(np.prod(shape))
        return weights[start:used].reshape(shape)

    outputs = []
    for layer in layers:
        kind = layer["type"]
        bottoms = [tensors.get(name) for name in _names(layer["bottom"])]
        if bottoms[0] is None:  # it works on labels
            continue
        if kind in _LOSSES:
            outputs.append(_LOSSES[kind](bottoms[0]))
        else:
            result = _LAYERS[kind](layer, take, *bottoms)
            tensors.update(zip(_names(layer["top"]), result if isinstance(result, list) else [result]))
    # A graph for inference has no loss, and answers with its last tensor.
    return np.concatenate(outputs or [result], axis=1).astype(np.float32)
