"""`index: exact`: every item is scored, a slice of the catalogue at a time."""

from __future__ import annotations

import math

import numpy as np

from gen_ensemble.columns import INT64
from gen_ensemble.graph.builder import Value
from gen_ensemble.retrieval.index import Allows, Vectors

_SLICE = 1 << 16


class Exact:
    chunk = 64

    def __init__(self, vectors: Vectors) -> None:
        self._vectors = vectors

    def nearest(self, queries: Value, count: Value, allows: Allows | None) -> tuple[Value, Value]:
        vectors, graph, found = self._vectors, queries.graph, []
        for start in range(0, len(vectors.rows), _SLICE):
            part = slice(start, start + _SLICE)
            values = vectors.values[part]
            scores = queries.op("MatMul", np.ascontiguousarray(values.T))
            if vectors.metric == "l2":
                scores = scores * 2 - (values * values).sum(1) - (queries * queries).sum(1, keep=True)
            if allows and vectors.codes is not None:
                scores = scores.replace(~allows(graph.constant(vectors.codes[None, part])), -math.inf)
            best, places = graph.ops("TopK", scores, count.at_most(len(values)), dtypes=[None, INT64], axis=1)
            found.append((best, graph.constant(vectors.rows[part]).take(places)))
        scores, rows = (first.append(*others, axis=1) for first, *others in zip(*found, strict=True))
        best, places = graph.ops("TopK", scores, count.at_most(len(vectors.rows)), dtypes=[None, INT64], axis=1)
        return best, rows.op("GatherElements", places, axis=1)
