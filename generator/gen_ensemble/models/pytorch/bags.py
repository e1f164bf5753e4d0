"""Converts `EmbeddingBag` to ONNX.

PyTorch's own exporters loop over the bags, and mishandle empty bags or `padding_idx`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from onnx import TensorProto
from torch.onnx import symbolic_helper

_SUM, _MEAN, _MAX = range(3)
_END = 2**62


def _pooled(
    op: Callable[..., Any],
    table: Any,
    ids: Any,
    offsets: Any,
    mode: int,
    weights: Any,
    has_end: bool,
    padding: int | None,
) -> Any:
    """Emit the sum, mean or maximum of each bag's vectors.

    `op` adds a node, in either exporter's way. The ids are flat, and a negative `padding` means that there is none.
    """

    def ints(*values: int) -> Any:
        return op("Constant", value_ints=list(values))

    def full(value: float, shape: Any) -> Any:
        return op("Expand", op("CastLike", op("Constant", value_float=value), table), shape)

    ids, offsets = (op("Cast", integers, to=TensorProto.INT64) for integers in (ids, offsets))
    total = op("Shape", ids)
    bounds = offsets if has_end else op("Concat", offsets, total, axis=0)
    ends = op("Slice", bounds, ints(1), ints(_END))
    bag_count = op("Shape", ends)
    # An id's bag is the number of bags that end at or before it. One spare bag takes the ids that count for none.
    marks = op("Expand", ints(0), op("Add", total, ints(1)))
    marks = op("ScatterElements", marks, ends, op("Expand", ints(1), bag_count), reduction="add")
    owners = op("Slice", op("CumSum", marks, op("Constant", value_int=0)), ints(0), total)
    if padding is not None and padding >= 0:
        owners = op("Where", op("Equal", ids, ints(padding)), bag_count, owners)
    owners = op("Unsqueeze", owners, ints(1))

    def reduced(values: Any, reduction: str, start: float) -> Any:
        # ScatterND is not used, since its threads race on repeated indices.
        cells = full(start, op("Concat", op("Add", bag_count, ints(1)), op("Shape", values, start=1), axis=0))
        cells = op("ScatterElements", cells, op("Expand", owners, op("Shape", values)), values, reduction=reduction)
        return op("Slice", cells, ints(0), bag_count)

    vectors = op("Gather", table, ids)
    if weights is not None:
        vectors = op("Mul", vectors, op("Unsqueeze", weights, ints(1)))
    if mode == _SUM:
        return reduced(vectors, "add", 0.0)
    counts = reduced(full(1.0, op("Shape", owners)), "add", 0.0)
    if mode == _MEAN:
        return op("Div", reduced(vectors, "add", 0.0), op("Max", counts, full(1.0, ints(1))))
    zero = full(0.0, ints(1))
    return op("Where", op("Greater", counts, zero), reduced(vectors, "max", -math.inf), zero)


@contextlib.contextmanager
def script_bags(opset: int) -> Iterator[None]:
    """Make the TorchScript exporter use our translation while this context lasts."""

    def translate(graph: Any, table: Any, ids: Any, offsets: Any, *settings: Any) -> tuple[Any, ...]:
        def op(kind: str, *inputs: Any, **attributes: Any) -> Any:
            if kind == "Constant":
                return graph.op(kind, value_t=torch.tensor(*attributes.values()))
            typed = {f"{key}_{'s' if isinstance(value, str) else 'i'}": value for key, value in attributes.items()}
            return graph.op(kind, *inputs, **typed)

        given: list[Any] = [None if setting.node().mustBeNone() else setting for setting in settings]
        _, mode, _, weights, has_end, padding = given
        mode, has_end, padding = (
            setting and symbolic_helper._parse_arg(setting, "i") for setting in (mode, has_end, padding)
        )
        return _pooled(op, table, ids, offsets, mode, weights, has_end, padding), None, None, None

    torch.onnx.register_custom_op_symbolic("aten::embedding_bag", translate, opset)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::embedding_bag", opset)


def exported_bags(opset: Any) -> dict[Any, Callable[..., Any]]:
    """Return the exporter's translations for a `torch.export` program. `opset` is one of onnxscript's."""

    def op(kind: str, *inputs: Any, **attributes: Any) -> Any:
        return getattr(opset, kind)(*inputs, **attributes)

    def translate(
        weight: Any,
        indices: Any,
        offsets: Any,
        scale_grad_by_freq: bool = False,
        mode: int = _SUM,
        sparse: bool = False,
        per_sample_weights: Any = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> tuple[Any, ...]:
        pooled = _pooled(op, weight, indices, offsets, mode, per_sample_weights, include_last_offset, padding_idx)
        # The other three results serve only the gradient.
        return pooled, *(op("Shape", offsets) for _ in range(3))

    aten = torch.ops.aten
    overloads = (
        aten.embedding_bag.default,
        aten.embedding_bag.padding_idx,
        aten._embedding_bag.default,
        aten._embedding_bag_forward_only.default,
    )
    return dict.fromkeys(overloads, translate)
