"""Finds out which inputs a TorchScript `forward` reads.

Its signature leaves out a dict's keys, and all types and shapes. Those come from its graph, from the example that it
was traced with, or from its metadata.
"""

from __future__ import annotations

import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gen_ensemble.data.columns import STRING, DType
from gen_ensemble.errors import Error
from gen_ensemble.models.signature import Argument

TENSOR = "Tensor"
TEXTS = "List[str]"
DICT = "Dict[str, Tensor]"
_ALIASES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
}
_BLANKS = {"int": "0", "float": "0.0", "bool": "False", "str": "''"}


@dataclass
class Parameter:
    """One parameter of `forward`. `type` is its TorchScript annotation."""

    name: str
    type: str
    used: bool
    has_default: bool
    # For a dict, this has the keys that are read, each with whether it may be absent.
    keys: dict[str, bool] = field(default_factory=dict)

    @property
    def is_tensor(self) -> bool:
        """Return whether one tensor of a request feeds it. A string tensor reaches TorchScript as a list."""
        return self.type in (TENSOR, "Optional[Tensor]", TEXTS) and self.used

    @property
    def blank(self) -> str | None:
        """Return TorchScript source for a value of its type, to pass if it is never read."""
        empty = {"Dict": "{}", "List": "[]", "Optional": "None"}.get(self.type.partition("[")[0])
        if empty:
            return f"torch.jit.annotate({self.type}, {empty})"
        return "torch.zeros(0)" if self.type == TENSOR else _BLANKS.get(self.type)


def numpy_type(dtype: object) -> DType:
    name = str(dtype).lower().removeprefix("torch.")
    return np.dtype(_ALIASES.get(name, name))


def read_twice(name: str, path: Path) -> Error:
    remedy = "Wrap the model in one whose inputs all have different names."
    return Error(f"`forward` reads {name} from two arguments, which would get the same column", remedy, where=path)


def read_parameters(module: Any) -> list[Parameter]:
    graph = module.inlined_graph
    parameters = []
    for declared, value in zip(module.forward.schema.arguments[1:], list(graph.inputs())[1:], strict=True):
        parameter = Parameter(
            declared.name, declared.type.annotation_str, bool(value.uses()), declared.has_default_value()
        )
        if parameter.type == DICT:
            parameter.keys = _keys_read(value)
        parameters.append(parameter)
    return parameters


def _keys_read(dictionary: Any) -> dict[str, bool]:
    """Return the constant keys that a graph looks up in a dict, each with whether the model tolerates its absence."""
    keys: dict[str, bool] = {}
    for use in dictionary.uses():
        kind = use.user.kind()
        if kind not in ("aten::__getitem__", "aten::__contains__", "aten::get"):
            continue
        key = list(use.user.inputs())[1].toIValue()
        if isinstance(key, str):
            keys[key] = keys.get(key, False) or kind != "aten::__getitem__"
    return keys


def traced_arguments(path: Path, parameters: list[Parameter]) -> tuple[dict[str, Argument], int | None]:
    """Return the types and sizes that a trace of plain tensors remembers, and its example's number of rows."""
    example_rows = None
    arguments = {parameter.name: Argument(STRING, (-1,)) for parameter in parameters if parameter.type == TEXTS}
    with zipfile.ZipFile(path) as archive:
        has_example = any(name.endswith("/traced_inputs.pkl") for name in archive.namelist())
    if has_example and all(parameter.type == TENSOR for parameter in parameters):
        values = list(torch.jit.load(path, "cpu", _restore_shapes=True).graph.inputs())[1:]
        for parameter, value in zip(parameters, values, strict=True):
            if value.type().sizes():
                example_rows = example_rows or value.type().sizes()[0]
                arguments[parameter.name] = Argument(
                    numpy_type(value.type().dtype()), (-1, *value.type().sizes()[1:]), traced=True
                )
    return arguments, example_rows


def described_arguments(path: Path, metadata: bytes) -> dict[str, Argument]:
    """Return the inputs that `feature_info` describes in the archive's extra file `metadata.json`, if it has one."""
    if b"feature_info" not in metadata:
        return {}
    try:
        features = [
            feature for feature in json.loads(metadata)["feature_info"] if feature["data_type"].lower() == "tensor"
        ]
        properties = {feature["name"]: feature["tensor_properties"] for feature in features}
        return {
            name: Argument(numpy_type(tensor["dtype"]), tuple(map(int, tensor["shape"])), bypasses=True)
            for name, tensor in properties.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        remedy = "Each feature needs a name, a data_type, and tensor_properties with a shape and a dtype."
        raise Error(f"cannot read feature_info in its metadata.json: {error!r}", remedy, where=path) from error
