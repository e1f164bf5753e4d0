"""What the runners share."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping, Protocol, Sequence

import numpy as np

if TYPE_CHECKING:
    Array = np.ndarray[Any, Any]
    Tensors = dict[str, Array]


# This parameter marks a model's single thread as a default for servers. Outside one, the model has the cores to itself.
DEFAULT_THREADS = "gen_ensemble_default_threads"


class Unloadable(Exception):
    """The native backend would refuse to load this model."""


class BadRequest(Exception):
    """The request is at fault."""


class Unavailable(Exception):
    """A service that the step needs has failed. Neither the request nor the model is at fault."""


@dataclass(frozen=True)
class ModelLocation:
    folder: Path  # the version folder
    # Where absolute paths say that the repository is, if it is really elsewhere.
    root: str | None = None
    # Replacements for constants of an ONNX model. Servers give none.
    constants: Tensors | None = None
    # Whether it runs in Triton, where requests queue for it.
    served: bool = False

    @property
    def repository(self) -> Path:
        return self.folder.parent.parent

    def local(self, path: str) -> Path:
        path = os.fsdecode(path.encode())  # see `utf8`
        if self.root is None:
            return Path(path)
        if not path.startswith(self.root + "/"):
            raise Unloadable(f"{path} is outside the repository's root, {self.root}")
        return self.repository / path[len(self.root) + 1 :]


@dataclass(frozen=True)
class ConfiguredTensor:
    """A configured tensor as the model sees it: with its batch axis, and reshaped."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def utf8(path: Path) -> str:
    """Returns a path for a framework's C++. Triton's Python takes file names for ASCII, and escapes the rest."""
    return os.fsencode(path.resolve()).decode()


def numpy_type(data_type: str) -> np.dtype[Any]:
    name = data_type[len("TYPE_") :].lower()
    return np.dtype({"string": "object"}.get(name, name.replace("fp", "float")))


def declared(config: Mapping[str, Any], side: str, reshaped: bool = True) -> dict[str, ConfiguredTensor]:
    batch = [-1] if int(config.get("max_batch_size", 0)) else []
    tensors = {}
    for tensor in config.get(side, []):
        dims = tensor["reshape"].get("shape", []) if reshaped and "reshape" in tensor else tensor["dims"]
        tensors[tensor["name"]] = ConfiguredTensor(numpy_type(tensor["data_type"]), (*batch, *map(int, dims)))
    return tensors


def fits(shape: Sequence[int], pattern: Sequence[int]) -> bool:
    return len(shape) == len(pattern) and all(want in (-1, size) for size, want in zip(shape, pattern))


class LiveTensors(Protocol):
    """The names of the tensors by which one live table is read."""

    inputs: list[str]
    outputs: list[str]


class Runner:
    # Whether the native backend joins the requests of a dynamic batch into one call.
    concatenates = True
    # Whether it gives each of those requests its strings from the start of an output, rather than its own.
    repeats_strings = False
    # The tables that it reads from a feature store.
    live_tables: Sequence[LiveTensors] = ()

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.inputs = declared(config, "input")
        self.outputs = declared(config, "output")
        self.batches = int(config.get("max_batch_size", 0)) > 0
        self.parameters = {name: value.get("string_value", "") for name, value in config.get("parameters", {}).items()}

    def threads(self, parameter: str, location: ModelLocation) -> int:
        """Returns the threads for one request, or 0 to leave that to the framework."""
        is_alone = not location.served and DEFAULT_THREADS in self.parameters
        return 0 if is_alone else int(self.parameters.get(parameter, 0))

    def run(self, inputs: Tensors) -> Tensors:
        raise NotImplementedError

    def check_signature(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        """Applies the rules of the ONNX and TensorFlow backends. Each tensor is (dtype, shape or None if unknown)."""
        if set(inputs) != set(self.inputs):
            raise Unloadable(f"the config lists the inputs {sorted(self.inputs)}, but the model takes {sorted(inputs)}")
        for configured, actual in ((self.inputs, inputs), (self.outputs, outputs)):
            for name, tensor in configured.items():
                if name not in actual:
                    raise Unloadable(f"the model has no output {name}; it has {sorted(actual)}")
                dtype, shape = actual[name]
                if dtype != tensor.dtype:
                    raise Unloadable(f"{name} is {tensor.dtype} in the config, but {dtype} in the model")
                if shape is None or (not shape and tensor.shape == (1,)):
                    continue
                # An input may narrow a size that varies. An output must say exactly what the model does.
                if not (fits(tensor.shape, shape) if configured is self.inputs else tensor.shape == tuple(shape)):
                    raise Unloadable(f"{name} is {list(tensor.shape)} in the config, but {list(shape)} in the model")
