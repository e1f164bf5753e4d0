"""What a repository computes on the way to its answer, and where two such results first differ."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gen_ensemble.data.columns import Array, default_marker
from gen_ensemble.data.contract import KEPT_ROWS
from gen_ensemble.repository.migrations import format_1_stages
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.pipeline import Pipeline
from gen_ensemble.runtime.stages import Tracer

# A value for each result, by column.
Columns = dict[str, list[Any]]
# A column, its row, and what was served and expected.
Fault = tuple[str, int | None, str, str]


class Stages:
    """A repository, opened so that each stage can be seen."""

    def __init__(self, repository: Path) -> None:
        self.pipeline = Pipeline(repository)
        stages = self.pipeline.manifest.stages
        if stages is None:
            stages = format_1_stages(repository, self.pipeline.manifest.entry)
        self.trace = Tracer(repository, self.pipeline.ensemble, stages)


def stage_columns(stage: Mapping[str, Tensors]) -> Columns:
    return {name: _cells(**parts) for name, parts in stage.items()}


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
    floats, others = (ours, theirs) if ours.dtype.kind == "f" else (theirs, ours)
    if others.dtype.kind != "f":  # a float that rounds an id is close to it, and yet another id
        large = np.abs(floats) >= 2**53
        if floats[large].tolist() != others[large].tolist():
            return False
    return bool(np.allclose(ours.astype(float), theirs.astype(float), tolerance, tolerance / 10, equal_nan=True))


def _all_same(ours: list[Any], theirs: list[Any], tolerance: float) -> bool:
    """At once, since a request may have tens of thousands of candidates."""
    if not ours or list(map(len, ours)) != list(map(len, theirs)):
        return False
    return _same(np.concatenate(ours), np.concatenate(theirs), tolerance)


def differences(ours: Mapping[str, list[Any]], theirs: Mapping[str, list[Any]], tolerance: float) -> Iterator[Fault]:
    """For each column that differs: its first such row, and both values."""
    for name in dict.fromkeys([*ours, *theirs]):
        sizes = [f"{len(side[name])} rows" if name in side else "no such column" for side in (ours, theirs)]
        if sizes[0] != sizes[1]:
            yield name, None, sizes[0], sizes[1]
            continue
        if _all_same(ours[name], theirs[name], tolerance):
            continue
        pairs = enumerate(zip(ours[name], theirs[name], strict=True))
        for row, pair in ((row, pair) for row, pair in pairs if not _same(*pair, tolerance)):
            mine, other = (str(cell.tolist()[0] if len(cell) == 1 else cell.tolist())[:200] for cell in pair)
            yield name, row, mine, other
            break
