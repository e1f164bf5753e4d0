"""`retrieve` on a shop that Merlin Models trained, against what follows from its scores for every pair."""

import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from gen_ensemble.runtime.server import Server
from tests.support import CASES, build, predict
from tests.support.ranking import walk

SHOP = CASES / "multistage"
REQUESTS = pq.read_table(SHOP / "input.parquet")
PAIRS = pd.read_parquet(SHOP / "expected_pairs.parquet").merge(pd.read_parquet(SHOP / "items.parquet"), "left")


# Each tower also takes the other's id. The expected values were computed with these codes for it.
HELD = {"query_tower": {"item_id": {"value": 252}}, "item_tower": {"user_id": {"value": 119}}, "ranker": {}}


def keras(name, runtime="onnx"):
    return {"framework": "tensorflow", "path": str(SHOP / name), "runtime": runtime, "inputs": HELD[name]}


def shop_spec(**vectors):
    return {
        "name": "shop",
        "workflow": {"path": str(SHOP / "workflow")},
        "tables": {
            "users": {"path": str(SHOP / "users.parquet"), "key": "user_id"},
            "items": {"path": str(SHOP / "items.parquet"), "key": "item_id"},
        },
        "retrieve": {
            "item": "item_id",
            "sources": {"taste": {"model": keras("query_tower"), "k": 30, **vectors}, "promoted": {"column": "offers"}},
            "exclude": ["seen"],
            "where": "stock > 0",
        },
        "model": keras("ranker"),
        "top_k": {"k": 10, "over": "candidates", "score": "`click/binary_output` * price", "max_per": {"brand": 2}},
        "keep": ["price", "user_id"],
    }


def assert_follows_from_the_pairs(results):
    for number, (request, result) in enumerate(zip(REQUESTS.to_pylist(), results.to_pylist(), strict=True)):
        pairs = PAIRS[(PAIRS["row"] == number) & (PAIRS["stock"] > 0) & ~PAIRS["item_id"].isin(request["seen"])]
        pairs = pairs[
            pairs.index.isin(pairs.nlargest(30, "similarity").index) | pairs["item_id"].isin(request["offers"])
        ]
        pairs = pairs.assign(score=pairs["click/binary_output"] * pairs["price"])
        best = pairs.loc[walk(pairs, 10, {"brand": 2})]
        assert (result["item_ids"], result["user_id"]) == (best["item_id"].tolist(), request["user_id"])
        assert result["price"] == best["price"].tolist()
        np.testing.assert_allclose(result["scores"], best["score"], rtol=1e-5)


@pytest.mark.server
@pytest.mark.parametrize(
    "vectors",
    [{"embeddings": str(SHOP / "item_embeddings.parquet")}, {"item_model": keras("item_tower", "native")}],
    ids=["embeddings", "item_model"],
)
@pytest.mark.ci_cases(-1)
def test_the_shop_in_process_and_through_triton_alone_and_in_company(tmp_path, vectors):
    repository = build(tmp_path, shop_spec(**vectors))
    manifest = json.loads((repository / "manifest.json").read_text())
    assert {one["name"] for one in manifest["inputs"]} == {"user_id", "device", "seen", "offers"}
    assert not list(repository.rglob("*.py"))
    together = predict(repository, REQUESTS)
    assert_follows_from_the_pairs(together)
    with Server(repository) as server:
        assert_follows_from_the_pairs(predict(repository, REQUESTS, "--url", server.http))
        for row in range(len(REQUESTS)):
            alone = predict(repository, REQUESTS[row : row + 1], "--url", server.http)
            assert alone["item_ids"][0] == together["item_ids"][row]
        assert len(predict(repository, REQUESTS[:0], "--url", server.http)) == 0
