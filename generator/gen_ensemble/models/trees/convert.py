"""A forest as an ONNX graph, in which every row reaches the library's own leaves."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import numpy_helper

from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT64
from gen_ensemble.models.trees.copies import MISSING, Copies, Copy, code_set
from gen_ensemble.models.trees.forest import EXPECTILE_GAP, Forest, Tree

FEATURES, PREDICTION = "features", "prediction"
# Up to this size of a sum, float32 holds it to a millionth.
_SMALL = 16


def _softmax(sums: Value) -> Value:
    powers = (sums - sums.op("ReduceMax", [1])).op("Exp")
    return powers / powers.sum(1, keep=True)


def _softplus(sums: Value) -> Value:
    return sums.at_least(0) + ((sums.op("Abs") * -1).op("Exp") + 1).op("Log")


def _sorted(sums: Value) -> Value:
    return sums.graph.ops("TopK", sums, sums.size(1), dtypes=[None, INT64], largest=0)[0]


def _expectiles(sums: Value) -> Value:
    """Each sum after the first gives the gap to the expectile before it, so that they never cross."""
    gaps = _softplus(sums.slice(1, axis=1)) + EXPECTILE_GAP
    return sums.slice(0, 1, axis=1).append(gaps, axis=1).op("CumSum", 1)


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
    graph, copies = Graph(), Copies(forest)
    outputs = [_Nodes(copies) for _ in forest.base]
    for nodes, base in zip(outputs, forest.base.tolist(), strict=True):
        nodes.add_constant(base)  # first, so that float32 rounds as in XGBoost
    for tree in forest.trees:
        outputs[tree.output].add(tree)
    matrix = copies.of(graph.input(FEATURES, forest.dtype, [-1, forest.width]))
    first, *others = (
        nodes.sum(matrix, precise=forest.link in ("identity", "exp", "signed_square")) for nodes in outputs
    )
    sums = first.append(*others, axis=1).cast(FLOAT64)
    prediction = LINKS[forest.link](sums * forest.scale if forest.scale != 1 else sums)
    graph.output(PREDICTION, prediction.cast(forest.dtype), [-1, 1 if forest.link == "argmax" else len(outputs)])
    return graph


@dataclass
class _Nodes:
    """The trees of one output, as the operator lists them."""

    copies: Copies
    trees: int = 0
    # Each is a tree, a number in it, a column, a threshold or value, and the numbers of its children, -1 in a leaf.
    rows: list[tuple[int, int, int, float, int, int]] = field(default_factory=list)

    def add_constant(self, value: float) -> None:
        self.rows.append((self.trees, 0, 0, value, -1, -1))
        self.trees += 1

    def add(self, tree: Tree) -> None:
        arrays = (tree.left, tree.right, tree.feature, tree.threshold, tree.missing_left, tree.zero_is_missing)
        nodes = list(zip(*(array.tolist() for array in arrays), strict=True))
        cover, opposite = (
            tree.cover.tolist(),
            np.nextafter(-tree.threshold, -np.inf, dtype=tree.threshold.dtype).tolist(),
        )
        spare, reached = iter(range(len(nodes), 2**31)), [0]
        for number in reached:  # pruning leaves nodes that nothing leads to
            left, right, feature, threshold, missing_left, zero = nodes[number]
            if left < 0:
                self.rows.append((self.trees, number, 0, threshold, -1, -1))
                continue
            if min(left, right) <= 0 or len(reached) >= len(nodes):
                raise ValueError("a tree has a loop")
            reached += [left, right]
            if number in tree.codes and (column := self.copies.sets.get(code_set(tree, number))) is not None:
                self.rows.append((self.trees, number, column, 0.5, left, right))
            elif number in tree.codes:
                runs = [(end, left if inside else right) for end, inside in _runs(code_set(tree, number)[1])]
                self._search(number, self.copies.place(Copy(feature, by_code=True)), runs, spare)
            elif cover[left] > cover[right] and abs(threshold) < math.inf:
                # The false side is next in memory, and a branch that mostly goes one way is foreseen.
                column = self.copies.place(Copy(feature, False, zero, not missing_left, negated=True))
                self.rows.append((self.trees, number, column, opposite[number], right, left))
            else:
                column = self.copies.place(Copy(feature, False, zero, missing_left))
                self.rows.append((self.trees, number, column, threshold, left, right))
        self.trees += 1

    def _search(self, number: int, column: int, runs: Sequence[tuple[float, int]], spare: Iterator[int]) -> None:
        """Halves the runs of codes until one is left. Nodes may share a child only on their true side."""
        half = max(len(runs) // 2, 1)
        lower, upper = runs[:half], runs[half:]
        true, false = lower[0][1] if half == 1 else next(spare), next(spare)
        self.rows.append((self.trees, number, column, lower[-1][0], true, false))
        if half > 1:
            self._search(true, column, lower, spare)
        if upper:
            self._search(false, column, upper, spare)
        else:  # never reached
            self.rows.append((self.trees, false, 0, 0.0, -1, -1))

    def sum(self, matrix: Value, precise: bool) -> Value:
        """`[rows, 1]`. The operator gives float32, so a large float64 sum is made in two parts, one of them exact."""
        tree, number, column, value, true, false = (np.array(one) for one in zip(*self.rows, strict=True))
        leaf = true < 0
        parts = [value[leaf]]
        largest = (
            np.maximum.reduceat(np.abs(np.where(leaf, value, 0)), np.flatnonzero(np.diff(tree, prepend=-1))).sum()
            if precise
            else 0
        )
        if matrix.dtype == FLOAT64 and _SMALL < largest < math.inf:
            step = 2.0 ** (math.ceil(math.log2(largest)) - 22)
            coarse = np.round(parts[0] / step) * step
            parts = [coarse, parts[0] - coarse]
        thresholds, weights = np.where(leaf, 0, value), np.stack(parts, axis=1).ravel()
        if matrix.dtype == FLOAT64:
            numbers: dict[str, Any] = {
                "nodes_values_as_tensor": numpy_helper.from_array(thresholds),
                "target_weights_as_tensor": numpy_helper.from_array(weights),
            }
        else:
            numbers = {"nodes_values": thresholds.tolist(), "target_weights": weights.tolist()}
        sums = matrix.op(
            "TreeEnsembleRegressor",
            dtype=FLOAT32,
            domain="ai.onnx.ml",
            n_targets=len(parts),
            nodes_treeids=tree.tolist(),
            nodes_nodeids=number.tolist(),
            nodes_featureids=column.tolist(),
            nodes_modes=np.where(leaf, "LEAF", "BRANCH_LEQ").tolist(),
            nodes_truenodeids=np.maximum(true, 0).tolist(),
            nodes_falsenodeids=np.maximum(false, 0).tolist(),
            target_treeids=np.repeat(tree[leaf], len(parts)).tolist(),
            target_nodeids=np.repeat(number[leaf], len(parts)).tolist(),
            target_ids=list(range(len(parts))) * int(leaf.sum()),
            **numbers,
        ).cast(matrix.dtype)
        return sums.sum(1, keep=True) if len(parts) > 1 else sums


def _runs(codes: frozenset[int]) -> list[tuple[float, bool]]:
    """The last value of each run that is all in or all out of them, and which."""
    ends = sorted({end for code in codes for end in (code - 1, code) if end >= MISSING})
    return [*((end, end in codes) for end in ends if (end in codes) != (end + 1 in codes)), (math.inf, False)]
