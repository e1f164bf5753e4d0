"""What a TorchScript `forward` reads. Its signature leaves out a dict's keys, and all types and shapes."""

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

TENSOR, TEXTS, DICT = "Tensor", "List[str]", "Dict[str, Tensor]"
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
    name: str
    type: str
    used: bool
    has_default: bool
    # For a dict: the keys that are read, each with whether it may be absent.
    keys: dict[str, bool] = field(default_factory=dict)

    @property
    def is_tensor(self) -> bool:
        """A string tensor reaches TorchScript as a list."""
        return self.type in (TENSOR, "Optional[Tensor]", TEXTS) and self.used

    @property
    def blank(self) -> str | None:
        """TorchScript for a value of its type, to pass where it is never read."""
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
        for use in value.uses() if parameter.type == DICT else ():
            kind, operands = use.user.kind(), list(use.user.inputs())
            if kind in ("aten::__getitem__", "aten::__contains__", "aten::get") and isinstance(
                key := operands[1].toIValue(), str
            ):
                parameter.keys[key] = parameter.keys.get(key, False) or kind != "aten::__getitem__"
        parameters.append(parameter)
    return parameters


def traced_arguments(path: Path, parameters: list[Parameter]) -> tuple[dict[str, Argument], int | None]:
    """A trace of plain tensors remembers its example's types and sizes. Also returns the example's number of rows."""
    example_rows = None
    found = {one.name: Argument(STRING, (-1,)) for one in parameters if one.type == TEXTS}
    with zipfile.ZipFile(path) as archive:
        has_example = any(name.endswith("/traced_inputs.pkl") for name in archive.namelist())
    if has_example and all(one.type == TENSOR for one in parameters):
        values = list(torch.jit.load(path, "cpu", _restore_shapes=True).graph.inputs())[1:]
        for parameter, value in zip(parameters, values, strict=True):
            if value.type().sizes():
                example_rows = example_rows or value.type().sizes()[0]
                found[parameter.name] = Argument(
                    numpy_type(value.type().dtype()), (-1, *value.type().sizes()[1:]), traced=True
                )
    return found, example_rows


def described_arguments(path: Path, metadata: bytes) -> dict[str, Argument]:
    """From `feature_info` in the extra file `metadata.json`, if there is one."""
    if b"feature_info" not in metadata:
        return {}
    try:
        features = [one for one in json.loads(metadata)["feature_info"] if one["data_type"].lower() == "tensor"]
        properties = {one["name"]: one["tensor_properties"] for one in features}
        return {
            name: Argument(numpy_type(one["dtype"]), tuple(map(int, one["shape"])), bypasses=True)
            for name, one in properties.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        remedy = "Each feature needs a name, a data_type, and tensor_properties with a shape and a dtype."
        raise Error(f"cannot read feature_info in its metadata.json: {error!r}", remedy, where=path) from error
