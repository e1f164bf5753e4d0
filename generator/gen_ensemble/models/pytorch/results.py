"""Finds and names the tensors in a model's result, however it nests dicts, lists and tuples."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Leaf:
    """One tensor of a result. `path` has the keys and indices that lead to it."""

    path: tuple[str | int, ...]
    # The served model reshapes the tensor to this, if it is set.
    shape: list[int] | None = None

    def source(self, variable: str, texts: list[str]) -> str:
        """Return TorchScript that picks the tensor out of `variable`. Keys are added to `texts`, the wrapper's list."""
        for part in self.path:
            if isinstance(part, str):
                variable += f"[self.texts[{len(texts)}]]"
                texts.append(part)
            else:
                variable += f"[{int(part)}]"
        return f"{variable}.reshape({self.shape})" if self.shape else variable


def _walk(value: Any, path: tuple[str | int, ...], names: tuple[str | int, ...]) -> Iterator[tuple[str, Leaf, Any]]:
    if isinstance(value, torch.Tensor) or (isinstance(value, list) and value and isinstance(value[0], str)):
        # Triton's own convention names what the model does not.
        label = names if names and isinstance(names[0], str) else ("OUTPUT", *(names or (0,)))
        yield "__".join(map(str, label)), Leaf(path), value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _walk(item, (*path, key), (*names, key))
    elif isinstance(value, list | tuple):
        # A named tuple's items are called by their fields.
        labels = getattr(value, "_fields", range(len(value)))
        for index, item in enumerate(value):
            yield from _walk(item, (*path, index), (*names, labels[index]))


def leaves(result: Any) -> dict[str, tuple[Leaf, Any]]:
    """Return each tensor of a result with its `Leaf`, by the name that it gets as an output."""
    return {name: (leaf, value) for name, leaf, value in _walk(result, (), ())}
