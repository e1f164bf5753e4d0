"""Reads the text format that LightGBM's `save_model` writes."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gen_ensemble.data.columns import FLOAT64, INT64, Array, DType
from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.models.trees.forest import Categories, DecisionTree, Forest

SAVE = 'booster.save_model("model.txt")'
_LINKS = {
    **dict.fromkeys(("binary", "multiclassova", "cross_entropy"), "sigmoid"),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), "exp"),
    **dict.fromkeys(("regression", "regression_l1", "huber", "fair", "quantile", "mape"), "identity"),
    **dict.fromkeys(("lambdarank", "rank_xendcg", "custom"), "identity"),
    "multiclass": "softmax",
    "cross_entropy_lambda": "softplus",
}
_ZERO = float(np.float32(1e-35))
_CATEGORIES_PREFIX = "pandas_categorical:"


def read_lightgbm(path: Path, data: bytes, iterations: str | None) -> Forest:
    """Read a model. `iterations` is not needed, since LightGBM saves only the rounds up to the best by default."""
    text = data.decode("utf-8-sig").replace("\r\n", "\n")
    body, ended, rest = text.partition("\nend of trees")
    if not text.startswith("tree\n") or not ended:
        cause = "this is not a whole model in LightGBM's text format"
        raise Error(cause, f"Save it with `{SAVE}`; in scikit-learn, that is `model.booster_`.", where=path)
    # The file is a header and then a block for each tree, all made of `key=value` lines.
    header, *blocks = (dict(line.partition("=")[::2] for line in part.split("\n")) for part in body.split("\nTree="))
    objective, *options = header.get("objective", "custom").split()
    if objective not in _LINKS:
        raise Error(f"the objective {objective} is not supported", "Train with another.", where=path)
    if any(block.get("is_linear") == "1" for block in blocks):
        raise Error("linear leaves are not supported", "Train without `linear_tree`.", where=path)
    output_count = int(header["num_tree_per_iteration"])
    names = header["feature_names"].split(" ")
    feature_infos = header["feature_infos"].split(" ")
    scale = float(dict(option.partition(":")[::2] for option in options).get("sigmoid", 1))
    stored_categories = json.loads(rest.rpartition(_CATEGORIES_PREFIX)[2]) if _CATEGORIES_PREFIX in rest else None
    return Forest(
        trees=[_tree(block, number % output_count) for number, block in enumerate(blocks)],
        names=[] if names == [f"Column_{index}" for index in range(len(names))] else names,
        width=len(names),
        dtype=FLOAT64,
        base=np.zeros(output_count),
        link="signed_square" if "sqrt" in options else _LINKS[objective],
        scale=scale * output_count / len(blocks) if "average_output" in header and blocks else scale,
        categorical=frozenset(index for index, info in enumerate(feature_infos) if _is_categorical(info)),
        truncates=True,
        zero=_ZERO,
        categories=functools.partial(_match_categories, stored_categories or [], names, feature_infos),
        original=functools.partial(_predict, text),
    )


def _tree(block: dict[str, str], output: int) -> DecisionTree:
    """Read one tree. LightGBM numbers its splits and its leaves apart, and here the leaves follow the splits."""

    def numbers(name: str, dtype: DType = INT64) -> Array:
        return np.array(block.get(name, "").split(), dtype)

    leaf_values = numbers("leaf_value", FLOAT64)
    decision_types = numbers("decision_type")
    threshold = numbers("threshold", FLOAT64)
    split_count = len(leaf_values) - 1
    # A negative child is the bitwise complement of a leaf's number.
    left, right = (
        np.where(children < 0, split_count + ~children, children)
        for children in (numbers("left_child"), numbers("right_child"))
    )
    # Bit 0 of a decision type says whether it is categorical, and bit 1 whether missing values go left. The next two
    # say what counts as missing: nothing (0), zero (1) or NaN (2). Where it is nothing, NaN counts as 0.
    by_code = decision_types & 1 > 0
    missing_type = decision_types >> 2 & 3
    missing_left = np.where(missing_type == 0, threshold >= 0, decision_types & 2 > 0) & ~by_code

    # A categorical node's threshold is the number of a bit set, which has a 1 for each code that goes left.
    bounds = numbers("cat_boundaries")
    words = numbers("cat_threshold").astype("<u4")
    codes = {}
    for node in np.flatnonzero(by_code).tolist():
        set_number = int(threshold[node])
        bit_set = words[bounds[set_number] : bounds[set_number + 1]]
        codes[node] = np.flatnonzero(np.unpackbits(bit_set.view(np.uint8), bitorder="little"))

    none_for_leaves = np.full(len(leaf_values), -1)
    false_for_leaves = np.zeros(len(leaf_values), bool)
    return DecisionTree(
        left=np.append(left, none_for_leaves),
        right=np.append(right, none_for_leaves),
        feature=np.append(numbers("split_feature"), none_for_leaves),
        threshold=np.append(threshold, leaf_values),
        missing_left=np.append(missing_left, false_for_leaves),
        zero_is_missing=np.append((missing_type == 1) & ~by_code, false_for_leaves),
        cover=np.append(numbers("internal_count"), np.resize(numbers("leaf_count"), len(leaf_values))),
        codes=codes,
        output=output,
    )


def _is_categorical(feature_info: str) -> bool:
    """Tell a feature's kind from its info, which is `[MIN:MAX]`, codes joined by colons, or `none` for a constant."""
    return feature_info != "none" and not feature_info.startswith("[")


def _match_score(values: Categories, feature_info: str, is_text: bool | None) -> int | None:
    """Return how well a list of categories suits a feature, or None if it cannot be that feature's.

    `feature_info` has the codes or the range that training saw.
    """
    if is_text is not None and values and is_text != isinstance(values[0], str):
        return None
    if feature_info == "none":  # it was constant
        return 0
    codes = [float(code) for code in feature_info.strip("[]").split(":")]
    lowest_code = -1 if _is_categorical(feature_info) else 0
    if min(codes) < lowest_code or max(codes) >= len(values) or not all(code.is_integer() for code in codes):
        return None
    # An ordered category is split as a number, but most are not. Among text a wrong choice would fail every request.
    return 2 * _is_categorical(feature_info) + (max(codes) == len(values) - 1 and isinstance(values[0], str))


def _match_categories(
    stored: list[Categories], names: list[str], feature_infos: list[str], texts: Sequence[bool | None]
) -> dict[int, Categories]:
    """Work out which feature each stored list of categories belongs to.

    The file has the categories of pandas' category columns in order, but does not say which columns those were. This
    finds the best assignment that keeps that order, by dynamic programming, and refuses a tie.
    """
    # For each number of lists assigned so far, this has the best score, and up to two assignments that reach it.
    best: dict[int, tuple[int, list[tuple[int, ...]]]] = {0: (0, [()])}
    for index, is_text in enumerate(texts):
        # A text feature must take a list. Any other may be skipped.
        reached = {} if is_text else dict(best)
        for count, (score, assignments) in best.items():
            if (
                count < len(stored)
                and (match_score := _match_score(stored[count], feature_infos[index], is_text)) is not None
            ):
                rival_score, rivals = reached.get(count + 1, (-1, []))
                if score + match_score >= rival_score:
                    tied = rivals if score + match_score == rival_score else []
                    reached[count + 1] = (
                        score + match_score,
                        [*tied, *((*assignment, index) for assignment in assignments)][:2],
                    )
        best = reached
    assignments = best.get(len(stored), (0, []))[1]
    if len(assignments) > 1:
        raise SpecError(
            "the file lists categories but not their columns, which may be "
            + " or ".join(listing(names[index] for index in assignment) for assignment in assignments),
            "Give each category column's values here, in the order of `df[COLUMN].cat.categories`.\n"
            "Or say which columns are text, as in `inputs: {COLUMN: {dtype: string}}`.",
            key=("model", "categories"),
        )
    if not assignments and not any(texts):
        cause = f"the file lists the categories of {len(stored)} columns, which fit none of these types"
        raise SpecError(cause, "Feed the model those columns' raw values, or list `categories`.", key=("model", "path"))
    return dict(zip(assignments[0], stored, strict=True)) if assignments else {}


def _predict(text: str, rows: Array) -> Array | None:
    if importlib.util.find_spec("lightgbm") is None:
        return None
    return np.asarray(importlib.import_module("lightgbm").Booster(model_str=text).predict(rows))
