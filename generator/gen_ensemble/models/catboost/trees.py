"""Emits the sum of a model's trees.

Every split is the test `value > border` on one row of a matrix, which has a column for each row of the request.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT32, INT64, Array
from gen_ensemble.models.catboost.groups import read_table
from gen_ensemble.models.catboost.model import Branch, SymmetricTree
from gen_ensemble.models.trees.convert import predict
from gen_ensemble.models.trees.forest import DecisionTree, Forest


@dataclass(frozen=True)
class Tests:
    """The nth split holds where `values[rows[n]] > borders[n]`."""

    values: Value
    rows: Array
    borders: Array


def symmetric_sum(trees: Sequence[SymmetricTree], tests: Tests) -> Value:
    """Return float64 `[rows, outputs]`.

    All the trees take each level together, with no branches. That is several times faster than walking them, and their
    leaves can be memory-mapped.
    """
    graph = tests.values.graph
    # A shallower tree is filled up with one more split, which never holds.
    rows = np.append(tests.rows, 0)
    borders = np.append(tests.borders, np.inf).astype(FLOAT32)
    depth = max(1, *(len(tree.splits) for tree in trees))
    splits = np.full((depth, len(trees)), len(tests.rows))
    for column, tree in enumerate(trees):
        splits[: len(tree.splits), column] = tree.splits
    used, places = np.unique(splits, return_inverse=True)
    bits = (tests.values.take(rows[used]) > borders[used, None]).cast(INT32)
    leaf_numbers, *lower_bits = (bits.take(level) for level in places.reshape(splits.shape)[::-1])
    for bit in lower_bits:
        leaf_numbers = leaf_numbers * 2 + bit
    counts = np.array([[len(tree.leaves)] for tree in trees])
    cells = leaf_numbers + (np.cumsum(counts, axis=0) - counts)
    leaves = np.concatenate([tree.leaves for tree in trees])
    if leaves.shape[1] > 1:
        return graph.constant(leaves).take(cells).sum(0)
    return read_table(leaves.ravel(), cells).sum(0).unsqueeze(1)


def other_sum(trees: Sequence[Branch | Array], tests: Tests, outputs: int) -> Value:
    """Return float64 `[rows, outputs]`, for trees that are not symmetric. They are walked as LightGBM's are."""
    decision_trees = [tree for root in trees for tree in _decision_trees(root, tests, outputs)]
    width = int(tests.rows.max(initial=0)) + 1
    forest = Forest(decision_trees, [], width, FLOAT64, np.zeros(outputs), "identity")
    return predict(forest, tests.values.op("Transpose").cast(FLOAT64))


def _decision_trees(root: Branch | Array, tests: Tests, outputs: int) -> list[DecisionTree]:
    """Return a copy of the tree for each output."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, Branch):
            nodes += [node.if_false, node.if_true]
    is_branch = np.array([isinstance(node, Branch) for node in nodes])
    splits = [node.split for node in nodes if isinstance(node, Branch)]
    # The nodes are listed level by level, so the nth branch has the nth pair of children.
    right = np.where(is_branch, 2 * np.cumsum(is_branch), -1)
    left = np.where(is_branch, right - 1, -1)
    feature = np.zeros(len(nodes), INT64)
    feature[is_branch] = tests.rows[splits]
    thresholds = np.zeros((len(nodes), outputs))
    thresholds[is_branch] = tests.borders[splits, None]
    thresholds[~is_branch] = [node for node in nodes if not isinstance(node, Branch)]
    always = np.ones(len(nodes), bool)
    return [
        DecisionTree(
            left,
            right,
            feature,
            thresholds[:, output],
            missing_left=always,
            zero_is_missing=~always,
            cover=np.ones(len(nodes)),
            codes={},
            output=output,
        )
        for output in range(outputs)
    ]
