"""Compiles a `forward` around a TorchScript model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor  # noqa: F401  (TorchScript resolves the source's names in this module)


def wrap(model: Any, source: str, texts: list[str]) -> Any:
    """The source finds the model as `self.model`, and the user's names in `self.texts`, so none becomes code."""
    # A class of its own each time, since TorchScript compiles each class only once.
    holder = type("Wrapper", (torch.nn.Module,), {})()
    holder.model, holder.texts = model, [*texts, ""]
    wrapper = torch.jit.script(holder.eval())
    wrapper.define(source)
    return wrapper
