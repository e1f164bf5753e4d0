"""Converts a forest to an ONNX graph, in which every row reaches the same leaves as in the library.

Each output is one TreeEnsembleRegressor node, followed by the model's link function. Every split is rewritten as `value
<= threshold` on a column that `copies.py` prepares.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import numpy_helper

from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT64
from gen_ensemble.models.trees.copies import MISSING, FeatureCopies, FeatureCopy, code_set
from gen_ensemble.models.trees.forest import EXPECTILE_GAP, DecisionTree, Forest

FEATURES = "features"
PREDICTION = "prediction"
# Up to this size of a sum, float32 holds it to a millionth.
_LARGEST_PLAIN_SUM = 16


def _softmax(sums: Value) -> Value:
    powers = (sums - sums.op("ReduceMax", [1])).op("Exp")
    return powers / powers.sum(1, keep=True)


def _softplus(sums: Value) -> Value:
    return sums.at_least(0) + ((sums.op("Abs") * -1).op("Exp") + 1).op("Log")


def _sorted(sums: Value) -> Value:
    return sums.graph.ops("TopK", sums, sums.size(1), dtypes=[None, INT64], largest=0)[0]


def _expectiles(sums: Value) -> Value:
    """Accumulate the sums. Each after the first gives the gap to the expectile before it, so that none cross."""
    gaps = _softplus(sums.slice(1, axis=1)) + EXPECTILE_GAP
    return sums.slice(0, 1, axis=1).append(gaps, axis=1).op("CumSum", 1)


# A link function turns the trees' sums, `[rows, outputs]`, into predictions.
LINKS: dict[str, Callable[[Value], Value]] = {
    "identity": lambda sums: sums,
    "sigmoid": lambda sums: ((sums * -1).op("Exp") + 1).op("Reciprocal"),
    "exp": lambda sums: sums.op("Exp"),
    "softplus": _softplus,
    "sorted": _sorted,
    "expectiles": _expectiles,
    "softmax": _softmax,
    "argmax": lambda sums: sums.cast(FLOAT32).op("ArgMax", dtype=INT64, axis=1).cast(sums.dtype),
    "step": lambda sums: (sums > 0).cast(sums.dtype),
    "signed_square": lambda sums: sums * sums.op("Abs"),
}


def convert(forest: Forest) -> Graph:
    """Return a graph that takes the matrix `FEATURES` and gives `PREDICTION`."""
    graph = Graph()
    prediction = predict(forest, graph.input(FEATURES, forest.dtype, [-1, forest.width]))
    graph.output(PREDICTION, prediction, [-1, 1 if forest.link == "argmax" else len(forest.base)])
    return graph


def predict(forest: Forest, features: Value) -> Value:
    """Return the forest's predictions for `[rows, features]`."""
    copies = FeatureCopies(forest)
    ensembles = [_TreeEnsemble(copies) for _ in forest.base]
    for ensemble, base in zip(ensembles, forest.base.tolist(), strict=True):
        # The base score comes first, so that float32 rounds as it does in XGBoost.
        ensemble.add_constant(base)
    for tree in forest.trees:
        ensembles[tree.output].add(tree)
    matrix = copies.of(features)
    precise = forest.link in ("identity", "exp", "signed_square")
    first, *others = (ensemble.sum(matrix, precise) for ensemble in ensembles)
    sums = first.append(*others, axis=1).cast(FLOAT64)
    prediction = LINKS[forest.link](sums * forest.scale if forest.scale != 1 else sums)
    return prediction.cast(forest.dtype)


@dataclass
class _TreeEnsemble:
    """The trees of one output, as the flat list of nodes that TreeEnsembleRegressor takes."""

    copies: FeatureCopies
    tree_count: int = 0
    # Each node is its tree's number, its own number in that tree, the column that it tests, its threshold, and the
    # numbers of its true and false children. A leaf has its value in place of the threshold, and -1 for its children.
    nodes: list[tuple[int, int, int, float, int, int]] = field(default_factory=list)

    def add_constant(self, value: float) -> None:
        """Add a tree that is a single leaf."""
        self._add_leaf(0, value)
        self.tree_count += 1

    def _add_leaf(self, number: int, value: float) -> None:
        self.nodes.append((self.tree_count, number, 0, value, -1, -1))

    def _add_split(self, number: int, column: int, threshold: float, true_child: int, false_child: int) -> None:
        self.nodes.append((self.tree_count, number, column, threshold, true_child, false_child))

    def add(self, tree: DecisionTree) -> None:
        """Add the nodes that the tree's root leads to. Pruning leaves others behind in the file."""
        arrays = (tree.left, tree.right, tree.feature, tree.threshold, tree.missing_left, tree.zero_is_missing)
        tree_nodes = list(zip(*(array.tolist() for array in arrays), strict=True))
        cover = tree.cover.tolist()
        # `-value <= opposite` holds just where `value <= threshold` does not.
        opposite = np.nextafter(-tree.threshold, -np.inf, dtype=tree.threshold.dtype).tolist()
        spare_numbers = iter(range(len(tree_nodes), 2**31))
        reached = [0]
        for number in reached:
            left, right, feature, threshold, missing_left, zero_is_missing = tree_nodes[number]
            if left < 0:
                self._add_leaf(number, threshold)
                continue
            if min(left, right) <= 0 or len(reached) >= len(tree_nodes):
                raise ValueError("a tree has a loop")
            reached += [left, right]
            if number in tree.codes and (column := self.copies.set_columns.get(code_set(tree, number))) is not None:
                self._add_split(number, column, 0.5, left, right)
            elif number in tree.codes:
                _, codes = code_set(tree, number)
                runs = [(end, left if inside else right) for end, inside in _code_runs(codes)]
                self._add_binary_search(
                    number, self.copies.column_of(FeatureCopy(feature, by_code=True)), runs, spare_numbers
                )
            elif cover[left] > cover[right] and abs(threshold) < math.inf:
                # The false child is next in memory, so the test is reversed to send most rows that way.
                column = self.copies.column_of(
                    FeatureCopy(feature, False, zero_is_missing, not missing_left, negated=True)
                )
                self._add_split(number, column, opposite[number], right, left)
            else:
                column = self.copies.column_of(FeatureCopy(feature, False, zero_is_missing, missing_left))
                self._add_split(number, column, threshold, left, right)
        self.tree_count += 1

    def _add_binary_search(
        self, number: int, column: int, runs: Sequence[tuple[float, int]], spare_numbers: Iterator[int]
    ) -> None:
        """Add splits that find the run which a code lies in. Each run is its last code, and the child that it leads to.

        The runtime lets nodes share a child only on their true side, so every run is reached on that side.
        """
        half = max(len(runs) // 2, 1)
        lower = runs[:half]
        upper = runs[half:]
        last_lower_code, last_lower_child = lower[-1]
        true_child = last_lower_child if half == 1 else next(spare_numbers)
        false_child = next(spare_numbers)
        self._add_split(number, column, last_lower_code, true_child, false_child)
        if half > 1:
            self._add_binary_search(true_child, column, lower, spare_numbers)
        if upper:
            self._add_binary_search(false_child, column, upper, spare_numbers)
        else:
            # No row reaches this leaf, since the last run ends at infinity.
            self._add_leaf(false_child, 0.0)

    def sum(self, matrix: Value, precise: bool) -> Value:
        """Return the sum of the leaves that each row reaches, `[rows, 1]`.

        The operator gives float32. So if `precise`, a large float64 sum is made in two parts, one of which is exact.
        """
        trees, numbers, columns, values, true_children, false_children = map(np.array, zip(*self.nodes, strict=True))
        is_leaf = true_children < 0
        parts = [values[is_leaf]]
        largest_sum = 0
        if precise:
            tree_starts = np.flatnonzero(np.diff(trees, prepend=-1))
            largest_sum = np.maximum.reduceat(np.abs(np.where(is_leaf, values, 0)), tree_starts).sum()
        if matrix.dtype == FLOAT64 and _LARGEST_PLAIN_SUM < largest_sum < math.inf:
            # Any sum of multiples of this step is exact in float32.
            step = 2.0 ** (math.ceil(math.log2(largest_sum)) - 22)
            coarse = np.round(parts[0] / step) * step
            parts = [coarse, parts[0] - coarse]
        thresholds = np.where(is_leaf, 0, values)
        weights = np.stack(parts, axis=1).ravel()
        if matrix.dtype == FLOAT64:
            float_attributes: dict[str, Any] = {
                "nodes_values_as_tensor": numpy_helper.from_array(thresholds),
                "target_weights_as_tensor": numpy_helper.from_array(weights),
            }
        else:
            float_attributes = {"nodes_values": thresholds.tolist(), "target_weights": weights.tolist()}
        sums = matrix.op(
            "TreeEnsembleRegressor",
            dtype=FLOAT32,
            domain="ai.onnx.ml",
            n_targets=len(parts),
            nodes_treeids=trees.tolist(),
            nodes_nodeids=numbers.tolist(),
            nodes_featureids=columns.tolist(),
            nodes_modes=np.where(is_leaf, "LEAF", "BRANCH_LEQ").tolist(),
            nodes_truenodeids=np.maximum(true_children, 0).tolist(),
            nodes_falsenodeids=np.maximum(false_children, 0).tolist(),
            target_treeids=np.repeat(trees[is_leaf], len(parts)).tolist(),
            target_nodeids=np.repeat(numbers[is_leaf], len(parts)).tolist(),
            target_ids=list(range(len(parts))) * int(is_leaf.sum()),
            **float_attributes,
        ).cast(matrix.dtype)
        return sums.sum(1, keep=True) if len(parts) > 1 else sums


def _code_runs(codes: frozenset[int]) -> list[tuple[float, bool]]:
    """Cut the number line into runs that are all in `codes` or all out. Return each one's end, and whether it is in."""
    ends = sorted({end for code in codes for end in (code - 1, code) if end >= MISSING})
    return [*((end, end in codes) for end in ends if (end in codes) != (end + 1 in codes)), (math.inf, False)]
