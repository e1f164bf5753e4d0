"""Stores the lists of an `ivf` index, and searches the most promising of them for one query.

An item is kept as its difference from its list's centre, in 8 bits, since copying it is most of a search's cost. A scan
of those gives rough scores, and the items that look best are then scored from their floats.

Each list is stored in blocks of `_BLOCK` slots, so that one Gather reads lists of any lengths. A slot holds one item,
or none at the end of a list. A cell is a slot's position in one scan, which has only the probed lists' blocks.
"""

from __future__ import annotations

import math

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.index import Allows, Excluded, Vectors
from gen_ensemble.codegen.indexes.quantizing import (
    integer_products,
    median_point,
    product_excess,
    quantized,
    query_step,
    squared_lengths,
)
from gen_ensemble.codegen.indexes.rescoring import pick, similarities, squared_length, top
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.data.columns import FLOAT32, INT64, Array

_BLOCK = 64
# The best of a list lies about this many standard deviations above its mean.
_OPTIMISM = 3
# A shortlist has at least this many more items than are wanted.
_SPARE = 16


class InvertedLists:
    def __init__(self, vectors: Vectors, labels: Array) -> None:
        """`labels` has the number of each vector's list. Empty lists are dropped."""
        self._vectors = vectors
        width = vectors.values.shape[1]
        self.items = len(labels)
        sizes = np.unique(labels, return_counts=True)[1]
        self.count = len(sizes)

        # These arrays have one entry for each list.
        self._sizes = sizes
        self._block_counts = -(-sizes // _BLOCK)
        self._first_blocks = self._block_counts.cumsum() - self._block_counts
        self._centres = np.empty((self.count, width), np.float32)
        self._spreads = np.empty(self.count, np.float32)

        # These arrays have one entry for each slot. An empty slot keeps its infinite length.
        slot_count = self._block_counts.sum() * _BLOCK
        self._item_indices = np.zeros(slot_count, np.int32)
        self._steps = np.zeros(slot_count, np.float32)
        self._squared_lengths = np.full(slot_count, np.inf, np.float32)
        levels = np.zeros((slot_count, width), np.int8)

        members_by_list = np.split(np.argsort(labels, kind="stable"), sizes.cumsum()[:-1])
        for number, members in enumerate(members_by_list):
            slots = self._first_blocks[number] * _BLOCK + np.arange(len(members))
            values = vectors.values[members]
            self._centres[number] = _centre(values)
            values -= self._centres[number]
            levels[slots], self._steps[slots], _ = quantized(values)
            self._item_indices[slots] = members
            self._squared_lengths[slots] = squared_lengths(values)
            self._spreads[number] = _OPTIMISM * math.sqrt(self._squared_lengths[slots].mean(dtype=np.float64) / width)
        # A slot that holds no item scores -inf.
        self._biases = np.where(np.isinf(self._squared_lengths), -np.inf, product_excess(levels) * -self._steps).astype(
            np.float32
        )
        self._levels = np.ascontiguousarray(levels.reshape(-1, _BLOCK, width).swapaxes(1, 2))

    def nearest(self, query: Value, k: int, probes: Value, fewest: int = 1) -> tuple[Value, Value]:
        """Return the similarities and catalogue rows of the best k items in `probes` lists, at least `fewest`.

        More lists are searched if those hold fewer than k items.
        """
        blocks, rough = self.scan(query, self._lists_to_probe(query, k, probes, fewest))
        graph = query.graph
        length = shortlist_length(k)
        # Known sizes save nodes. They are known if even the smallest lists fill the shortlist with items.
        if np.sort(self._sizes)[:fewest].sum() >= length:
            _, cells = graph.ops("TopK", rough, [length], dtypes=[None, INT64], sorted=0)
            return self._best_of(query, slots_of(blocks, cells), graph.constant([length]), graph.constant([k]))
        count = rough.size(1).at_most(length)
        rough, cells = graph.ops("TopK", rough, count, dtypes=[None, INT64], sorted=0)
        return self.rescored(query, rough, slots_of(blocks, cells), count, k)

    def _lists_to_probe(self, query: Value, k: int, probes: Value, fewest: int) -> Value:
        """Return the numbers of the `probes` most promising lists, and of as many more as it takes to hold k items."""
        graph = query.graph
        # This many lists hold k items, even if they are the smallest.
        enough = min(int(np.searchsorted(np.sort(self._sizes).cumsum(), k)) + 1, self.count)
        if fewest >= enough:
            return top(self.promise(query), probes)[1]
        considered = probes.at_least(enough)
        lists = top(self.promise(query), considered)[1]
        held_before = graph.constant(self._sizes).take(lists).op("CumSum", 0, exclusive=1)
        wanted = considered.like(k).replace(considered.arange() < probes, self.items)
        return lists.compress(held_before < wanted)

    def scan(self, query: Value, probed: Value) -> tuple[Value, Value]:
        """Return the blocks of the probed lists, and a rough score for each of their slots, `[1, slots]`."""
        graph = query.graph
        most_blocks = int(self._block_counts.max())
        has_block = _look_up(self._block_counts, probed).unsqueeze(1) > np.arange(most_blocks)
        # NonZero is several times quicker over one axis than over two.
        positions = has_block.reshape(-1).op("NonZero", dtype=INT64).reshape(-1)
        # For each block, this has its list's index in `probed`.
        owners = positions.op("Div", most_blocks)
        blocks = pick(_look_up(self._first_blocks, probed), owners) + positions % most_blocks

        def in_steps(rounded: Value) -> Value:
            """Return the dot products of a rounded query with the blocks' items, in units of the query's step."""
            product = integer_products(rounded, graph.constant(self._levels).take(blocks)).reshape(-1, _BLOCK)
            return product.cast(FLOAT32) * _read_blocks(self._steps, blocks) + _read_blocks(self._biases, blocks)

        centres = graph.constant(self._centres).take(probed)
        if self._vectors.metric == "l2":
            # Distances are measured from each list's own centre, so that nothing large cancels.
            moved = query - centres
            unit = query_step(moved)
            rough = in_steps((moved / unit).op("Round").take(owners).unsqueeze(1)) * (unit * 2).take(owners)
            rough = rough - _read_blocks(self._squared_lengths, blocks) - squared_length(moved).take(owners)
        else:
            scaled = query / query_step(query)
            rough = in_steps(scaled.op("Round")) + centres.op("MatMul", scaled.reshape(-1, 1)).take(owners)
        return blocks, rough.reshape(1, -1)

    def filtered(self, blocks: Value, rough: Value, allows: Allows | None, excluded: Excluded | None) -> Value:
        """Return a scan's rough scores, with -inf for each item that the query must not get."""
        if allows and self._vectors.codes is not None:
            allowed = allows(_read_blocks(self._vectors.codes[self._item_indices], blocks).reshape(1, -1))
            rough = allowed.op("Where", rough, rough.like(-math.inf), dtype=FLOAT32)
        if excluded:
            cells = self._cells_of(excluded.rows, blocks).unsqueeze(0)
            dropped = rough.like(-math.inf).op("Expand", cells.op("Shape", dtype=INT64))
            rough = rough.op("ScatterElements", cells, dropped, axis=1)
        return rough

    def _cells_of(self, rows: Value, blocks: Value) -> Value:
        """Return where some rows of the catalogue lie in a scan of these blocks. Rows that it lacks are left out."""
        graph = rows.graph
        block_count = int(self._block_counts.sum())
        last_row = int(self._vectors.rows.max())
        # A row without a vector gets a slot in one more block, which is never scanned.
        slot_by_row = np.full(last_row + 2, block_count * _BLOCK, np.int32)
        occupied = np.flatnonzero(np.isfinite(self._squared_lengths))
        slot_by_row[self._vectors.rows[self._item_indices[occupied]]] = occupied
        slots = graph.constant(slot_by_row).op("GatherElements", rows.at_most(last_row + 1)).cast(INT64)
        position_by_block = ragged.scatter(blocks.like([block_count + 1]), blocks, blocks.size().arange(), "none", -1)
        block_positions = position_by_block.take(slots.op("Div", _BLOCK))
        return (block_positions * _BLOCK + slots % _BLOCK).compress(block_positions >= 0)

    def rescored(self, query: Value, rough: Value, slots: Value, length: Value, k: int) -> tuple[Value, Value]:
        """Score a shortlist from its floats, and return the similarities and catalogue rows of the best k."""
        return self._best_of(query, slots, length, length.at_most(k), rough.equals(-math.inf))

    def _best_of(
        self, query: Value, slots: Value, length: Value, count: Value, is_barred: Value | None = None
    ) -> tuple[Value, Value]:
        """Return the similarities and catalogue rows of the best `count` of `length` slots. Barred ones score -inf."""
        vectors = self._vectors
        # Sorting by index sends ties to the earlier row.
        item_indices, order = top(_look_up(self._item_indices[None], slots), length, largest=False)
        scores = similarities(vectors.metric, query, query.graph.constant(vectors.values).take(item_indices))
        if is_barred:
            scores = scores.replace(pick(is_barred, order), -math.inf)
        scores, order = top(scores, count)
        best = pick(item_indices, order)
        if np.array_equal(vectors.rows, np.arange(self.items)):
            return scores, best.cast(INT64)
        return scores, _look_up(vectors.rows.astype(INT64)[None], best)

    def promise(self, query: Value) -> Value:
        """Return a number for each list that is larger the better the list's best item is likely to be."""
        if self._vectors.metric == "l2":
            origin = median_point(self._centres)
            table = np.column_stack([self._centres - origin, squared_lengths(self._centres - origin) / -2])
            weights = (query - origin).append([[1]], axis=1)
        else:
            table = np.column_stack([self._centres, self._spreads])
            weights = query.append(query.op("ReduceL2", [1]), axis=1)
        return query.like(table).op("MatMul", weights.reshape(-1, 1)).reshape(-1)


def shortlist_length(k: int) -> int:
    """Return how many items are scored from their floats, so that rounding to 8 bits loses few of the best k."""
    return k + k // 8 + _SPARE


def slots_of(blocks: Value, cells: Value) -> Value:
    """Return the slots at some cells of a scan of these blocks."""
    return pick(blocks.unsqueeze(0), cells.op("Div", _BLOCK)) * _BLOCK + cells % _BLOCK


def _look_up(table: Array, indices: Value) -> Value:
    """Return single numbers from a table's last axis. Gather is slower, because it calls `memcpy` for each."""
    return pick(indices.graph.constant(table), indices)


def _read_blocks(by_slot: Array, blocks: Value) -> Value:
    return blocks.graph.constant(by_slot.reshape(-1, _BLOCK)).take(blocks)


def _centre(values: Array) -> Array:
    """Return the mean of the vectors, leaving out outliers."""
    distances = squared_lengths(values - median_point(values[:: len(values) // 16 + 1]))
    return values[distances <= 16 * np.median(distances)].mean(0, np.float64)
