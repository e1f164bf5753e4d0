"""Prepares the columns that the trees read: a copy of a feature for each way in which they treat it.

What a missing value or a category does is settled here, so that every node can test `value <= threshold`, which is the
runtime's fastest kind of node.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT64
from gen_ensemble.models.trees.forest import DecisionTree, Forest

# These are a categorical feature's code when it is missing, and when it is negative.
MISSING = -2
_NEGATIVE = -1
# The sets of codes that rows meet most often each get a column that says whether a row is in the set. A node with any
# other set becomes a binary search.
_MOST_SETS = 512
_MOST_CODES = 4096
# A code set is a feature, and the codes for which a node's test is true.
CodeSet = tuple[int, frozenset[int]]


class FeatureCopy(NamedTuple):
    """One way of presenting a feature to the trees."""

    feature: int
    # The copy holds the feature's categorical code.
    by_code: bool = False
    zero_is_missing: bool = False
    # A missing value passes every test of this copy. Otherwise it fails every one.
    missing_passes: bool = False
    negated: bool = False


def code_set(tree: DecisionTree, node: int) -> CodeSet:
    """Return the feature of a categorical node, and the codes that go left there."""
    codes = tree.codes[node].tolist()
    if tree.missing_left[node]:
        codes.append(MISSING)
    return int(tree.feature[node]), frozenset(codes)


class FeatureCopies:
    """Numbers the columns as the trees ask for them, and then emits the matrix that holds them all."""

    def __init__(self, forest: Forest) -> None:
        self._forest = forest
        # This estimates how often a row meets each set, from the share of the training data that did.
        visits = Counter[CodeSet]()
        for tree in forest.trees:
            for node, codes in tree.codes.items():
                if codes.max(initial=0) < _MOST_CODES:
                    visits[code_set(tree, node)] += tree.cover[node] / max(tree.cover[0], 1e-30)
        most_visited = [candidate for candidate, _ in visits.most_common(_MOST_SETS)]
        sorted_by_feature = sorted(most_visited, key=lambda candidate: candidate[0])
        # A set's column is 0 for the codes in the set, and else 1. These columns come before the copies.
        self.set_columns = {chosen: column for column, chosen in enumerate(sorted_by_feature)}
        self._copy_columns: dict[FeatureCopy, int] = {}
        # The matrix needs a column even if no tree has a split.
        self.column_of(FeatureCopy(0))

    def column_of(self, copy: FeatureCopy) -> int:
        """Return the number of the column that holds this copy, which is added if it is new."""
        return self._copy_columns.setdefault(copy, len(self.set_columns) + len(self._copy_columns))

    def of(self, features: Value) -> Value:
        """Return the `[rows, columns]` matrix. Call this after every column has been asked for."""
        if self._forest.zero:
            features = features.replace(features.op("Abs") <= self._forest.zero, 0)
        by_feature = defaultdict(list)
        for feature, codes in self.set_columns:
            by_feature[feature].append(codes)
        tested = [self._set_tests(features.take(feature, axis=1), sets) for feature, sets in by_feature.items()]
        first, *others = [*tested, self._copies(features)]
        return first.append(*others, axis=1)

    def _codes(self, values: Value) -> Value:
        """Return the categorical code that the library reads each value as."""
        negative = values <= -1 if self._forest.truncates else values < 0
        return values.op("Abs").op("Floor").replace(negative, _NEGATIVE).replace(values.is_nan(), MISSING)

    def _set_tests(self, values: Value, sets: list[frozenset[int]]) -> Value:
        """Return the columns of one feature's sets, by looking its code up in a table with a row for each code."""
        end = max(max(codes, default=0) for codes in sets) + 1
        table = np.ones((end - MISSING + 1, len(sets)), values.dtype)
        for column, codes in enumerate(sets):
            table[[code - MISSING for code in codes], column] = 0
        return values.graph.constant(table).take((self._codes(values).at_most(end) - MISSING).cast(INT64))

    def _copies(self, features: Value) -> Value:
        """Return the columns of all the copies."""
        feature, by_code, zero_is_missing, missing_passes, negated = map(
            np.array, zip(*self._copy_columns, strict=True)
        )
        graph = features.graph
        values = features.take(feature.astype(INT64), axis=1)
        missing = values.is_nan()
        if zero_is_missing.any():
            missing = missing | (values.equals(0) & graph.constant(zero_is_missing))
        # NaN fails every test `value <= threshold`, and -inf passes every one.
        plain = (values * np.where(negated, -1, 1)).replace(missing, np.where(missing_passes, -math.inf, math.nan))
        return plain.replace(graph.constant(by_code), self._codes(values)) if by_code.any() else plain
