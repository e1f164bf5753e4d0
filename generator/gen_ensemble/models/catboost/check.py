"""Compares a converted model with CatBoost itself, if that is installed, since its format may change."""

from __future__ import annotations

import importlib
from pathlib import Path

import numpy as np

from gen_ensemble.codegen.evaluate import evaluate
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.data.columns import FLOAT32, STRING, Array
from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import Error
from gen_ensemble.models.catboost.cbm_file import MARK
from gen_ensemble.models.catboost.convert import HASHES, NUMBERS
from gen_ensemble.models.catboost.features import hashes_of
from gen_ensemble.models.catboost.links import prediction_type
from gen_ensemble.models.catboost.model import MEAN_CTRS, CatBoostModel, NumberSplit
from gen_ensemble.models.trees.convert import PREDICTION

_ROWS = 256
# The file does not tell its categories, but many models know some of these.
_CATEGORIES = np.array([*map(str, range(32)), *"abcABCFM", "nan", "", "東京"], STRING)


def check_against_library(model: CatBoostModel, graph: Graph, path: Path) -> bool:
    """Return whether the library could judge the conversion. A difference is an error."""
    rng = np.random.default_rng(0)
    numbers = _numbers_at_borders(model, rng)
    categories = rng.choice(_CATEGORIES, (_ROWS, len(model.categorical)))
    rows = np.empty((_ROWS, model.width), object)
    rows[:, [feature.position for feature in model.numeric]] = numbers
    rows[:, [feature.position for feature in model.categorical]] = categories
    try:
        expected = _predict(model, path, rows)
    except Exception:  # it is not installed, or is an older release that cannot read the file
        return False
    if expected is None:
        return False
    inputs = {NUMBERS: numbers, HASHES: hashes_of(categories)} if model.categorical else {NUMBERS: numbers}
    (converted,) = evaluate([graph.value(PREDICTION)], inputs)
    if differ(expected, converted):
        cause = "the model does not give the installed library's predictions once it is converted"
        raise Error(cause, "Check that this release of the library saved it. If so, report it.", where=path)
    return True


def _predict(model: CatBoostModel, path: Path, rows: Array) -> Array | None:
    """Return the library's predictions, or None if it is no judge of this file."""
    with path.open("rb") as file:
        is_binary = file.read(len(MARK)) == MARK
    # CatBoost does not read the fractions of these tables' sums back from its own JSON.
    if not is_binary and any(ctr.kind in MEAN_CTRS for ctr in model.ctrs):
        return None
    original = importlib.import_module("catboost").CatBoost().load_model(str(path), "cbm" if is_binary else "json")
    kind = prediction_type(model)
    predictions = original.predict(rows, prediction_type=kind, thread_count=1).reshape(len(rows), -1)
    is_binary_classifier = kind == "Probability" and len(model.bias) == 1
    return predictions[:, -1:] if is_binary_classifier else predictions


def _numbers_at_borders(model: CatBoostModel, rng: np.random.Generator) -> Array:
    """Return rows whose values lie at and just above the borders, where a wrong conversion would show."""
    pools = [[np.nan, 0.0] for _ in model.numeric]
    for split in model.splits:
        if isinstance(split, NumberSplit):
            just_above = np.nextafter(np.float32(split.border), np.finfo(FLOAT32).max)
            pools[split.feature] += [split.border, float(just_above)]
    return np.array([rng.choice(pool, _ROWS) for pool in pools], FLOAT32).reshape(-1, _ROWS).T.copy()
