"""Emits scikit-learn's linear models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gen_ensemble.codegen.evaluate import evaluate
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT64, Array
from gen_ensemble.models.trees.convert import LINKS
from gen_ensemble.tools.export.tabular.answers import Answers, class_probabilities, classified
from gen_ensemble.tools.export.tabular.features import Block, Computed, Matrix, blocks_of
from gen_ensemble.tools.export.tabular.inputs import GraphInputs

REGRESSORS = (
    *("LinearRegression", "Ridge", "RidgeCV", "Lasso", "LassoCV", "ElasticNet", "ElasticNetCV", "BayesianRidge"),
    *("HuberRegressor", "QuantileRegressor", "SGDRegressor", "LinearSVR"),
    *("PoissonRegressor", "GammaRegressor", "TweedieRegressor"),
)
CLASSIFIERS = (
    *("LogisticRegression", "LogisticRegressionCV", "SGDClassifier"),
    *("RidgeClassifier", "RidgeClassifierCV", "LinearSVC", "Perceptron"),
)


def regressor(model: Any, matrix: Matrix, inputs: GraphInputs) -> Answers:
    sums = _weighted_sums(model, inputs.numbers(matrix.features))
    link = getattr(getattr(model, "_base_loss", None), "link", None)
    return {"predict": LINKS["exp"](sums) if type(link).__name__ == "LogLink" else sums}


def classifier(model: Any, matrix: Matrix, inputs: GraphInputs) -> Answers:
    margins = _weighted_sums(model, inputs.numbers(matrix.features))
    classes = model.classes_
    answers = {"decision_function": margins, "predict": classified(margins, classes, threshold=0)}
    is_logistic = type(model).__name__.startswith("Logistic")
    if not is_logistic and getattr(model, "loss", None) != "log_loss":
        return answers
    if len(classes) == 2:
        probabilities = class_probabilities(LINKS["sigmoid"](margins), classes)
    elif is_logistic and getattr(model, "multi_class", None) != "ovr" and model.solver != "liblinear":
        probabilities = LINKS["softmax"](margins)
    else:
        against_rest = LINKS["sigmoid"](margins)
        probabilities = against_rest / against_rest.sum(1, keep=True)
    return answers | {"predict_proba": probabilities}


def _weighted_sums(model: Any, features: Sequence[Computed]) -> Value:
    coefficients = model.coef_.toarray() if hasattr(model.coef_, "toarray") else model.coef_
    weights = np.atleast_2d(coefficients).astype(FLOAT64).T
    first, *others = (_product(block, weights[places]) for block, places in blocks_of(features))
    return sum(others, first) + np.asarray(model.intercept_, FLOAT64)


def _product(block: Block, weights: Array) -> Value:
    """Multiplies a block by its weights. For a one-hot block that is one lookup, however wide it is."""
    graph = block.values.graph
    if block.code is None or block.hot_codes is None:
        return block.values.op("MatMul", weights)
    ((cold, hot),) = evaluate([block.values], {})
    # The last row is for the codes under which no column is hot, and -1 reaches it too.
    none_hot = int(block.hot_codes.max()) + 1
    table = np.tile(cold @ weights, (none_hot + 1, 1))
    np.add.at(table, block.hot_codes, (hot - cold)[:, None] * weights)
    return graph.constant(table).take(block.code.at_most(none_hot).reshape(-1))
