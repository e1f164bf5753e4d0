"""The `index: exact` search, which considers every item, one part of the catalogue at a time.

A quick scan gives each item an upper bound on its similarity, and the items with the highest bounds are scored
precisely. If the lowest of their bounds is below the last score that is wanted, no other item can matter. If it is not,
more items are scored. So the scan's rounding, which varies with the number of queries, never shows in an answer.
"""

from __future__ import annotations

import math

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.index import Allows, Excluded, Metric, Vectors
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


class Exact:
    """An `Index` whose answers are those of scoring every item."""

    chunk = 32

    def __init__(self, vectors: Vectors) -> None:
        self._vectors = vectors

    def nearest(self, queries: Value, k: int, allows: Allows | None, excluded: Excluded | None) -> tuple[Value, Value]:
        if excluded is None:
            return self._nearest(queries, queries.graph.constant([k]), allows)
        # Finding some more and dropping them is cheaper than a mask over all the items.
        scores, rows = self._nearest(queries, excluded.longest + k, allows)
        scores = without(scores, rows, excluded.queries, excluded.rows, ROWS_END)
        scores, indices = top(scores, scores.size(1).at_most(k))
        return scores, pick(rows, indices)

    def _nearest(self, queries: Value, count: Value, allows: Allows | None) -> tuple[Value, Value]:
        """Search each part for `count` items, and return the similarities and catalogue rows of the best of those."""
        vectors = self._vectors
        graph = queries.graph
        results = []
        item_count = len(vectors.rows)
        part_size = math.ceil(item_count / math.ceil(max(item_count / _ROWS, vectors.values.size / _NUMBERS_PER_PART)))
        for part in (slice(start, start + part_size) for start in range(0, item_count, part_size)):
            allowed = None
            if allows and vectors.codes is not None:
                allowed = allows(graph.constant(vectors.codes[None, part]))
            searched = _Part(vectors.values[part], vectors.metric, queries, count, allowed)
            scores, indices = searched.best_by_int8() if vectors.values.size > _CACHED else searched.best()
            results.append((scores, graph.constant(vectors.rows[part], INT64).take(indices)))
        scores, rows = (first.append(*others, axis=1) for first, *others in zip(*results, strict=True))
        if len(results) == 1:
            return scores, rows
        scores, indices = top(scores, count.at_most(item_count))
        return scores, pick(rows, indices)


class _Part:
    """The search of one part of the catalogue.

    Its methods give the best items' similarities and their indices in the part, each `[queries, count]`.
    """

    def __init__(self, values: Array, metric: Metric, queries: Value, count: Value, allowed: Value | None) -> None:
        self._values = values
        self._metric = metric
        self._queries = queries
        self._allowed = allowed
        self._graph = queries.graph
        self._count = count.at_most(len(values))
        self._floats = FloatVectors(queries.graph, values, metric)

    def best_by_int8(self) -> list[Value]:
        """Search a lone query in the 8-bit copy. Fall back on `best` for several, or if the result is not certain."""

        def search_alone() -> list[Value]:
            upper_bounds = self._filtered(int8_upper_bounds(self._values, self._metric, self._queries))
            scores, indices, is_certain = self._shortlisted(upper_bounds, self._count * 4 + _SPARE)
            return self._graph.choose(is_certain.op("Squeeze"), lambda: [scores, indices], self.best)

        return self._graph.choose(self._queries.size().equals(1), search_alone, self.best)

    def best(self) -> list[Value]:
        """Search the float vectors. A query whose shortlist may have missed an item is searched again by itself."""
        graph = self._graph
        upper_bounds = self._filtered(self._floats.upper_bounds(self._queries))
        scores, indices, is_certain = self._shortlisted(upper_bounds, self._count + _SPARE)

        def settle(query_number: Value) -> tuple[None, list[Value]]:
            def score_all_rivals() -> list[Value]:
                # A rival is an item whose bound reaches the last score of the shortlist.
                query_index = query_number.reshape(1)
                query_bounds = UpperBounds(upper_bounds.values.take(query_index), upper_bounds.offset.take(query_index))
                bounds = query_bounds.as_similarities(query_bounds.values)
                is_rival = bounds >= scores.take(query_index).slice(-1, axis=1)
                rivals = is_rival.reshape(-1).op("NonZero", dtype=INT64)
                best, order = top(self._floats.similarities(self._queries.take(query_index), rivals), self._count)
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

    def _shortlisted(self, upper_bounds: UpperBounds, length: Value) -> tuple[Value, Value, Value]:
        """Score the `length` items with the highest bounds.

        Return the scores and indices of the best of them, and for each query whether those are certainly the best of
        all.
        """
        length = length.at_most(len(self._values))
        highest, indices = top(upper_bounds.values, length)
        # Sorting by index sends ties to the earlier row.
        indices, order = top(indices, length, largest=False)
        scores = self._floats.similarities(self._queries, indices)
        if self._allowed:
            scores = scores.replace(pick(highest, order).equals(-math.inf), -math.inf)
        scores, order = top(scores, self._count)
        lowest = highest.slice(-1, axis=1)
        is_certain = (upper_bounds.as_similarities(lowest) < scores.slice(-1, axis=1)) | length.equals(
            len(self._values)
        )
        if self._allowed:
            is_certain |= lowest.equals(-math.inf)
        if self._metric != "l2":  # for a query of zeros all bounds tie, so these are the earliest rows
            is_certain |= self._queries.op("ReduceL1", [1]).equals(0)
        return scores, pick(indices, order), is_certain
