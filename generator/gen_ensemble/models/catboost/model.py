"""Describes a CatBoost model. The readers of both its formats produce a `CatBoostModel`.

CatBoost knows a category only by a 32-bit hash of its text. A tree tests that hash itself (a one-hot feature), or a
CTR: a statistic of the training rows that had the same category, or the same combination of categories.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gen_ensemble.data.columns import FLOAT32, Array

# In a table of CTRs, this key marks a cell that is not in use.
NO_KEY = -1
MEAN_CTRS = ("BinarizedTargetMeanValue", "FloatTargetMeanValue")
COUNTER_CTRS = ("Counter", "FeatureFreq")


class Unsupported(Exception):
    """The file is intact, but cannot be served. The arguments are the cause and the remedy."""


@dataclass(frozen=True)
class CatBoostFeature:
    name: str
    # Its place among all the model's features. Elsewhere, a feature is numbered among those of its own kind.
    position: int
    # Whether a missing number lies above every border. Otherwise it lies below.
    nan_is_largest: bool = False


@dataclass(frozen=True)
class NumberSplit:
    """This holds where a numeric feature is above the border."""

    feature: int
    border: float


@dataclass(frozen=True)
class OneHotSplit:
    """This holds where a categorical feature has this hash."""

    feature: int
    hash: int


@dataclass(frozen=True)
class CtrSplit:
    """This holds where a CTR is above its border of that number."""

    ctr: int
    border_number: int


Split = NumberSplit | OneHotSplit | CtrSplit


@dataclass(frozen=True)
class Combination:
    """What training rows were grouped by: some categorical features, and the outcomes of some splits."""

    features: tuple[int, ...]
    splits: tuple[NumberSplit | OneHotSplit, ...] = ()


@dataclass(frozen=True, eq=False)
class CtrTable:
    """What training counted for each group of rows."""

    # The hash of each group, as int64.
    keys: Array
    # A row for each key. It has a count for each class of the target, or a sum and a count, or just a count.
    counts: Array
    # What a counter is divided by.
    denominator: int


@dataclass(frozen=True, eq=False)
class Ctr:
    combination: Combination
    kind: str
    table: CtrTable
    target_border: int
    prior_numerator: float
    prior_denominator: float
    shift: float
    scale: float
    borders: Array

    def bins(self, counts: Array) -> Array:
        """Return how many of the borders lie below the CTR of each row of counts."""
        if self.kind in MEAN_CTRS:
            part, whole = counts.T
        elif self.kind in COUNTER_CTRS:
            part = counts[:, 0]
            whole = np.full(len(counts), self.table.denominator)
        elif self.kind == "Buckets":
            part = counts[:, self.target_border]
            whole = counts.sum(axis=1)
        elif self.kind == "Borders":
            part = counts[:, self.target_border + 1 :].sum(axis=1)
            whole = counts.sum(axis=1)
        else:
            raise Unsupported(f"the model has a CTR of the unknown type {self.kind}", "Train it with other CTRs.")
        # Many values lie just at a border, so each step must round to float32 as it does in CatBoost.
        numerator = part.astype(FLOAT32) + np.float32(self.prior_numerator)
        denominator = whole.astype(FLOAT32) + np.float32(self.prior_denominator)
        with np.errstate(all="ignore"):
            values = (numerator / denominator + np.float32(self.shift)) * np.float32(self.scale)
        return np.where(np.isnan(values), 0, np.searchsorted(self.borders, values))


@dataclass(frozen=True, eq=False)
class SymmetricTree:
    """A tree with one split for each level. The nth split gives the nth lowest bit of the leaf's number."""

    splits: Sequence[int]
    # `[2 ** levels, outputs]`.
    leaves: Array


@dataclass(frozen=True, eq=False)
class Branch:
    """A node of a tree that is not symmetric. A leaf is an array, with a value for each output."""

    split: int
    if_false: Branch | Array
    if_true: Branch | Array


@dataclass(frozen=True)
class CatBoostModel:
    """A model whose raw scores are `scale * (the sum of its trees) + bias`."""

    numeric: Sequence[CatBoostFeature]
    categorical: Sequence[CatBoostFeature]
    ctrs: Sequence[Ctr]
    # The trees refer to these by number.
    splits: Sequence[Split]
    # A model has trees of only one of these kinds.
    symmetric_trees: Sequence[SymmetricTree]
    other_trees: Sequence[Branch | Array]
    scale: float
    # It has a value for each output.
    bias: Array
    # The file's records of training, such as `params` and `class_params`.
    info: Mapping[str, Any]

    @property
    def width(self) -> int:
        return len(self.numeric) + len(self.categorical)

    @property
    def names(self) -> list[str]:
        """Return the features' names in training order, or none if the model was trained on an array."""
        features = sorted((*self.numeric, *self.categorical), key=lambda feature: feature.position)
        if all(feature.name in ("", str(feature.position)) for feature in features):
            return []
        return [feature.name for feature in features]


def numbered_splits(
    borders: Iterable[Iterable[float]], one_hot: Iterable[tuple[int, Iterable[int]]], ctrs: Sequence[Ctr]
) -> list[Split]:
    """List the splits in the order in which CatBoost numbers them.

    `borders` has those of each numeric feature, and `one_hot` has some categorical features, each with its hashes.
    """
    return [
        *(NumberSplit(feature, border) for feature, own in enumerate(borders) for border in own),
        *(OneHotSplit(feature, value) for feature, values in one_hot for value in values),
        *(CtrSplit(number, border) for number, ctr in enumerate(ctrs) for border in range(len(ctr.borders))),
    ]


def refuse_features(kind: str, names: Sequence[str]) -> None:
    """Refuse text or embedding features, from which CatBoost computes others with models of their own."""
    if names:
        raise Unsupported(
            f"CatBoost's {kind} features cannot be served, and the model has {', '.join(names)}",
            f"Train it without `{kind}_features`. Give it numbers or categories that are made from those columns.",
        )
