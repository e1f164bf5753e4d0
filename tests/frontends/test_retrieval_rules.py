"""Random `retrieve` specs against the rules in plain pandas. All numbers are small and whole, so ties are exact."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gen_ensemble
from gen_ensemble.codegen.emit import eligibility
from tests.support import build, predict, seeds, try_build
from tests.support.ranking import walk
from tests.support.retrieval import CONDITIONS, SIMILARITY, Shop, proposed, ranker, tower

pytestmark = pytest.mark.graph


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(20, older=range(8)))
@pytest.mark.ci_cases(6, older=2)
def test_a_random_spec_follows_the_rules(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    shop = Shop(tmp_path, rng, text_ids=seed % 2)
    if seed % 3 == 0:
        monkeypatch.setattr(eligibility, "_FEW_KINDS", 2)

    def searched(**vectors):
        return {
            "model": tower(tmp_path),
            "k": int(rng.integers(1, 20)),
            "metric": str(rng.choice(list(SIMILARITY))),
            "index": {"ivf": {"lists": 4, "probes": 4}} if seed % 5 == 0 else "exact",
            **vectors,
        }

    choices = {
        "near": searched(embeddings="embedded.parquet"),
        "alike": searched(item_model=tower(tmp_path, "item_tower", "look")),
        "offered": {"column": "offers", "k": [None, 3][seed // 2 % 2]},
        "again": {"column": "owned", "k": None},
    }
    sources = {str(name): choices[name] for name in rng.permutation(list(choices))[: rng.integers(1, 5)]}
    exclude = [
        name for name in ("seen", "owned") if rng.random() < 0.5 and not (name == "owned" and "again" in sources)
    ]
    where, has_ranker = list(CONDITIONS)[seed % len(CONDITIONS)], rng.random() < 0.5
    terms = [f"{name}_similarity.fillna(-1)" for name in sources if "model" in sources[name]] + [
        "appeal" if has_ranker else "price"
    ]
    caps = {name: int(rng.integers(1, 3)) for name in ("brand", "shelf") if rng.random() < 0.4}
    top_k = {"k": int(rng.integers(1, 12)), "score": " + ".join(terms), "max_per": caps}
    spec = shop.spec(sources, top_k, exclude=exclude, **{"where": where} if where else {})
    spec |= {
        "model": ranker(tmp_path) if has_ranker else None,
        "keep": ["rating"],
        "serving": {"max_rows": int(rng.integers(1, 30)), "fuse": seed % 4 == 1},
    }
    results = predict(build(tmp_path, spec), pa.table(shop.sent)).to_pylist()
    assert len(results) == len(shop.sent)
    for number, result in enumerate(results):
        pairs, lists = shop.pairs(number)
        pairs = pairs[
            CONDITIONS[where](pairs) & ~pairs["item"].isin([item for name in exclude for item in lists[name]])
        ]
        found = {name: proposed(pairs, lists, source) for name, source in sources.items()}
        pairs = pairs.loc[sorted({at for one in found.values() for at in one.index})]
        score = pairs["price"] * (pairs["mood"] if has_ranker else 1)
        score += sum(one.reindex(pairs.index).fillna(-1) for name, one in found.items() if "model" in sources[name])
        best = walk(pairs.assign(score=score), top_k["k"], caps)
        assert (result["item_ids"], result["scores"]) == (pairs["item"][best].tolist(), score[best].tolist())
        np.testing.assert_array_equal(result["rating"], pairs["rating"][best])


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path, np.random.default_rng(0))


def test_without_a_table_or_a_ranker_the_embeddings_are_the_catalogue(tmp_path, shop):
    sources = {"near": {"model": tower(tmp_path), "embeddings": "embedded.parquet", "k": 9, "metric": "cosine"}}
    results = predict(build(tmp_path, shop.spec(sources) | {"tables": {}}), pa.table(shop.sent)).to_pylist()
    vectors = np.stack(shop.embedded["vector"])
    for taste, result in zip(shop.sent["taste"], results, strict=True):
        cosines = vectors @ taste / np.maximum(np.linalg.norm(vectors, axis=1) * np.linalg.norm(taste), 1e-9)
        cosines = pd.Series(cosines, shop.embedded["item"]).dropna()
        np.testing.assert_allclose(result["scores"], cosines.nlargest(4), atol=1e-6)
        np.testing.assert_allclose(result["scores"], cosines[result["item_ids"]], atol=1e-6)


@pytest.mark.parametrize(("fixed", "size", "users"), [("tower", 1, 1024), ("tower", 3, 1024), ("ranker", 1, 1)])
@pytest.mark.ci_cases(-2, older=1)
@pytest.mark.slow
def test_a_fixed_tower_loops_and_a_ranker_of_one_user_makes_each_a_request(tmp_path, shop, fixed, size, users):
    def answers(rows):
        near = {
            "model": tower(tmp_path, rows=rows["tower"]),
            "item_model": tower(tmp_path, "item_tower", "look", rows["tower"]),
            "k": 9,
        }
        repository = build(tmp_path, shop.spec({"near": near}) | {"model": ranker(tmp_path, rows["ranker"])})
        return predict(repository, pa.table(shop.sent)), json.loads((repository / "manifest.json").read_text())[
            "max_rows"
        ]

    free = {"tower": "rows", "ranker": "rows"}
    expected, most = answers(free)
    assert most == 1024
    assert answers(free | {fixed: size}) == (expected, users)


def test_the_ranker_s_batch_limits_the_users_and_long_lists_split_a_request(tmp_path, shop):
    spec = shop.spec({"offered": {"column": "offers"}}) | {"model": ranker(tmp_path), "serving": {"fuse": False}}
    sent = shop.sent.assign(offers=[shop.items["item"].tolist()] * 14)
    expected = predict(build(tmp_path, spec), pa.table(sent))
    sources = {"a": {"column": "offers", "k": 60}, "b": {"column": "offers", "k": 40}}
    repository = build(
        tmp_path, spec, "--set", f"retrieve.sources={json.dumps(sources)}", "--set", "retrieve.max_candidates=350"
    )
    assert "max_batch_size: 300" in (repository / "shop" / "config.pbtxt").read_text()
    assert predict(repository, pa.table(sent)) == expected


def test_a_request_with_too_many_candidates_is_split(tmp_path, shop, monkeypatch):
    monkeypatch.setattr("gen_ensemble.passes.request_size._USUAL_LIST", 10)
    spec = shop.spec({"offered": {"column": "offers"}}, max_candidates=130) | {"model": ranker(tmp_path)}
    sent = shop.sent.assign(offers=[shop.items["item"].tolist()] * 14, mood=np.float32(1))
    results = gen_ensemble.load(build(tmp_path, spec)).predict(sent)
    assert results["item_ids"].to_pylist() == [shop.items.nlargest(4, "price")["item"].tolist()] * 14


def mend(shop, change):
    change(shop.embedded.reset_index(drop=True)).to_parquet(shop.folder / "embedded.parquet")


@pytest.mark.newest
@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        (lambda frame: frame.assign(vector=[np.ones(4, "f4")] * len(frame)), ["hold 4 numbers", "query 3"]),
        (lambda frame: frame.assign(vector=[np.array([1, np.nan, 1], "f4")] * len(frame)), ["NaN", "sku-é"]),
        (lambda frame: pd.concat([frame, frame[2:3]], ignore_index=True), ["is repeated, in rows 3, 65"]),
        (lambda frame: frame.assign(item=range(len(frame))), ["only 0 of its 64 ids", "encoded"]),
        (
            lambda frame: frame.assign(item=frame["item"].mask(frame.index > 20, frame["item"].str.upper())),
            ["of its 64 ids are in the catalogue"],
        ),
    ],
    ids=["width", "nan", "repeated", "codes", "mostly-unknown"],
)
def test_wrong_embeddings_fail_the_build(tmp_path, shop, change, phrases):
    mend(shop, change)
    try_build(tmp_path, shop.spec()).fails(2, "retrieve.sources.near.embeddings", *phrases)


@pytest.mark.newest
@pytest.mark.parametrize(
    ("setting", "phrases"),
    [
        ("retrieve.where=prize > 1", ["retrieve.where", "Did you mean 'price'"]),
        ("retrieve.where=price > 99", ["no item of the catalogue meets this"]),
        ("retrieve.where=price + budget", ["retrieve.where", "a condition is expected"]),
        ("retrieve.exclude=[budget]", ["retrieve.exclude[0]", "none would match"]),
        ("retrieve.sources.near.k=", ["retrieve.sources.near.k", "required"]),
        ("retrieve.sources.near.column=offers", ["does not take this key"]),
        ("retrieve.sources.near.index=hnsw", ["expected `exact`, `ivf`"]),
        ("retrieve.sources.near.ids=encoded", ["no workflow or encoder makes codes"]),
        ("retrieve.sources.near.model.path=nowhere", ["retrieve.sources.near.model.path", "does not exist"]),
        ("retrieve.max_candidates=2", ["one user alone may have 5"]),
        ("top_k.over=rows", ["over: candidates"]),
        ("model={framework: onnx, path: tower.onnx}", ["nothing that the model takes depends on the item"]),
    ],
)
def test_mistakes_in_the_spec_are_named(tmp_path, shop, setting, phrases):
    try_build(tmp_path, shop.spec(), "--set", setting).fails(2, *phrases)
