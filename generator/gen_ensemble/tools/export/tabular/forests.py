"""Reads scikit-learn's trees, forests and boosting into the `Forest` that XGBoost's and LightGBM's files become."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import BOOL, FLOAT32, FLOAT64, INT64, Array, DType
from gen_ensemble.errors import Error
from gen_ensemble.models.trees.convert import LINKS, predict
from gen_ensemble.models.trees.forest import DecisionTree, Forest
from gen_ensemble.tools.export.tabular.answers import Answers, class_probabilities, classified
from gen_ensemble.tools.export.tabular.features import Computed, Matrix, has_nan, stacked
from gen_ensemble.tools.export.tabular.inputs import GraphInputs
from gen_ensemble.tools.export.tabular.steps import transformed

AVERAGED = tuple(
    f"{kind}{task}"
    for kind in ("DecisionTree", "ExtraTree", "RandomForest", "ExtraTrees")
    for task in ("Classifier", "Regressor")
)
# An ONNX file holds at most 2 GB, and memory runs short long before.
_MOST_NODES = 10_000_000


def sums_of(forest: Forest, features: Sequence[Computed], compared_as: DType) -> Value:
    """Returns the sums of the trees. Only the features that they split are computed, which matters after one-hot."""
    split = [tree.feature[tree.left >= 0] for tree in forest.trees]
    used = np.unique(np.concatenate([[0], *split])).astype(INT64)
    trees = [replace(tree, feature=np.searchsorted(used, tree.feature)) for tree in forest.trees]
    matrix = stacked([features[position] for position in used]).cast(compared_as).cast(forest.dtype)
    return predict(replace(forest, trees=trees, width=len(used), link="identity"), matrix).cast(FLOAT64)


def averaged(model: Any, matrix: Matrix, inputs: GraphInputs) -> Answers:
    """Emits one tree, or a forest that takes the mean of its trees."""
    classes = getattr(model, "classes_", None)
    if classes is not None and model.n_outputs_ > 1:
        raise Error(f"a {type(model).__name__} with several targets cannot be exported", "Train one for each.")
    members = [member.tree_ for member in getattr(model, "estimators_", [model])]
    outputs = model.n_outputs_ if classes is None else 1 if len(classes) == 2 else len(classes)
    nodes = outputs * sum(member.node_count for member in members)
    if nodes > _MOST_NODES:
        cause = f"the forest would have {nodes:,} nodes, and at most {_MOST_NODES:,} can be exported"
        raise Error(cause, "Train fewer or smaller trees, as with `min_samples_leaf`.")
    trees = []
    for member in members:
        values = member.value.reshape(member.node_count, -1)
        if classes is not None:
            values = (values / values.sum(axis=1, keepdims=True))[:, -outputs:]
        trees += [_exact_tree(member, values[:, output], output) for output in range(outputs)]
    means = _exact_sums(model, trees, np.zeros(outputs), matrix, inputs) / len(members)
    if classes is None:
        return {"predict": means}
    return {"predict_proba": class_probabilities(means, classes), "predict": classified(means, classes, threshold=0.5)}


def gradient_boosting(model: Any, matrix: Matrix, inputs: GraphInputs) -> Answers:
    if model.init not in (None, "zero"):
        raise Error(f"a {type(model).__name__} with an `init` estimator cannot be exported", "Train without it.")
    trees = [
        _exact_tree(member.tree_, member.tree_.value.ravel() * model.learning_rate, output)
        for (_, output), member in np.ndenumerate(model.estimators_)
    ]
    base = model._raw_predict_init(np.zeros((1, model.n_features_in_)))[0]
    return _boosted(model, _exact_sums(model, trees, base, matrix, inputs))


def histogram_boosting(model: Any, matrix: Matrix, inputs: GraphInputs) -> Answers:
    if model.is_categorical_ is not None:
        if not hasattr(model, "_preprocessor"):
            raise Error("categorical features need scikit-learn 1.4 or later", "Train with a later release.")
        # This codes the categories, takes an unknown one for missing, and moves them before the other features.
        matrix = transformed(model._preprocessor, matrix, inputs)
    trees = [_histogram_tree(tree, output) for trees in model._predictors for output, tree in enumerate(trees)]
    features = inputs.numbers(matrix.features)
    forest = Forest(trees, [], len(features), FLOAT64, np.ravel(model._baseline_prediction), "identity")
    return _boosted(model, sums_of(forest, features, FLOAT64))


def _boosted(model: Any, sums: Value) -> Answers:
    links = {
        "IdentityLink": LINKS["identity"],
        "LogLink": LINKS["exp"],
        "LogitLink": LINKS["sigmoid"],
        "HalfLogitLink": lambda halves: LINKS["sigmoid"](halves * 2),
        "MultinomialLogit": LINKS["softmax"],
    }
    link = type(model._loss.link).__name__
    if link not in links:
        raise Error(f"a loss with the link {link} cannot be exported", "Train with one of scikit-learn's own.")
    linked = links[link](sums)
    if not hasattr(model, "classes_"):
        return {"predict": linked}
    return {
        "decision_function": sums,
        "predict_proba": class_probabilities(linked, model.classes_),
        "predict": classified(sums, model.classes_, threshold=0),
    }


def _exact_sums(model: Any, trees: list[DecisionTree], base: Array, matrix: Matrix, inputs: GraphInputs) -> Value:
    """These trees round a feature to float32, and compare that with a float64 threshold."""
    features = inputs.numbers(matrix.features)
    sums = sums_of(Forest(trees, [], len(features), FLOAT64, base, "identity"), features, FLOAT32)
    incomplete = None if _takes_nan(model, matrix) else has_nan(features)
    return sums.replace(incomplete, math.nan) if incomplete else sums


def _takes_nan(model: Any, matrix: Matrix) -> bool:
    """That depends on the release and on the model's settings, so the model is asked."""
    row = np.full((1, model.n_features_in_), np.nan)
    try:
        model.predict(type(matrix.data)(row) if matrix.is_sparse else row)
    except ValueError:
        return False
    return True


def _exact_tree(tree: Any, values: Array, output: int) -> DecisionTree:
    never = np.zeros(tree.node_count, BOOL)
    return DecisionTree(
        left=tree.children_left,
        right=tree.children_right,
        feature=tree.feature,
        threshold=np.where(tree.children_left < 0, values, tree.threshold),
        missing_left=getattr(tree, "missing_go_to_left", never).astype(BOOL),
        zero_is_missing=never,
        cover=tree.n_node_samples,
        codes={},
        output=output,
    )


def _histogram_tree(predictor: Any, output: int) -> DecisionTree:
    nodes = predictor.nodes
    is_leaf = nodes["is_leaf"].astype(BOOL)
    bitsets = np.unpackbits(predictor.raw_left_cat_bitsets.astype("<u4").view(np.uint8), axis=1, bitorder="little")
    categorical = np.flatnonzero(nodes["is_categorical"].astype(BOOL) & ~is_leaf).tolist()
    return DecisionTree(
        left=np.where(is_leaf, -1, nodes["left"].astype(INT64)),
        right=np.where(is_leaf, -1, nodes["right"].astype(INT64)),
        feature=nodes["feature_idx"].astype(INT64),
        threshold=np.where(is_leaf, nodes["value"], nodes["num_threshold"]),
        missing_left=nodes["missing_go_to_left"].astype(BOOL),
        zero_is_missing=np.zeros(len(nodes), BOOL),
        cover=nodes["count"],
        codes={node: np.flatnonzero(bitsets[nodes["bitset_idx"][node]]) for node in categorical},
        output=output,
    )
