"""The `index: ivf` search, which looks only in the lists of items that are nearest to the query.

IVF stands for "inverted file". The build clusters the items into lists, and a search probes some of those. This module
chooses how many, by measuring the recall against exact search. `lists.py` has the search itself.
"""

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
from gen_ensemble.codegen.indexes.lists import InvertedLists
from gen_ensemble.codegen.indexes.probing import Probing, standings
from gen_ensemble.codegen.indexes.rescoring import similarities
from gen_ensemble.codegen.indexes.widening import nearest_passing
from gen_ensemble.data.columns import FLOAT32, INT64, Array

# By default, enough lists are probed to find this share of what exact search finds.
RECALL = 0.95
# Fewer different queries than this say too little about the users to come.
_ENOUGH_QUERIES = 32
# Then this many of the items' own vectors are used as queries too.
_ITEM_QUERY_COUNT = 128
# Deciding the number of lists for each query takes about as long as scanning this many items.
_COST_OF_ADAPTING = 2000
# `explain` scores so many vectors at a time, which bounds its memory.
_SCORED_AT_ONCE = 1 << 17
# A compiled search takes queries and a number of probes, and gives similarities.
_Search = Callable[[Array, int], Array]


class Ivf:
    """An approximate `Index`. `lists` is its number of lists, and `probes` how many a search scans on average."""

    def __init__(self, vectors: Vectors, lists: int | None, probes: int | None, queries: Array, k: int = 100) -> None:
        """Recall is measured on `queries`, `[any number, width]`. The default `probes` is chosen for `k`."""
        item_count = len(vectors.rows)
        self._vectors = vectors
        self._exact = Exact(vectors)
        list_count = min(lists or max(1, min(round(2 * math.sqrt(item_count)), item_count // 64)), item_count)
        self._lists = InvertedLists(vectors, cluster(vectors.values, vectors.metric, list_count))
        self.lists = self._lists.count
        # A query of zeros ties with every item, unless distances are measured.
        usable = (np.abs(queries) <= LARGEST).all(1) & (queries.any(1) | (vectors.metric == "l2"))
        self._queries = np.unique(queries[usable].astype(np.float32), axis=0)
        self._item_queries = vectors.values[np.random.default_rng(0).permutation(item_count)[:_ITEM_QUERY_COUNT]]
        # This caches each query's kth similarity under exact search, by k and the queries' bytes.
        self._kth_similarities: dict[tuple[int, bytes], Array] = {}
        # This caches the compiled exact search and the compiled `ivf` search, by k.
        self._searches: dict[int, tuple[_Search, _Search]] = {}
        # By default, the probed lists must hold k items several times over.
        self._least = math.ceil(4 * k * self.lists / item_count)
        # These are the lists' standings for each of the queries. Without them, every query probes equally many lists.
        self._standings: Array | None = None
        self.probes = min(probes or self._default_probes(k), self.lists)
        if not probes and len(self._queries) >= _ENOUGH_QUERIES and self.probes < self.lists:
            self._adapt_if_quicker(k)

    @property
    def chunk(self) -> int:
        return 1 if self.probes < self.lists else self._exact.chunk

    def all_similarities(self, query: Value) -> tuple[Value, Value]:
        if self.probes >= self.lists:
            return self._exact.all_similarities(query)
        graph = query.graph
        vectors = self._vectors
        table = graph.constant(vectors.values)
        parts = range(0, len(vectors.rows), _SCORED_AT_ONCE)
        # The bounds depend on the query's size, or the runtime would copy every part as it loads.
        slices = (
            table.slice(query.size() + (start - 1), query.size() + (start + _SCORED_AT_ONCE - 1)) for start in parts
        )
        scores = (similarities(vectors.metric, query, part.unsqueeze(0)) for part in slices)
        return graph.constant(vectors.rows, INT64), Value.append(*scores, axis=1)

    def nearest(self, queries: Value, k: int, allows: Allows | None, excluded: Excluded | None) -> tuple[Value, Value]:
        if self.probes >= self.lists:
            return self._exact.nearest(queries, k, allows, excluded)
        if allows or excluded:
            return nearest_passing(self._lists, queries, k, self._probing(self.probes), allows, excluded)
        probing = self._probing(self.probes)
        return self._lists.nearest(queries, k, probing.count(self._lists.promise(queries)), probing.fewest)

    def recall(self, k: int) -> float:
        """Return the share of exact search's k items that is found. With no usable query, items serve as queries."""
        return float(self._recalls(self._queries if len(self._queries) else self._item_queries, k, self.probes).mean())

    def _probing(self, probes: int) -> Probing:
        if self._standings is None:
            return Probing.fixed(probes)
        return Probing.fitted(probes, self._least, self._standings)

    def _adapt_if_quicker(self, k: int) -> None:
        """Let the number of lists vary with the query, if the same recall then needs enough fewer of them."""
        worthwhile = self.probes - _COST_OF_ADAPTING * self.lists / len(self._vectors.rows)
        if worthwhile < self._least:
            return
        measure = self._compiled(lambda query, _: standings(self._lists.promise(query)))
        self._standings = -np.sort([-np.nan_to_num(measure(query[None], 0)) for query in self._queries])
        probes = max(self._least, self._fewest_probes(self._queries, k))
        if probes <= worthwhile:
            self.probes = probes
        else:
            self._standings = None

    def _default_probes(self, k: int) -> int:
        least = self._least
        if len(self._queries) < _ENOUGH_QUERIES:
            # An item is an easier query than most users: it lies inside a list.
            least = max(least, self.lists // 16, 2 * self._fewest_probes(self._item_queries, k))
        return max(least, self._fewest_probes(self._queries, k)) if len(self._queries) else least

    def _fewest_probes(self, queries: Array, k: int) -> int:
        """Return the fewest probes that reach `RECALL` on these queries, by doubling and then by bisection."""

        def enough(probes: int) -> bool:
            recalls = self._recalls(queries, k, probes)
            # One standard error is taken off, since other users will come.
            return bool(recalls.mean() - recalls.std() / math.sqrt(len(recalls)) >= RECALL)

        high = 1
        while not enough(high):
            high *= 2
        return bisect.bisect_left(range(high), True, high // 2 + 1, key=enough)

    def _recalls(self, queries: Array, k: int, probes: int) -> Array:
        """Return each query's recall. An item that ties with the last of exact search's counts as found."""
        if probes >= self.lists:
            return np.ones(len(queries))
        k = min(k, len(self._vectors.rows))
        if k not in self._searches:
            exact_search = self._compiled(lambda queries, _: self._exact.nearest(queries, k, None, None)[0])
            ivf_search = self._compiled(lambda query, probes: self._lists.nearest(query, k, probes)[0])
            self._searches[k] = exact_search, ivf_search
        exact_search, ivf_search = self._searches[k]
        key = (k, queries.tobytes())
        if key not in self._kth_similarities:
            parts = np.array_split(queries, math.ceil(len(queries) / self._exact.chunk))
            self._kth_similarities[key] = np.concatenate([exact_search(part, 0)[:, -1] for part in parts])
        counts = [probes] * len(queries) if self._standings is None else self._probing(probes).counts(self._standings)
        cases = zip(queries, counts, self._kth_similarities[key], strict=True)
        return np.array([(ivf_search(query[None], count) >= last).sum() / k for query, count, last in cases])

    def _compiled(self, scores: Callable[[Value, Value], Value]) -> _Search:
        """Return a function that runs the same nodes as the server will, for any queries and number of probes."""
        graph = Graph()
        queries = graph.input("queries", FLOAT32, (-1, self._vectors.values.shape[1]))
        run = Evaluator([scores(queries, graph.input("probes", INT64, (1,)))])
        return lambda queries, probes: run({"queries": queries, "probes": np.array([probes])})[0]
