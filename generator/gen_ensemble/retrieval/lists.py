"""The items in lists of near neighbours, and the search of the most promising lists for one query.

An item is kept as its difference from its list's centre, in 8 bits, since copying it is most of the cost. Lists are cut
into blocks of one size. The items that look best are then scored from their floats.
"""

from __future__ import annotations

import math

import numpy as np

from gen_ensemble.columns import FLOAT32, INT32, INT64, Array
from gen_ensemble.graph.builder import Value
from gen_ensemble.retrieval.index import Allows, Vectors
from gen_ensemble.retrieval.quantizing import middle, quantized, query_step, squares
from gen_ensemble.retrieval.rescoring import pick, similarities, squared_length, top

_BLOCK = 32
_ZERO = np.array(128, np.uint8)
# The best of a list lies about this many standard deviations above its mean.
_OPTIMISM = 2.5
_SPARE = 16


class Lists:
    def __init__(self, vectors: Vectors, labels: Array) -> None:
        self._vectors, width = vectors, vectors.values.shape[1]
        sizes = np.unique(labels, return_counts=True)[1]
        self.count, self._blocks = len(sizes), -(-sizes // _BLOCK)
        self._starts = self._blocks.cumsum() - self._blocks
        self._centres, self._spreads = np.empty((self.count, width), np.float32), np.empty(self.count, np.float32)
        slots = self._blocks.sum() * _BLOCK
        # By slot. One that holds no item has the bias -inf.
        self._places, self._levels = np.zeros(slots, np.int32), np.zeros((slots, width), np.uint8)
        self._steps, self._biases = np.zeros(slots, np.float32), np.full(slots, -np.inf, np.float32)
        for number, members in enumerate(np.split(np.argsort(labels, kind="stable"), sizes.cumsum()[:-1])):
            own, values = self._starts[number] * _BLOCK + np.arange(len(members)), vectors.values[members]
            self._centres[number] = _centre(values)
            values -= self._centres[number]
            levels, self._steps[own], _ = quantized(values)
            self._places[own], self._levels[own] = members, levels.view(np.uint8) + _ZERO
            self._biases[own] = -squares(values) if vectors.metric == "l2" else 0
            self._spreads[number] = _OPTIMISM * math.sqrt(squares(values).mean() / width)

    def nearest(self, query: Value, count: Value, allows: Allows | None, probes: Value) -> tuple[Value, Value]:
        graph, vectors = query.graph, self._vectors
        probed = top(self._promise(query).reshape(-1), probes)[1]
        filled = graph.constant(self._blocks).take(probed).unsqueeze(1) > np.arange(self._blocks.max())
        cells = filled.op("NonZero", dtype=INT64)
        owners = cells.take(0)
        blocks = graph.constant(self._starts).take(probed.take(owners)) + cells.take(1)

        def read(by_slot: Array) -> Value:
            return graph.constant(by_slot.reshape(-1, _BLOCK, *by_slot.shape[1:])).take(blocks)

        centres = graph.constant(self._centres).take(probed)
        if vectors.metric == "l2":  # from each list's own centre, so that nothing large cancels
            weights, bases = (query - centres) * 2, squared_length(query - centres).op("Neg")
        else:
            weights, bases = query, centres.op("MatMul", query.reshape(-1, 1))
        unit = query_step(weights)
        rounded = (weights / unit).op("Round").cast(np.dtype(np.int8))
        if vectors.metric == "l2":
            rounded, unit = rounded.take(owners).unsqueeze(2), unit.take(owners)
        else:
            rounded = rounded.reshape(-1, 1)
        product = read(self._levels).op("MatMulInteger", rounded, _ZERO, dtype=INT32).reshape(-1, _BLOCK)
        rough = product.cast(FLOAT32) * read(self._steps) * unit + read(self._biases) + bases.take(owners)
        rough = rough.reshape(1, -1)
        if allows and vectors.codes is not None:
            allowed = allows(read(vectors.codes[self._places]).reshape(1, -1))
            rough = allowed.op("Where", rough, rough.like(-math.inf), dtype=FLOAT32)

        length = (count + count.op("Div", 4) + _SPARE).at_most(rough.size(1))
        rough, slots = top(rough, length)
        places, order = top(read(self._places).reshape(-1).take(slots), length, largest=False)
        scores = similarities(vectors.metric, query, graph.constant(vectors.values).take(places))
        scores, order = top(scores.replace(pick(rough, order).equals(-math.inf), -math.inf), count.at_most(length))
        return scores, graph.constant(vectors.rows, INT64).take(pick(places, order))

    def _promise(self, query: Value) -> Value:
        """For each list, a number that is larger the better its best item is likely to be."""
        if self._vectors.metric == "l2":
            origin = middle(self._centres)
            table = np.column_stack([self._centres - origin, squares(self._centres - origin) / -2])
            weights = (query - origin).append([[1]], axis=1)
        else:
            table = np.column_stack([self._centres, self._spreads])
            weights = query.append(query.op("ReduceL2", [1]), axis=1)
        return query.like(table).op("MatMul", weights.reshape(-1, 1))


def _centre(values: Array) -> Array:
    """The mean, but for outliers."""
    distances = squares(values - middle(values[:: len(values) // 16 + 1]))
    return values[distances <= 16 * np.median(distances)].mean(0, np.float64)
