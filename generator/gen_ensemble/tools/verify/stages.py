"""What a repository computes on the way to its answer, and where two such results first differ."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gen_ensemble.data.columns import Array, default_marker
from gen_ensemble.data.contract import KEPT_ROWS
from gen_ensemble.data.tolerance import same_values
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


def _all_same(ours: list[Any], theirs: list[Any], tolerance: float) -> bool:
    """Compares all the rows at once, since a request may have tens of thousands of candidates."""
    if not ours or list(map(len, ours)) != list(map(len, theirs)):
        return False
    return same_values(np.concatenate(ours), np.concatenate(theirs), tolerance)


def differences(ours: Mapping[str, list[Any]], theirs: Mapping[str, list[Any]], tolerance: float) -> Iterator[Fault]:
    """Yields the first differing row of each column that has one, with both values."""
    for name in dict.fromkeys([*ours, *theirs]):
        our_size = _describe_size(ours, name)
        their_size = _describe_size(theirs, name)
        if our_size != their_size:
            yield name, None, our_size, their_size
            continue
        if _all_same(ours[name], theirs[name], tolerance):
            continue
        for row, (our_cell, their_cell) in enumerate(zip(ours[name], theirs[name], strict=True)):
            if not same_values(our_cell, their_cell, tolerance):
                yield name, row, _describe_cell(our_cell), _describe_cell(their_cell)
                break


def _describe_size(columns: Mapping[str, list[Any]], name: str) -> str:
    return f"{len(columns[name])} rows" if name in columns else "no such column"


def _describe_cell(cell: Array) -> str:
    values = cell.tolist()
    return str(values[0] if len(cell) == 1 else values)[:200]
