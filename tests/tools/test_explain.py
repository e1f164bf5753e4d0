"""`explain` gives each item one fate, which agrees with the rules in pandas and with what `predict` returns."""

import json
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gen_ensemble
from tests.support import build, cli, predict, seeds
from tests.support.recommender import Cinema, recommend
from tests.support.retrieval import onnx_model

pytestmark = pytest.mark.graph
ALS = {"query": "user_vec", "embeddings": "vectors.parquet", "metric": "l2", "k": 8}


def explain(repository, rows, items=()):
    lines = cli("explain", repository, rows, "--json", *(f"--item={item}" for item in items)).passes().out.splitlines()
    return list(map(json.loads, lines))


def assert_agrees(explained, result, fates):
    assert Counter(item["id"] for item in explained["items"]) == Counter(list(fates))
    assert {item["id"]: item["fate"] for item in explained["items"]} == fates
    returned = [item for item in explained["items"] if item["fate"] == "returned"]
    assert [(item["position"], item["id"]) for item in returned] == list(enumerate(result["item_ids"], 1))
    assert [item["score"] for item in returned] == [score if score > -1e38 else None for score in result["scores"]]
    assert explained["stages"]["returned"] == result["count"]


def fates_of_a_walk(rows, k, caps):
    """`rows` have an `item`, a `score` and the capped columns, in the order that settles ties."""
    fates, shares = dict.fromkeys(rows["item"], "no_score"), Counter()
    for _, row in rows.dropna(subset="score").sort_values("score", ascending=False, kind="stable").iterrows():
        cells = [(name, value) for name in caps for value in set(np.ravel(row[name]).tolist()) if not pd.isna(value)]
        if list(fates.values()).count("returned") == k:
            fates[row["item"]] = "outranked"
        elif any(shares[cell] >= caps[cell[0]] for cell in cells):
            fates[row["item"]] = "capped"
        else:
            fates[row["item"]] = "returned"
            shares.update(cells)
    return fates


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(108, older=[100, 101])[100:])
@pytest.mark.ci_cases(3)
def test_over_candidates(tmp_path, seed):
    rng = np.random.default_rng(seed)
    cinema = Cinema(tmp_path, rng, text_ids=seed % 2)
    spec = cinema.random_spec(rng)
    repository = build(tmp_path, spec)
    results = predict(repository, tmp_path / "sent.parquet").to_pylist()
    explained = explain(repository, tmp_path / "sent.parquet", [*cinema.items["item"], "nothing"])
    assert [user["row_index"] for user in explained] == list(range(len(cinema.sent)))
    for number, (user, result) in enumerate(zip(explained, results, strict=True)):
        assert_agrees(user, result, recommend(cinema, spec, number)[1] | {"nothing": "unknown"})


@pytest.mark.parametrize("seed", seeds(4, older=[1]))
@pytest.mark.ci_cases(1)
def test_over_rows(tmp_path, seed):
    rng = np.random.default_rng(seed)
    cinema = Cinema(tmp_path, rng, text_ids=seed % 2)
    caps = [{}, {"brand": 2}, {"brand": 2, "genres": 2}, {"genres": 1}][seed]
    spec = {name: value for name, value in cinema.spec({}).items() if name in ("name", "tables", "features")}
    spec["model"] = onnx_model(
        tmp_path,
        "ranker",
        "(float[rows] price, float[rows] shared) => (float[rows] appeal)",
        "appeal = Add(price, shared)",
    )
    spec |= {
        "top_k": {"k": 5, "over": "rows", "item": "item", "group": "user", "max_per": caps},
        "serving": {"max_rows": 25},
    }
    pairs = pd.concat(map(cinema.pairs, range(3))).sample(frac=1, random_state=seed)
    pairs[["user", "item"]].to_parquet(tmp_path / "pairs.parquet", index=False)
    repository = build(tmp_path, spec)
    results = {result["user"]: result for result in predict(repository, tmp_path / "pairs.parquet").to_pylist()}
    explained = explain(repository, tmp_path / "pairs.parquet", [*cinema.items["item"], "nothing"])
    assert sorted(user["user"] for user in explained) == [0, 1, 2]
    for user in explained:
        rows = pairs[pairs["user"] == user["user"]]
        fates = fates_of_a_walk(rows.assign(score=rows["price"] + rows["shared"]), 5, caps)
        assert_agrees(user, results[user["user"]], fates | {"nothing": "unknown"})


@pytest.mark.parametrize("caps", [{}, {"brand": 1}])
def test_over_catalog(tmp_path, caps):
    rng = np.random.default_rng(len(caps))
    items = pd.DataFrame({"item": range(12), "brand": rng.choice(["x", "y", "z", None], 12)})
    items.to_parquet(tmp_path / "items.parquet")
    scores = rng.choice([0, 1, 2, 3, np.nan, -np.inf], (5, 12)).astype(np.float32)
    sent = pd.DataFrame({"logits": list(scores), "item": [rng.integers(0, 12, size) for size in range(5)]})
    sent.to_parquet(tmp_path / "sent.parquet")
    spec = {
        "name": "next",
        "tables": {"items": {"path": "items.parquet", "key": "item"}} if caps else {},
        "inputs": {"item": {"dtype": "int64", "list": True}},
        "model": onnx_model(
            tmp_path, "all", "(float[rows, 12] logits) => (float[rows, 12] appeal)", "appeal = Identity(logits)"
        ),
        "top_k": {"k": 4, "over": "catalog", "item": "item", "exclude_seen": True, "max_per": caps},
    }
    repository = build(tmp_path, spec)
    results = predict(repository, tmp_path / "sent.parquet").to_pylist()
    for number, user in enumerate(explain(repository, tmp_path / "sent.parquet", range(13))):
        rows = items.assign(score=np.where(scores[number] > -np.inf, scores[number], np.nan))
        fates = fates_of_a_walk(rows[~rows["item"].isin(sent["item"][number])], 4, caps)
        assert_agrees(
            user, results[number], fates | dict.fromkeys(sent["item"][number].tolist(), "excluded") | {12: "unknown"}
        )


@pytest.fixture
def cinema(tmp_path):
    return Cinema(tmp_path, np.random.default_rng(1), text_ids=True)


@pytest.mark.parametrize("index", ["exact", {"ivf": {"lists": 4, "probes": 3}}])
@pytest.mark.ci_cases(1)
def test_a_reason_names_the_list_the_condition_the_rank_or_the_cap(tmp_path, cinema, index):
    sources = {"als": ALS | {"index": index}, "popular": {"sort": "views", "k": 3, "when": "not known(user)"}}
    capped = "brand" if index == "exact" else "genres"
    top_k = {"max_per": {capped: 1}, "fallback": ["popular"]}
    spec = cinema.spec(sources, top_k, exclude=["history", "basket"], where="views < 10 and price <= budget + 2")
    pipeline = gen_ensemble.load(build(tmp_path, spec))
    seen = Counter()
    for number, user in enumerate(pipeline.explain(cinema.sent, cinema.items["item"].tolist())):
        pairs = cinema.pairs(number).set_index("item")
        assert user["notes"] == ([] if pairs["known"].all() else ["This user is not in the table users."])
        fates = {item["id"]: item["fate"] for item in user["items"]}
        left = pairs[~pairs.index.map(fates).isin(["excluded", "filtered"]) & (pairs["item_vec"].map(len) > 0)]
        query = np.float64(pairs["user_vec"].iloc[0])
        distances = (
            left["item_vec"].map(lambda vector, query=query: ((vector - query) ** 2).sum())
            if len(query)
            else left["price"][:0]
        )
        ranks = distances.rank(method="first")
        for item in user["items"]:
            pair, reason = pairs.loc[item["id"]], item["reason"]
            seen[item["fate"]] += 1
            if item["fate"] == "excluded":
                assert ("history" in reason, "basket" in reason) == (
                    item["id"] in pair["history"],
                    item["id"] in pair["basket"],
                )
            elif item["fate"] == "filtered":
                assert ("`views < 10`" in reason, "`price <= budget + 2`" in reason) == (
                    not pair["views"] < 10,
                    not pair["price"] <= pair["budget"] + 2,
                )
            elif item["fate"] == "capped":
                assert any(f"1 with {capped} {value!r}" in reason for value in np.ravel(pair[capped]).tolist())
            elif item["fate"] == "not_retrieved" and item["id"] in ranks:
                seen["rank"] += 1
                assert f"als has it at rank {ranks[item['id']]:.0f}," in reason
                assert "popular needs `not known(user)`" in reason
            elif item["fate"] == "returned" and index == "exact":
                assert item["columns"]["als_rank"] == ranks[item["id"]]
    assert min(seen[kind] for kind in ("excluded", "filtered", "capped", "rank", "returned")) > 0


@pytest.mark.newest
def test_the_terminal_shows_the_funnel_the_reasons_and_the_columns(tmp_path, cinema):
    spec = cinema.spec({"als": ALS}, {"score": "shared + als_similarity"}) | {"keep": ["brand"]}
    cli("publish", build(tmp_path, spec), tmp_path / "published").passes()
    shutil.rmtree(tmp_path / "out")
    out = cli("explain", tmp_path / "published", tmp_path / "sent.parquet", "--item", "[red]\x1b[2J").passes().out
    for phrase in (
        "row_index 0",
        "source als",
        "It is number 1 of 8 by score.",
        "als_rank",
        "shared",
        "brand",
        "[red]\\x1b[2J",
    ):
        assert phrase in out
    assert "\x1b" not in out


@pytest.mark.newest
def test_the_explanation_reads_the_served_tables_in_place(tmp_path):
    vectors = np.random.default_rng(0).standard_normal((5000, 32)).astype(np.float32)
    pd.DataFrame({"item": range(5000), "vector": list(vectors)}).to_parquet(tmp_path / "items.parquet")
    source = {"like": "item", "embeddings": "items.parquet", "k": 3}
    repository = build(
        tmp_path,
        {
            "name": "like",
            "retrieve": {"item": "item", "sources": {"near": source}},
            "top_k": {"k": 3, "over": "candidates"},
        },
    )
    assert sum(path.stat().st_size for path in repository.glob("explain.*")) < vectors.nbytes / 10
    (user,) = gen_ensemble.load(repository).explain(pa.table({"item": [7]}), [8])
    others = np.delete(vectors @ vectors[7], 7)
    assert f"at rank {(others > vectors[8] @ vectors[7]).sum() + 1:,}, and stops at 3" in user["items"][-1]["reason"]


@pytest.mark.newest
def test_what_cannot_be_explained_says_so(tmp_path, cinema):
    repository = build(tmp_path, cinema.spec({"als": ALS}))
    (repository / "explain.onnx").unlink()
    cli("explain", repository, tmp_path / "sent.parquet").fails(1, "Build it again")
    model = onnx_model(tmp_path, "m", "(float[rows] mood) => (float[rows] y)", "y = Neg(mood)")
    cli("explain", build(tmp_path, {"name": "m", "model": model}), tmp_path / "sent.parquet").fails(1, "ranks nothing")
