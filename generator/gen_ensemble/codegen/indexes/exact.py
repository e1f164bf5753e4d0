"""The `index: exact` search, which considers every item, one part of the catalogue at a time.

A quick scan gives each item an upper bound on its similarity, and the items with the highest bounds are scored
precisely. If the lowest of their bounds is below the last score that is wanted, no other item can matter. If it is not,
more items are scored. So the scan's rounding, which varies with the number of queries, never shows in an answer.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.indexes.index import Allows, Excluded, Metric, Vectors
from gen_ensemble.codegen.indexes.one_query import best_of_one
from gen_ensemble.codegen.indexes.pairs import ROWS_END
from gen_ensemble.codegen.indexes.rescoring import pick, top
from gen_ensemble.codegen.indexes.upper_bounds import FloatVectors, UpperBounds, int8_upper_bounds
from gen_ensemble.codegen.kernels.topk import without
from gen_ensemble.data.columns import INT32, INT64, Array

# A part holds at most this many vectors, and at most this many numbers.
_ROWS = 260_000
_NUMBERS_PER_PART = 1 << 24
# Up to this many numbers stay in the processor's cache, and gain little from a copy in 8 bits.
_CACHED = 1 << 21
# A shortlist has this many more items than are wanted, so that it usually proves to hold the best.
_SPARE = 16
# Bounds in 8 bits are looser, so a shortlist must be this many times as long.
_LOOSENESS = 3


class Exact:
    """An `Index` whose answers are those of scoring every item."""

    chunk = 32

    def __init__(self, vectors: Vectors) -> None:
        self._vectors = vectors
        item_count = len(vectors.rows)
        part_size = math.ceil(item_count / math.ceil(max(item_count / _ROWS, vectors.values.size / _NUMBERS_PER_PART)))
        self._parts = [slice(start, start + part_size) for start in range(0, item_count, part_size)]
        self._floats: dict[tuple[Graph, int], FloatVectors] = {}

    def _floats_of(self, part: slice, graph: Graph) -> FloatVectors:
        if (graph, part.start) not in self._floats:
            self._floats[graph, part.start] = FloatVectors(graph, self._vectors.values[part], self._vectors.metric)
        return self._floats[graph, part.start]

    def all_similarities(self, query: Value) -> tuple[Value, Value]:
        graph = query.graph
        parts = [self._floats_of(part, graph) for part in self._parts]
        scores = [floats.similarities(query, graph.constant([len(floats)]).arange().unsqueeze(0)) for floats in parts]
        rows = [graph.constant(self._vectors.rows[part], INT64) for part in self._parts]
        return Value.append(*rows), Value.append(*scores, axis=1)

    def nearest(self, queries: Value, k: int, allows: Allows | None, excluded: Excluded | None) -> tuple[Value, Value]:
        vectors = self._vectors
        graph = queries.graph
        item_count = len(vectors.rows)
        excluded_indices = self._indices_of(excluded.rows) if excluded else None
        results = []
        for part in self._parts:
            allowed = None
            if allows and vectors.codes is not None:
                allowed = allows(graph.constant(vectors.codes[None, part]))
            dropped = excluded
            if excluded and excluded_indices:
                indices = _within(excluded_indices, part.start, len(vectors.rows[part]), item_count)
                dropped = replace(excluded, rows=indices)
            searched = _Part(
                vectors.values[part], self._floats_of(part, graph), vectors.metric, queries, k, allowed, dropped
            )
            if queries.shape[0] == 1:
                scores, indices = searched.best_of_one(in_8_bits=vectors.values.size > _CACHED)
            else:
                scores, indices = searched.best()
            results.append((scores, graph.constant(vectors.rows[part], INT64).take(indices)))
        scores, rows = (first.append(*others, axis=1) for first, *others in zip(*results, strict=True))
        if len(results) == 1:
            return scores, rows
        scores, indices = top(scores, graph.constant([min(k, item_count)]))
        return scores, pick(rows, indices)

    def _indices_of(self, rows: Value) -> Value:
        """Return the index of each catalogue row's vector. A row that has none gets the number of vectors."""
        own_rows = self._vectors.rows
        end = int(own_rows.max()) + 1
        index_by_row = np.full(end + 1, len(own_rows), INT64)
        index_by_row[own_rows] = np.arange(len(own_rows))
        return rows.graph.constant(index_by_row).op("GatherElements", rows.at_most(end))


def _within(indices: Value, start: int, size: int, total: int) -> Value:
    """Return the indices as counted in one part. Those outside it get its size."""
    if size == total:
        return indices
    return (indices - start).replace((indices < start) | (indices >= start + size), size)


class _Part:
    """The search of one part of the catalogue.

    Its methods give the best items' similarities and their indices in the part, each `[queries, at most k]`.
    """

    def __init__(
        self,
        values: Array,
        floats: FloatVectors,
        metric: Metric,
        queries: Value,
        k: int,
        allowed: Value | None,
        excluded: Excluded | None,
    ) -> None:
        """The `rows` of `excluded` are indices in this part."""
        self._values = values
        self._metric = metric
        self._queries = queries
        self._k = min(k, len(values))
        self._allowed = allowed
        self._excluded = excluded
        self._graph = queries.graph
        self._floats = floats

    def best_of_one(self, in_8_bits: bool) -> list[Value]:
        """Search for a lone query, and fall back on `best` if the result is not certain."""
        if in_8_bits:
            bounds = int8_upper_bounds(self._values, self._metric, self._queries)
        else:
            bounds = self._floats.upper_bounds(self._queries)
        shortlist = self._k * (_LOOSENESS if in_8_bits else 1) + _SPARE
        excluded = self._excluded.rows if self._excluded else None
        *found, is_certain = best_of_one(
            self._floats, self._queries, self._filtered(bounds), self._k, shortlist, excluded
        )
        return self._graph.choose(is_certain, lambda: found, self._best_of_copy)

    def _best_of_copy(self) -> list[Value]:
        """ONNX Runtime logs a warning if a branch reads both an outer value and its cast, so this casts its own."""
        queries = self._queries.op("Identity").shaped(*self._queries.shape)
        return _Part(self._values, self._floats, self._metric, queries, self._k, self._allowed, self._excluded).best()

    def best(self) -> list[Value]:
        k = self._graph.constant([self._k])
        if self._excluded is None:
            return self._best(k)
        # For several queries, finding some more and dropping them is cheaper than a mask over all the items.
        scores, indices = self._best((self._excluded.longest + k).at_most(len(self._values)))
        scores = without(scores, indices, self._excluded.queries, self._excluded.rows, ROWS_END)
        scores, order = top(scores, k)
        return [scores, pick(indices, order)]

    def _best(self, count: Value) -> list[Value]:
        """Search the float vectors. A query whose shortlist may have missed an item is searched again by itself."""
        graph = self._graph
        upper_bounds = self._filtered(self._floats.upper_bounds(self._queries))
        scores, indices, is_certain = self._shortlisted(upper_bounds, count)

        def settle(query_number: Value) -> tuple[None, list[Value]]:
            def score_all_rivals() -> list[Value]:
                # A rival is an item whose bound reaches the last score of the shortlist.
                query_index = query_number.reshape(1)
                query_bounds = UpperBounds(upper_bounds.values.take(query_index), upper_bounds.offset.take(query_index))
                bounds = query_bounds.as_similarities(query_bounds.values)
                is_rival = bounds >= scores.take(query_index).slice(-1, axis=1)
                rivals = is_rival.reshape(-1).op("NonZero", dtype=INT64)
                best, order = top(self._floats.similarities(self._queries.take(query_index), rivals), count)
                return [best.take(0), pick(rivals, order).take(0)]

            def keep_shortlist() -> list[Value]:
                return [scores.take(query_number), indices.take(query_number)]

            return None, graph.choose(is_certain.take(query_number), keep_shortlist, score_all_rivals)

        return graph.choose(
            is_certain.cast(INT32).op("ReduceMin", keepdims=0) > 0,
            lambda: [scores, indices],
            lambda: graph.loop(self._queries.size().op("Squeeze"), [], settle),
        )

    def _filtered(self, upper_bounds: UpperBounds) -> UpperBounds:
        """Return the bounds with -inf for each item that the query may not have."""
        if not self._allowed:
            return upper_bounds
        values = self._allowed.op(
            "Where", upper_bounds.values, upper_bounds.values.like(-math.inf), dtype=upper_bounds.values.dtype
        )
        return UpperBounds(values, upper_bounds.offset, upper_bounds.unit)

    def _shortlisted(self, upper_bounds: UpperBounds, count: Value) -> tuple[Value, Value, Value]:
        """Score a few more than `count` items, which have the highest bounds.

        Return the scores and indices of the best of them, and for each query whether those are certainly the best of
        all.
        """
        length = (count + _SPARE).at_most(len(self._values))
        highest, indices = top(upper_bounds.values, length)
        # Sorting by index sends ties to the earlier row.
        indices, order = top(indices, length, largest=False)
        scores = self._floats.similarities(self._queries, indices)
        if self._allowed:
            scores = scores.replace(pick(highest, order).equals(-math.inf), -math.inf)
        scores, order = top(scores, count)
        lowest = highest.slice(-1, axis=1)
        is_certain = (upper_bounds.as_similarities(lowest) < scores.slice(-1, axis=1)) | length.equals(
            len(self._values)
        )
        if self._allowed:
            is_certain |= lowest.equals(-math.inf)
        if self._metric != "l2":  # for a query of zeros all bounds tie, so these are the earliest rows
            is_certain |= self._queries.op("ReduceL1", [1]).equals(0)
        return scores, pick(indices, order), is_certain
