"""Compiles a `forward` around a TorchScript model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor  # noqa: F401  (TorchScript resolves the source's names in this module)


def wrap(model: Any, source: str, texts: list[str]) -> Any:
    """Return a module that holds the model, and whose `forward` is compiled from `source`.

    The source finds the model as `self.model`. It finds the user's names in `self.texts`, so that none becomes code.
    """
    # Each wrapper needs a class of its own, since TorchScript compiles each class only once.
    holder = type("Wrapper", (torch.nn.Module,), {})()
    holder.model = model
    holder.texts = [*texts, ""]
    wrapper = torch.jit.script(holder.eval())
    wrapper.define(source)
    return wrapper
