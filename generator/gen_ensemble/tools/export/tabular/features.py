"""The columns that pass from step to step: each is still a raw column, or is computed in the graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT64, Array


@dataclass(frozen=True)
class Raw:
    """A column of the request. Only a later step shows whether it is a number or a category."""

    name: str
    # What imputers have done to it, in order: each is a value that counts as missing, and what took its place.
    fills: tuple[tuple[Any, Any], ...] = ()

    def filled(self, value: Any) -> Any:
        for missing, fill in self.fills:
            value = fill if category_key(value) == category_key(missing) else value
        return value


@dataclass(frozen=True, eq=False)
class Block:
    """Some float64 columns, `[rows, width]`.

    A one-hot block may be very wide, so it is never spelled out unless it must be. Its `values` has just two rows: each
    column's value where it is cold, and where it is hot. A column is hot where `code` equals its entry of `hot_codes`.
    """

    values: Value
    code: Value | None = None
    hot_codes: Array | None = None

    def take(self, positions: Sequence[int]) -> Block:
        hot_codes = None if self.hot_codes is None else self.hot_codes[list(positions)]
        return Block(self.values.take(list(positions), axis=1), self.code, hot_codes)

    def spelled_out(self) -> Value:
        if self.code is None or self.hot_codes is None:
            return self.values
        return self.values.take(0).replace(self.code.equals(self.hot_codes), self.values.take(1))


@dataclass(frozen=True)
class Computed:
    block: Block
    position: int = 0


Feature = Raw | Computed


@dataclass(frozen=True)
class Matrix:
    """What a step is given."""

    features: Sequence[Feature]
    # The library's own values for the user's rows. They show the types, and whether the matrix is sparse.
    data: Any

    @property
    def is_sparse(self) -> bool:
        return hasattr(self.data, "tocsr")


def category_key(value: Any) -> Any:
    """Returns what stands for a value in a dict. NaN equals nothing, and scikit-learn tells it from None."""
    is_nan = isinstance(value, float | np.floating) and np.isnan(value)
    return ("NaN",) if is_nan or type(value).__name__ == "NAType" else value


def is_null(value: Any) -> bool:
    return value is None or isinstance(category_key(value), tuple)


def columns_of(block: Block, width: int) -> list[Computed]:
    return [Computed(block, position) for position in range(width)]


def blocks_of(features: Sequence[Computed]) -> list[tuple[Block, list[int]]]:
    """Gathers features into few blocks, each with its columns' places among the features. One has all plain columns."""
    places: dict[Block, list[int]] = defaultdict(list)
    for place, feature in enumerate(features):
        places[feature.block].append(place)
    blocks = [(block.take([features[place].position for place in own]), own) for block, own in places.items()]
    one_hot = [(block, own) for block, own in blocks if block.code]
    plain = [(block, own) for block, own in blocks if not block.code]
    if not plain:
        return one_hot
    first, *others = (block.values for block, _ in plain)
    return [(Block(first.append(*others, axis=1)), [place for _, own in plain for place in own]), *one_hot]


def map_columns(features: Sequence[Computed], compute: Callable[[Value, list[int]], Value]) -> list[Computed]:
    """Applies an elementwise function, which is given a matrix and its columns' places among the features."""
    results: dict[int, Computed] = {}
    for block, places in blocks_of(features):
        mapped = replace(block, values=compute(block.values, places))
        results |= dict(zip(places, columns_of(mapped, len(places)), strict=True))
    return [results[place] for place in range(len(features))]


def stacked(features: Sequence[Computed]) -> Value:
    """Returns the features side by side, `[rows, features]`."""
    blocks = blocks_of(features)
    first, *others = (block.spelled_out() for block, _ in blocks)
    order = np.argsort([place for _, places in blocks for place in places])
    return first.append(*others, axis=1).take(order, axis=1)


def has_nan(features: Sequence[Computed]) -> Value | None:
    """Returns which rows have a NaN, `[rows, 1]`, unless none can."""
    plain = [feature for feature in features if not feature.block.code]
    return stacked(plain).is_nan().cast(FLOAT64).sum(1, keep=True) > 0 if plain else None
