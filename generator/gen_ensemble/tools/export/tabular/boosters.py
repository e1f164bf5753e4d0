"""Emits the estimators and boosters of XGBoost and LightGBM, through the readers of their files."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT32, FLOAT64
from gen_ensemble.errors import Error
from gen_ensemble.models.trees.convert import LINKS
from gen_ensemble.models.trees.features import could_be
from gen_ensemble.models.trees.forest import Forest, TruncatedCategory
from gen_ensemble.models.trees.lightgbm_file import read_lightgbm
from gen_ensemble.models.trees.xgboost_file import read_xgboost
from gen_ensemble.tools.export.tabular.answers import Answers, class_probabilities, classified
from gen_ensemble.tools.export.tabular.features import Block, Computed, Matrix, Raw, is_null, map_columns
from gen_ensemble.tools.export.tabular.forests import sums_of
from gen_ensemble.tools.export.tabular.inputs import GraphInputs


def xgboost(model: Any, matrix: Matrix, inputs: GraphInputs) -> Answers:
    # After early stopping an estimator predicts with the best rounds, and a Booster with all that it has.
    is_estimator = hasattr(model, "get_booster")
    booster = model.get_booster() if is_estimator else model
    rounds = "best" if is_estimator else "all"
    forest = read_xgboost(Path(type(model).__name__), bytes(booster.save_raw("json")), rounds)
    categories: dict[int, Sequence[Any]] = dict(forest.categories([None] * forest.width))
    for position, given in _pandas_categories(matrix).items():
        categories[position] = _whole_categories(categories.get(position, ()), given, matrix.data.columns[position])
    features = _coded(matrix, categories, inputs)
    missing = getattr(model, "missing", math.nan)
    # XGBoost takes the cells that a sparse matrix leaves out for missing, not for zero.
    if matrix.is_sparse:
        features = _as_missing(features, 0)
    if not is_null(missing):
        features = _as_missing(features, missing)
    if hasattr(model, "classes_") and forest.link == "argmax":
        forest = replace(forest, link="softmax")
    return _answers(model, forest, sums_of(forest, features, FLOAT32))


def _whole_categories(stored: Sequence[Any], given: Sequence[Any], column: str) -> Sequence[Any]:
    """XGBoost keeps no categories before 3.1, and cuts off text beyond ASCII before 3.4. The rows then give them."""
    if stored and not any(isinstance(category, TruncatedCategory) for category in stored):
        return stored
    if stored and not (len(given) == len(stored) and all(map(could_be, given, stored))):
        raise Error(
            f"XGBoost has not kept the categories of {column} whole, and those in `rows` are not training's",
            "Give rows of the DataFrame that it was trained on.",
        )
    return given


def lightgbm(model: Any, matrix: Matrix, inputs: GraphInputs) -> Answers:
    # Both `predict` and this text stop at the best round.
    booster = getattr(model, "booster_", model)
    forest = read_lightgbm(Path(type(model).__name__), booster.model_to_string().encode(), None)
    positions = list(_pandas_categories(matrix))
    stored = booster.pandas_categorical or []
    if len(positions) != len(stored):
        raise Error(
            f"the model was trained on {len(stored)} columns of pandas categories, but is given {len(positions)}",
            "Give the same columns the type `category` in `rows`.",
        )
    features = _coded(matrix, dict(zip(positions, stored, strict=True)), inputs)
    # LightGBM rounds an array of integers to float32.
    is_rounded = hasattr(matrix.data, "dtype") and matrix.data.dtype.kind in "iu"
    return _answers(model, forest, sums_of(forest, features, FLOAT32 if is_rounded else FLOAT64))


def _pandas_categories(matrix: Matrix) -> dict[int, list[Any]]:
    types = enumerate(getattr(matrix.data, "dtypes", ()))
    return {position: kind.categories.tolist() for position, kind in types if kind.name == "category"}


def _coded(matrix: Matrix, categories: Mapping[int, Sequence[Any]], inputs: GraphInputs) -> list[Computed]:
    """Returns the features as numbers. An unknown category is a missing value, as it is to pandas."""
    features = list(matrix.features)
    for position, values in categories.items():
        feature = features[position]
        if isinstance(feature, Raw):
            inputs.pandas_categories.add(feature.name)
        codes = inputs.position_among(feature, values, takes_unknown=True).cast(FLOAT64)
        features[position] = Computed(Block(codes.replace(codes.equals(len(values)), math.nan)))
    return inputs.numbers(features)


def _as_missing(features: Sequence[Computed], missing: float) -> list[Computed]:
    return map_columns(features, lambda values, _: values.replace(values.cast(FLOAT32).equals(missing), math.nan))


def _answers(model: Any, forest: Forest, sums: Value) -> Answers:
    predictions = LINKS[forest.link](sums)
    if not hasattr(model, "classes_"):
        return {"predict": predictions}
    classes = model.classes_
    if forest.link == "sigmoid" and len(classes) == 2 and len(forest.base) > 1:
        # Each output is a label of its own.
        return {"predict_proba": predictions, "predict": LINKS["step"](sums)}
    return {
        "predict_proba": class_probabilities(predictions, classes),
        "predict": classified(predictions, classes, threshold=0.5),
    }
