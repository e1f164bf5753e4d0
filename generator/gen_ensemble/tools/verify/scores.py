"""What each row or candidate should be ranked by, computed without our compiler."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from gen_ensemble.data.columns import FLOAT32, FLOAT64, Array, DType
from gen_ensemble.data.contract import SCORES
from gen_ensemble.repository.stages import RANKED
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.tools.verify.formulas.cells import Cells
from gen_ensemble.tools.verify.formulas.formula import Finder, Formula
from gen_ensemble.tools.verify.report import tolerance_of
from gen_ensemble.tools.verify.stages import Fault, as_rows, differences

Stages = Mapping[str, Mapping[str, Tensors]]
# Names for the places of an output that holds several scores side by side.
Labels = Mapping[str, tuple[str, int]]
# What the report calls the stage.
SCORE = "top_k.score"
CHECKED_SCORE = "`{}` against NumPy, on the raw columns and the original model's outputs"
UNCHECKED_SCORE = "`{}`, so the ranking is held only against what our own compiler makes of it: {}"


def output_columns(outputs: Tensors, labels: Labels) -> Finder:
    """Gives a model's outputs, and their labelled places, as columns."""

    def output(name: str) -> Cells | None:
        owner, index = labels.get(name, (name, None))
        if owner not in outputs:
            return None
        values = _as_scores(outputs[owner])
        values = values if index is None else values[:, [index]]
        width = values.shape[1]
        return Cells.of(values.ravel(), offsets=None if width == 1 else np.arange(len(values) + 1) * width)

    return output


def formula_scores(text: str, find: Finder, rows: int) -> Array:
    """Null is NaN."""
    column = find(text) or Formula.parse(text)(find)
    return np.broadcast_to(column.cast(_score_type(column.values)).values, rows)


def _score_type(values: Array) -> DType:
    return FLOAT32 if values.dtype.kind == "f" and values.itemsize <= 4 else FLOAT64


def _as_scores(output: Array) -> Array:
    rows = output.reshape(len(output), math.prod(output.shape[1:]))
    return rows if rows.dtype.kind == "O" else rows.astype(_score_type(rows))


def with_scores(stages: Stages, scores: Array | None) -> Stages:
    """Returns the stages with these scores in place of the compiled formula's, for the ranking to be judged by."""
    return stages if scores is None else {**stages, RANKED: {**stages[RANKED], SCORES: {"values": scores}}}


def score_faults(stages: Stages, expected: Array) -> Iterator[Fault]:
    """Returns where the compiled formula differs, be that among the winners or not."""
    compiled = stages[RANKED][SCORES]["values"]
    return differences({SCORES: as_rows(compiled)}, {SCORES: as_rows(expected)}, tolerance_of(SCORE))
