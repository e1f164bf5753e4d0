"""The items in lists of near neighbours, and the search of the most promising lists for one query.

An item is kept as its difference from its list's centre, in 8 bits, since copying it is most of the cost. Lists are cut
into blocks of one size. The items that look best are then scored from their floats.
"""

from __future__ import annotations

import math

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.index import Allows, Excluded, Vectors
from gen_ensemble.codegen.indexes.quantizing import excess, middle, products, quantized, query_step, squares
from gen_ensemble.codegen.indexes.rescoring import pick, similarities, squared_length, top
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.data.columns import FLOAT32, INT64, Array

_BLOCK = 64
# The best of a list lies about this many standard deviations above its mean.
_OPTIMISM = 3
_SPARE = 16


class Lists:
    def __init__(self, vectors: Vectors, labels: Array) -> None:
        self._vectors, width = vectors, vectors.values.shape[1]
        self.items = len(labels)
        self._sizes = sizes = np.unique(labels, return_counts=True)[1]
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

    def nearest(self, query: Value, k: int, probes: int | Value) -> tuple[Value, Value]:
        """Searches `probes` lists, and more if those hold fewer than k items."""
        blocks, rough = self.scan(query, self._probed(query, k, probes))
        length = rough.size(1).at_most(shortlist_length(k))
        rough, cells = query.graph.ops("TopK", rough, length, dtypes=[None, INT64], sorted=0)
        return self.rescored(query, rough, slots_of(blocks, cells), length, k)

    def _probed(self, query: Value, k: int, probes: int | Value) -> Value:
        graph = query.graph
        # Even the smallest lists hold k items, if there are so many of them.
        enough = min(int(np.searchsorted(np.sort(self._sizes).cumsum(), k)) + 1, self.count)
        if isinstance(probes, int):
            if probes >= enough:
                return self.most_promising(query, graph.constant([probes]))
            probes = graph.constant([probes])
        considered = probes.at_least(enough)
        lists = self.most_promising(query, considered)
        held_before = graph.constant(self._sizes).take(lists).op("CumSum", 0, exclusive=1)
        wanted = considered.like(k).replace(considered.arange() < probes, self.items)
        return lists.compress(held_before < wanted)

    def most_promising(self, query: Value, count: Value) -> Value:
        """The numbers of so many lists, the best first."""
        return top(self._promise(query).reshape(-1), count)[1]

    def scan(self, query: Value, probed: Value) -> tuple[Value, Value]:
        """The blocks of some lists, and a rough score for each of their slots, `[1, slots]`."""
        graph = query.graph
        filled = graph.constant(self._blocks).take(probed).unsqueeze(1) > np.arange(self._blocks.max())
        cells = filled.op("NonZero", dtype=INT64)
        owners = cells.take(0)
        blocks = graph.constant(self._starts).take(probed.take(owners)) + cells.take(1)

        def in_steps(rounded: Value) -> Value:
            product = products(rounded, graph.constant(self._levels).take(blocks)).reshape(-1, _BLOCK)
            return product.cast(FLOAT32) * _read(self._steps, blocks) + _read(self._biases, blocks)

        centres = graph.constant(self._centres).take(probed)
        if self._vectors.metric == "l2":  # from each list's own centre, so that nothing large cancels
            moved = query - centres
            unit = query_step(moved)
            rough = in_steps((moved / unit).op("Round").take(owners).unsqueeze(1)) * (unit * 2).take(owners)
            rough = rough - _read(self._squares, blocks) - squared_length(moved).take(owners)
        else:
            scaled = query / query_step(query)
            rough = in_steps(scaled.op("Round")) + centres.op("MatMul", scaled.reshape(-1, 1)).take(owners)
        return blocks, rough.reshape(1, -1)

    def filtered(self, blocks: Value, rough: Value, allows: Allows | None, excluded: Excluded | None) -> Value:
        """A scan's scores, with -inf for each item that the query must not get."""
        if allows and self._vectors.codes is not None:
            allowed = allows(_read(self._vectors.codes[self._places], blocks).reshape(1, -1))
            rough = allowed.op("Where", rough, rough.like(-math.inf), dtype=FLOAT32)
        if excluded:
            cells = self._cells_of(excluded.rows, blocks).unsqueeze(0)
            dropped = rough.like(-math.inf).op("Expand", cells.op("Shape", dtype=INT64))
            rough = rough.op("ScatterElements", cells, dropped, axis=1)
        return rough

    def _cells_of(self, rows: Value, blocks: Value) -> Value:
        """Where some rows of the catalogue lie in a scan of these blocks. Those that it lacks are left out."""
        graph, block_count, last_row = rows.graph, int(self._blocks.sum()), int(self._vectors.rows.max())
        # A row without a vector gets a slot in one more block, which is never scanned.
        slot_by_row = np.full(last_row + 2, block_count * _BLOCK, np.int32)
        occupied = np.flatnonzero(np.isfinite(self._squares))
        slot_by_row[self._vectors.rows[self._places[occupied]]] = occupied
        slots = graph.constant(slot_by_row).op("GatherElements", rows.at_most(last_row + 1)).cast(INT64)
        place_by_block = ragged.scatter(blocks.like([block_count + 1]), blocks, blocks.size().arange(), "none", -1)
        places = place_by_block.take(slots.op("Div", _BLOCK))
        return (places * _BLOCK + slots % _BLOCK).compress(places >= 0)

    def rescored(self, query: Value, rough: Value, slots: Value, length: Value, k: int) -> tuple[Value, Value]:
        """The best k of a shortlist of that length, by their floats: similarities, and rows of the catalogue."""
        graph, vectors = query.graph, self._vectors
        places, order = top(graph.constant(self._places).take(slots), length, largest=False)
        scores = similarities(vectors.metric, query, graph.constant(vectors.values).take(places))
        scores, order = top(scores.replace(pick(rough, order).equals(-math.inf), -math.inf), length.at_most(k))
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


def shortlist_length(k: int) -> int:
    """How many items are scored from their floats, so that rounding to 8 bits loses few of the best k."""
    return k + k // 4 + _SPARE


def slots_of(blocks: Value, cells: Value) -> Value:
    """The slots at some places of a scan."""
    return blocks.take(cells.op("Div", _BLOCK)) * _BLOCK + cells % _BLOCK


def _read(by_slot: Array, blocks: Value) -> Value:
    return blocks.graph.constant(by_slot.reshape(-1, _BLOCK)).take(blocks)


def _centre(values: Array) -> Array:
    """The mean, but for outliers."""
    distances = squares(values - middle(values[:: len(values) // 16 + 1]))
    return values[distances <= 16 * np.median(distances)].mean(0, np.float64)
