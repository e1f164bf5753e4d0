"""Converts a CatBoost model to an ONNX graph, in which every row reaches the same leaves as in the library."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT32, INT64
from gen_ensemble.models.catboost.ctrs import ctr_bins
from gen_ensemble.models.catboost.links import apply_link, output_of_each_column
from gen_ensemble.models.catboost.model import CatBoostModel, NumberSplit, OneHotSplit
from gen_ensemble.models.catboost.trees import Tests, other_sum, symmetric_sum
from gen_ensemble.models.trees.convert import PREDICTION

NUMBERS = "numbers"
HASHES = "category_hashes"
# Rows are scored in blocks, whose matrices have about this many cells. They then stay in the CPU's cache, and a large
# request needs no more memory for them than a small one.
_BLOCK_CELLS = 1 << 16
_LEAST_BLOCK_ROWS = 32


def convert(model: CatBoostModel) -> Graph:
    """Return a graph that gives `PREDICTION`. It takes `NUMBERS` and `HASHES`, if the model has such features."""
    graph = Graph()
    inputs = {}
    if model.numeric:
        inputs[NUMBERS] = graph.input(NUMBERS, FLOAT32, [-1, len(model.numeric)])
    if model.categorical:
        inputs[HASHES] = graph.input(HASHES, INT32, [-1, len(model.categorical)])
    prediction = apply_link(model, raw_scores(model, inputs))
    graph.output(PREDICTION, prediction, [-1, len(output_of_each_column(model))])
    return graph


def raw_scores(model: CatBoostModel, inputs: dict[str, Value]) -> Value:
    """Return the scores before the link function, `[rows, outputs]`."""
    outputs = len(model.bias)
    cells_per_row = max(len(model.symmetric_trees) * outputs, len(model.ctrs), model.width)
    block_rows = max(_BLOCK_CELLS // cells_per_row, _LEAST_BLOCK_ROWS)
    row_count = next(iter(inputs.values())).size()

    def next_block(number: Value) -> tuple[None, list[Value]]:
        start = number.unsqueeze(0) * block_rows
        block = {name: matrix.slice(start, start + block_rows).op("Transpose") for name, matrix in inputs.items()}
        sums = _sum_of_trees(model, _Block(model, block))
        # The loop stacks its results, so the last block must be as long as the others.
        padding = row_count.at_most(block_rows) - sums.size()
        return None, [sums.op("Pad", padding.like([0, 0]).append(padding, [0]))]

    block_count = (row_count + (block_rows - 1)).op("Div", block_rows).op("Squeeze")
    (blocks,) = row_count.graph.loop(block_count, [], next_block)
    return blocks.reshape(-1, outputs).slice(0, row_count) * model.scale + np.array(model.bias, FLOAT64)


class _Block:
    """The features of some rows, as matrices of `[features, rows]`."""

    def __init__(self, model: CatBoostModel, matrices: dict[str, Value]) -> None:
        self._model = model
        self._matrices = matrices

    @functools.cached_property
    def numbers(self) -> Value:
        """A missing number stays NaN, which is above no border, unless the model puts it above them all."""
        numbers = self._matrices[NUMBERS]
        nan_is_largest = np.array([[feature.nan_is_largest] for feature in self._model.numeric])
        if not nan_is_largest.any():
            return numbers
        return numbers.replace(numbers.is_nan() & numbers.graph.constant(nan_is_largest), np.inf)

    @property
    def hashes(self) -> Value:
        return self._matrices[HASHES].cast(INT64)

    def outcomes(self, splits: Sequence[NumberSplit | OneHotSplit]) -> Value:
        """Return whether each split holds, as `[splits, rows]`."""
        on_numbers = [split for split in splits if isinstance(split, NumberSplit)]
        one_hot = [split for split in splits if isinstance(split, OneHotSplit)]
        parts = []
        if on_numbers:
            values = self.numbers.take([split.feature for split in on_numbers])
            parts.append(values > [[split.border] for split in on_numbers])
        if one_hot:
            values = self.hashes.take([split.feature for split in one_hot])
            parts.append(values.equals([[split.hash] for split in one_hot]))
        row_of_split = {split: row for row, split in enumerate((*on_numbers, *one_hot))}
        return Value.append(*parts).take([row_of_split[split] for split in splits])


def _sum_of_trees(model: CatBoostModel, block: _Block) -> Value:
    tests = _tests(model, block)
    if model.other_trees:
        return other_sum(model.other_trees, tests, len(model.bias))
    return symmetric_sum(model.symmetric_trees, tests)


def _tests(model: CatBoostModel, block: _Block) -> Tests:
    """Express each split as a test of one matrix, which has the numbers, the CTRs' bins, and the one-hot features."""
    one_hot = [split for split in model.splits if isinstance(split, OneHotSplit)]
    parts = [block.numbers] if model.numeric else []
    if model.ctrs:
        parts.append(ctr_bins(model, block.hashes, block.outcomes))
    if one_hot:
        parts.append(block.outcomes(one_hot).cast(FLOAT32))
    if model.categorical:
        # No split reads this row. It keeps the categories among the inputs of a model that makes no use of them.
        parts.append(block.hashes.slice(0, 1).cast(FLOAT32))
    row_of_one_hot = {split: len(model.numeric) + len(model.ctrs) + number for number, split in enumerate(one_hot)}
    rows = []
    borders = []
    for split in model.splits:
        if isinstance(split, NumberSplit):
            rows.append(split.feature)
            borders.append(split.border)
        elif isinstance(split, OneHotSplit):
            rows.append(row_of_one_hot[split])
            borders.append(0)
        else:
            rows.append(len(model.numeric) + split.ctr)
            borders.append(split.border_number)
    return Tests(Value.append(*parts), np.array(rows, INT64), np.array(borders, FLOAT32))
