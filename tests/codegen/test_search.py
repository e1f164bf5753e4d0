"""Nearest neighbours in the graph, against NumPy in float64 and Faiss."""

import dataclasses

import faiss
import numpy as np
import onnxruntime
import pytest
from threadpoolctl import threadpool_limits

from gen_ensemble.codegen import evaluate
from gen_ensemble.codegen.evaluate import Evaluator
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.indexes import exact, ivf
from gen_ensemble.codegen.indexes.exact import Exact
from gen_ensemble.codegen.indexes.index import Vectors
from gen_ensemble.codegen.indexes.ivf import Ivf
from gen_ensemble.codegen.indexes.pairs import Pairs
from gen_ensemble.codegen.indexes.search import search
from gen_ensemble.data.columns import FLOAT32, INT32, INT64

pytestmark = pytest.mark.graph
METRICS = ["dot", "cosine", "l2"]


def unit(values):
    lengths = np.linalg.norm(values.astype(float), axis=1, keepdims=True)
    return (values / np.where(lengths, lengths, 1)).astype(np.float32)


def catalog(values, metric):
    """Every third row has a vector. A filter knows an item by its place modulo 5."""
    places = np.arange(len(values))
    return Vectors(unit(values) if metric == "cosine" else values, places * 3, metric, (places % 5).astype(np.int32))


def graph_of(index, vectors, k, filtered):
    graph, excluded, allows = Graph(), None, None
    queries = graph.input("queries", FLOAT32, (-1, vectors.values.shape[1]))
    if filtered:
        excluded = Pairs(graph.input("users", INT64, (-1,)), graph.input("items", INT64, (-1,)))
        below = graph.input("below", INT32, (-1, 1))
        allows = lambda users, codes: codes < below.take(users)  # noqa: E731
    pairs, scores = search(index, vectors.metric, queries, k, excluded, allows)
    return [pairs.users, pairs.items, scores]


def searcher(index, vectors, k, filtered=False):
    """Gives each user's rows and scores. A filter allows the codes under `below`, but not the rows in `seen`."""
    run = Evaluator(graph_of(index, vectors, k, filtered))

    def find(queries, seen=(), below=()):
        users, rows, scores = run(
            {
                "queries": queries,
                "users": np.repeat(np.arange(len(seen)), list(map(len, seen))),
                "items": np.concatenate([np.zeros(0, int), *seen]),
                "below": np.array(below, np.int32).reshape(-1, 1),
            }
        )
        assert (np.diff(users) >= 0).all()
        return [(rows[users == user].tolist(), scores[users == user].tolist()) for user in range(len(queries))]

    return find


def all_scores(vectors, query):
    query, values = (unit(query[None])[0] if vectors.metric == "cosine" else query), vectors.values.astype(float)
    return (-((values - query) ** 2).sum(1) if vectors.metric == "l2" else (values * query).sum(1)).astype(np.float32)


def expected(vectors, query, k, seen=(), below=5):
    scores = all_scores(vectors, query)
    order = np.argsort(-scores, kind="stable")
    order = order[((vectors.codes < below) & ~np.isin(vectors.rows, seen))[order]][:k]
    return vectors.rows[order].tolist(), scores[order].tolist()


def data(kind, items=3000, users=40, width=12):
    """Items and queries."""
    rng = np.random.default_rng(0)
    size = items + users
    values = rng.standard_normal((30, width))[rng.integers(30, size=size)] + rng.normal(0, 0.5, (size, width))
    if kind == "ties":
        values = np.rint(values / 2)
    elif kind == "duplicates":
        values[rng.random(size) < 0.4] = values[0]
        values[rng.random(size) < 0.1] = 0
    elif kind == "far":
        values += 1e4
    elif kind == "far apart":
        values += rng.choice([-3e3, 1e4], (size, 1))
    elif kind == "unequal":
        values *= rng.lognormal(0, 2, (size, 1))
    elif kind == "outliers":
        values[:: items // 5] *= 1e12
    elif kind == "tiny":
        values *= 1e-22
    return np.split(values.astype(np.float32), [items])


def filters(vectors, queries):
    """Users have seen some of their best items, some twice, and rows that have no vector."""
    rng = np.random.default_rng(1)
    seen = [rng.choice([1, *expected(vectors, one, 60)[0]], rng.choice([0, 3, 70])) for one in queries]
    return seen, rng.integers(6, size=len(queries))


KINDS = ["plain", "ties", "duplicates", "far", "far apart", "unequal", "outliers", "tiny"]
# Once vectors have length 1, cosine is dot.
CASES = [(kind, metric) for kind in KINDS for metric in ("dot", "l2")] + [("duplicates", "cosine"), ("tiny", "cosine")]


@pytest.mark.parametrize(("kind", "metric"), CASES)
@pytest.mark.parametrize("large", [False, True])
def test_exact_equals_numpy_alone_and_in_company(monkeypatch, kind, metric, large):
    if large:  # in parts, with a copy in 8 bits
        monkeypatch.setattr(exact, "_ROWS", 600)
        monkeypatch.setattr(exact, "_CACHED", 0)
    values, queries = data(kind, 1001)
    queries[3] = 0
    vectors = catalog(values, metric)
    seen, below = filters(vectors, queries)
    find = searcher(Exact(vectors), vectors, 10, filtered=True)
    wanted = [expected(vectors, query, 10, *own) for query, *own in zip(queries, seen, below, strict=True)]
    assert find(queries, seen, below) == wanted
    assert [find(queries[[n]], [seen[n]], below[[n]])[0] for n in range(16)] == wanted[:16]


@pytest.mark.parametrize("metric", ["dot", "l2"])
def test_exact_agrees_with_faiss(metric):
    values, queries = data("plain", width=64)
    vectors = catalog(values, metric)
    scores, places = faiss.knn(queries, values, 5, faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT)
    rows, ours = zip(*searcher(Exact(vectors), vectors, 5)(queries), strict=True)
    np.testing.assert_array_equal(rows, places * 3)
    np.testing.assert_allclose(ours, -scores if metric == "l2" else scores, rtol=1e-4)


@pytest.mark.parametrize("probes", [2, 8])
@pytest.mark.parametrize("filtered", [False, True])
def test_no_users_and_queries_that_are_not_finite(probes, filtered):
    values, queries = data("plain", 500, 5)
    vectors = catalog(values, "dot")
    queries[1:4, 0] = np.nan, np.inf, 1e30
    find = searcher(Ivf(vectors, 8, probes, queries), vectors, 4, filtered)
    assert find(queries[:0]) == []
    assert [len(rows) for rows, _ in find(queries, below=[5] * 5)] == [4, 0, 0, 0, 4]
    assert find(queries[1:2], below=[0]) == [([], [])]


def test_one_user_excludes_100_000_items():
    values, queries = data("plain", 110_000, 6, 4)
    vectors = catalog(values, "dot")
    seen = [np.array(expected(vectors, one, 100_000 if n == 2 else 12_000)[0]) for n, one in enumerate(queries)]
    found = searcher(Exact(vectors), vectors, 5, filtered=True)(queries, seen, [5] * 6)
    assert found == [expected(vectors, one, 5, own) for one, own in zip(queries, seen, strict=True)]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("items", "width", "lists", "probes"), [(1, 1, None, None), (2, 3, 9, 9), (7, 1, 50, None), (300, 5, 6, 6)])  # fmt: skip
def test_small_catalogues_and_all_lists_equal_exact(metric, items, width, lists, probes):
    values, queries = data("plain", items, 3, width)
    vectors = catalog(values, metric)
    index = Ivf(vectors, lists, probes, queries, 20)
    assert index.probes == index.lists <= items and index.recall(20) == 1
    assert searcher(index, vectors, 20)(queries) == [expected(vectors, one, 20) for one in queries]


@pytest.mark.parametrize(("kind", "metric"), CASES)
def test_ivf_reaches_the_recall_that_it_reports(kind, metric):
    values, queries = data(kind, users=50)
    vectors = catalog(values, metric)
    queries = np.unique(queries[queries.any(1)], axis=0)
    given = unit(queries) if metric == "cosine" else queries
    index = Ivf(vectors, None, None, given, 10)
    queries, recalls = queries[np.unique(given, axis=0, return_index=True)[1]], []
    for query, (rows, scores) in zip(queries, searcher(index, vectors, 10)(queries), strict=True):
        assert scores == all_scores(vectors, query)[np.array(rows) // 3].tolist()
        ranking = list(zip(np.negative(scores), rows, strict=True))
        assert ranking == sorted(set(ranking))
        recalls.append(np.sum(np.array(scores) >= expected(vectors, query, 10)[1][-1]) / 10)
    assert index.recall(10) == pytest.approx(np.mean(recalls))
    assert index.recall(10) >= 0.95
    if kind not in ("far apart", "tiny"):
        assert index.probes <= index.lists / 3


@pytest.mark.parametrize("metric", METRICS)
def test_ivf_filters_before_it_takes_k(metric):
    values, queries = data("duplicates")
    vectors = catalog(values, metric)
    queries = queries[queries.any(1)]
    seen, below = filters(vectors, queries)
    # These users have seen their 1,000 nearest items, and all but three.
    seen[:2] = (np.array(expected(vectors, queries[n], count)[0]) for n, count in enumerate([1000, len(values) - 3]))
    below[:2] = 5
    find = searcher(Ivf(vectors, None, None, queries, 10), vectors, 10, filtered=True)
    found, recalls = find(queries, seen, below), []
    for n, query in enumerate(queries):
        rows, scores = found[n]
        best = expected(vectors, query, 10, seen[n], below[n])[1]
        assert len(set(rows)) == len(rows) == len(best)
        assert set(rows) <= set(expected(vectors, query, len(values), seen[n], below[n])[0])
        assert scores == all_scores(vectors, query)[np.array(rows, int) // 3].tolist()
        assert find(queries[[n]], [seen[n]], below[[n]]) == [found[n]]
        recalls += [score >= best[-1] for score in scores]
    assert np.mean(recalls) >= 0.95


@pytest.mark.parametrize("filtered", [False, True])
def test_ivf_gives_k_items_when_its_probes_hold_fewer(filtered):
    values, queries = data("plain", 1000, 5)
    vectors = catalog(values, "dot")
    find = searcher(Ivf(vectors, 50, 1, queries), vectors, 300, filtered)
    assert [len(set(rows)) for rows, _ in find(queries, below=[5] * 5)] == [300] * 5


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_ivf_probes_fewer_lists_where_some_queries_are_easy(monkeypatch, metric):
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((100, 32))
    values = (centres[rng.integers(100, size=5000)] + rng.standard_normal((5000, 32))).astype(np.float32)
    noise = rng.choice([0.5, 1, 2], (250, 1)) * rng.standard_normal((250, 32))
    sample, queries = np.split(unit(centres[rng.integers(100, size=250)] + noise) * 8, [150])
    vectors = dataclasses.replace(catalog(values, metric), rows=np.arange(len(values)))
    sample = unit(sample) if metric == "cosine" else sample
    monkeypatch.setattr(ivf, "_COST_OF_ADAPTING", len(values))
    fixed = Ivf(vectors, 100, None, sample, 10)
    monkeypatch.setattr(ivf, "_COST_OF_ADAPTING", 0)
    index = Ivf(vectors, 100, None, sample, 10)
    assert index.probes < fixed.probes

    def recall(found, seen):
        best = [expected(vectors, query, 10, own)[0] for query, own in zip(queries, seen, strict=True)]
        return np.mean([np.isin(wanted, rows) for wanted, (rows, _) in zip(best, found, strict=True)])

    find = searcher(index, vectors, 10)
    found = find(queries)
    assert recall(found, [()] * 100) >= 0.93
    assert [find(queries[[n]])[0] for n in range(16)] == found[:16]
    assert len(find(queries[:1] * 0)[0][0]) == 10
    # The users have seen the items that made their queries easy.
    seen = [np.array(expected(vectors, query, 50)[0]) for query in queries]
    assert recall(searcher(index, vectors, 10, filtered=True)(queries, seen, [5] * 100), seen) >= 0.93


@pytest.mark.parametrize("known", [0, 1, 3])
def test_few_queries_still_give_others_their_recall(known):
    values, queries = data("plain", 10_000, 100)
    vectors = catalog(values, "l2")
    found = searcher(Ivf(vectors, None, None, queries[:known], 10), vectors, 10)(queries)
    shares = [np.isin(expected(vectors, one, 10)[0], rows) for one, (rows, _) in zip(queries, found, strict=True)]
    assert np.mean(shares) >= 0.95


@pytest.mark.newest
def test_training_gives_the_same_bytes_on_any_number_of_threads(tmp_path):
    values, queries = data("unequal", 8000, width=48)
    vectors, written = catalog(values, "dot"), []
    for threads in (1, 2):
        with threadpool_limits(threads):
            *_, scores = graph_of(Ivf(vectors, None, None, queries, 10), vectors, 10, False)
        scores.graph.output("scores", scores, (-1,))
        (tmp_path / str(threads)).mkdir()
        scores.graph.whole().save(tmp_path / str(threads) / "model.onnx")
        written.append({path.name: path.read_bytes() for path in (tmp_path / str(threads)).iterdir()})
    assert written[0] == written[1]
    assert sum(map(len, written[0].values())) < 1.6 * values.nbytes


def test_a_search_loads_without_a_warning(monkeypatch, capfd):
    """gen-ensemble's own sessions hide ONNX Runtime's warnings, but a server logs them."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 2
    monkeypatch.setattr(evaluate, "open_session", lambda path, threads: onnxruntime.InferenceSession(path, options))
    monkeypatch.setattr(exact, "_CACHED", 0)
    vectors = catalog(np.random.default_rng(0).normal(size=(300, 8)).astype(np.float32), "dot")
    rows, _ = searcher(Exact(vectors), vectors, 3)(vectors.values[:1])[0]
    assert rows == expected(vectors, vectors.values[0], 3)[0]
    assert "[W:" not in capfd.readouterr().err
