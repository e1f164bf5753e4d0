"""Mends attention at positions that may attend to nothing, as in an empty list or left padding under a causal mask.

Training gives those positions zeros. PyTorch's fused inference kernel and its ONNX exporter give NaN.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gen_ensemble.models.signature import Tensors
from gen_ensemble.models.worker import Failed


def _has_nan(outputs: Tensors) -> bool:
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in outputs.values())


def unfuse_if_nan(module: Any, outputs: Tensors, run: Callable[[], Tensors]) -> Tensors | None:
    """Take a script's encoder layers off the fused kernel if that mends its answers, and return the mended answers."""
    # A layer reads this only to choose the kernel.
    flag = "activation_relu_or_gelu"
    layers = [(part, getattr(part, flag)) for part in module.modules() if getattr(part, flag, 0)]
    if not layers or not _has_nan(outputs):
        return None
    for layer, _ in layers:
        setattr(layer, flag, 0)
    with contextlib.suppress(Failed):
        if not _has_nan(mended := run()):
            return mended
    for layer, value in layers:
        setattr(layer, flag, value)
    return None


def exported_attention(op: Any) -> dict[Any, Callable[..., Any]]:
    """Return the exporter's translation of attention for a `torch.export` program. `op` is an onnxscript opset."""
    from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention as usual

    def translate(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        attended = usual(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        # The exporter itself minds a boolean mask.
        if attn_mask is None or not attn_mask.dtype.is_floating_point():
            return attended
        blocked, zero = (op.CastLike(op.Constant(value_float=number), query) for number in (-math.inf, 0.0))
        sees = op.Greater(op.ReduceMax(attn_mask, op.Constant(value_ints=[-1])), blocked)
        return op.Where(sees, attended, zero)

    return {torch.ops.aten.scaled_dot_product_attention.default: translate}
