"""`max_per` and `keep` of list columns, against a walk in plain Python."""

import csv
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gen_ensemble
from gen_ensemble.runtime.server import Server
from tests.support import build, cli, free_port, infer, predict, save_identity, seeds, try_build
from tests.support.retrieval import onnx_model

pytestmark = pytest.mark.graph
ITEMS = 50
CAPS = [{"genres": 2}, {"genres": 1, "brand": 2}, {"genres": 3, "tags": 1}, {"weights": 2}]
KEPT = ["genres", "tags", "weights"]


def random_items(rng, count=ITEMS):
    def lists(choices, longest):
        sizes = rng.integers(0, longest, count)
        return [[None if rng.random() < 0.1 else rng.choice(choices).item() for _ in range(size)] for size in sizes]

    return pa.table(
        {
            "item": range(count),
            "genres": lists(list("abcdé"), 4),
            # There are more of these than bits in an integer.
            "tags": lists(np.arange(-45, 45) * 2**40, 9),
            "weights": lists([0.5, 1.5, -2.0, 0.0], 3),
            "brand": rng.integers(0, 6, count),
            "x": rng.integers(0, 9, count).astype(np.float32),
        }
    )


def walk(rows, k, caps):
    taken, shares = [], Counter()
    for row in sorted(rows, key=lambda row: -row["x"]):
        cells = {name: row[name] if isinstance(row[name], list) else [row[name]] for name in caps}
        counted = {(name, value) for name in caps for value in cells[name] if value is not None}
        if len(taken) < k and all(shares[name, value] < caps[name] for name, value in counted):
            shares.update(counted)
            taken.append(row)
    return taken


def check(result, best, kept=KEPT):
    assert result["item_ids"] == [row["item"] for row in best]
    for name in kept:
        # A ranking gives a float's null as NaN.
        served = [[value if value == value else None for value in cell] for cell in result[name]]
        assert served == [row[name] for row in best]


def shop_spec(folder, items, k, caps):
    pq.write_table(items, folder / "items.parquet")
    return {
        "name": "shop",
        "tables": {"items": {"path": "items.parquet", "key": "item"}},
        "retrieve": {"item": "item", "sources": {"offered": {"column": "offers"}}},
        "top_k": {"k": k, "over": "candidates", "score": "x", "max_per": caps},
        "keep": KEPT,
    }


@pytest.mark.parametrize("seed", seeds(4, older=[1, 2]))
@pytest.mark.ci_cases(2, older=1)
@pytest.mark.slow
def test_rows_are_capped_alike_in_one_request_and_in_many(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows = random_items(rng, 150).append_column("user", pa.array(rng.integers(0, 3, 150)))
    pq.write_table(rows, tmp_path / "sample.parquet")
    spec = {
        "name": "shop",
        "model": save_identity(tmp_path),
        "sample": "sample.parquet",
        "top_k": {"k": 7, "over": "rows", "item": "item", "group": "user", "max_per": CAPS[seed]},
        "keep": KEPT,
    }
    for max_rows in (150, 40):
        repository = build(tmp_path, spec | {"serving": {"max_rows": max_rows}})
        results = predict(repository, rows).to_pylist()
        assert [result["user"] for result in results] == [0, 1, 2]
        for result in results:
            check(result, walk([row for row in rows.to_pylist() if row["user"] == result["user"]], 7, CAPS[seed]))
    cli("verify", repository, tmp_path / "rows.parquet").passes()


@pytest.mark.parametrize("seed", seeds(4, older=[0, 3]))
@pytest.mark.ci_cases(1)
def test_candidates_are_capped(tmp_path, seed):
    rng = np.random.default_rng(seed)
    items = random_items(rng)
    offers = [sorted(rng.permutation(ITEMS)[:size].tolist()) for size in (0, 1, 5, 20, 35, ITEMS, 0)]
    repository = build(tmp_path, shop_spec(tmp_path, items, 12, CAPS[seed]))
    sent = pa.table({"offers": offers})
    for offered, result in zip(offers, predict(repository, sent).to_pylist(), strict=True):
        check(result, walk(items.take(pa.array(offered, pa.int64())).to_pylist(), 12, CAPS[seed]))
    assert gen_ensemble.load(repository).predict(sent[:1])["genres"].to_pylist() == [[]]
    assert len(gen_ensemble.load(repository).predict(sent[:0])) == 0
    cli("verify", repository, tmp_path / "rows.parquet").passes()


def test_a_catalog_is_capped(tmp_path):
    rng = np.random.default_rng(0)
    items = random_items(rng)
    pq.write_table(items, tmp_path / "items.parquet")
    signature = f"(float[rows, {ITEMS}] given) => (float[rows, {ITEMS}] logits)"
    spec = {
        "name": "shop",
        "model": onnx_model(tmp_path, "scorer", signature, "logits = Identity(given)"),
        "tables": {"items": {"path": "items.parquet", "key": "item"}},
        "top_k": {"k": 8, "over": "catalog", "item": "item", "max_per": CAPS[1]},
    }
    logits = rng.integers(0, 20, (5, ITEMS)).astype(np.float32)
    repository = build(tmp_path, spec)
    for scores, result in zip(logits, predict(repository, pa.table({"given": list(logits)})).to_pylist(), strict=True):
        check(result, walk([row | {"x": scores[row["item"]]} for row in items.to_pylist()], 8, CAPS[1]), kept=())
    cli("verify", repository, tmp_path / "rows.parquet").passes()


@pytest.mark.newest
def test_a_user_s_list_cannot_be_capped(tmp_path):
    spec = shop_spec(tmp_path, random_items(np.random.default_rng(0)), 3, {"offers": 1})
    try_build(tmp_path, spec).fails(2, "offers is a list of the user's")


@pytest.fixture
def small_shop(tmp_path):
    items = pa.table({"item": [1, 2, 3], "x": [3.0, 2.0, 1.0], "genres": [["a", "b"], ["b"], ["c", None]]})
    repository = build(tmp_path, shop_spec(tmp_path, items, 3, {"genres": 1}) | {"keep": ["genres"]})
    return repository, pa.table({"offers": [[1, 2, 3], [2]]}), [[["a", "b"], ["c", None]], [["b"]]]


@pytest.mark.newest
def test_kept_lists_are_written_and_compared(tmp_path, small_shop):
    repository, sent, genres = small_shop
    rows = tmp_path / "rows.parquet"
    pq.write_table(sent, rows)
    for name in ("out.csv", "out.jsonl", "out.npy"):
        cli("predict", repository, rows, "-o", tmp_path / name).passes()
    assert [
        json.loads(row["genres"]) for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    ] == genres
    assert [json.loads(line)["genres"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == genres
    assert np.load(tmp_path / "out.npy")[0, :2].tolist() == [1, 3]
    cli("compare", repository, repository, rows).passes()


@pytest.mark.server
def test_kept_lists_cross_the_wire(small_shop):
    repository, sent, genres = small_shop
    port = free_port(3)
    with Server(repository, port):
        assert gen_ensemble.connect(f"http://127.0.0.1:{port}").predict(sent)["genres"].to_pylist() == genres
        request = {"offers__values": np.int64([1, 2, 3, 2]), "offers__offsets": np.int32([0, 3, 4])}
        answer = infer(f"127.0.0.1:{port}", "shop_ens", request)
    assert answer["genres__out__values"].tolist() == ["a", "b", "c", "<null>", "b"]
    assert answer["genres__out__offsets"].tolist() == [0, 2, 4, 4, 5, 5, 5]
