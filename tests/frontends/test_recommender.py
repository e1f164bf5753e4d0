"""Features, sources without a model, shortlists, pins and fallbacks, against the same rules in plain pandas."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from gen_ensemble.runtime.server import Server
from tests.support import build, predict, seeds, try_build
from tests.support.parity import through_triton
from tests.support.recommender import Cinema, recommend
from tests.support.retrieval import onnx_model

pytestmark = pytest.mark.graph
ALS = {"query": "user_vec", "embeddings": "vectors.parquet", "metric": "dot", "k": 8}
POPULAR = {"sort": "views", "k": 8}


def assert_follows_the_rules(cinema, spec, results):
    assert len(results) == len(cinema.sent)
    for number, result in enumerate(results.to_pylist()):
        expected, _ = recommend(cinema, spec, number)
        assert result["item_ids"] == expected["item"].tolist(), f"user {number} of {spec}"
        lowest = np.finfo(results.schema.field("scores").type.value_type.to_pandas_dtype()).min
        assert result["scores"] == expected["score"].fillna(lowest).tolist()
        for name in spec.get("keep", ()):
            served = pd.Series(result[name], dtype=object)
            assert served.where(served.notna(), "null").tolist() == expected[name].fillna("null").tolist(), name


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(16, older=range(3)))
@pytest.mark.ci_cases(8, older=3)
def test_a_random_spec_follows_the_rules(tmp_path, seed):
    rng = np.random.default_rng(seed)
    cinema = Cinema(tmp_path, rng, text_ids=seed % 2)
    spec = cinema.random_spec(rng)
    assert_follows_the_rules(cinema, spec, predict(build(tmp_path, spec), tmp_path / "sent.parquet"))


@pytest.fixture
def cinema(tmp_path):
    return Cinema(tmp_path, np.random.default_rng(0), text_ids=True)


@pytest.mark.server
def test_triton_gives_the_same_for_all_users_and_for_each_alone(tmp_path, cinema):
    sources = {"als": ALS, "together": {"like": "basket", "neighbors": "neighbors.parquet", "k": 5}, "popular": POPULAR}
    top_k = {
        "score": "shared + repeats + liking.fillna(0)",
        "max_per": {"genres": 3},
        "pin": {"together": [2]},
        "fallback": ["popular"],
    }
    spec = cinema.spec(sources, top_k, exclude=["history"], shortlist={"k": 5, "score": "price"})
    spec |= {"keep": ["genres", "als_rank"]}
    repository = build(tmp_path, spec)
    with Server(repository) as server:
        sent = pa.Table.from_pandas(cinema.sent)
        assert_follows_the_rules(cinema, spec, through_triton(server, repository, sent))
        alone = [through_triton(server, repository, sent[row : row + 1]) for row in range(len(sent))]
        assert_follows_the_rules(cinema, spec, pa.concat_tables(alone))


def test_popular_items_need_only_a_catalogue_and_a_column_to_count_users_by(tmp_path, cinema):
    spec = cinema.spec({"popular": POPULAR})
    spec = {"tables": {"items": spec["tables"]["items"]}} | {name: spec[name] for name in ("name", "retrieve", "top_k")}
    try_build(tmp_path, spec).fails(2, "how many users", "inputs")
    results = predict(
        build(tmp_path, spec | {"inputs": {"visitor": {"dtype": "string"}}}), pa.table({"visitor": ["a", None]})
    )
    best = cinema.items.sort_values("views", ascending=False, kind="stable")["item"][:6].tolist()
    assert results["item_ids"].to_pylist() == [best, best]


def test_like_takes_one_id(tmp_path, cinema):
    source = {"like": "item", "embeddings": {"column": "item_vec"}, "metric": "l2", "k": 6}
    spec = cinema.spec({"similar": source}) | {"sample": None}
    asked = [*cinema.items["item"][:9], "no such film"]
    results = predict(build(tmp_path, spec), pa.table({"item": asked}))
    vectors = cinema.items.set_index("item")["item_vec"].loc[lambda vectors: vectors.map(len) > 0]
    for item, found in zip(asked, results["item_ids"].to_pylist(), strict=True):
        others = vectors.drop(item) if item in vectors else vectors[:0]
        distances = pd.Series([((vector - vectors[item]) ** 2).sum() for vector in others], others.index, float)
        assert found == distances.sort_values(kind="stable").index[:6].tolist()


def test_expected_scores_take_the_sources_columns_from_the_sample(tmp_path, cinema):
    signature = "(float[rows] als_similarity, float[rows] shared) => (float[rows] appeal)"
    spec = cinema.spec({"als": ALS}, shortlist={"k": 3})
    spec |= {"model": onnx_model(tmp_path, "ranker", signature, "appeal = Sub(als_similarity, shared)")}
    spec |= {"sample": "pairs.parquet", "expected": "scores.npy"}
    pairs = pd.concat(cinema.pairs(number)[number : number + 2] for number in range(4))
    pairs = pairs[["user", "item"]].assign(als_similarity=np.arange(8.0), score=np.arange(8.0) - pairs["shared"])
    np.save(tmp_path / "scores.npy", pairs.pop("score").to_numpy())
    pairs.to_parquet(tmp_path / "pairs.parquet", index=False)
    assert "Proven" in try_build(tmp_path, spec).passes().err
    pairs.drop(columns="als_similarity").to_parquet(tmp_path / "pairs.parquet", index=False)
    try_build(tmp_path, spec).fails(2, "the sample lacks als_similarity")


def test_a_shortlist_may_have_a_model_whose_output_the_ranker_reads(tmp_path, cinema):
    quick = onnx_model(tmp_path, "quick", "(float[rows] price) => (float[rows] saving)", "saving = Neg(price)")
    ranker = onnx_model(
        tmp_path,
        "ranker",
        "(float[rows] saving, float[rows] shared) => (float[rows] appeal)",
        "appeal = Sub(shared, saving)",
    )
    spec = cinema.spec({"popular": POPULAR}, shortlist={"k": 4, "model": quick}) | {"model": ranker}
    results = predict(build(tmp_path, spec), tmp_path / "sent.parquet")
    for number, found in enumerate(results["item_ids"].to_pylist()):
        popular = cinema.pairs(number).sort_values("views", ascending=False, kind="stable")[:8].sort_index()
        short = popular.dropna(subset="price").sort_values("price", kind="stable")[:4].sort_index()
        assert (
            found
            == short["item"][
                (short["shared"] + short["price"]).sort_values(ascending=False, kind="stable").index
            ].tolist()
        )


def test_features_feed_a_model_over_the_requests_own_rows(tmp_path, cinema):
    spec = {name: value for name, value in cinema.spec({}).items() if name in ("name", "tables", "features")}
    spec["features"]["doubled"] = "appeal * 2"
    spec["model"] = onnx_model(
        tmp_path,
        "ranker",
        "(float[rows] change, float[rows] shared) => (float[rows] appeal)",
        "appeal = Add(change, shared)",
    )
    spec |= {"keep": ["doubled", "liking"], "inputs": {"mood": {"dtype": "float32"}}}
    pairs = pd.concat(map(cinema.pairs, range(len(cinema.sent))))
    results = predict(build(tmp_path, spec), pa.table(pairs[["user", "item", "mood"]])).to_pandas()
    np.testing.assert_array_equal(results["doubled"], 2 * (pairs["change"] + pairs["shared"]))
    np.testing.assert_array_equal(results["liking"], pairs["liking"])


@pytest.mark.newest
@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        (["top_k.score=als_similarity * 2"], ["the items of popular have no als_similarity", "top_k.fallback"]),
        (["top_k.score=null"], ["several similarities", "top_k.fallback"]),
        (["top_k.fallback=[poplar]"], ["top_k.fallback[0]", "Did you mean 'popular'"]),
        (["top_k.pin={popular: [7]}"], ["only 6 positions"]),
        (["top_k.pin={popular: [2], als: [2]}"], ["position 2 is pinned twice"]),
        (["features.dear=change > 0", "features.change=dear + 1"], ["computed from itself"]),
        (["features.price=views"], ["features.price", "the table items has a column"]),
        (["features.shared=overlap(genres, watched_genre)"], ["features.shared", "watched_genres"]),
        (["retrieve.sources.als.when=price > 1"], ["sources.als.when", "depends on the item"]),
        (["retrieve.sources.als.when=known(mood)"], ["no table or vocabulary is keyed by mood"]),
        (["retrieve.sources.als.where=popular_rank > 1"], ["sources.als.where", "retrieve.where"]),
        (["retrieve.sources.als.query=budget"], ["budget is not a list of numbers"]),
        (["retrieve.sources.als.embeddings={columns: item_vec}"], ["{column: NAME}"]),
        (["retrieve.sources.popular.sort=views + mood"], ["the catalogue has no column mood"]),
        (["retrieve.sources.popular.where=views > 99"], ["sources.popular.where", "no item of the catalogue"]),
        (["retrieve.sources.popular.metric=l2"], ["a source with a `sort` does not take this key"]),
        (
            ["retrieve.sources.als={like: basket, neighbors: tastes.parquet, k: 3}"],
            ["has no column item, neighbor, score"],
        ),
        (["retrieve.where=liking > 1"], ["a table that the pair keys", "after the `k`"]),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, cinema, changes, phrases):
    spec = cinema.spec({"als": ALS, "popular": POPULAR}, {"score": "shared"})
    try_build(tmp_path, spec, *(f"--set={change}" for change in changes)).fails(2, *phrases)


@pytest.mark.newest
def test_a_misspelt_similarity_does_not_become_a_request_column(tmp_path, cinema):
    model = onnx_model(
        tmp_path,
        "ranker",
        "(float[rows] asl_similarity, float[rows] price) => (float[rows] y)",
        "y = Add(asl_similarity, price)",
    )
    try_build(tmp_path, cinema.spec({"als": ALS}) | {"model": model, "sample": None}).fails(
        2, "Did you mean 'als_similarity'"
    )
