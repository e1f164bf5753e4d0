"""The items in lists of near neighbours, and the search of the most promising lists for one query.

An item is kept as its difference from its list's centre, in 8 bits, since copying it is most of the cost. Lists are cut
into blocks of one size. The items that look best are then scored from their floats.
"""

from __future__ import annotations

import math

import numpy as np

from gen_ensemble.columns import FLOAT32, INT64, Array
from gen_ensemble.graph.builder import Value
from gen_ensemble.retrieval.index import Allows, Vectors
from gen_ensemble.retrieval.quantizing import excess, middle, products, quantized, query_step, squares
from gen_ensemble.retrieval.rescoring import pick, similarities, squared_length, top

_BLOCK = 64
# The best of a list lies about this many standard deviations above its mean.
_OPTIMISM = 3
_SPARE = 16


class Lists:
    def __init__(self, vectors: Vectors, labels: Array) -> None:
        self._vectors, width = vectors, vectors.values.shape[1]
        sizes = np.unique(labels, return_counts=True)[1]
        self.count, self._blocks = len(sizes), -(-sizes // _BLOCK)
        self._starts = self._blocks.cumsum() - self._blocks
        self._centres, self._spreads = np.empty((self.count, width), np.float32), np.empty(self.count, np.float32)
        slots = self._blocks.sum() * _BLOCK
        # By slot.
        self._places, self._steps = np.zeros(slots, np.int32), np.zeros(slots, np.float32)
        levels, self._squares = np.zeros((slots, width), np.int8), np.full(slots, np.inf, np.float32)
        for number, members in enumerate(np.split(np.argsort(labels, kind="stable"), sizes.cumsum()[:-1])):
            own, values = self._starts[number] * _BLOCK + np.arange(len(members)), vectors.values[members]
            self._centres[number] = _centre(values)
            values -= self._centres[number]
            levels[own], self._steps[own], _ = quantized(values)
            self._places[own], self._squares[own] = members, squares(values)
            self._spreads[number] = _OPTIMISM * math.sqrt(self._squares[own].mean(dtype=np.float64) / width)
        # A slot that holds no item scores -inf.
        self._biases = np.where(np.isinf(self._squares), -np.inf, excess(levels) * -self._steps).astype(np.float32)
        self._levels = np.ascontiguousarray(levels.reshape(-1, _BLOCK, width).swapaxes(1, 2))

    def nearest(self, query: Value, count: Value, allows: Allows | None, probes: Value) -> tuple[Value, Value]:
        graph, vectors = query.graph, self._vectors
        probed = top(self._promise(query).reshape(-1), probes)[1]
        filled = graph.constant(self._blocks).take(probed).unsqueeze(1) > np.arange(self._blocks.max())
        cells = filled.op("NonZero", dtype=INT64)
        owners = cells.take(0)
        blocks = graph.constant(self._starts).take(probed.take(owners)) + cells.take(1)

        def read(by_slot: Array) -> Value:
            return graph.constant(by_slot.reshape(-1, _BLOCK)).take(blocks)

        def in_steps(rounded: Value) -> Value:
            product = products(rounded, graph.constant(self._levels).take(blocks)).reshape(-1, _BLOCK)
            return product.cast(FLOAT32) * read(self._steps) + read(self._biases)

        centres = graph.constant(self._centres).take(probed)
        if vectors.metric == "l2":  # from each list's own centre, so that nothing large cancels
            moved = query - centres
            unit = query_step(moved)
            rough = in_steps((moved / unit).op("Round").take(owners).unsqueeze(1)) * (unit * 2).take(owners)
            rough = rough - read(self._squares) - squared_length(moved).take(owners)
        else:
            scaled = query / query_step(query)
            rough = in_steps(scaled.op("Round")) + centres.op("MatMul", scaled.reshape(-1, 1)).take(owners)
        rough = rough.reshape(1, -1)
        if allows and vectors.codes is not None:
            allowed = allows(read(vectors.codes[self._places]).reshape(1, -1))
            rough = allowed.op("Where", rough, rough.like(-math.inf), dtype=FLOAT32)

        length = (count + count.op("Div", 4) + _SPARE).at_most(rough.size(1))
        rough, slots = graph.ops("TopK", rough, length, dtypes=[None, INT64], sorted=0)
        slots = blocks.take(slots.op("Div", _BLOCK)) * _BLOCK + slots % _BLOCK
        places, order = top(graph.constant(self._places).take(slots), length, largest=False)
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
