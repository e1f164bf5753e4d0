"""What LightGBM's `save_model` writes."""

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
from gen_ensemble.models.trees.forest import Categories, Forest, Tree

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
_STORED = "pandas_categorical:"


def read_lightgbm(path: Path, data: bytes, iterations: str | None) -> Forest:
    """The file holds only the rounds up to the best, unless it was saved with more on purpose."""
    text = data.decode("utf-8-sig").replace("\r\n", "\n")
    body, ended, rest = text.partition("\nend of trees")
    if not text.startswith("tree\n") or not ended:
        cause = "this is not a whole model in LightGBM's text format"
        raise Error(cause, f"Save it with `{SAVE}`; in scikit-learn, that is `model.booster_`.", where=path)
    head, *blocks = (dict(line.partition("=")[::2] for line in part.split("\n")) for part in body.split("\nTree="))
    objective, *options = head.get("objective", "custom").split()
    if objective not in _LINKS:
        raise Error(f"the objective {objective} is not supported", "Train with another.", where=path)
    if any(block.get("is_linear") == "1" for block in blocks):
        raise Error("linear leaves are not supported", "Train without `linear_tree`.", where=path)
    outputs, names, seen = (
        int(head["num_tree_per_iteration"]),
        head["feature_names"].split(" "),
        head["feature_infos"].split(" "),
    )
    scale = float(dict(option.partition(":")[::2] for option in options).get("sigmoid", 1))
    stored = json.loads(rest.rpartition(_STORED)[2]) if _STORED in rest else None
    return Forest(
        [_tree(block, number % outputs) for number, block in enumerate(blocks)],
        [] if names == [f"Column_{place}" for place in range(len(names))] else names,
        len(names),
        FLOAT64,
        np.zeros(outputs),
        "signed_square" if "sqrt" in options else _LINKS[objective],
        scale * outputs / len(blocks) if "average_output" in head and blocks else scale,
        frozenset(place for place, one in enumerate(seen) if _is_categorical(one)),
        truncates=True,
        zero=_ZERO,
        categories=functools.partial(_owners, stored or [], names, seen),
        original=functools.partial(_predict, text),
    )


def _tree(block: dict[str, str], output: int) -> Tree:
    def numbers(name: str, dtype: DType = INT64) -> Array:
        return np.array(block.get(name, "").split(), dtype)

    values, kinds, threshold = numbers("leaf_value", FLOAT64), numbers("decision_type"), numbers("threshold", FLOAT64)
    inner, leaves = len(values) - 1, np.full(len(values), -1)
    left, right = (np.where(one < 0, inner + ~one, one) for one in (numbers("left_child"), numbers("right_child")))
    # In a decision's bits: whether it is categorical, whether what is missing goes left, and whether that is nothing,
    # zero or NaN. Where it is nothing, NaN counts as 0.
    by_code, missing = kinds & 1 > 0, kinds >> 2 & 3
    missing_left = np.where(missing == 0, threshold >= 0, kinds & 2 > 0) & ~by_code
    bounds, words, codes = numbers("cat_boundaries"), numbers("cat_threshold").astype("<u4"), {}
    for node in np.flatnonzero(by_code).tolist():
        own = words[bounds[int(threshold[node])] : bounds[int(threshold[node]) + 1]]
        codes[node] = np.flatnonzero(np.unpackbits(own.view(np.uint8), bitorder="little"))
    return Tree(
        np.append(left, leaves),
        np.append(right, leaves),
        np.append(numbers("split_feature"), leaves),
        np.append(threshold, values),
        np.append(missing_left, leaves > 0),
        np.append((missing == 1) & ~by_code, leaves > 0),
        np.append(numbers("internal_count"), np.resize(numbers("leaf_count"), len(values))),
        codes,
        output,
    )


def _is_categorical(seen: str) -> bool:
    return seen != "none" and not seen.startswith("[")


def _fit(values: Categories, seen: str, is_text: bool | None) -> int | None:
    """How well a list of categories suits a feature, given the codes or range that training saw. None: not at all."""
    if is_text is not None and values and is_text != isinstance(values[0], str):
        return None
    if seen == "none":  # it was constant
        return 0
    codes = [float(one) for one in seen.strip("[]").split(":")]
    if min(codes) < -_is_categorical(seen) or max(codes) >= len(values) or not all(one.is_integer() for one in codes):
        return None
    # An ordered category is split as a number, but most are not. Among text a wrong choice would fail every request.
    return 2 * _is_categorical(seen) + (max(codes) == len(values) - 1 and isinstance(values[0], str))


def _owners(
    stored: list[Categories], names: list[str], seen: list[str], texts: Sequence[bool | None]
) -> dict[int, Categories]:
    """The file lists the categories of pandas' category columns in order, but not which columns those were."""
    # By how many lists are placed: the best score so far, and up to two ways to get it.
    best: dict[int, tuple[int, list[tuple[int, ...]]]] = {0: (0, [()])}
    for place, is_text in enumerate(texts):
        reached = {} if is_text else dict(best)
        for count, (score, ways) in best.items():
            if count < len(stored) and (fit := _fit(stored[count], seen[place], is_text)) is not None:
                held, others = reached.get(count + 1, (-1, []))
                if score + fit >= held:
                    tied = others if score + fit == held else []
                    reached[count + 1] = score + fit, [*tied, *((*way, place) for way in ways)][:2]
        best = reached
    ways = best.get(len(stored), (0, []))[1]
    if len(ways) > 1:
        raise SpecError(
            "the file lists categories but not their columns, which may be "
            + " or ".join(listing(names[place] for place in way) for way in ways),
            "Give each category column's values here, in the order of `df[COLUMN].cat.categories`.\n"
            "Or say which columns are text, as in `inputs: {COLUMN: {dtype: string}}`.",
            key=("model", "categories"),
        )
    if not ways and not any(texts):
        cause = f"the file lists the categories of {len(stored)} columns, which fit none of these types"
        raise SpecError(cause, "Feed the model those columns' raw values, or list `categories`.", key=("model", "path"))
    return dict(zip(ways[0], stored, strict=True)) if ways else {}


def _predict(text: str, rows: Array) -> Array | None:
    if importlib.util.find_spec("lightgbm") is None:
        return None
    return np.asarray(importlib.import_module("lightgbm").Booster(model_str=text).predict(rows))
