"""Runs the real NVTabular, and with it the workflow's pickle."""

from __future__ import annotations

import importlib
import json
import sys
import warnings
from typing import TYPE_CHECKING, Any, Mapping

import numpy as np

from .base import BadRequest, ModelLocation, Runner, Unloadable, utf8

if TYPE_CHECKING:
    from .base import Array, Tensors

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    nvtabular: Any = importlib.import_module("nvtabular")
    from .nvtabular_operators import WorkflowTransformer, filler, pd

PREFIX = "nvt:"


def _dtype(kind: str) -> np.dtype[Any]:
    return np.dtype({"string": "O", "timestamp": "M8[ns]"}.get(kind, kind))


def _nulls(values: Array, marker: Any) -> Array:
    return pd.isna(values) | (values == marker if marker is not None else False)


def _received(values: Array, column: dict[str, Any], hashing: bool = False) -> Any:
    """Returns the column as pandas would have read it from Parquet."""
    nulls = _nulls(values, column["null"])
    dtype = _dtype(column["saved"])
    if dtype.kind in "iu" and not np.array_equal(values[~nulls].astype(dtype), values[~nulls]):
        raise BadRequest(f"{column['name']} must hold whole numbers that fit {dtype}")
    if not nulls.any():
        return values.astype(dtype)
    # As floats, these would lose digits, or hash differently because another row has a null.
    if dtype.kind in "iu" and (hashing or np.abs(values[~nulls]).max(initial=0) > 2**53):
        return pd.arrays.IntegerArray(values.astype(dtype), nulls)
    values = values.astype(dtype if dtype.kind in "fOM" else float)
    values[nulls] = None
    return values


def _sent(values: Any, column: dict[str, Any]) -> Array:
    values = pd.Series(values, dtype=None if len(values) else object)
    dtype = _dtype(column["type"])
    nulls = values.isna().to_numpy()
    if dtype.kind == "M":
        return pd.to_datetime(values).to_numpy("M8[ns]").view(np.int64)
    if dtype.kind != "f" and nulls.any() and column["null"] is None:
        raise BadRequest(f"{column['name']} would be null, which its type, {dtype}, cannot express")
    sent = np.full(len(values), np.nan if dtype.kind == "f" else column["null"] or filler(dtype), dtype)
    present = values[~nulls].to_numpy()
    sent[~nulls] = [str(value) for value in present] if dtype.kind == "O" else present
    if dtype.kind in "iub" and not np.array_equal(sent[~nulls], present):
        raise ValueError(
            f"{column['name']} holds values that are not {dtype}; give its operator the right output_dtype"
        )
    return sent


class NvtabularRunner(Runner):
    def __init__(self, config: Mapping[str, Any], location: ModelLocation) -> None:
        super().__init__(config)
        self._settings = settings = json.loads((location.folder / "settings.json").read_bytes())
        running = "{}.{}".format(*sys.version_info)
        if settings["python"] not in (None, running):
            raise Unloadable(f"the workflow holds bytecode for Python {settings['python']}, and this is {running}")
        before = set(sys.modules)
        caching = sys.dont_write_bytecode
        sys.path.insert(0, str(location.folder / "modules"))
        sys.dont_write_bytecode = True
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._workflow = nvtabular.Workflow.load(utf8(location.folder / "workflow"))
        except ImportError as error:
            raise Unloadable(f"the workflow needs {error.name}; list your own files under workflow.modules") from error
        finally:
            sys.dont_write_bytecode = caching
            # Another repository in this process may bring other code under the same names.
            for name in set(sys.modules) - before:
                if str(getattr(sys.modules[name], "__file__", "")).startswith(str(location.folder)):
                    del sys.modules[name]
        self._rows = WorkflowTransformer(
            self._workflow.output_node, settings["drop_rows"], settings["hash"], settings.get("orders", {})
        )

    def _frame(self, inputs: Tensors) -> Any:
        columns: dict[str, Any] = {}
        for column in self._settings["inputs"]:
            name = column["name"]
            if not column["is_list"]:
                columns[name] = _received(inputs[name].reshape(-1), column, bool(self._settings["hash"]))
                continue
            values = inputs[f"{name}__values"]
            offsets = inputs[f"{name}__offsets"].astype(np.int64)
            if not len(offsets) or offsets[0] or offsets[-1] != len(values) or (np.diff(offsets) < 0).any():
                raise BadRequest(
                    f"{name}__offsets must start at 0, never decrease, and end at the length of {name}__values"
                )
            values = np.asarray(_received(values, column))
            columns[name] = pd.Series([values[start:end] for start, end in zip(offsets, offsets[1:])], dtype=object)
        for name, zone in self._settings.get("zones", {}).items():
            columns[name] = pd.Series(columns[name]).dt.tz_localize("UTC").dt.tz_convert(zone)
        first, rows = next((name, len(values)) for name, values in columns.items())
        for name, values in columns.items():
            if len(values) != rows:
                raise BadRequest(f"{name} must have as many rows as {first}")
        if rows > self._settings["max_rows"]:
            raise BadRequest(f"a request holds at most {self._settings['max_rows']} rows (serving.max_rows); split it")
        # The library insists on the columns that no output needs, such as labels.
        for column in self._settings["unused"]:
            blank = np.full(rows, filler(_dtype(column["saved"])), _dtype(column["saved"]))
            columns[column["name"]] = list(blank[:, None]) if column["is_list"] else blank
        return pd.DataFrame(columns)

    def run(self, inputs: Tensors) -> Tensors:
        frame = self._frame(inputs)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result, position, weight = self._rows.follow(self._workflow.transform, frame)
        outputs = {f"{PREFIX}position": position, f"{PREFIX}weight": weight}
        for column in self._settings["outputs"]:
            name = f"{PREFIX}{column['name']}"
            cells = result[column["name"]] if len(position) else []
            if column["is_list"]:
                cells = [cell if np.ndim(cell) else [] for cell in cells]
                outputs[f"{name}__values"] = _sent([value for cell in cells for value in cell], column)
                outputs[f"{name}__offsets"] = np.cumsum([0, *map(len, cells)], dtype=np.int64)
            else:
                outputs[f"{name}__values"] = _sent(cells, column)[:, None]
        return {name: outputs[name] for name in self.outputs}


load = NvtabularRunner
