"""Emits the estimators of CatBoost, through the reader of its files."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT32
from gen_ensemble.errors import Error
from gen_ensemble.models.catboost.city_hash import category_hashes
from gen_ensemble.models.catboost.connect import read_model
from gen_ensemble.models.catboost.convert import HASHES, NUMBERS, raw_scores
from gen_ensemble.models.catboost.links import apply_link
from gen_ensemble.models.trees.convert import LINKS
from gen_ensemble.tools.export.tabular.answers import Answers, class_probabilities, classified
from gen_ensemble.tools.export.tabular.features import Matrix, stacked
from gen_ensemble.tools.export.tabular.inputs import GraphInputs


def catboost(estimator: Any, matrix: Matrix, inputs: GraphInputs) -> Answers:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.cbm")
        estimator.save_model(str(path))
        try:
            model = read_model(path)
        except Error as error:
            raise Error(error.problems[0].cause, error.problems[0].remedy, where=type(estimator).__name__) from error
    tensors = {}
    if model.numeric:
        numbers = inputs.numbers([matrix.features[feature.position] for feature in model.numeric])
        tensors[NUMBERS] = stacked(numbers).cast(FLOAT32)
    if model.categorical:
        texts = [inputs.text(matrix.features[feature.position]) for feature in model.categorical]
        tensors[HASHES] = category_hashes(Value.append(*texts, axis=1))
    scores = raw_scores(model, tensors)
    predictions = apply_link(model, scores)
    if type(estimator).__name__ == "CatBoost":
        # The base class predicts raw scores, whatever its loss.
        return {"predict": scores}
    if not hasattr(estimator, "predict_proba"):
        return {"predict": predictions}
    if estimator.get_all_params()["loss_function"] in ("MultiLogloss", "MultiCrossEntropy"):
        return {"predict_proba": predictions, "predict": LINKS["step"](scores)}
    if not len(estimator.classes_):
        # It was trained on probabilities, and so has no classes.
        return {"predict_proba": class_probabilities(predictions, [0, 1])}
    return {
        "predict_proba": class_probabilities(predictions, estimator.classes_),
        "predict": classified(predictions, estimator.classes_, estimator.get_probability_threshold()),
    }
