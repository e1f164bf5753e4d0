"""One workflow for the towers and the ranker, against NVTabular on the joined rows."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from merlin.dag.ops.subgraph import Subgraph
from nvtabular import ops

from tests.support import build, predict, try_build
from tests.support.fitting import fit, transform
from tests.support.retrieval_events import EVENTS, ITEMS, TRAINING, USERS, best, of, spec_of


@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.ci_cases(1)
def test_each_side_is_computed_once_and_mixed_features_for_each_pair(tmp_path, subgraphs):
    user, item = ["age"] >> ops.Normalize(), ["price"] >> ops.LogOp() >> ops.Normalize()
    if subgraphs:
        user, item = ["age"] >> Subgraph("user", user), ["price"] >> Subgraph("item", item)
    mixed = [["user", "item"]] >> ops.TargetEncoding("click", kfold=1, out_dtype="float32") >> ops.Rename(name="liked")
    workflow = fit(tmp_path, user + item + mixed, TRAINING)
    towers = {
        "model": of(tmp_path, "user", ["age"], "out = Identity(age)"),
        "item_model": of(tmp_path, "item", ["price"], "out = Identity(price)"),
    }
    ranker = of(tmp_path, "ranker", ["age", "price", "liked"], "both = Add(age, price) out = Mul(both, liked)")
    repository = build(tmp_path, spec_of(tmp_path, tmp_path / "workflow", towers, model=ranker))
    results = predict(repository, pa.table({"user": [*USERS["user"], 7]})).to_pylist()
    for number, result in enumerate(results[:-1]):
        pairs = transform(workflow, USERS[number : number + 1].merge(ITEMS, "cross").assign(click=0)).to_pandas()
        pairs = pairs.iloc[np.sort(best(pairs["age"] * pairs["price"], 8))]
        scores = ((pairs["age"] + pairs["price"]) * pairs["liked"]).nlargest(5)
        assert result["item_ids"] == ITEMS["item"][scores.index].tolist()
        np.testing.assert_allclose(result["scores"], scores, atol=1e-5)
    assert results[-1]["count"] == 0  # an unknown user has no age
    parts = {one["name"]: one["columns"] for one in json.loads((repository / "manifest.json").read_text())["lineage"]}
    assert (parts["workflow"]["age"]["computed"], parts["candidates' features"]["price"]["computed"]) == (
        "build",
        "build",
    )


@pytest.mark.parametrize("max_candidates", [None, 20])
def test_a_session_is_one_user_and_its_events_are_excluded(tmp_path, max_candidates):
    sessions = ["user", "time", "price"] >> ops.Groupby("user", ["time"], {"price": ["mean", "last"]})
    workflow = fit(tmp_path, sessions["user", "price_mean", "price_last"], TRAINING)
    ITEMS.rename(columns={"price": "vector"}).to_parquet(tmp_path / "vectors.parquet")
    source = {
        "model": of(tmp_path, "user", ["price_mean"], "out = Identity(price_mean)"),
        "embeddings": "vectors.parquet",
        "metric": "l2",
    }
    ranker = of(tmp_path, "ranker", ["price_last", "price"], "gap = Sub(price_last, price) out = Abs(gap)")
    spec = spec_of(tmp_path, tmp_path / "workflow", source, model=ranker)
    spec["retrieve"] |= {"exclude": ["item"], "max_candidates": max_candidates}
    del spec["tables"]["users"]
    events = EVENTS[:45]
    results = predict(build(tmp_path, spec), pa.table(events)).to_pylist()
    expected = transform(workflow, events.merge(ITEMS, "left")).to_pylist()
    for result, session in zip(results, expected, strict=True):
        items = ITEMS[~ITEMS["item"].isin(events["item"][events["user"] == session["user"]])]
        items = items.iloc[np.sort(best(-((items["price"] - session["price_mean"]) ** 2), 8))]
        assert result["user"] == session["user"]
        assert (
            result["item_ids"] == items["item"].iloc[best((items["price"] - session["price_last"]).abs(), 5)].tolist()
        )


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoded")
    workflow = fit(folder, (["item"] >> ops.Categorify()) + ["age"], TRAINING)
    return folder / "workflow", transform(workflow, ITEMS.assign(age=np.float32(0)))["item"].to_numpy()


@pytest.mark.parametrize("catalog", [True, False])
@pytest.mark.parametrize("stated", [None, "raw", "encoded"])
@pytest.mark.parametrize("truth", ["raw", "encoded"])
@pytest.mark.ci_cases(6)
def test_small_whole_ids_are_read_as_they_were_written_or_refused(tmp_path, encoded, truth, stated, catalog):
    """Nearly every code is also some item's id, so a misreading would match."""
    ids = ITEMS["item"] if truth == "raw" else encoded[1]
    pd.DataFrame({"item": ids, "0": ITEMS["price"]}).to_parquet(tmp_path / "vectors.parquet")
    source = {"model": of(tmp_path, "user", ["age"], "out = Identity(age)"), "embeddings": "vectors.parquet"}
    spec = spec_of(tmp_path, encoded[0], source | ({"ids": stated} if stated else {}))
    if not catalog:
        del spec["tables"]["items"]
    if (stated or "raw") != truth:
        try_build(tmp_path, spec).fails(2, f"Set `ids: {truth}`")
    else:
        (served,) = predict(build(tmp_path, spec), pa.table({"user": [100]}))["item_ids"].to_pylist()
        assert served == ITEMS.nlargest(5, "price")["item"].tolist()


def test_an_item_model_that_needs_the_user_is_refused_unless_that_is_held(tmp_path, encoded):
    user = of(tmp_path, "user", ["age"], "out = Identity(age)")
    item = of(tmp_path, "item", ["price", "age"], "out = Mul(price, age)")
    spec = spec_of(tmp_path, encoded[0], {"model": user, "item_model": item})
    try_build(tmp_path, spec).fails(2, "retrieve.sources.near.item_model", "age is needed of each item", "value")
    item["inputs"] = {"age": {"value": -2}}
    (scores,) = predict(build(tmp_path, spec), pa.table({"user": [100]}))["scores"].to_pylist()
    np.testing.assert_allclose(scores, ITEMS["price"].nsmallest(5) * -2 * 20, rtol=1e-6)


def test_a_lag_over_candidates_is_refused(tmp_path):
    fit(tmp_path, (["price"] >> ops.DifferenceLag(["user"]) >> ops.Rename(name="lag")) + ["age"], TRAINING)
    towers = {
        "model": of(tmp_path, "user", ["age"], "out = Identity(age)"),
        "item_model": of(tmp_path, "item", ["price"], "out = Identity(price)"),
    }
    spec = spec_of(
        tmp_path, tmp_path / "workflow", towers, model=of(tmp_path, "ranker", ["lag"], "out = Identity(lag)")
    )
    try_build(tmp_path, spec).fails(1, "candidates have no order")
