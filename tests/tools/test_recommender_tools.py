"""`verify`, `evaluate` and `inspect` with features, sources that need no model, shortlists, pins and fallbacks."""

import json

import numpy as np
import pandas as pd
import pytest

from gen_ensemble.codegen.emit import sources, top_k
from gen_ensemble.codegen.tables import features
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.tools.verify.placements import ReferenceWalk, expected_result
from tests.support import build, cli, save_identity
from tests.support.retrieval import USERS, WIDTH, Shop, onnx_model


def make_shop(folder):
    rng = np.random.default_rng(0)
    shop = Shop(folder, rng)
    shop.users["user_vec"] = list(rng.integers(-2, 3, (USERS, WIDTH)).astype(np.float32))
    shop.users.at[0, "user_vec"] = np.zeros(WIDTH, np.float32)
    shop.items["views"] = rng.integers(0, 20, len(shop.items))
    ids = shop.items["item"]
    pairs = pd.DataFrame({"item": rng.choice(ids, 300), "neighbor": rng.choice(ids, 300)}).drop_duplicates()
    shop.pairs = pairs.assign(score=rng.integers(1, 9, len(pairs)) / 4)
    for name in ("users", "items", "pairs", "sent"):
        getattr(shop, name).to_parquet(folder / f"{name}.parquet")
    return shop


def product(folder, name, first, second, output):
    signature = f"(float[rows] {first}, float[rows] {second}) => (float[rows] {output})"
    return onnx_model(folder, name, signature, f"{output} = Mul({first}, {second})")


def without_a_model(shop):
    proposers = {
        "als": {"query": "user_vec", "embeddings": "embedded.parquet", "k": 6, "when": "known(user)"},
        "similar": {"like": "seen", "embeddings": {"column": "look"}, "k": 5, "metric": "cosine"},
        "together": {"like": "offers", "neighbors": "pairs.parquet", "k": 6, "where": "together_similarity > 1"},
        "cheap": {"sort": "-price * 1.5", "where": "slack > 0", "k": 3},
        "popular": {"sort": "views", "k": 8},
    }
    ranking = {
        "k": 7,
        "score": "blend + slack.fillna(0) / 8",
        "max_per": {"tier": 4, "brand": 2},
        "pin": {"cheap": [2, 5]},
        "fallback": ["popular"],
    }
    features = {
        "tier": "views // 7",
        "slack": "budget - price",
        "blend": "als_similarity.fillna(together_similarity) + 1 / similar_rank.fillna(9)",
        "affinity": "dot(user_vec, look)",
    }
    spec = shop.spec(proposers, ranking, exclude=["owned"], where="rating > 1 and als_rank.fillna(0) != 2")
    return spec | {"features": features, "keep": ["slack", "als_rank", "shelf"]}


def with_models(shop):
    spec = without_a_model(shop)
    spec["retrieve"]["shortlist"] = {"k": 5, "model": product(shop.folder, "light", "price", "tier", "rough")}
    spec["retrieve"]["where"] += " and not appeal < -6"
    spec["top_k"]["score"] = "appeal + rough / 16 + 1 / shortlist_rank"
    return spec | {"model": product(shop.folder, "ranker", "affinity", "mood", "appeal")}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """By the function that makes its spec, a repository."""
    repositories = {}
    for make_spec in (without_a_model, with_models):
        shop = make_shop(tmp_path_factory.mktemp("shop"))
        repositories[make_spec] = build(shop.folder, make_spec(shop))
    return repositories


@pytest.fixture
def shop(tmp_path):
    """The same artifacts again, to be changed."""
    return make_shop(tmp_path)


def verify(repository, *flags):
    result = cli("verify", repository, "--json", *flags)
    assert result.out, result.err
    report = json.loads(result.out)
    assert result.status == bool(report["differences"])
    return report, {f"{one['stage']}: {one['column']}" for one in report["differences"]}


@pytest.mark.parametrize("make_spec", [without_a_model, with_models])
@pytest.mark.ci_cases(1)
@pytest.mark.slow
def test_a_right_build_passes_with_nothing_skipped(built, make_spec):
    report, _ = verify(built[make_spec])
    assert (report["differences"], report["skipped"]) == ([], [])
    checked = "\n".join(report["checked"])
    for part in ("als against a NumPy search", "sums over its neighbours", "NumPy sort of the catalogue"):
        assert part in checked
    assert "the feature slack against NumPy" in checked
    assert "the pins and the fallbacks" in checked


def resave(name, **columns):
    return lambda shop: getattr(shop, name).assign(**columns).to_parquet(shop.folder / f"{name}.parquet")


CHANGES = {
    "neighbours": (
        without_a_model,
        resave("pairs", score=lambda pairs: pairs["score"] * 1.01),
        "source together: similarity",
    ),
    "vectors": (without_a_model, resave("embedded", vector=lambda rows: -rows["vector"]), "source als: similarity"),
    "like": (without_a_model, "retrieve.sources.similar.like=offers", "query similar: query"),
    "metric": (without_a_model, "retrieve.sources.similar.metric=dot", "source similar: similarity"),
    "sort": (without_a_model, "retrieve.sources.popular.sort=-views", "source popular: item"),
    "when": (without_a_model, "retrieve.sources.als.when=budget > 2", "source als: item"),
    "own where": (without_a_model, "retrieve.sources.together.where=together_rank < 3", "source together: item"),
    "feature in the score": (without_a_model, "features.blend=als_similarity.fillna(0)", "ranking: item_ids"),
    "feature that is kept": (without_a_model, "features.slack=(budget - price) * 1.01", "keep: slack"),
    "pin": (without_a_model, "top_k.pin.cheap=[2, 6]", "ranking: item_ids"),
    "fallback": (without_a_model, "top_k.fallback=[similar, popular]", "ranking: item_ids"),
    "feature of the ranker": (with_models, "features.affinity=cosine(user_vec, look)", "model: appeal"),
    "shortlist": (with_models, "retrieve.shortlist.k=4", "shortlist: rank"),
    "shortlist's model": (with_models, "features.tier=views // 6", "shortlist_model: rough"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("make_spec", "change", "named"), CHANGES.values(), ids=CHANGES)
@pytest.mark.ci_cases(7)
def test_a_change_is_named(built, shop, make_spec, change, named):
    (shop.folder / "spec.yaml").write_text(json.dumps(make_spec(shop)))
    if callable(change):
        change(shop)
    flags = [] if callable(change) else [f"--set={change}"]
    assert (
        named in verify(built[make_spec], shop.folder / "sent.parquet", "--spec", shop.folder / "spec.yaml", *flags)[1]
    )


@pytest.mark.slow
def test_faults_of_the_compiler_are_found_though_a_new_compilation_shares_them(shop, monkeypatch):
    sort_values = sources._sort_values
    monkeypatch.setattr(
        sources, "_sort_values", lambda *given: (lambda values, null: (-values, null))(*sort_values(*given))
    )
    monkeypatch.setattr(top_k, "with_pins_in_place", lambda best, places, k: best)
    differences = verify(build(shop.folder, without_a_model(shop)), shop.folder / "sent.parquet")[1]
    assert {"source popular: item", "ranking: item_ids"} <= differences


def test_a_miscompiled_feature_is_found_without_retrieve(tmp_path, monkeypatch):
    spec = {"name": "plain", "inputs": {"a": {"dtype": "float32"}}, "features": {"x": "a * 2"}}
    spec["model"] = save_identity(tmp_path)
    assert not verify(build(tmp_path, spec))[1]
    compile_tree = features.compile_tree
    monkeypatch.setattr(features, "compile_tree", lambda tree, find: compile_tree(parse(f"({tree}) + 1"), find))
    assert verify(build(tmp_path, spec))[1] == {"features: x"}


@pytest.mark.parametrize(
    ("pins", "served", "expected"),
    [
        ({}, [], [0, 2, 4]),
        ({}, [1, 2, 4], [1, 2, 4]),  # A near tie may go either way.
        ({}, [2, 0, 4], [0, 2, 4]),
        ({2: 1}, [], [2, 1, 4]),  # The pin takes the share of the best item.
        ({1: 3, 2: 2}, [], [3, 0, 4]),  # A pin that a cap skips leaves its position.
        ({4: 4}, [], [0, 2, 4]),  # In a short result it moves up.
    ],
)
def test_the_walk_of_a_result(pins, served, expected):
    caps = [(np.array([{"a"}, {"a"}, {"b"}, {"b"}, set()]), 1)]
    scores = np.array([3, 2.9999999, 2, 1, np.nan])
    assert expected_result(ReferenceWalk(caps), pins, np.arange(5), scores, [3, 4], served, 4) == expected


def test_evaluate_tells_the_recall_of_sources_without_a_model_and_of_the_shortlist(shop):
    proposers = {
        "popular": {"sort": "views", "k": 20},
        "together": {"like": "offers", "neighbors": "pairs.parquet", "k": 60},
    }
    spec = shop.spec(proposers, shortlist={"k": 9, "score": "views"})
    rng = np.random.default_rng(1)
    rows = shop.sent.assign(bought=[rng.choice(shop.items["item"], 15, replace=False) for _ in shop.sent.index])
    rows.to_parquet(shop.folder / "rows.parquet")
    by_views = shop.items.sort_values("views", ascending=False, kind="stable")["item"]
    recalls = []
    for offers, bought in zip(rows["offers"], rows["bought"], strict=True):
        together = set(shop.pairs["neighbor"][shop.pairs["item"].isin(offers)]) - set(offers)
        stages = {"source_popular": by_views[:20], "source_together": together, "shortlist": by_views[:9]}
        stages["candidates"] = {*by_views[:20], *together}
        recalls.append({f"recall_{name}": len(set(items) & set(bought)) / 15 for name, items in stages.items()})
        recalls[-1]["recall@4"] = by_views[:4].isin(bought).sum() / 15
    result = cli("evaluate", build(shop.folder, spec), shop.folder / "rows.parquet", "--label", "bought", "--json")
    metrics = json.loads(result.passes().out)["metrics"]
    expected = pd.DataFrame(recalls).mean().to_dict()
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_inspect_shows_the_features_and_every_stage(built):
    repository = built[with_models]
    found = json.loads(cli("inspect", repository, "--json").passes().out)
    assert found["features"]["affinity"] == "dot(user_vec, look)"
    kinds = [source["kind"] for source in found["retrieve"]["sources"].values()]
    assert kinds == ["query", "like", "neighbors", "sort", "sort"]
    assert found["retrieve"]["shortlist"] == {"k": 5, "score": None, "model": "onnx"}
    assert "pairs.parquet" not in json.dumps(found["retrieve"])
    lines = cli("inspect", repository).passes().out.splitlines()
    assert {
        "  slack = budget - price",
        "  source als: the nearest to user_vec, at most 6, when known(user)",
        "  source together: the neighbours of offers, at most 6, where together_similarity > 1",
        "  shortlist: the best 5 by the onnx model",
        "    pinned at 2, 5: cheap",
        "    fallback 1: popular",
    } <= set(lines)
    diagram = cli("inspect", repository, "--mermaid").passes().out
    assert 'recommender4["source popular: the highest by views, at most 8"]' in diagram
    assert 'recommender4 -.->|"fallback 1"| recommender7' in diagram
    assert 'features1["slack #61; budget - price"]' in diagram
