"""A row that a model cannot take gets no answer if the server's own lookup is the cause, and the others get theirs."""

import json

import lightgbm
import numpy as np
import nvtabular as nvt
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from gen_ensemble.runtime.server import Server
from tests.support import build, cli, criteo_spec, predict, try_build, try_predict
from tests.support.retrieval import onnx_model

USERS = pd.DataFrame(
    {
        "user_id": [0, 1, 2, 3],
        "segment": pd.array([2, 0, 1, None], "Int64"),
        "taste": list(np.float32([[1, 0], [0, 1], [2, -1], [1, 1]])),
        "spent": [np.float32(amounts) for amounts in ([1], [2, 3], [], [4])],
    }
)
ITEMS = pd.DataFrame(
    {"item_id": range(10, 16), "look": list(np.float32([[n, 5 - n] for n in range(6)])), "views": [3, 9, 1, 7, 5, 2]}
)
POPULAR = [11, 13, 14]
TABLES = {"users": {"path": "users.parquet", "key": "user_id"}, "items": {"path": "items.parquet", "key": "item_id"}}


class Tower(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.users = torch.nn.Embedding(4, 2)
        self.segments = torch.nn.Embedding(3, 2)

    def forward(self, user_id, segment, taste):
        return self.users(user_id) + self.segments(segment) + taste


class Ranker(Tower):
    def forward(self, user_id, segment, look):
        return ((self.users(user_id) * self.segments(segment)) * look).sum(1)


@pytest.fixture
def folder(tmp_path):
    USERS.to_parquet(tmp_path / "users.parquet")
    USERS[["user_id"]][:3].to_parquet(tmp_path / "complete.parquet")
    ITEMS.to_parquet(tmp_path / "items.parquet")
    return tmp_path


def retrieving(tower, fallback=True, **more):
    sources = {"near": {"model": tower, "embeddings": {"column": "look"}, "k": 4}}
    top_k = {"k": 3, "over": "candidates"}
    if fallback:
        sources["popular"] = {"sort": "views", "k": 3}
        top_k["fallback"] = ["popular"]
    return {"name": "m", "tables": TABLES, "retrieve": {"item": "item_id", "sources": sources}, "top_k": top_k, **more}


def scoring(model, **users):
    return {"name": "m", "tables": {"users": TABLES["users"] | users}, "model": model}


def identity(folder, **options):
    model = onnx_model(folder, "same", "(float[n, 2] taste) => (float[n, 2] query)", "query = Identity(taste)")
    return model | ({"inputs": {"taste": {"column": "taste", **options}}} if options else {})


def halving(folder, column="segment", label=False):
    outputs = "float[n] half, int64[n] label" if label else "float[n] half"
    body = f"two = Constant<value_float=2.0>() real = Cast<to=1>({column}) half = Div(real, two)"
    return onnx_model(folder, "half", f"(int64[n] {column}) => ({outputs})", body + f" label = Neg({column})" * label)


def ask(repository, user_ids, column, *flags):
    return predict(repository, pa.table({"user_id": user_ids}), *flags)[column].to_pylist()


def notes(repository):
    return "\n".join(json.loads((repository / "manifest.json").read_text())["notes"])


@pytest.mark.parametrize("runtime", [pytest.param("native", marks=pytest.mark.server), "onnx"])
@pytest.mark.ci_cases(1)
def test_a_pytorch_tower_and_ranker_answer_known_and_unknown_users_in_one_request(folder, runtime):
    torch.manual_seed(0)
    tower, ranker = Tower(), Ranker()
    ids = torch.tensor([0, 1])
    for name, module in (("tower", tower), ("ranker", ranker)):
        torch.jit.trace(module, (ids, ids, torch.ones(2, 2))).save(folder / f"{name}.pt")
    common = {"framework": "pytorch", "runtime": runtime}
    repository = build(folder, retrieving(common | {"path": "tower.pt"}, model=common | {"path": "ranker.pt"}))

    def best(user):
        looks = torch.tensor(np.stack(ITEMS["look"]))
        own = torch.tensor([user]), torch.tensor([USERS["segment"][user]])
        near = (looks @ tower(*own, torch.tensor(USERS["taste"][user]))[0]).topk(4).indices
        return (near[ranker(*own, looks[near]).topk(3).indices] + 10).tolist()

    # User 3 is in the table, and has no segment.
    asked = [99, 0, 3, 2, -1, 2**40, 1]
    expected = [POPULAR, best(0), POPULAR, best(2), POPULAR, POPULAR, best(1)]
    assert ask(repository, asked, "item_ids") == expected
    assert ask(repository, [99], "item_ids") == [POPULAR]
    assert "An unknown user gets 3 items, from popular." in notes(repository)
    assert "near proposes nothing where user_id is outside 0 to 3 or segment is null or taste" in notes(repository)
    try_predict(repository, pa.table({"user_id": [1, None]})).fails(1, "user_id must not be null")
    if runtime == "native":
        with Server(repository) as server:
            assert ask(repository, asked, "item_ids", "--url", server.http) == expected


def test_verify_agrees_that_a_ranker_gives_no_score(folder):
    signature = "(int64[n] segment, int64[n] views) => (float[n] total)"
    ranker = onnx_model(folder, "sum", signature, "whole = Add(segment, views) total = Cast<to=1>(whole)")
    repository = build(folder, retrieving(identity(folder), fallback=False, model=ranker))
    assert ask(repository, [3, 0, 99], "item_ids") == [[], [13, 14, 15], []]
    cli("verify", repository, folder / "rows.parquet", "--spec", folder / "spec.yaml").passes()


@pytest.mark.graph
@pytest.mark.parametrize("options", [{}, {"pad": 2}, {"length": 2}])
def test_a_missing_vector_is_not_made_zeros(folder, options):
    spec = retrieving(identity(folder, **options), fallback=False)
    # Under this metric, a query of zeros would find the shortest vectors.
    spec["retrieve"]["sources"]["near"]["metric"] = "l2"
    repository = build(folder, spec)
    assert ask(repository, [99, 0], "item_ids") == [[], [13, 12, 14]]
    assert "An unknown user gets no items. To give such a user popular items, add a `sort`" in notes(repository)


def test_a_stated_padding_and_an_empty_history_are_fed(folder):
    repository = build(folder, scoring(identity(folder, pad=2, pad_value=0)))
    assert ask(repository, [99, 0], "query") == [[0, 0], [1, 0]]
    repository = build(folder, scoring(identity(folder, column="spent", pad=2)))
    assert ask(repository, [99, 1, 2], "query") == [[0, 0], [2, 3], [0, 0]]


def test_the_sample_may_hold_unknown_users(folder):
    pd.DataFrame({"user_id": [99, 1, 2]}).to_parquet(folder / "sample.parquet")
    repository = build(folder, scoring(identity(folder)) | {"sample": "sample.parquet"})
    np.testing.assert_array_equal(ask(repository, [99, 0], "query"), [[np.nan, np.nan], [1, 0]])


@pytest.mark.graph
def test_without_retrieve_the_score_is_nan_unless_the_table_refuses(folder):
    repository = build(folder, scoring(halving(folder)))
    np.testing.assert_array_equal(np.ravel(ask(repository, [0, 99, 3, 2], "half")), [1, np.nan, np.nan, 0.5])
    assert ask(repository, pa.array([], pa.int64()), "half") == []
    repository = build(folder, scoring(halving(folder), missing="refuse"))
    try_predict(repository, pa.table({"user_id": [0, 99]})).fails(1, "must be a key of the table users")


def test_an_integer_output_refuses_only_if_it_is_read(folder):
    spec = scoring(halving(folder, label=True)) | {"sample": "complete.parquet"}
    try_predict(build(folder, spec), pa.table({"user_id": [0, 99]})).fails(1, "no label", "segment is null")
    repository = build(folder, spec | {"top_k": {"k": 3, "over": "rows", "item": "user_id", "score": "half"}})
    assert ask(repository, [2, 99, 0], "item_ids") == [[0, 2]]
    cli("verify", repository, "--spec", folder / "spec.yaml").passes()


def test_a_model_that_ranks_a_catalog_returns_nothing(folder):
    body = "k = Constant<value_ints=[1]>() scores, ids = TopK(taste, k)"
    model = onnx_model(folder, "best", "(float[n, 2] taste) => (float[n, 1] scores, int64[n, 1] ids)", body)
    top_k = {"k": 1, "over": "catalog", "item": "item_id", "score": "scores", "ids": "ids"}
    assert ask(build(folder, scoring(model) | {"top_k": top_k}), [0, 99, 1], "item_ids") == [[0], [], [1]]


def test_a_filler_never_sways_rows_that_interact(folder):
    repository = build(folder, scoring(halving(folder) | {"rows_interact": True}) | {"sample": "complete.parquet"})
    assert np.isnan(ask(repository, [98, 99], "half")).all()
    try_predict(repository, pa.table({"user_id": [0, 99]})).fails(1, "rows interact", "segment is null")


def test_behind_a_workflow_only_the_clients_own_null_is_refused(folder):
    workflow = nvt.Workflow(["segment", "hour"] >> nvt.ops.Rename(postfix="_in"))
    workflow.fit(nvt.Dataset(pd.DataFrame({"segment": [0, 1], "hour": [1, 2]}), cpu=True))
    workflow.save(str(folder / "workflow"))
    signature = "(int64[n] segment_in, int64[n] hour_in) => (float[n] total)"
    model = onnx_model(folder, "sum", signature, "whole = Add(segment_in, hour_in) total = Cast<to=1>(whole)")
    repository = build(folder, scoring(model) | {"workflow": {"path": "workflow"}})
    totals = predict(repository, pa.table({"user_id": [0, 99], "hour": [5, 5]}))["total"].to_pylist()
    np.testing.assert_array_equal(np.ravel(totals), [7, np.nan])
    try_predict(repository, pa.table({"user_id": [0, 1], "hour": [5, None]})).fails(1, "hour_in must not be null")


def test_a_candidate_with_a_null_rank_has_no_score_and_can_be_a_fallback(folder):
    spec = retrieving(identity(folder), model=halving(folder, "near_rank"))
    spec["retrieve"]["sources"]["near"]["k"] = 2
    assert ask(build(folder, spec), [0, 99], "item_ids") == [[14, 15, 11], POPULAR]


class LastClick(torch.nn.Module):
    def forward(self, clicks, lengths):
        return clicks.gather(1, (lengths.long() - 1).unsqueeze(1)).float()


def test_a_stored_list_that_the_model_fails_on_gets_no_answer(folder):
    clicks = pa.array([[4, 5], [6], [7, 8, 9], [], [1, None]])
    pq.write_table(pa.table({"user_id": range(5), "clicks": clicks}), folder / "users.parquet")
    torch.jit.trace(LastClick(), (torch.ones(2, 3).long(), torch.tensor([1, 2]))).save(folder / "last.pt")
    inputs = {"clicks": {"column": "clicks", "pad": 3}, "lengths": {"column": "clicks", "part": "lengths"}}
    spec = scoring({"framework": "pytorch", "path": "last.pt", "inputs": inputs}) | {"sample": "complete.parquet"}
    answers = ask(build(folder, spec), [0, 99, 3, 4, 2], "OUTPUT__0")
    np.testing.assert_array_equal(np.ravel(answers), [5, np.nan, np.nan, np.nan, 9])


@pytest.mark.parametrize("runtime", ["native", "onnx"])
def test_hugectr_gives_no_score_for_a_null_id(tmp_path, runtime):
    spec = criteo_spec(runtime=runtime)
    sizes = nvt.ops.get_embedding_sizes(nvt.Workflow.load(spec.pop("workflow")["path"]))
    spec["model"]["slot_size_array"] = [int(sizes[f"C{n}"][0]) for n in range(1, 27)]
    rows = pa.table({f"I{n}": [0.5, 0.5] for n in range(1, 14)} | {f"C{n}": [1, 1] for n in range(1, 27)})
    expected = predict(build(tmp_path, spec), rows).column(0).to_pylist()[0]
    pq.write_table(pa.table({"user_id": [7], "C1": [1]}), tmp_path / "users.parquet")
    repository = build(tmp_path, spec | {"tables": {"users": TABLES["users"]}})
    scores = predict(repository, rows.drop_columns("C1").append_column("user_id", [[99, 7]])).column(0).to_pylist()
    np.testing.assert_allclose(np.ravel(scores), [np.nan, *np.ravel(expected)], rtol=1e-6)


def test_trees_score_an_unknown_user(folder):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"segment": rng.choice([0, 1, np.nan], 300), "views": rng.integers(0, 10, 300)})
    labels = rows["views"] * np.where(rows["segment"].isna(), -1, 1)
    booster = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(rows, labels), 20)
    booster.save_model(folder / "trees.txt")
    spec = retrieving(identity(folder), model={"framework": "lightgbm", "path": "trees.txt"})
    del spec["top_k"]["fallback"]
    expected = np.sort(booster.predict(pd.DataFrame({"segment": np.nan, "views": [9, 7, 5]})))[::-1]
    np.testing.assert_allclose(ask(build(folder, spec), [0, 99], "scores")[1], expected, rtol=1e-5)


def test_an_item_that_its_tower_cannot_take_has_no_vector(folder):
    ITEMS.assign(look=[*ITEMS["look"][:5], np.float32([])]).to_parquet(folder / "items.parquet")
    spec = retrieving(identity(folder))
    spec["retrieve"]["sources"]["near"] = {
        "model": identity(folder),
        "item_model": identity(folder, column="look"),
        "k": 4,
    }
    assert "has no vector for an item where look is empty" in try_build(folder, spec).passes().err
    found = predict(folder / "out/model_repository", pa.table({"user_id": USERS["user_id"][:1]}))
    assert 15 not in found["item_ids"][0].as_py()


def test_the_note_tells_of_a_refusal_and_of_the_other_columns(folder):
    spec = retrieving(identity(folder), inputs={"least": {"dtype": "int64"}})
    spec["retrieve"]["where"] = "views > least + 5"
    repository = build(folder, spec)
    sent = json.loads((repository / "request.json").read_text())["inputs"]
    least = next(tensor["data"][0] for tensor in sent if tensor["name"] == "least")
    count = (ITEMS["views"] > least + 5).sum()
    assert f"An unknown user, with least as in request.json, gets {count} items, from popular." in notes(repository)
    spec["tables"] = TABLES | {"users": TABLES["users"] | {"missing": "refuse"}}
    assert "An unknown user is refused: " in notes(build(folder, spec))
