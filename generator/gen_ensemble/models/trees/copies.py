"""The columns that the trees read: a copy of a feature for each way in which they treat it.

What a missing value does is settled here, so that every node can be `value <= threshold`, the runtime's fastest.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT64
from gen_ensemble.models.trees.forest import Forest, Tree

# A categorical feature's code when it is missing, and when it is negative.
MISSING, _NEGATIVE = -2, -1
# So many of the sets of codes that rows meet most get a column that says whether a row is in them. Others are searched.
_MOST_SETS, _MOST_CODES = 512, 4096
# A feature, and the codes for which a node's test is true.
CodeSet = tuple[int, frozenset[int]]


class Copy(NamedTuple):
    feature: int
    by_code: bool = False
    zero_is_missing: bool = False
    missing_passes: bool = False
    negated: bool = False


def code_set(tree: Tree, node: int) -> CodeSet:
    return int(tree.feature[node]), frozenset(
        [*tree.codes[node].tolist(), *([MISSING] if tree.missing_left[node] else [])]
    )


class Copies:
    def __init__(self, forest: Forest) -> None:
        self._forest, met = forest, Counter[CodeSet]()
        for tree in forest.trees:
            for node, codes in tree.codes.items():
                if codes.max(initial=0) < _MOST_CODES:
                    met[code_set(tree, node)] += tree.cover[node] / max(tree.cover[0], 1e-30)
        chosen = sorted((one for one, _ in met.most_common(_MOST_SETS)), key=lambda one: one[0])
        # By set: its column, which is 0 for the codes in it and else 1. These come first.
        self.sets = {one: place for place, one in enumerate(chosen)}
        self._places: dict[Copy, int] = {}
        self.place(Copy(0))

    def place(self, copy: Copy) -> int:
        return self._places.setdefault(copy, len(self.sets) + len(self._places))

    def of(self, features: Value) -> Value:
        """`[rows, columns]`, once all have been asked for."""
        if self._forest.zero:
            features = features.replace(features.op("Abs") <= self._forest.zero, 0)
        by_feature = defaultdict(list)
        for feature, codes in self.sets:
            by_feature[feature].append(codes)
        tested = [self._tests(features.take(feature, axis=1), sets) for feature, sets in by_feature.items()]
        first, *others = *tested, self._copies(features)
        return first.append(*others, axis=1)

    def _codes(self, values: Value) -> Value:
        negative = values <= -1 if self._forest.truncates else values < 0
        return values.op("Abs").op("Floor").replace(negative, _NEGATIVE).replace(values.is_nan(), MISSING)

    def _tests(self, values: Value, sets: list[frozenset[int]]) -> Value:
        end = max(max(codes, default=0) for codes in sets) + 1
        table = np.ones((end - MISSING + 1, len(sets)), values.dtype)
        for place, codes in enumerate(sets):
            table[[code - MISSING for code in codes], place] = 0
        return values.graph.constant(table).take((self._codes(values).at_most(end) - MISSING).cast(INT64))

    def _copies(self, features: Value) -> Value:
        feature, by_code, zero, passes, negated = (np.array(one) for one in zip(*self._places, strict=True))
        constant, values = features.graph.constant, features.take(feature.astype(INT64), axis=1)
        missing = values.is_nan() | (values.equals(0) & constant(zero)) if zero.any() else values.is_nan()
        # NaN is at most no threshold, and -inf at most every one.
        plain = (values * np.where(negated, -1, 1)).replace(missing, np.where(passes, -math.inf, math.nan))
        return plain.replace(constant(by_code), self._codes(values)) if by_code.any() else plain
