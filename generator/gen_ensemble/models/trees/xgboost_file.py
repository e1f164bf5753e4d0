"""What XGBoost's `save_model` writes, as JSON or UBJSON."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
import json
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from gen_ensemble.columns import BOOL, FLOAT32, INT64, Array
from gen_ensemble.errors import Error, SpecError
from gen_ensemble.models.trees import ubjson
from gen_ensemble.models.trees.forest import Categories, Damaged, Forest, Tree

SAVE = 'model.save_model("model.json")'
_LINKS = {
    **dict.fromkeys(("binary:logistic", "reg:logistic"), "sigmoid"),
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"), "exp"),
    **dict.fromkeys(("binary:logitraw", "rank:pairwise", "rank:ndcg", "rank:map"), "identity"),
    **{f"reg:{loss}error": "identity" for loss in ("squared", "squaredlog", "pseudohuber", "absolute", "quantile")},
    "reg:linear": "identity",
    "binary:hinge": "step",
    "multi:softprob": "softmax",
    "multi:softmax": "argmax",
}


def read_xgboost(path: Path, data: bytes, iterations: str | None) -> Forest:
    if not data.lstrip().startswith(b"{"):
        cause = "this is not XGBoost's JSON or UBJSON; it may be its old binary format, or a dump"
        raise Error(cause, f"Load the model, and save it with `{SAVE}`.", where=path)
    learner = (ubjson.loads(data) if data[1:2] in b"LlIUi" else json.loads(data))["learner"]
    booster, settings = learner["gradient_booster"], learner["learner_model_param"]
    objective = learner["objective"]["name"]
    if booster["name"] == "gblinear":
        raise _unsupported("the booster gblinear", path)
    if objective not in _LINKS:
        raise _unsupported(f"the objective {objective}", path)
    if not math.isnan(
        missing := json.loads(learner["attributes"].get("scikit_learn", "{}")).get("missing") or math.nan
    ):
        raise _unsupported(f"`missing={missing}`", path)
    model, link = booster.get("gbtree", booster)["model"], _LINKS[objective]
    outputs = max(int(settings["num_class"]), int(settings.get("num_target", 1)))
    per_round = outputs * int(model["gbtree_model_param"].get("num_parallel_tree", 1))
    ends = list(model.get("iteration_indptr", range(0, len(model["trees"]) + 1, per_round)))
    rounds = _rounds(learner["attributes"].get("best_iteration"), len(ends) - 1, iterations)
    weights = booster.get("weight_drop", model.get("weight_drop", ()))
    weights = weights if len(weights) else itertools.repeat(1)
    saved = zip(model["trees"][: ends[rounds]], model["tree_info"], weights, strict=False)
    trees = [_tree(tree, int(output), weight, path) for tree, output, weight in saved]
    stored = {place: _categories(one) for place, one in enumerate(model.get("cats", {}).get("enc", ()))}
    return Forest(
        trees,
        list(learner.get("feature_names", ())),
        int(settings["num_feature"]),
        FLOAT32,
        _base(np.broadcast_to(np.array(json.loads(settings["base_score"]), FLOAT32), outputs), link),
        link,
        categorical=frozenset(place for place, kind in enumerate(learner.get("feature_types", ())) if kind == "c"),
        categories=lambda texts: {place: values for place, values in stored.items() if values},
        original=functools.partial(_predict, data, rounds),
    )


def _unsupported(what: str, path: Path) -> Error:
    return Error(f"{what} is not supported", "Train without it, or export an ONNX file yourself.", where=path)


def _rounds(best: str | None, trained: int, iterations: str | None) -> int:
    if best is None or int(best) + 1 >= trained:
        return trained
    if iterations is None:
        raise SpecError(
            f"the model has {trained} rounds, and early stopping found round {int(best) + 1} best",
            "Set this to `best`, as scikit-learn's `predict` does, or to `all`, as `Booster.predict` does.",
            key=("model", "iterations"),
        )
    return int(best) + 1 if iterations == "best" else trained


def _base(score: Array, link: str) -> Array:
    """The file has it on the scale of predictions."""
    if link == "sigmoid":
        return -np.log(np.float32(1) / score - np.float32(1))
    return np.log(score) if link == "exp" else score


def _tree(tree: dict[str, Any], output: int, weight: float, path: Path) -> Tree:
    if int(tree["tree_param"].get("size_leaf_vector", 1)) > 1:
        raise _unsupported("`multi_output_tree`, whose leaves are vectors,", path)
    left, right, feature = (
        np.array(tree[name], INT64) for name in ("left_children", "right_children", "split_indices")
    )
    value, missing_left = np.array(tree["split_conditions"], FLOAT32), np.array(tree["default_left"], BOOL)
    parts = (tree.get(f"categories_{part}", ()) for part in ("nodes", "segments", "sizes"))
    codes = {
        int(node): np.array(tree["categories"][start : start + size], INT64)
        for node, start, size in zip(*parts, strict=True)
    }
    # XGBoost sends the listed codes right, and a value left only if it is below the threshold.
    turned = list(codes)
    left[turned], right[turned], missing_left[turned] = right[turned], left[turned], ~missing_left[turned]
    threshold = np.where(left < 0, value * np.float32(weight), np.nextafter(value, np.float32(-np.inf)))
    return Tree(
        left,
        right,
        feature,
        threshold,
        missing_left,
        np.zeros(len(left), BOOL),
        np.array(tree["sum_hessian"]),
        codes,
        output,
    )


def _categories(stored: dict[str, Any]) -> Categories:
    """XGBoost counts the texts' characters, and then keeps only that many bytes. So the last ones may be cut off."""
    if "offsets" not in stored:
        return [int(one) for one in stored["values"]]
    ends = [int(one) for one in stored["offsets"]]
    data = np.array(stored["values"], INT64).astype(np.uint8).tobytes()
    text = data.decode(errors="ignore")
    spans = list(itertools.pairwise(ends))
    by_bytes = [data[start:end].decode(errors="replace") for start, end in spans]
    by_characters = [
        text[start:end] if end <= len(text) else Damaged(text[start:], end - start) for start, end in spans
    ]
    if by_bytes == by_characters or any("\ufffd" in one for one in by_bytes):
        return by_characters
    # Arrow and cuDF count bytes. Where no offset falls inside a character, the file does not tell which was done.
    return [one if one == other else Damaged("", -1) for one, other in zip(by_bytes, by_characters, strict=True)]


def _predict(data: bytes, rounds: int, rows: Array) -> Array | None:
    if importlib.util.find_spec("xgboost") is None:
        return None
    xgboost = importlib.import_module("xgboost")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        booster = xgboost.Booster(model_file=bytearray(data))
        return np.asarray(booster.inplace_predict(rows, iteration_range=(0, rounds), validate_features=False))
