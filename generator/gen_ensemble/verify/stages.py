"""What a repository computes on the way to its answer, and where two such results first differ."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from gen_ensemble.columns import Array, default_marker
from gen_ensemble.compiler.assemble import FROM_MODEL
from gen_ensemble.graph.builder import WATCHED
from gen_ensemble.plan.contract import KEPT_ROWS, PLACES
from gen_ensemble.repository.config import versions
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.pipeline import Pipeline

# A value for each result, by column.
Columns = dict[str, list[Any]]
# A column, its row, and what was served and expected.
Fault = tuple[str, int | None, str, str]


@dataclass(frozen=True)
class Traced:
    tensors: Tensors
    workflow: Columns
    # The request row that each of the model's rows stands for, where some are dropped or grouped.
    places: Array | None

    @property
    def model(self) -> Columns:
        outputs = self.model_outputs({})
        return {f"output {number}": as_rows(outputs[name]) for number, name in enumerate(sorted(outputs))}

    def model_outputs(self, names: Mapping[str, str]) -> Tensors:
        own = {name.removeprefix(FROM_MODEL): one for name, one in self.tensors.items() if name.startswith(FROM_MODEL)}
        return {names.get(name, name): array for name, array in own.items()}


class Stages:
    """Opens the first graph with its inner values as outputs. The files are those that are served."""

    def __init__(self, repository: Path) -> None:
        self.pipeline = Pipeline(repository)
        name = self.pipeline.manifest.entry.removesuffix("_ens")
        # A fused model has the first graph inside it.
        path = (
            versions(next(one for one in (repository / f"{name}_nvt", repository / name) if one.is_dir()))[-1]
            / "model.onnx"
        )
        model = onnx.load(path, load_external_data=False)
        self._watched: dict[str, dict[str, str]] = json.loads(
            {one.key: one.value for one in model.metadata_props}.get(WATCHED, "{}")
        )
        self._inputs = [one.name for one in model.graph.input]
        self._names = sorted({name for parts in self._watched.values() for name in parts.values()} - set(self._inputs))
        self._names += [out for node in model.graph.node for out in node.output if out.startswith(FROM_MODEL)]
        model.graph.ClearField("output")
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._names)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(path.parent.resolve())
        )
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options) if self._names else None

    def has(self, step: str) -> bool:
        return (self.pipeline.repository / step).is_dir()

    def __call__(self, request: Tensors) -> Traced:
        traced = self.pipeline.ensemble.trace(request)
        if self._session:
            traced |= zip(
                self._names, self._session.run(self._names, {name: traced[name] for name in self._inputs}), strict=True
            )
        parts = {key: {part: traced[name] for part, name in own.items()} for key, own in self._watched.items()}
        return Traced(traced, {key: _cells(**own) for key, own in parts.items()}, traced.get(PLACES))


def _cells(values: Array, null: Array | None = None, offsets: Array | None = None) -> list[Any]:
    # The mask is not computed where the values hold their type's marker already.
    null = values == default_marker(values.dtype) if null is None else null
    cells = np.where(null, np.array(None), values.astype(object)) if np.any(null) else values
    return as_rows(cells) if offsets is None else np.split(cells, offsets[1:-1])[: len(offsets) - 1]


def as_rows(array: Array) -> list[Any]:
    return list(array.reshape(len(array), math.prod(array.shape[1:])))


def as_columns(tensors: Tensors) -> Columns:
    return {name: as_rows(array) for name, array in tensors.items() if name != KEPT_ROWS}


def _same(ours: Array, theirs: Array, tolerance: float) -> bool:
    if ours.shape != theirs.shape:
        return False
    if "f" not in (ours.dtype.kind, theirs.dtype.kind):
        return bool(np.array_equal(ours, theirs))
    return bool(np.allclose(ours.astype(float), theirs.astype(float), tolerance, tolerance / 10, equal_nan=True))


def differences(ours: Mapping[str, list[Any]], theirs: Mapping[str, list[Any]], tolerance: float) -> Iterator[Fault]:
    """For each column that differs: its first such row, and both values."""
    for name in dict.fromkeys([*ours, *theirs]):
        sizes = [f"{len(side[name])} rows" if name in side else "no such column" for side in (ours, theirs)]
        if sizes[0] != sizes[1]:
            yield name, None, sizes[0], sizes[1]
            continue
        pairs = enumerate(zip(ours[name], theirs[name], strict=True))
        for row, pair in ((row, pair) for row, pair in pairs if not _same(*pair, tolerance)):
            mine, other = (str(cell.tolist()[0] if len(cell) == 1 else cell.tolist())[:200] for cell in pair)
            yield name, row, mine, other
            break
