"""`evaluate` on users with several right items, against scikit-learn and pandas."""

import json

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import helper
from sklearn import metrics

from tests.support import build, cli
from tests.support.fitting import fit, nvt

RNG = np.random.default_rng(0)
USERS, ITEMS, K = 30, 12, 4
# What the model gives each user for each item.
SCORES = RNG.random((USERS, ITEMS), np.float32)
RIGHT = RNG.random((USERS, ITEMS)) < 0.25
RIGHT[:, 0] |= ~RIGHT.any(axis=1)
PAIRS = pd.DataFrame(np.argwhere(RIGHT), columns=["user", "bought"]).sample(frac=1, random_state=0)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a user's rows straddle pieces."""
    monkeypatch.setattr("gen_ensemble.data.formats.ROWS", 16)
    monkeypatch.setattr("gen_ensemble.data.formats.BYTES", 600)


def scores_by(folder, column):
    graph = helper.make_graph(
        [helper.make_node("Gather", ["scores", column], ["y"])],
        "model",
        [helper.make_tensor_value_info(column, onnx.TensorProto.INT64, ["rows"])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["rows", ITEMS])],
        [onnx.numpy_helper.from_array(SCORES, "scores")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "m.onnx")
    return {"framework": "onnx", "path": "m.onnx"}


@pytest.fixture(scope="module", params=["catalog", "candidates"])
def repository(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = scores_by(folder, "user")
    if request.param == "catalog":
        return build(folder, {"name": "m", "model": model, "top_k": {"k": K, "over": "catalog", "item": "item"}})
    pd.DataFrame({"item": range(ITEMS), "vector": list(np.eye(ITEMS, dtype="f4"))}).to_parquet(folder / "v.parquet")
    retrieve = {"item": "item", "sources": {"near": {"model": model, "embeddings": "v.parquet", "k": 6}}}
    return build(folder, {"name": "m", "retrieve": retrieve, "top_k": {"k": K, "over": "candidates"}})


def expected(right, scores):
    hits = np.take_along_axis(right, np.argsort(-scores)[:, :K], axis=1)
    return {
        f"recall@{K}": np.mean(hits.sum(axis=1) / right.sum(axis=1)),
        f"ndcg@{K}": metrics.ndcg_score(right, scores, k=K),
        f"mrr@{K}": (hits / np.arange(1, K + 1)).max(axis=1).mean(),
    }


def evaluate(repository, rows, path, *flags):
    rows.to_csv(path, index=False) if path.suffix == ".csv" else rows.to_parquet(path, index=False)
    report = json.loads(cli("evaluate", repository, path, "--label", "bought", "--json", *flags).passes().out)
    return {name: value for name, value in report["metrics"].items() if "@" in name}, report["counts"]


@pytest.mark.ci_cases(1)
def test_rows_with_the_same_request_are_one_user(repository, tmp_path):
    lists = PAIRS.groupby(["user", PAIRS["bought"] % 2], as_index=False).agg(list)
    repeats_and_nulls = pd.concat([PAIRS, PAIRS[:9], PAIRS[:5].assign(bought=None)])
    for rows, name in ((PAIRS, "long.csv"), (lists, "lists.parquet"), (repeats_and_nulls, "untidy.parquet")):
        found, counts = evaluate(repository, rows, tmp_path / name)
        assert found == pytest.approx(expected(RIGHT, SCORES))
        assert (counts.get("users") or counts["sessions"], counts["unlabelled"]) == (USERS, 0)


def test_a_column_tells_apart_users_with_the_same_request(repository, tmp_path):
    rows = PAIRS.assign(visitor=PAIRS["user"].astype(str) + "v", user=PAIRS["user"] % 3)
    found, _ = evaluate(repository, rows, tmp_path / "rows.csv", "--group", "visitor")
    assert found == pytest.approx(expected(RIGHT, SCORES[np.arange(USERS) % 3]))


@pytest.mark.parametrize("repository", ["catalog"], indirect=True)
def test_a_refused_user_is_one_miss_and_all_its_rows_are_listed(repository, tmp_path):
    """Only a model that scores the catalogue refuses an id that it lacks. A tower proposes nothing for it."""
    rows = pd.concat([PAIRS, pd.DataFrame({"user": USERS + 5, "bought": [1, 2, 3]})])
    found, counts = evaluate(repository, rows, tmp_path / "rows.csv", "--rejects", tmp_path / "bad.jsonl")
    assert found == pytest.approx(
        {name: value * USERS / (USERS + 1) for name, value in expected(RIGHT, SCORES).items()}
    )
    assert pd.read_json(tmp_path / "bad.jsonl", lines=True)["row"].tolist() == [len(PAIRS) + row for row in (1, 2, 3)]
    assert counts["unanswered"] == 1


def test_a_session_that_is_repeated_for_each_right_item(tmp_path):
    lengths = np.arange(USERS) % 4 + 1
    events = pd.DataFrame({"user": np.repeat(np.arange(USERS), lengths), "step": 1})
    events["time"] = np.arange(len(events))
    fit(tmp_path, ["user", "time", "step"] >> nvt.ops.Groupby("user", ["time"], {"step": ["count"]}), events)
    pd.DataFrame({"item": range(ITEMS), "vector": list(np.eye(ITEMS, dtype="f4"))}).to_parquet(tmp_path / "v.parquet")
    source = {"model": scores_by(tmp_path, "step_count"), "embeddings": "v.parquet", "k": 6}
    spec = {
        "name": "m",
        "workflow": {"path": "workflow"},
        "retrieve": {"item": "item", "sources": {"near": source}},
        "top_k": {"k": K, "over": "candidates"},
    }
    repository = build(tmp_path, spec)
    found, _ = evaluate(repository, events.merge(PAIRS).sample(frac=1, random_state=0), tmp_path / "rows.parquet")
    assert found == pytest.approx(expected(RIGHT, SCORES[lengths]))

    rows = events.merge(PAIRS)
    rows.assign(odd=rows["user"] % 2 == 1).to_parquet(tmp_path / "rows.parquet")
    command = ["evaluate", repository, tmp_path / "rows.parquet", "--label", "bought", "--json", "--by"]
    even, odd = json.loads(cli(*command, "odd").passes().out)["slices"]["odd"]
    assert (even["value"], odd["size"]) == (False, USERS // 2)
    assert odd["metrics"][f"ndcg@{K}"] == pytest.approx(expected(RIGHT[1::2], SCORES[lengths][1::2])[f"ndcg@{K}"])
    cli(*command, "time").fails(2, "differs among")
