"""Reads the JSON or UBJSON file that XGBoost's `save_model` writes."""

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

from gen_ensemble.data.columns import BOOL, FLOAT32, INT64, Array
from gen_ensemble.errors import Error, SpecError
from gen_ensemble.models.trees import ubjson
from gen_ensemble.models.trees.forest import EXPECTILE_GAP, Categories, DecisionTree, Forest, TruncatedCategory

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
    "reg:expectileerror": "expectiles",
}
# A file records the release that saved it, and these are the releases that changed what a file means.
Version = tuple[int, ...]
_KEEPS_RAW_BASE: Version = (1, 3, 1)
_RECORDS_PARALLEL_TREES: Version = (1, 6)
_STORES_CATEGORIES: Version = (3, 1)
_SORTS_QUANTILES: Version = (3, 4)
_COUNTS_BYTES: Version = (3, 4)
# From 3.2 a logistic base score is kept this far from 0 and 1. Earlier releases refuse those two, and keep any other.
_BOUNDS_PROBABILITY: Version = (3, 2)
_LEAST_PROBABILITY = np.float32(1e-6)
# UBJSON stores unsigned categories as signed. This has their real types, by XGBoost's number for the type.
_UNSIGNED = {12: np.uint16, 14: np.uint32}


def read_xgboost(path: Path, data: bytes, iterations: str | None) -> Forest:
    if not data.lstrip().startswith(b"{"):
        cause = "this is not XGBoost's JSON or UBJSON; it may be its old binary format, or a dump"
        raise Error(cause, f"Load the model, and save it with `{SAVE}`.", where=path)
    document = ubjson.loads(data) if data[1:2] in b"LlIUi" else json.loads(data)
    learner = document["learner"]
    version = tuple(int(number) for number in document["version"])
    booster = learner["gradient_booster"]
    settings = learner["learner_model_param"]
    objective = learner["objective"]["name"]
    if booster["name"] == "gblinear":
        raise _unsupported("the booster gblinear", path)
    if objective not in _LINKS:
        raise _unsupported(f"the objective {objective}", path)
    missing = json.loads(learner["attributes"].get("scikit_learn", "{}")).get("missing")
    if missing is not None and not math.isnan(missing):
        raise _unsupported(f"`missing={missing}`", path)
    model = booster.get("gbtree", booster)["model"]
    link = _link(objective, version)
    output_count = max(int(settings["num_class"]), int(settings.get("num_target", 1)))
    trees_per_round = output_count * _parallel_trees(model, learner["attributes"])
    round_ends = list(model.get("iteration_indptr", range(0, len(model["trees"]) + 1, trees_per_round)))
    rounds = _rounds(learner["attributes"].get("best_iteration"), len(round_ends) - 1, iterations)
    # DART's weights lie beside the model until 3.2, and in it from 3.3, where the last trees may have none.
    weights = itertools.chain(booster.get("weight_drop", model.get("weight_drop", ())), itertools.repeat(1))
    saved = zip(model["trees"][: round_ends[rounds]], model["tree_info"], weights, strict=False)
    trees = [_tree(tree, int(output), weight, path) for tree, output, weight in saved]
    encodings = model.get("cats", {}).get("enc", ())
    stored = {index: _categories(encoding, version) for index, encoding in enumerate(encodings)}
    base_score = np.broadcast_to(np.array(json.loads(settings["base_score"]), FLOAT32), output_count)
    return Forest(
        trees=trees,
        names=list(learner.get("feature_names", ())),
        width=int(settings["num_feature"]),
        dtype=FLOAT32,
        base=_base(base_score, objective, version),
        link=link,
        categorical=frozenset(index for index, kind in enumerate(learner.get("feature_types", ())) if kind == "c"),
        # Only a data frame has category columns, and it gives the features names.
        may_lack_categories=version < _STORES_CATEGORIES and bool(learner.get("feature_names")),
        categories=lambda texts: {index: values for index, values in stored.items() if values},
        original=functools.partial(_predict, data, rounds, objective, version),
    )


def _unsupported(what: str, path: Path) -> Error:
    return Error(f"{what} is not supported", "Train without it, or export an ONNX file yourself.", where=path)


def _link(objective: str, version: Version) -> str:
    return "sorted" if objective == "reg:quantileerror" and version >= _SORTS_QUANTILES else _LINKS[objective]


def _parallel_trees(model: dict[str, Any], attributes: dict[str, str]) -> int:
    """Return how many trees a round adds to each output. Before 1.6, only the record of early stopping tells."""
    if "num_parallel_tree" in model["gbtree_model_param"]:
        return int(model["gbtree_model_param"]["num_parallel_tree"])
    if "best_ntree_limit" in attributes and "best_iteration" in attributes:
        return int(attributes["best_ntree_limit"]) // (int(attributes["best_iteration"]) + 1)
    return 1


def _rounds(best: str | None, trained: int, iterations: str | None) -> int:
    """Return how many rounds to serve. `best` is the round, from 0, that early stopping recorded."""
    if best is None or int(best) + 1 >= trained:
        return trained
    if iterations is None:
        raise SpecError(
            f"the model has {trained} rounds, and early stopping found round {int(best) + 1} best",
            "Set this to `best`, as scikit-learn's `predict` does, or to `all`, as `Booster.predict` does.",
            key=("model", "iterations"),
        )
    return int(best) + 1 if iterations == "best" else trained


def _base(score: Array, objective: str, version: Version) -> Array:
    """Return the value at which each sum starts. The file has it on the scale of predictions, so the link is undone."""
    link = _LINKS[objective]
    if link == "sigmoid" or (objective == "binary:logitraw" and version < _KEEPS_RAW_BASE):
        if version >= _BOUNDS_PROBABILITY:
            score = np.clip(score, _LEAST_PROBABILITY, np.float32(1) - _LEAST_PROBABILITY)
        return -np.log(np.float32(1) / score - np.float32(1))
    if link == "expectiles":
        least = np.float32(EXPECTILE_GAP)
        gaps = np.maximum(np.diff(score) - least, least)
        return np.append(score[0], gaps + np.log(-np.expm1(-gaps)))
    return np.log(score) if link == "exp" else score


def _tree(tree: dict[str, Any], output: int, weight: float, path: Path) -> DecisionTree:
    if int(tree["tree_param"].get("size_leaf_vector", 1)) > 1:
        raise _unsupported("`multi_output_tree`, whose leaves are vectors,", path)
    left, right, feature = (
        np.array(tree[name], INT64) for name in ("left_children", "right_children", "split_indices")
    )
    value = np.array(tree["split_conditions"], FLOAT32)
    missing_left = np.array(tree["default_left"], BOOL)
    parts = (tree.get(f"categories_{part}", ()) for part in ("nodes", "segments", "sizes"))
    codes = {
        int(node): np.array(tree["categories"][start : start + size], INT64)
        for node, start, size in zip(*parts, strict=True)
    }
    # XGBoost sends the listed codes right, and a value left only if it is below the threshold.
    categorical = list(codes)
    left_children = left[categorical]
    left[categorical] = right[categorical]
    right[categorical] = left_children
    missing_left[categorical] = ~missing_left[categorical]
    threshold = np.where(left < 0, value * np.float32(weight), np.nextafter(value, np.float32(-np.inf)))
    return DecisionTree(
        left=left,
        right=right,
        feature=feature,
        threshold=threshold,
        missing_left=missing_left,
        zero_is_missing=np.zeros(len(left), BOOL),
        cover=np.array(tree["sum_hessian"]),
        codes=codes,
        output=output,
    )


def _categories(stored: dict[str, Any], version: Version) -> Categories:
    """Return one feature's categories, which are numbers, or texts stored as bytes and offsets.

    Before 3.4, XGBoost counts the texts' characters and keeps only that many bytes, which cuts off the last texts.
    """
    if "offsets" not in stored:
        return list(np.array(stored["values"], INT64).astype(_UNSIGNED.get(stored["type"], INT64)).tolist())
    ends = [int(offset) for offset in stored["offsets"]]
    data = np.array(stored["values"], INT64).astype(np.uint8).tobytes()
    text = data.decode(errors="ignore")
    spans = list(itertools.pairwise(ends))
    by_bytes = [data[start:end].decode(errors="replace") for start, end in spans]
    by_characters = [
        text[start:end] if end <= len(text) else TruncatedCategory(text[start:], end - start) for start, end in spans
    ]
    # This comes first because a later release keeps the old offsets when it saves an older model again.
    if any("\ufffd" in category for category in by_bytes):
        return by_characters
    if version >= _COUNTS_BYTES:
        return by_bytes
    # Arrow and cuDF count bytes. Where no offset falls inside a character, the file does not tell which was done.
    return [
        as_bytes if as_bytes == as_characters else TruncatedCategory("", -1)
        for as_bytes, as_characters in zip(by_bytes, by_characters, strict=True)
    ]


def _predict(data: bytes, rounds: int, objective: str, version: Version, rows: Array) -> Array | None:
    """Return the installed XGBoost's predictions, or None if there is none that reads the file as its writer did."""
    if importlib.util.find_spec("xgboost") is None:
        return None
    xgboost = importlib.import_module("xgboost")
    installed = tuple(int(number) for number in xgboost.__version__.split(".")[:2])
    # An older release ignores what it does not know in a file, and a newer one reads it by its own rules.
    reads_otherwise = _link(objective, installed) != _link(objective, version) or version < _RECORDS_PARALLEL_TREES
    if installed < version[:2] or reads_otherwise:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        booster = xgboost.Booster(model_file=bytearray(data))
        return np.asarray(booster.inplace_predict(rows, iteration_range=(0, rounds), validate_features=False))
