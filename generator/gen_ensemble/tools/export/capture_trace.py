"""Makes a PyTorch trace fail, instead of answering wrongly, where the live model would have taken another path.

A trace keeps whatever Python read from a tensor as a constant, as in `if lengths.max() > 50`. No sample can show that
every request takes the same branch. So the trace is made to compare each such tensor with what was read from it.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gen_ensemble.models.lookups import OFF_THE_TRACE

_READERS = ("__bool__", "__int__", "__index__", "__float__", "__array__", "item", "tolist", "numpy")
_PREDICATES = ("equal", "allclose", "is_nonzero", "__contains__")


class PythonReads(TorchFunctionMode):  # type: ignore[misc]  # PyTorch is not type-checked
    """Notes each tensor whose values Python reads. While a trace is made, sizes are tensors too."""

    def __init__(self) -> None:
        super().__init__()
        # Each is true as long as the tensor holds what was read.
        self.conditions: list[torch.Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name not in (*_READERS, *_PREDICATES) or _is_called_by_a_layer():
            return result
        if name in ("__bool__", "is_nonzero"):
            self._expect(args[0].bool().all(), result)
        elif name in _READERS:
            self.conditions.append((args[0] == torch.tensor(args[0].tolist(), dtype=args[0].dtype)).all())
        else:
            self._expect(_as_tensor(name, args, kwargs or {}), result)
        return result

    def _expect(self, condition: torch.Tensor, value: bool) -> None:
        self.conditions.append(condition if value else ~condition)

    def guarded(self, outputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the outputs through a lookup that is out of range unless every condition holds."""
        if not self.conditions:
            return outputs
        broken = (~torch.stack(self.conditions)).long().sum().clamp(max=1).reshape(1) * OFF_THE_TRACE
        return {name: values.unsqueeze(0).index_select(0, broken).squeeze(0) for name, values in outputs.items()}


def _is_called_by_a_layer() -> bool:
    """PyTorch's own layers are made to be traced. They read values to validate them, as a GRU does a packed batch's."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in (__name__, "torch._tensor", "torch.overrides"):
        frame = frame.f_back
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("torch.nn.")


def _as_tensor(predicate: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Compute with tensors what PyTorch answers with a Python bool."""
    if predicate == "allclose":
        return torch.isclose(*args, **kwargs).all()
    matches = args[0] == args[1]
    return matches.all() if predicate == "equal" else matches.any()
