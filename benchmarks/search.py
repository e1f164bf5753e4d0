"""Nearest neighbours in the graph against Faiss: one thread each, in CPU time."""

import bisect
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import faiss
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.common import Figure
from gen_ensemble.codegen.evaluate import Evaluator
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.indexes.exact import Exact
from gen_ensemble.codegen.indexes.index import Index, Vectors
from gen_ensemble.codegen.indexes.ivf import Ivf
from gen_ensemble.codegen.indexes.search import search
from gen_ensemble.data.columns import FLOAT32, Array

ITEMS, WIDTH, CENTRES, NOISE, K = 1_000_000, 64, 2000, 1.2, 100
SAMPLE, QUERIES = 256, 512
# FastScan rescores this many times k items. The fastest of these settings counts.
K_FACTORS = (8, 10, 12)
MOST_PROBES = 256
# Takes queries, and gives each one's items.
Search = Callable[[Array], Array]


def clustered(count: int, seed: int) -> Array:
    centres = np.random.default_rng(0).standard_normal((CENTRES, WIDTH), np.float32)
    rng = np.random.default_rng(seed)
    values = centres[rng.integers(CENTRES, size=count)] + NOISE * rng.standard_normal((count, WIDTH), np.float32)
    return values / np.linalg.norm(values, axis=1, keepdims=True)


def compiled(index: Index) -> Search:
    pairs, scores = search(index, "dot", Graph().input("queries", FLOAT32, (-1, WIDTH)), K)
    evaluator = Evaluator([pairs.items, pairs.users, scores])
    return lambda queries: evaluator({"queries": queries})[0].reshape(-1, K)


def recall(found: Array, truth: Array) -> float:
    return float(np.mean([np.isin(*pair) for pair in zip(truth, found, strict=True)]))


def milliseconds(searches: list[Search], queries: Array, users: int, turns: int, calls: int) -> Array:
    """Medians. The searches take turns of several calls, and each call has new queries."""
    times = np.zeros((turns + 1, len(searches), calls))
    for turn, number, call in np.ndindex(times.shape):
        first = (turn * calls + call) * users % len(queries)
        start = time.process_time()
        searches[number](queries[first : first + users])
        times[turn, number, call] = time.process_time() - start
    return np.median(times[1:], axis=(0, 2)) * 1e3


def probing_to(wanted: float, index: faiss.Index, name: str, queries: Array, truth: Array, **options: int) -> Search:
    """Return a search of a Faiss index with the most probes that do not pass the wanted recall."""

    def searching(probes: int) -> Search:
        probing = faiss.SearchParametersIVF(nprobe=probes)
        parameters = faiss.IndexRefineSearchParameters(base_index_params=probing, **options) if options else probing
        # Faiss only borrows `probing`, so the function must keep it alive.
        return lambda some, _=probing: index.search(some, K, params=parameters)[1]

    def recall_at(probes: int) -> float:
        return recall(searching(probes)(queries), truth)

    probes = max(1, bisect.bisect_right(range(1, MOST_PROBES), wanted, key=recall_at))
    print(f"{name}: {probes} lists, recall {recall_at(probes):.3f}.")
    return searching(probes)


def faiss_rivals(values: Array, lists: int, queries: Array, truth: Array, wanted: float) -> list[Search]:
    """Return IndexIVFFlat, and then FastScan with each of `K_FACTORS`, all at the wanted recall."""
    fast_scan = faiss.index_factory(WIDTH, f"IVF{lists},PQ32x4fs,RFlat", faiss.METRIC_INNER_PRODUCT)
    fast_scan.train(values)
    fast_scan.add(values)
    centres = faiss.clone_index(faiss.extract_index_ivf(fast_scan).quantizer)
    flat = faiss.IndexIVFFlat(centres, WIDTH, lists, faiss.METRIC_INNER_PRODUCT)
    flat.add(values)
    rivals = [probing_to(wanted, flat, "IndexIVFFlat", queries, truth)]
    for factor in K_FACTORS:
        rivals.append(probing_to(wanted, fast_scan, f"FastScan, k_factor {factor}", queries, truth, k_factor=factor))
    return rivals


def run(scratch: Path) -> Iterator[Figure]:
    values, queries = clustered(ITEMS, 1), clustered(QUERIES, 2)
    vectors, figures = Vectors(values, np.arange(ITEMS), "dot"), []
    with threadpool_limits(1):
        flat = faiss.IndexFlatIP(WIDTH)
        flat.add(values)
        truth, exact = flat.search(queries, K)[1], compiled(Exact(vectors))
        if recall(exact(queries), truth) < 0.9999:
            sys.exit("wrong items")
        start = time.process_time()
        index = Ivf(vectors, None, None, clustered(SAMPLE, 3), K)
        seconds, ivf = time.process_time() - start, compiled(index)
        reached = recall(ivf(queries), truth)
        print(f"ivf: {index.probes} of {index.lists} lists, recall {reached:.3f}, built in {seconds:.0f} s.")
        flat_lists, *fast_scans = faiss_rivals(values, index.lists, queries, truth, reached)
        for users, calls in ((1, 8), (32, 1)):
            ours, theirs = milliseconds([exact, lambda some: flat.search(some, K)[1]], queries, users, 9, calls)
            print(f"{users} at once: exact {ours:.2f} ms, IndexFlatIP {theirs:.2f} ms.")
            figures.append(Figure(f"`exact`, {users} at once: times IndexFlatIP", ours / theirs, at_most=1))
            # The settings share an index. Timed in turns, each would find its vectors in the cache from the one before.
            alone = [milliseconds([rival], queries, users, 16, calls * 2)[0] for rival in fast_scans]
            contenders = [ivf, flat_lists, fast_scans[np.argmin(alone)]]
            ours, ivf_flat, fast_scan = milliseconds(contenders, queries, users, 32, calls * 2)
            print(f"{users} at once: FastScan is fastest with k_factor {K_FACTORS[np.argmin(alone)]}.")
            print(f"{users} at once: ivf {ours:.2f} ms, IndexIVFFlat {ivf_flat:.2f} ms, FastScan {fast_scan:.2f} ms.")
            figures.append(Figure(f"`ivf`, {users} at once: times IndexIVFFlat", ours / ivf_flat, at_most=1))
            figures.append(Figure(f"`ivf`, {users} at once: times FastScan", ours / fast_scan, at_most=1))
    print()
    yield Figure("`ivf`: recall on queries outside the sample", reached, at_least=0.95)
    yield from figures
