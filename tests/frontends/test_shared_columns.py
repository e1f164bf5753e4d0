"""A column or a name that several parts of a spec use means the same to all of them, or the build refuses it."""

import numpy as np
import pandas as pd
import pytest

import gen_ensemble
from tests.support import build, try_build
from tests.support.retrieval import save_sum

ITEMS = pd.DataFrame(
    {
        "item": [1, 2, 3, 4],
        "brand": ["a", "b", None, "a"],
        "price": [19.99, 0.1, 5.0, 20.1],
        "rising": [1, 2, 3, 4],
        "falling": [4, 3, 2, 1],
        "e": [4.0, 3.0, 2.0, 1.0],
        "sales_rank": [40, 30, 20, 10],
        "related": [[2], [3], [4], [1]],
        "vector": [[1.0, 0.0], [1.0, 1.0], [0.0, 1.0], [2.0, 1.0]],
        "tags": [["a"], ["b"], [], ["a"]],
    }
)
ITEM_TABLE = {"path": "items.parquet", "key": "item"}
USER = {"user": {"dtype": "int64"}}
ALL = {"all": {"sort": "rising", "k": 4}}


@pytest.fixture
def folder(tmp_path):
    ITEMS.to_parquet(tmp_path / "items.parquet")
    return tmp_path


def recommender(sources=ALL, retrieve=(), top_k=(), tables=(), **keys):
    return {
        "name": "shop",
        "tables": {"items": ITEM_TABLE, **dict(tables)},
        "retrieve": {"item": "item", "sources": sources, **dict(retrieve)},
        "top_k": {"k": 4, "over": "candidates", **dict(top_k)},
        **({"inputs": USER} | keys),
    }


def answers(folder, spec, *rows):
    return gen_ensemble.load(build(folder, spec)).predict(list(rows) or [{"user": 1}]).to_pylist()


@pytest.mark.parametrize(("top_k", "expected"), [({"fallback": ["top"]}, [4, 1, 2]), ({"pin": {"top": [1]}}, [1, 2])])
def test_pins_and_fallbacks_take_none_of_a_shortlists_places(folder, top_k, expected):
    sources = {"own": {"sort": "rising", "k": 1}, "top": {"sort": "falling", "k": 2}}
    spec = recommender(sources, {"shortlist": {"k": 1, "score": "falling"}}, {"score": "rising", **top_k})
    assert answers(folder, spec)[0]["item_ids"] == expected


@pytest.mark.parametrize(
    "keys",
    [
        {"retrieve": {"where": "price <= budget or all_rank > 99"}, "inputs": {"budget": {"dtype": "float64"}}},
        {"retrieve": {"where": "affordable"}, "features": {"affordable": "price <= budget"}},
        {"top_k": {"score": "where(price <= budget, total, nan)"}},
    ],
)
def test_a_model_of_float32_does_not_round_what_a_rule_compares(folder, keys):
    spec = recommender(model=save_sum(folder, "price", "budget"), keep=["price"], **keys)
    results = answers(folder, spec, *({"user": 1, "budget": budget} for budget in ITEMS["price"]))
    expected = [sorted(ITEMS["price"][ITEMS["price"] <= budget], reverse=True) for budget in ITEMS["price"]]
    assert [result["price"] for result in results] == expected


@pytest.mark.parametrize(
    ("rule", "expected"), [({"group": "shop"}, [1, 1]), ({"max_per": {"shop": 1}}, [2]), ({"item": "shop"}, [2])]
)
def test_a_model_of_float32_does_not_merge_ids(folder, rule, expected):
    shops = [2**24, 2**24 + 1]
    spec = {"name": "shops", "model": save_sum(folder, "price", "shop"), "top_k": {"k": 4, "over": "rows", **rule}}
    results = answers(folder, spec, *({"shop": shop, "price": 1.0} for shop in shops))
    assert [result["count"] for result in results] == expected
    assert results[0].get("item_ids", shops) == shops


def test_a_lookup_by_an_item_that_the_request_has_too_is_refused(folder):
    def more_like(column):
        current = {"current": ITEM_TABLE | {"by": column, "prefix": "its_"}}
        sources = {"similar": {"like": column, "embeddings": {"column": "vector"}, "k": 4}}
        return recommender(sources, {"where": "brand == its_brand"}, (), current, inputs={column: {"dtype": "int64"}})

    try_build(folder, more_like("item")).fails(2, "tables.current.by", "current_item")
    assert answers(folder, more_like("current_item"), {"current_item": 1})[0]["item_ids"] == [4]


def test_one_id_stays_one_whichever_source_reads_it_first(folder):
    sources = {
        "listed": {"column": "its_related"},
        "similar": {"like": "last", "embeddings": {"column": "vector"}, "k": 1},
    }
    tables = {"last": ITEM_TABLE | {"by": "last", "prefix": "its_"}}
    spec = recommender(sources, (), {"score": "rising"}, tables, inputs={"last": {"dtype": "int64"}})
    assert answers(folder, spec, {"last": 1})[0]["item_ids"] == [4, 2]


def test_two_models_may_share_an_outputs_name_unless_a_condition_reads_it(folder):
    shortlist = {"shortlist": {"k": 2, "model": save_sum(folder, "rising")}}
    ranker = save_sum(folder, "falling")
    assert answers(folder, recommender(retrieve=shortlist, model=ranker))[0]["item_ids"] == [3, 4]
    try_build(folder, recommender(retrieve=shortlist | {"where": "total > 1"}, model=ranker)).fails(
        2, "both give total"
    )


def test_a_source_may_hide_a_tables_column_only_if_nothing_reads_it(folder):
    sources = {"sales": {"sort": "rising", "k": 2}}
    assert answers(folder, recommender(sources))[0]["item_ids"] == [4, 3]
    try_build(folder, recommender(sources, {"where": "sales_rank <= 20"})).fails(2, "so has the source sales")


def test_an_encoder_reads_a_tables_column_that_is_named_like_a_constant(folder):
    encoders = {"scaled": {"column": "rising", "expression": "0 * x + e"}}
    spec = recommender(model=save_sum(folder, "scaled"), encoders=encoders)
    assert answers(folder, spec)[0]["scores"] == ITEMS["e"].tolist()


def test_a_list_that_the_user_and_the_item_decide_can_be_capped(folder):
    pd.DataFrame({"user": [1], "tag": ["a"], "love": [3]}).to_parquet(folder / "tastes.parquet")
    tables = {"tastes": {"path": "tastes.parquet", "key": ["user", "tag"], "by": ["user", "tags"]}}
    assert answers(folder, recommender(top_k={"max_per": {"love": 1}}, tables=tables))[0]["item_ids"] == [4, 3, 2]


def test_a_negative_id_is_no_large_unsigned_one(folder):
    pd.DataFrame({"item": np.uint64([2**64 - 1, 5]), "rising": [2, 1]}).to_parquet(folder / "items.parquet")
    spec = recommender(retrieve={"exclude": ["seen"]}, inputs={"seen": {"dtype": "int64", "list": True}})
    assert answers(folder, spec, {"seen": [-1, 5, None]})[0]["item_ids"] == [2**64 - 1]


def test_a_column_that_meets_a_tables_float32_is_rounded_like_it(folder):
    items = ITEMS.astype({"price": "float32"})
    items.to_parquet(folder / "items.parquet")
    spec = recommender(retrieve={"where": "price == budget"}, model=save_sum(folder, "price", "budget"))
    results = answers(folder, spec, *({"user": 1, "budget": budget} for budget in ITEMS["price"]))
    assert [result["item_ids"] for result in results] == [[item] for item in ITEMS["item"]]


def test_a_lookup_by_the_item_is_refused_whatever_makes_the_request_have_one(folder):
    ITEMS[["item", "brand"]].to_parquet(folder / "brands.parquet")
    tables = {
        "current": {"path": "brands.parquet", "key": "item", "by": "item", "prefix": "its_"},
    }
    sources = {"similar": {"query": "vector", "embeddings": {"column": "vector"}, "k": 4}}
    spec = recommender(sources, {"where": "brand == its_brand"}, (), tables, inputs={})
    try_build(folder, spec).fails(2, "tables.current.by", "current_item")


@pytest.mark.parametrize("keys", [{"sample": "sent.parquet"}, {"inputs": {"all_rank": {"dtype": "float64"}}}])
def test_a_source_may_not_hide_a_column_that_clients_send(folder, keys):
    pd.DataFrame({"user": [1], "all_rank": [-1.0]}).to_parquet(folder / "sent.parquet")
    try_build(folder, recommender(top_k={"score": "price * all_rank"}, **keys)).fails(2, "so has the source all")


def test_coordinates_with_gaps_in_their_numbers_keep_the_files_order(folder):
    ITEMS[["item"]].assign(clicks_30=ITEMS["falling"], clicks_7=ITEMS["rising"]).to_parquet(folder / "vectors.parquet")
    sources = {"near": {"query": "taste", "embeddings": "vectors.parquet", "k": 4}}
    spec = recommender(sources, inputs={"taste": {"dtype": "float32", "list": True}})
    assert answers(folder, spec, {"taste": [1, 0]})[0]["scores"] == ITEMS["falling"].tolist()
