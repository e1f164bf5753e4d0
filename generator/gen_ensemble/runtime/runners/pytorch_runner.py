"""Stands in for the `pytorch` (libtorch) backend, and refuses what that would."""

from __future__ import annotations

import re
import warnings
from typing import TYPE_CHECKING, Any, Mapping

import numpy as np
import torch

from .base import ModelLocation, Runner, Unloadable

if TYPE_CHECKING:
    from .base import Array, Tensors

_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "object")


def to_torch(array: Array) -> Any:
    # Copied, because a model may write to its inputs.
    return array.tolist() if array.dtype == object else torch.from_numpy(array.copy())


def from_torch(value: Any) -> Array:
    return np.array(value, object) if isinstance(value, list) else value.detach().numpy()


def _positions(names: list[str]) -> list[int]:
    """Takes the positions from `name__INDEX` if every name has that form, and else from the config's order."""
    matches = [re.fullmatch(r"(?:(?!__).)*__(\d+)", name) for name in names]
    return [int(match[1]) for match in matches if match] if all(matches) else list(range(len(names)))


class TorchRunner(Runner):
    repeats_strings = True

    def __init__(self, config: Mapping[str, Any], location: ModelLocation) -> None:
        super().__init__(config)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                # Given a name, PyTorch opens it from both Python and C++, which in Triton spell accents differently.
                with (location.folder / (config.get("default_model_filename") or "model.pt")).open("rb") as file:
                    self._module = torch.jit.load(file, "cpu")
            arguments = self._module.forward.schema.arguments[1:]
        except (OSError, RuntimeError, ValueError, AttributeError) as error:
            raise Unloadable(f"it is not TorchScript with a `forward`: {error}") from error
        for name, tensor in (*self.inputs.items(), *self.outputs.items()):
            if tensor.dtype.name not in _TYPES or (tensor.dtype == object and len(tensor.shape) != 1):
                raise Unloadable(f"libtorch cannot carry {name}, which is {tensor.dtype} {list(tensor.shape)}")
        types = [argument.type.annotation_str for argument in arguments]
        names = list(self.inputs)
        self._takes_dict = types == ["Dict[str, Tensor]"]
        if self._takes_dict and any(tensor.dtype == object for tensor in self.inputs.values()):
            raise Unloadable("strings cannot go in a dict of tensors")
        if not self._takes_dict:
            if len(types) != len(names) or not all(kind == "Tensor" or kind.startswith("List[") for kind in types):
                raise Unloadable(f"the config has {len(names)} inputs, but `forward` takes {types}")
            own = [argument.name for argument in arguments]
            names = own if set(own) == set(names) else [name for _, name in sorted(zip(_positions(names), names))]
        self._order = names
        self._output_positions = dict(zip(self.outputs, _positions(list(self.outputs))))
        self._optimize = self.parameters.get("DISABLE_OPTIMIZED_EXECUTION", "false").lower() != "true"
        if threads := self.threads("INTRA_OP_THREAD_COUNT", location):
            torch.set_num_threads(threads)

    def run(self, inputs: Tensors) -> Tensors:
        given = {name: to_torch(inputs[name]) for name in self._order}
        with torch.inference_mode(), torch.jit.optimized_execution(self._optimize):
            result = self._module(given) if self._takes_dict else self._module(*given.values())
        parts = result if isinstance(result, tuple) else (result,)
        for part in parts:
            texts = isinstance(part, list) and all(isinstance(item, str) for item in part)
            if not texts and not (isinstance(part, torch.Tensor) and part.ndim):
                raise TypeError(
                    "libtorch takes back only tensors with an axis, lists of strings, or a flat tuple of those"
                )
        outputs = {name: from_torch(parts[index]) for name, index in self._output_positions.items()}
        for name, array in outputs.items():
            if array.dtype != self.outputs[name].dtype:
                raise TypeError(f"{name} is {array.dtype}, but the config says {self.outputs[name].dtype}")
        return outputs


load = TorchRunner
