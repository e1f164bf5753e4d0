"""A boosted model in terms that both libraries share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gen_ensemble.data.columns import Array, DType, Scalar

# The least distance that the link `expectiles` keeps between two outputs.
EXPECTILE_GAP = 1e-6


@dataclass(frozen=True)
class Tree:
    """Each array has an entry for each node, and the first is the root."""

    # -1 in a leaf.
    left: Array
    right: Array
    feature: Array
    # A value up to this goes left. In a leaf it is the leaf's value.
    threshold: Array
    missing_left: Array
    zero_is_missing: Array
    # How much of the training data reached it.
    cover: Array
    # By categorical node: the codes that go left. All others, negative ones too, go right.
    codes: dict[int, Array]
    # Which of the model's outputs it adds to.
    output: int


@dataclass(frozen=True)
class Damaged:
    """A category of which the file has only the start and the length in characters. That is -1 if unknown."""

    start: str
    length: int


Categories = Sequence[Scalar | Damaged]


@dataclass(frozen=True)
class Forest:
    trees: list[Tree]
    # Empty where it was trained on an array.
    names: list[str]
    width: int
    # What the library compares and sums in.
    dtype: DType
    # By output: where its sum starts.
    base: Array
    # One of `convert.LINKS`, and what the sums are multiplied by before it.
    link: str
    scale: float = 1.0
    # The features that are split by code, and whether -0.5 is the code 0.
    categorical: frozenset[int] = frozenset()
    truncates: bool = False
    # Whether training may have turned those features' values into codes without recording how.
    may_lack_categories: bool = False
    # The size up to which a value counts as zero.
    zero: float = 0.0
    # Given whether each feature's column is known to hold text: by feature, the values in the order of their codes.
    categories: Callable[[Sequence[bool | None]], dict[int, Categories]] = lambda texts: {}
    # The library's own predictions for `[rows, features]`, or None where it is not installed.
    original: Callable[[Array], Array | None] = lambda rows: None
