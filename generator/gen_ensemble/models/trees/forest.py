"""Describes a boosted tree model in terms that XGBoost and LightGBM share. Both readers produce a `Forest`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gen_ensemble.data.columns import Array, DType, Scalar

# The least distance that the link `expectiles` keeps between two outputs.
EXPECTILE_GAP = 1e-6


@dataclass(frozen=True)
class DecisionTree:
    """One tree. Each array has an entry for each node, and the first node is the root."""

    # The numbers of a node's children, which are -1 in a leaf.
    left: Array
    right: Array
    feature: Array
    # A value up to this goes left. In a leaf it is the leaf's value.
    threshold: Array
    missing_left: Array
    zero_is_missing: Array
    # How much of the training data reached the node.
    cover: Array
    # For each categorical node, this has the codes that go left. All others, including negative ones, go right.
    codes: dict[int, Array]
    # The number of the model's output that the tree adds to.
    output: int


@dataclass(frozen=True)
class TruncatedCategory:
    """A category of which the file has only the start and the length in characters, which is -1 if it is unknown."""

    start: str
    length: int


Categories = Sequence[Scalar | TruncatedCategory]


@dataclass(frozen=True)
class Forest:
    """A model whose predictions are `link(scale * (base + the sum of its trees))`."""

    trees: list[DecisionTree]
    # The features' names. There are none if the model was trained on an array.
    names: list[str]
    # The number of features.
    width: int
    # The type in which the library compares and sums.
    dtype: DType
    # The value at which each output's sum starts.
    base: Array
    # A key of `convert.LINKS`.
    link: str
    scale: float = 1.0
    # The features that are split by code.
    categorical: frozenset[int] = frozenset()
    # Whether the library rounds a code toward zero, so that -0.5 is the code 0.
    truncates: bool = False
    # Whether training may have turned those features' values into codes without recording how.
    may_lack_categories: bool = False
    # The size up to which a value counts as zero.
    zero: float = 0.0
    # This takes whether each feature's column is known to hold text. It returns, for each feature that has stored
    # categories, their values in the order of their codes.
    categories: Callable[[Sequence[bool | None]], dict[int, Categories]] = lambda texts: {}
    # This returns the library's own predictions for `[rows, features]`, or None if the library is not installed.
    original: Callable[[Array], Array | None] = lambda rows: None
