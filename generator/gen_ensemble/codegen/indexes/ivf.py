"""`index: ivf`: only the lists of items that are nearest to the query are searched."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable

import numpy as np

from gen_ensemble.codegen.evaluate import Evaluator
from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.indexes.clustering import cluster
from gen_ensemble.codegen.indexes.exact import Exact
from gen_ensemble.codegen.indexes.index import LARGEST, Allows, Excluded, Vectors
from gen_ensemble.codegen.indexes.lists import Lists
from gen_ensemble.codegen.indexes.widening import nearest_passing
from gen_ensemble.data.columns import FLOAT32, INT64, Array

RECALL = 0.95
# Fewer different queries than this say too little about the users to come.
_ENOUGH = 32
_STAND_INS = 128
# Takes queries and a number of probes, and gives similarities.
_Search = Callable[[Array, int], Array]


class Ivf:
    def __init__(self, vectors: Vectors, lists: int | None, probes: int | None, queries: Array, k: int = 100) -> None:
        """`queries`, `[any number, width]`, are what recall is measured on. The default `probes` is chosen for `k`."""
        items = len(vectors.rows)
        self._vectors, self._exact = vectors, Exact(vectors)
        wanted = min(lists or max(1, min(round(2 * math.sqrt(items)), items // 64)), items)
        self._lists = Lists(vectors, cluster(vectors.values, vectors.metric, wanted))
        self.lists = self._lists.count
        # A query of zeros ties with every item, unless distances are measured.
        usable = (np.abs(queries) <= LARGEST).all(1) & (queries.any(1) | (vectors.metric == "l2"))
        self._queries = np.unique(queries[usable].astype(np.float32), axis=0)
        self._stand_ins = vectors.values[np.random.default_rng(0).permutation(items)[:_STAND_INS]]
        self._last: dict[tuple[int, bytes], Array] = {}
        # By k: exact search, and this one.
        self._searches: dict[int, tuple[_Search, _Search]] = {}
        self.probes = min(probes or self._enough_probes(k), self.lists)

    @property
    def chunk(self) -> int:
        return 1 if self.probes < self.lists else self._exact.chunk

    def nearest(self, queries: Value, k: int, allows: Allows | None, excluded: Excluded | None) -> tuple[Value, Value]:
        if self.probes >= self.lists:
            return self._exact.nearest(queries, k, allows, excluded)
        if allows or excluded:
            return nearest_passing(self._lists, queries, k, self.probes, allows, excluded)
        return self._lists.nearest(queries, k, self.probes)

    def recall(self, k: int) -> float:
        """The share of exact search's k that is found. With no usable query, some items stand in."""
        return float(self._recalls(self._queries if len(self._queries) else self._stand_ins, k, self.probes).mean())

    def _enough_probes(self, k: int) -> int:
        # Enough to hold k items several times over.
        least = math.ceil(4 * k * self.lists / len(self._vectors.rows))
        if len(self._queries) < _ENOUGH:
            # An item is an easier query than most users: it lies inside a list.
            least = max(least, self.lists // 16, 2 * self._fewest(self._stand_ins, k))
        return max(least, self._fewest(self._queries, k)) if len(self._queries) else least

    def _fewest(self, queries: Array, k: int) -> int:
        def enough(probes: int) -> bool:
            recalls = self._recalls(queries, k, probes)
            # Less one standard error, since other users will come.
            return bool(recalls.mean() - recalls.std() / math.sqrt(len(recalls)) >= RECALL)

        high = 1
        while not enough(high):
            high *= 2
        return bisect.bisect_left(range(high), True, high // 2 + 1, key=enough)

    def _recalls(self, queries: Array, k: int, probes: int) -> Array:
        """An item that ties with the last of exact search's is as good."""
        if probes >= self.lists:
            return np.ones(len(queries))
        k = min(k, len(self._vectors.rows))
        if k not in self._searches:
            exactly = self._compiled(lambda queries, _: self._exact.nearest(queries, k, None, None)[0])
            probing = self._compiled(lambda query, probes: self._lists.nearest(query, k, probes)[0])
            self._searches[k] = exactly, probing
        exactly, probing = self._searches[k]
        key = (k, queries.tobytes())
        if key not in self._last:
            parts = np.array_split(queries, math.ceil(len(queries) / self._exact.chunk))
            self._last[key] = np.concatenate([exactly(part, 0)[:, -1] for part in parts])
        pairs = zip(queries, self._last[key], strict=True)
        return np.array([(probing(query[None], probes) >= last).sum() / k for query, last in pairs])

    def _compiled(self, scores: Callable[[Value, Value], Value]) -> _Search:
        """The nodes that are served, as a function of queries and probes."""
        graph = Graph()
        queries = graph.input("queries", FLOAT32, (-1, self._vectors.values.shape[1]))
        run = Evaluator([scores(queries, graph.input("probes", INT64, (1,)))])
        return lambda queries, probes: run({"queries": queries, "probes": np.array([probes])})[0]
