"""Turns a model's raw scores into what `predict_proba` gives for a classifier, and `predict` for any other model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import Array
from gen_ensemble.models.catboost.model import CatBoostModel
from gen_ensemble.models.trees.convert import LINKS

# Under these losses, each output is a probability of its own.
_SIGMOID_LOSSES = ("Logloss", "CrossEntropy", "Focal", "MultiClassOneVsAll", "MultiLogloss", "MultiCrossEntropy")
_MULTILABEL_LOSSES = ("MultiLogloss", "MultiCrossEntropy")


def _loss(model: CatBoostModel) -> str:
    loss = model.info.get("params", {}).get("loss_function", "")
    return loss.partition(":")[0] if isinstance(loss, str) else loss["type"]


def _classes(model: CatBoostModel) -> Mapping[str, Any]:
    return model.info.get("class_params") or model.info.get("multiclass_params") or {}


def prediction_type(model: CatBoostModel) -> str:
    """Return CatBoost's name for what is served."""
    loss = _loss(model)
    if loss in ("Poisson", "Tweedie"):
        return "Exponent"
    if loss == "RMSEWithUncertainty":
        return loss
    is_classifier = loss in (*_SIGMOID_LOSSES, "MultiClass") or _classes(model)
    return "Probability" if is_classifier else "RawFormulaVal"


def output_of_each_column(model: CatBoostModel) -> Array:
    """Return which output each column of the prediction holds, or -1 for a declared class that no training row had."""
    outputs = len(model.bias)
    classes = _classes(model)
    if outputs == 1 or not classes or _loss(model) in _MULTILABEL_LOSSES:
        return np.arange(outputs)
    columns = np.full(max(classes["classes_count"], len(classes["class_names"])) or outputs, -1)
    if len(columns) == outputs and not classes["class_names"]:
        return np.arange(outputs)
    columns[np.array(classes["class_to_label"], int)] = np.arange(outputs)
    return columns


def apply_link(model: CatBoostModel, scores: Value) -> Value:
    """Return the prediction for the raw scores, which are `[rows, outputs]`."""
    kind = prediction_type(model)
    if kind == "Exponent":
        return scores.op("Exp")
    if kind == "RMSEWithUncertainty":
        # The second score is the logarithm of the standard deviation, and the prediction has the variance.
        return scores.slice(0, 1, axis=1).append((scores.slice(1, axis=1) * 2).op("Exp"), axis=1)
    if kind == "RawFormulaVal":
        return scores
    is_sigmoid = len(model.bias) == 1 or _loss(model) in _SIGMOID_LOSSES
    probabilities = LINKS["sigmoid" if is_sigmoid else "softmax"](scores)
    columns = output_of_each_column(model)
    if np.array_equal(columns, np.arange(len(model.bias))):
        return probabilities
    return probabilities.take(columns, axis=1) * (columns >= 0)
