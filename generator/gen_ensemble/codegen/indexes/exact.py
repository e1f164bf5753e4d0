"""`index: exact`: every item is considered, a part of the catalogue at a time.

A quick scan gives each item a ceiling, and those with the highest are scored. If the lowest of their ceilings is below
the last score that is wanted, no other item can matter. If not, more are scored. So the scan's rounding, which varies
with the number of queries, never shows.
"""

from __future__ import annotations

import math

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.index import Allows, Excluded, Metric, Vectors
from gen_ensemble.codegen.indexes.pairs import ROWS_END
from gen_ensemble.codegen.indexes.rescoring import pick, top
from gen_ensemble.codegen.indexes.upper_bounds import Ceilings, Floats, byte_ceilings
from gen_ensemble.codegen.kernels.topk import without
from gen_ensemble.data.columns import INT32, INT64, Array

# The most that a part holds.
_ROWS, _NUMBERS = 260_000, 1 << 24
# Up to this many numbers stay in the processor's cache, and gain little from a copy in 8 bits.
_CACHED = 1 << 21
_SPARE = 16


class Exact:
    chunk = 32

    def __init__(self, vectors: Vectors) -> None:
        self._vectors = vectors

    def nearest(self, queries: Value, k: int, allows: Allows | None, excluded: Excluded | None) -> tuple[Value, Value]:
        if excluded is None:
            return self._nearest(queries, queries.graph.constant([k]), allows)
        # Finding some more and dropping them is cheaper than a mask over all the items.
        scores, rows = self._nearest(queries, excluded.longest + k, allows)
        scores = without(scores, rows, excluded.queries, excluded.rows, ROWS_END)
        scores, places = top(scores, scores.size(1).at_most(k))
        return scores, pick(rows, places)

    def _nearest(self, queries: Value, count: Value, allows: Allows | None) -> tuple[Value, Value]:
        vectors, graph, found = self._vectors, queries.graph, []
        items = len(vectors.rows)
        size = math.ceil(items / math.ceil(max(items / _ROWS, vectors.values.size / _NUMBERS)))
        for part in (slice(start, start + size) for start in range(0, items, size)):
            allowed = None
            if allows and vectors.codes is not None:
                allowed = allows(graph.constant(vectors.codes[None, part]))
            one = _Part(vectors.values[part], vectors.metric, queries, count, allowed)
            scores, places = one.best_by_bytes() if vectors.values.size > _CACHED else one.best()
            found.append((scores, graph.constant(vectors.rows[part], INT64).take(places)))
        scores, rows = (first.append(*others, axis=1) for first, *others in zip(*found, strict=True))
        if len(found) == 1:
            return scores, rows
        scores, places = top(scores, count.at_most(items))
        return scores, pick(rows, places)


class _Part:
    """Gives scores and places, each `[queries, count]`."""

    def __init__(self, values: Array, metric: Metric, queries: Value, count: Value, allowed: Value | None) -> None:
        self._values, self._metric, self._queries, self._allowed = values, metric, queries, allowed
        self._graph, self._count = queries.graph, count.at_most(len(values))
        self._floats = Floats(queries.graph, values, metric)

    def best_by_bytes(self) -> list[Value]:
        def alone() -> list[Value]:
            ceilings = self._filtered(byte_ceilings(self._values, self._metric, self._queries))
            scores, places, certain = self._shortlisted(ceilings, self._count * 4 + _SPARE)
            return self._graph.choose(certain.op("Squeeze"), lambda: [scores, places], self.best)

        return self._graph.choose(self._queries.size().equals(1), alone, self.best)

    def best(self) -> list[Value]:
        graph, ceilings = self._graph, self._filtered(self._floats.ceilings(self._queries))
        scores, places, certain = self._shortlisted(ceilings, self._count + _SPARE)

        def settle(number: Value) -> tuple[None, list[Value]]:
            def wider() -> list[Value]:
                own = number.reshape(1)
                row = Ceilings(ceilings.values.take(own), ceilings.offset.take(own))
                highest = row.of(row.values)
                rivals = (highest >= scores.take(own).slice(-1, axis=1)).reshape(-1).op("NonZero", dtype=INT64)
                best, order = top(self._floats.similarities(self._queries.take(own), rivals), self._count)
                return [best.take(0), pick(rivals, order).take(0)]

            return None, graph.choose(certain.take(number), lambda: [scores.take(number), places.take(number)], wider)

        return graph.choose(
            certain.cast(INT32).op("ReduceMin", keepdims=0) > 0,
            lambda: [scores, places],
            lambda: graph.loop(self._queries.size().op("Squeeze"), [], settle),
        )

    def _filtered(self, ceilings: Ceilings) -> Ceilings:
        if not self._allowed:
            return ceilings
        values = self._allowed.op(
            "Where", ceilings.values, ceilings.values.like(-math.inf), dtype=ceilings.values.dtype
        )
        return Ceilings(values, ceilings.offset, ceilings.unit)

    def _shortlisted(self, ceilings: Ceilings, length: Value) -> tuple[Value, Value, Value]:
        """The best of those with the highest ceilings, and for each query whether they are the best of all."""
        length = length.at_most(len(self._values))
        highest, places = top(ceilings.values, length)
        places, order = top(places, length, largest=False)
        scores = self._floats.similarities(self._queries, places)
        if self._allowed:
            scores = scores.replace(pick(highest, order).equals(-math.inf), -math.inf)
        scores, order = top(scores, self._count)
        lowest = highest.slice(-1, axis=1)
        certain = (ceilings.of(lowest) < scores.slice(-1, axis=1)) | length.equals(len(self._values))
        if self._allowed:
            certain |= lowest.equals(-math.inf)
        if self._metric != "l2":  # for a query of zeros all ceilings tie, so these are the earliest rows
            certain |= self._queries.op("ReduceL1", [1]).equals(0)
        return scores, pick(places, order), certain
