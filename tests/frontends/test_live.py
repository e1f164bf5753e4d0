"""Live tables over a real Feast. The answers to match are those of the same data as a packaged table."""

import functools
import json
import math
import os
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from types import SimpleNamespace

import numpy as np
import nvtabular as nvt
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tritonclient.grpc import model_config_pb2

import gen_ensemble
from gen_ensemble.errors import Error
from gen_ensemble.repository.config import read_config
from gen_ensemble.runtime.server import Server
from tests.support import ROOT, build, cli, contents, free_port, post, predict, save_identity, try_build, try_predict
from tests.support.retrieval import Shop, onnx_model, ranker, tower
from tests.support.store import Store, ask, feast_environment, kill, wait_until
from tests.support.store.proxy import Proxy

URL, TOKEN, CA_FILE = (f"GEN_ENSEMBLE_FEAST_{name}" for name in ("URL", "TOKEN", "CA_FILE"))
# Triton would wait 30 seconds for the connection that `predict` keeps in this process.
serving = functools.partial(Server, flags=["--exit-timeout-secs=1"])
PATIENT, BRIEF = 20_000, 1000
THEN, EPOCH, BEFORE = datetime(2024, 2, 29, 1, 2, 3), datetime(1970, 1, 1), datetime(1960, 5, 6)
SCALARS = {
    "i32": pa.array([2**31 - 1, -7, 0, None], pa.int32()),
    "i64": pa.array([2**63 - 1, -(2**53) - 1, 0, None]),
    "f32": pa.array([0.1, -math.inf, 0, None], pa.float32()),
    "f64": pa.array([0.1 + 0.2, math.inf, 5e-324, None]),
    "text": pa.array(['é "漢"\n', "NaN", "", None]),
    "flag": pa.array([True, False, False, None]),
    "at": pa.array([THEN, BEFORE, EPOCH, None], pa.timestamp("s")),
}
ACCOUNTS = [2**63 - 1, 2**53 + 1, -5, 0]
KINDS = pa.table(
    {"account": ACCOUNTS, **SCALARS}
    | {
        f"{name}_list": pa.array([one[:3].to_pylist(), [], one[1:2].to_pylist(), None], pa.list_(one.type))
        for name, one in SCALARS.items()
    }
)
# A double cannot tell the unknown 2**53 from a known key.
ASKED = pa.table({"account": [*ACCOUNTS, 2**53, None, ACCOUNTS[1]]})


def cells(table):
    """As text, in which NaN equals itself."""
    return {name: str(values) for name, values in table.to_pydict().items()}


def feast(store, *features, **more):
    asked = {"features": list(features)} if features else {}
    return {"url": store.url, "repo": str(store.folder), "timeout_ms": PATIENT, "instances": 1} | asked | more


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("shop"), np.random.default_rng(0))
    shop.users["liked"] = [list(one[::-2]) for one in np.roll(shop.users["owned"], 1)]
    shop.users.to_parquet(shop.folder / "users.parquet")
    shop.items[["item", "price", "brand"]].to_parquet(shop.folder / "stock.parquet")
    # Feast would not write the row that holds only nulls.
    pq.write_table(KINDS.append_column("open", [[True] * len(KINDS)]), shop.folder / "kinds.parquet")
    return shop


@pytest.fixture(scope="module")
def store(tmp_path_factory, shop):
    with Store(tmp_path_factory.mktemp("store")) as store:
        store.load(*(shop.folder / f"{view}.parquet" for view in ("users", "stock", "brands", "kinds")))
        yield store


@pytest.fixture(scope="module")
def lasting_proxy(store):
    with Proxy(store.url) as proxy:
        yield proxy


@pytest.fixture
def proxy(lasting_proxy):
    lasting_proxy.reset()
    yield lasting_proxy
    lasting_proxy.reset()


@pytest.fixture(scope="module")
def scorer(tmp_path_factory, shop, store, lasting_proxy):
    """A workflow and a model behind two independent live tables, and the same behind files."""
    folder, files = tmp_path_factory.mktemp("scorer"), tmp_path_factory.mktemp("files")
    rows = pd.DataFrame({"user": np.arange(24) % 11, "item": [*shop.items["item"][:11], "new"] * 2})
    joined = rows.merge(shop.users[["user", "budget"]], "left").merge(shop.items[["item", "price"]], "left")
    workflow = nvt.Workflow(["budget", "price"] >> nvt.ops.FillMissing(9) >> nvt.ops.Clip(min_value=2))
    features = workflow.fit_transform(nvt.Dataset(joined, cpu=True)).to_ddf().compute()
    workflow.save(str(folder / "workflow"))
    signature = "(float[rows] budget, float[rows] price) => (float[rows] left)"
    model = onnx_model(folder, "model", signature, "left = Sub(budget, price)") | {"path": str(folder / "model.onnx")}
    spec = {"name": "scorer", "workflow": {"path": str(folder / "workflow")}, "model": model}
    keys = {"users": "user", "stock": "item"}
    tables = {name: {"key": key, "path": str(shop.folder / f"{name}.parquet")} for name, key in keys.items()}
    packaged = predict(build(files, spec | {"tables": tables}), pa.table(rows))
    spec["tables"] = {
        name: {"key": keys[name], "feast": feast(store, feature, url=lasting_proxy.url, timeout_ms=BRIEF)}
        for name, feature in (("users", "users:budget"), ("stock", "stock:price"))
    }
    spec["inputs"] = {"user": {"dtype": "int64"}, "item": {"dtype": "string"}}
    scores = (features["budget"] - features["price"]).tolist()
    assert packaged["left"].to_pylist() == scores
    repository = build(folder, spec)
    assert not lasting_proxy.calls
    return SimpleNamespace(spec=spec, repository=repository, rows=pa.table(rows), joined=joined, scores=scores)


@pytest.fixture(scope="module")
def triton(scorer):
    with serving(scorer.repository) as server:
        yield server


def send(server, rows):
    """The scores, or the error's text."""
    inputs = [
        {"name": name, "datatype": kind, "shape": [len(rows), 1], "data": rows[name].to_pylist()}
        for name, kind in (("user", "INT64"), ("item", "BYTES"))
    ]
    status, answer = post(f"http://{server.http}/v2/models/scorer_ens/infer", json.dumps({"inputs": inputs}).encode())
    return answer["outputs"][0]["data"] if status == 200 else answer["error"]


@pytest.fixture(params=["triton", "in process"])
def score(request, scorer):
    if request.param == "triton":
        server = request.getfixturevalue("triton")
        return lambda: send(server, scorer.rows)
    pipeline = gen_ensemble.load(scorer.repository)

    def in_process():
        try:
            return pipeline.predict(scorer.rows)["left"].to_pylist()
        except Error as error:
            return str(error)

    return in_process


def test_a_pushed_value_changes_the_next_answer(store, triton):
    rows = pa.table({"user": [500], "item": ["fresh"]})
    assert send(triton, rows) == [9 - 9]
    store.write("stock", {"item": ["fresh"], "price": [4.0], "brand": [1]})
    assert send(triton, rows) == [9 - 4]
    store.write("users", {"user": [500], "budget": [30.0], "owned": [["a"]], "liked": [["b"]]})
    assert send(triton, rows) == [30 - 4]


def test_each_table_gets_one_call_with_each_key_once_over_a_kept_connection(scorer, score, proxy):
    assert [score() for _ in range(3)] == [scorer.scores] * 3
    for key, feature in (("user", "users:budget"), ("item", "stock:price")):
        wanted = {"features": [feature], "entities": {key: scorer.rows[key].unique().to_pylist()}}
        assert [call.body for call in proxy.calls if key in call.body["entities"]] == [wanted] * 3
    assert len({call.client_port for call in proxy.calls}) < len(proxy.calls) - 1


def test_independent_tables_are_read_side_by_side(scorer, score, proxy):
    both = threading.Barrier(2, timeout=5)
    proxy.edit = lambda answer: both.wait()
    assert score() == scorer.scores


def test_a_connection_that_the_store_closed_is_opened_again(scorer, score, proxy):
    proxy.hangs_up = True
    assert [score(), score()] == [scorer.scores] * 2


@pytest.mark.parametrize("drips", [False, True])
def test_a_slow_store_fails_the_request_in_time_and_its_late_answer_is_never_used(scorer, score, proxy, drips):
    def late(answer):
        feature(answer)["values"] = [77.0] * len(feature(answer)["values"])
        released.wait(0 if drips else 10)

    released, start = threading.Event(), time.monotonic()
    proxy.edit, proxy.drips = late, drips
    failure = score()
    assert time.monotonic() - start < 4
    assert "the live table " in failure and f"did not answer within {BRIEF} ms" in failure
    time.sleep(0.05)  # or the next request would count as queued behind this one
    proxy.reset()
    released.set()
    assert score() == scorer.scores


def feature(answer):
    return answer["results"][-1]


def first(part, value):
    return lambda answer: feature(answer)[part].__setitem__(0, value)


WRONG = {
    "about other keys": lambda answer: answer["results"][0]["values"].reverse(),
    "does not have a row for each": lambda answer: feature(answer)["values"].pop(),
    "names do not match": lambda answer: answer["results"].pop(),
    "has no feature": lambda answer: answer["metadata"]["feature_names"].__setitem__(-1, "other"),
    "other keys than were sent": lambda answer: answer["metadata"]["feature_names"].reverse(),
    "is INVALID": first("statuses", "INVALID"),
    "and the store has '3'": first("values", "3"),
    "and the store has '[3.0]'": first("values", [3.0]),
    "too large": first("values", 10**400),
    "not JSON": lambda answer: b"<html>",
    "not that of Feast's": lambda answer: b"[]",
}


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_answer_fails_the_request(score, proxy, cause):
    proxy.edit = WRONG[cause]
    failure = score()
    assert "the live table " in failure and cause in failure
    time.sleep(0.03)


def test_results_follow_the_answers_own_names(scorer, score, proxy):
    proxy.edit = lambda answer: (answer["results"].reverse(), answer["metadata"]["feature_names"].reverse())
    assert score() == scorer.scores


def test_an_expired_value_is_null(scorer, score, proxy):
    proxy.edit = lambda answer: feature(answer).update(statuses=["OUTSIDE_MAX_AGE"] * len(feature(answer)["values"]))
    assert score() == [9 - 9] * len(scorer.rows) != scorer.scores


@pytest.mark.parametrize("status", [400, 401, 500, 200])
def test_a_failing_store_sends_no_rows_to_rejects(scorer, triton, proxy, tmp_path, status):
    proxy.status, proxy.edit = status, first("values", "text")
    for flags in ((), ("--url", triton.http), ("--url", f"grpc://{triton.grpc}")):
        result = try_predict(scorer.repository, scorer.rows, "--rejects", tmp_path / "rejects.jsonl", *flags)
        result.fails(1, "the live table", "must be float" if status == 200 else f"HTTP {status}")
        assert not any(path.read_bytes() for path in tmp_path.iterdir())


def test_predict_takes_live_columns_from_the_input_and_says_so(scorer, triton, proxy):
    assert "users is read from the store" in try_predict(scorer.repository, scorer.rows).passes().err
    past = pa.table(scorer.joined.assign(budget=20.0, price=3.0))
    proxy.reset()
    assert "users is taken from the input: budget" in try_predict(scorer.repository, past).passes().err
    assert predict(scorer.repository, pa.table(scorer.joined))["left"].to_pylist() == scorer.scores
    assert gen_ensemble.load(scorer.repository).predict(past.to_pylist())["left"].to_pylist() == [17] * len(past)
    assert not proxy.calls
    prices = scorer.joined["price"].fillna(9).clip(2)
    assert predict(scorer.repository, past.drop(["price"]))["left"].to_pylist() == (20 - prices).tolist()
    assert [call.body["features"] for call in proxy.calls] == [["stock:price"]]
    assert "budget is not used" in try_predict(scorer.repository, past, "--url", triton.http).passes().err


def test_evaluate_scores_the_rows_as_they_were(scorer, proxy, tmp_path):
    label = np.arange(len(scorer.joined)) % 2
    scorer.joined.assign(budget=3 + label * 0.5, price=2.75, bought=label).to_parquet(tmp_path / "past.parquet")
    result = cli("evaluate", scorer.repository, tmp_path / "past.parquet", "--label", "bought", "--json").passes()
    assert json.loads(result.out)["metrics"]["auc"] == 1
    assert "taken from the input" in result.err and not proxy.calls


def test_expected_is_held_against_the_samples_own_columns(scorer, proxy, tmp_path):
    spec = scorer.spec | {"sample": "sample.parquet", "expected": "scores.npy"}
    scorer.joined.to_parquet(tmp_path / "sample.parquet")
    np.save(tmp_path / "scores.npy", np.float32(scorer.scores))
    build(tmp_path, spec)
    np.save(tmp_path / "scores.npy", np.float32(scorer.scores) + 1)
    try_build(tmp_path, spec).fails(2, "24 of the 24 rows")
    pq.write_table(scorer.rows, tmp_path / "sample.parquet")
    try_build(tmp_path, spec).fails(2, "the sample lacks budget")
    assert not proxy.calls


def test_verify_passes_while_the_store_changes(scorer, proxy):
    proxy.edit = lambda answer: first("values", float(len(proxy.calls)))(answer)
    result = cli("verify", scorer.repository, "--against", "nvtabular").passes()
    assert "the live table users is read from the store" in result.out + result.err


def test_inspect_shows_what_is_live(scorer, proxy):
    page = cli("inspect", scorer.repository).passes().out
    assert "live users" in page and "gives budget" in page and f"{URL}_USERS" in page
    assert not proxy.calls


def kinds_spec(store, *columns, **table):
    features = [f"kinds:{name}" for name in columns]
    tables = {"kinds": {"key": "account", "feast": feast(store, *features), **table}}
    return {"name": "kinds", "tables": tables, "inputs": {"account": {"dtype": "int64", "null_value": -1}}}


@pytest.fixture(scope="module")
def kinds(tmp_path_factory, shop, store):
    """A workflow that hands on a column of each type, behind the store and behind a file."""
    folder, names = tmp_path_factory.mktemp("kinds"), KINDS.column_names[1:]
    known = KINDS.drop(["account"]).take([0, 2]).to_pandas()
    # No tensor of booleans can hold a null.
    graph = ([name for name in names if name != "flag"] >> nvt.ops.AddTags(["any"])) + (
        ["flag"] >> nvt.ops.FillMissing(True)
    )
    nvt.Workflow(graph).fit(nvt.Dataset(known, cpu=True)).save(str(folder / "workflow"))
    spec = kinds_spec(store, *names) | {"workflow": {"path": "../workflow"}}
    table = {"kinds": {"key": "account", "path": str(shop.folder / "kinds.parquet")}}
    return build(folder / "live", spec), predict(build(folder / "file", spec | {"tables": table}), ASKED)


def test_every_type_equals_that_of_a_file(kinds):
    repository, wanted = kinds
    assert wanted["i64"].to_pylist()[:2] == SCALARS["i64"].to_pylist()[:2]
    assert cells(predict(repository, ASKED)) == cells(wanted)
    assert cells(predict(repository, ASKED[5:6])) == cells(wanted[5:6])
    with serving(repository) as server:
        assert cells(predict(repository, ASKED, "--url", server.http)) == cells(wanted)
    given = KINDS.take([0, 1, 2, 3, None, None, 1]).set_column(0, "account", ASKED["account"])
    assert cells(predict(repository, given)) == cells(wanted)
    try_predict(repository, given.drop(["text"])).fails(1, "but not text")


def test_the_go_servers_answers_are_understood(kinds, proxy, monkeypatch):
    """As its `http_server.go` writes them: statuses only on request, and values in Arrow's JSON."""

    def as_go(answer):
        times = answer["results"][answer["metadata"]["feature_names"].index("at")]["values"]
        times[:] = [None if one is None else str(pd.Timestamp(one, unit="s").to_pydatetime()) for one in times]
        times[:] = [None if one == "NaT" else one for one in times]
        for result in () if proxy.calls[-1].path.endswith("?status=true") else answer["results"]:
            del result["statuses"], result["event_timestamps"]

    proxy.edit = as_go
    monkeypatch.setenv(f"{URL}_KINDS", proxy.url)
    assert cells(gen_ensemble.load(kinds[0]).predict(ASKED)) == cells(kinds[1])
    assert proxy.calls


def one_feature(folder, store, column, **table):
    model = onnx_model(folder, "same", f"(double[rows] {column}) => (double[rows] same)", f"same = Identity({column})")
    return kinds_spec(store, column, **table) | {"model": model}


def test_missing_refuse_rejects_unknown_and_null_keys_but_not_null_values(store, tmp_path):
    repository = build(tmp_path, one_feature(tmp_path, store, "f64", missing="refuse"))
    try_predict(repository, ASKED).fails(1, "account must be a key of the table kinds")
    results = predict(repository, ASKED, "--rejects", tmp_path / "rejects.jsonl")
    assert results["row_index"].to_pylist() == [0, 1, 2, 3, 6]
    assert len((tmp_path / "rejects.jsonl").read_text().splitlines()) == 2
    pq.write_table(ASKED[:4], tmp_path / "known.parquet")
    cli("verify", repository, tmp_path / "known.parquet").passes()


# Users 0 to 2 were last written so long ago, and user 3 never.
AGES = [timedelta(hours=23), timedelta(hours=25), timedelta(days=30)]
FRESH = {"clicks": [5, None, None, None], "viewed": [["a"], [], [], []], "orders": [2, 2, 2, None]}
ANY_AGE = FRESH | {"clicks": [5, 5, 5, None], "viewed": [["a"], ["a"], ["a"], []]}
ACTIVITY = {"clicks": "int64", "viewed": ["string"], "orders": "int64"}


@pytest.fixture(scope="module")
def activity(tmp_path_factory, store):
    """Makes a spec that hands on the features of `today`, whose ttl is a day, and of `lifetime`, which has none."""
    for user, age in enumerate(AGES):
        store.write("today", {"user": [user], "clicks": [5], "viewed": [["a"]]}, age)
        store.write("lifetime", {"user": [user], "orders": [2]}, age)
    path, rows = tmp_path_factory.mktemp("activity"), pd.DataFrame(FRESH)[:1].astype({"clicks": int, "orders": int})
    nvt.Workflow(list(FRESH) >> nvt.ops.AddTags(["any"])).fit(nvt.Dataset(rows, cpu=True)).save(str(path))

    def spec(refuse=False, **keys):
        live = feast(store, "today:clicks", "today:viewed", "lifetime:orders") | keys
        table = {"key": "user", "feast": live} | ({"missing": "refuse"} if refuse else {})
        return {"name": "activity", "workflow": {"path": str(path)}, "tables": {"activity": table}}

    return spec


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, FRESH),
        ({"features": [], "service": "activity"}, FRESH),
        ({"max_age": "none"}, ANY_AGE),
        ({"max_age": {"orders": "2d"}}, FRESH | {"orders": [2, 2, None, None]}),
        ({"repo": None, "types": ACTIVITY | {"user": "int64"}, "max_age": 86_400}, FRESH | {"orders": [2, None, None, None]}),
    ],
)  # fmt: skip
def test_a_value_older_than_its_ttl_is_null(activity, tmp_path, keys, expected):
    """As in Feast's training data, whose join reaches back no further than a view's ttl."""
    repository = build(tmp_path, activity(**keys) | {"inputs": {"user": {"dtype": "int64"}}})
    assert predict(repository, pa.table({"user": range(4)})).to_pydict() == expected


def test_a_key_whose_values_expired_is_still_known(activity, proxy, tmp_path):
    repository = build(tmp_path, activity(refuse=True, url=proxy.url))
    users = pa.table({"user": range(3)})
    assert predict(repository, users)["clicks"].to_pylist() == FRESH["clicks"][:3]
    proxy.edit = lambda answer: [result.pop("event_timestamps", None) for result in answer["results"]]
    try_predict(repository, users).fails(1, "does not tell how old")


def test_an_age_that_cannot_be_checked_is_reported(activity, store, tmp_path):
    spec = activity(repo=None, types=ACTIVITY | {"user": "int64"}, max_age={"clicks": "1d", "orders": "none"})
    assert "Nothing tells when the values of viewed expire" in try_build(tmp_path, spec).passes().err
    spec = one_feature(tmp_path, store, "twice", key="user") | {"inputs": {}}
    spec["tables"]["kinds"]["feast"]["features"] = ["derived:twice"]
    try_build(tmp_path, spec).fails(2, "computes twice on demand from today", "max_age")
    spec["tables"]["kinds"]["feast"]["max_age"] = {"twice": "none"}
    assert predict(build(tmp_path, spec), pa.table({"user": [0]}))["same"].to_pylist() == [10]


@pytest.mark.parametrize(("reference", "entity", "kind"), [("kinds:f64", "account", "int64"), ("stock:price", "item", "string")])  # fmt: skip
def test_the_registry_tells_the_keys_type(store, tmp_path, reference, entity, kind):
    spec = one_feature(tmp_path, store, reference.partition(":")[2], key="id") | {"inputs": {}}
    spec["tables"]["kinds"]["feast"] |= {"features": [reference], "entity": entity}
    (sent,) = read_config(build(tmp_path, spec) / "kinds_ens").input
    assert (sent.name, sent.data_type) == ("id", getattr(model_config_pb2, f"TYPE_{kind.upper()}"))


@pytest.mark.parametrize("asked", [{"features": ["stock:price", "stock:brand", "pairs:price"]}, {"service": "offers"}])
def test_several_keys_by_prefix_rename_and_full_names(shop, store, tmp_path, asked):
    items = shop.items["item"][:3].tolist()
    pairs = pd.DataFrame({"user": [0, 0, 1], "item": [items[0], items[1], items[0]], "price": [1.5, 2.5, 3.5]})
    store.write("pairs", pairs)
    listed = "list__price" if "service" in asked else "stock__price"
    offers = {"key": ["user", "item"], "by": ["user", "last"], "prefix": "last_", "rename": {"pairs__price": "offer"}}
    tables = {"offers": offers | {"feast": feast(store, **asked)}}
    tables["users"] = {"key": "user", "feast": feast(store, "users:budget")}
    kept = ["last_offer", f"last_{listed}", "last_brand", "budget", "users__budget"]
    spec = {"name": "m", "tables": tables, "model": save_identity(tmp_path), "keep": kept}
    rows = pd.DataFrame({"user": [0, 1, 1, 0, 0], "item": [items[1], items[0], items[1], "new", None]})
    sent = pa.table({"user": rows["user"], "last": rows["item"], "x": np.zeros(len(rows), np.float32)})
    served = predict(build(tmp_path, spec), sent).to_pandas()
    stock = rows.merge(shop.items, "left", "item")
    budgets = rows.merge(shop.users, "left", "user")["budget"]
    expected = [rows.merge(pairs, "left")["price"], stock["price"], stock["brand"], budgets, budgets]
    for name, column in zip(kept, expected, strict=True):
        np.testing.assert_array_equal(served[name].astype(float), column.astype(float))

    try_build(tmp_path, spec | {"inputs": {"last": {"list": True}}}).fails(2, "offers.by", "Only a packaged table")
    del tables["offers"]["rename"]
    try_build(tmp_path, spec | {"keep": ["last_price"]}).fails(2, "several of this table's", "last_pairs__price")


def test_types_stand_in_for_the_registry_and_are_held_to(store, tmp_path):
    spec = one_feature(tmp_path, store, "i64", key="id") | {"inputs": {"id": {"dtype": "int64"}}}
    own = spec["tables"]["kinds"]["feast"]
    own |= {"repo": None, "entity": "account", "types": {"i64": "int32"}}
    repository = build(tmp_path, spec)
    assert predict(repository, pa.table({"id": [-5]}))["same"].to_pylist() == [0]
    try_predict(repository, pa.table({"id": ACCOUNTS})).fails(1, "i64 must be int32", str(2**63 - 1))
    own["features"] = ["other:i64"]
    try_predict(build(tmp_path, spec), pa.table({"id": [-5]})).fails(1, "the live table kinds", "HTTP", "other")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"features": ["kinds:f65"]}, "the registry has no feature kinds:f65"),
        ({"features": ["blobs:blob"]}, "has no tensor"),
        ({"features": ["kinds:f64", "kinds:f64"]}, "two columns"),
        ({"features": [], "service": "profil"}, "profile"),
        ({"service": "profile"}, "either `features` or a `service`"),
        ({"types": {"f65": "float32"}}, "no such feature"),
        ({"max_age": "a week"}, "is no age"),
        ({"max_age": {"f65": "1d"}}, "no such column"),
        ({"url": "http://me:secret@localhost"}, "expected http://HOST:PORT"),
    ],
)
def test_a_wrong_spec_is_refused(store, tmp_path, change, phrase):
    spec = one_feature(tmp_path, store, "f64")
    spec["tables"]["kinds"]["feast"] |= change
    try_build(tmp_path, spec).fails(2, phrase)


def test_tables_that_the_environment_cannot_tell_apart_are_refused(store, tmp_path):
    spec = one_feature(tmp_path, store, "f64")
    spec["tables"]["Kinds"] = one_feature(tmp_path, store, "f32")["tables"]["kinds"]
    try_build(tmp_path, spec).fails(2, "URL_KINDS", "Kinds")


@pytest.mark.parametrize("live", ["users", "stock", "brands", "users stock brands"])
@pytest.mark.ci_cases(-1)
def test_retrieval_equals_that_from_files(shop, store, live):
    """Each source proposes all that it has, as a `where` on a live item's column needs."""
    sources = {"near": {"model": tower(shop.folder), "embeddings": "embedded.parquet", "k": 60}}
    sources["again"] = {"column": "liked"}
    where = "price <= budget and shelf != 'a' and rating > 1"
    spec = shop.spec(sources, {"score": "appeal + rating", "max_per": {"brand": 1}}, exclude=["owned"], where=where)
    spec |= {"model": ranker(shop.folder), "keep": ["price", "budget"], "inputs": {"user": {"dtype": "int64"}}}
    spec["tables"]["items"]["columns"] = ["shelf"]
    spec["tables"]["stock"] = {"key": "item", "path": "stock.parquet"}
    spec["tables"] = {name: spec["tables"][name] for name in ("items", "users", "stock", "brands")}
    rows = pa.table(shop.sent)
    wanted = predict(build(shop.folder, spec), rows)
    assert 0 in wanted["count"].to_pylist() and 4 in wanted["count"].to_pylist()
    asked = {
        "users": feast(store, service="profile"),
        "stock": feast(store, "stock:price", "stock:brand", repo=None, types={"price": "float32", "brand": "int64"}),
        "brands": feast(store, "brands:rating"),
    }
    for name in live.split():
        spec["tables"][name] |= {"path": None, "feast": asked[name]}
    repository = build(shop.folder, spec)
    assert cells(predict(repository, rows)) == cells(wanted)
    # One user has no candidates, so there are no keys to read.
    for row in wanted["count"].to_pylist().index(0), 3:
        assert cells(predict(repository, rows[row : row + 1])) == cells(wanted[row : row + 1])
    if live == "users":
        given = rows.to_pandas().merge(shop.users, "left")
        assert cells(predict(repository, pa.table(given))) == cells(wanted)
    if " " in live:
        cli("verify", repository).passes()
        with serving(repository) as server:
            assert cells(predict(repository, rows, "--url", server.http)) == cells(wanted)
            assert cells(predict(repository, rows[3:4], "--url", server.http)) == cells(wanted[3:4])


def test_a_live_where_that_k_could_starve_is_refused_with_remedies_that_work(shop, store):
    def answers(spec):
        return predict(build(shop.folder, spec), pa.table(shop.sent))["item_ids"].to_pylist()

    spec = shop.spec(where="price > 4")
    packaged = answers(spec)
    spec["tables"] = {
        "items": spec["tables"]["items"] | {"columns": ["shelf"]},
        "stock": {"key": "item", "feast": feast(store, "stock:price", repo=None, types={"price": "float32"})},
    }
    score = "where(price > 4, near_similarity, np.nan)"
    try_build(shop.folder, spec).fails(2, "retrieve.where", "after the `k` of near", "set `k: 56` for near", score)
    offered = {"offered": {"column": "offers", "k": 3}}
    try_build(
        shop.folder, spec, "--set", f"retrieve.sources={json.dumps(offered)}", "--set", "top_k.score=price"
    ).fails(2, "remove the `k` of offered")
    spec["retrieve"]["sources"]["near"]["k"] = 56
    assert answers(spec) == packaged
    spec["retrieve"]["where"], spec["top_k"]["score"] = None, score
    assert answers(spec) == packaged


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "store.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "-"]
    name = ["-subj", "/CN=store", "-addext", "subjectAltName=IP:127.0.0.1"]
    path.write_bytes(subprocess.run(["openssl", "req", "-x509", *key, *name], check=True, capture_output=True).stdout)
    return path


def test_the_address_token_and_ca_file_come_from_the_environment(store, scorer, certificate, tmp_path, monkeypatch):
    def score():
        return gen_ensemble.load(repository).predict(scorer.rows)["left"].to_pylist()

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    with Proxy(store.url, tls) as proxy:
        for name, value in ((URL, proxy.url), (TOKEN, "s3cret"), (f"{TOKEN}_STOCK", "0ther"), (CA_FILE, certificate)):
            monkeypatch.setenv(name, str(value))
        repository = build(tmp_path, scorer.spec)
        for secret in ("s3cret", "0ther", proxy.url, str(certificate)):
            assert not any(secret.encode() in data for data in contents(repository.parent).values())
        assert score() == scorer.scores
        tokens = {call.body["features"][0]: call.token for call in proxy.calls}
        assert tokens == {"users:budget": "Bearer s3cret", "stock:price": "Bearer 0ther"}
        monkeypatch.setenv(CA_FILE, certificate.read_text())
        assert score() == scorer.scores
        for value, cause in (("", "CERTIFICATE_VERIFY_FAILED"), (str(tmp_path / "absent"), "CA file")):
            monkeypatch.setenv(CA_FILE, value)
            with pytest.raises(Error, match=cause):
                score()


def test_compose_passes_the_settings_on(scorer, certificate, tool):
    command = [tool("docker-compose"), "--project-directory", scorer.repository.parent, "config", "--format", "json"]
    given = {f"{URL}_USERS": "https://localhost:1", TOKEN: "s3cret", CA_FILE: str(certificate)}
    service = json.loads(subprocess.check_output(command, env=os.environ | given))["services"]["triton"]
    passed = {name: value for name, value in service["environment"].items() if value and "FEAST" in name}
    assert passed | {CA_FILE: {one["target"]: one["source"] for one in service["volumes"]}[passed[CA_FILE]]} == given


def test_deploy_passes_the_settings_on(scorer, certificate, cloud, monkeypatch):
    for name, value in ((f"{URL}_USERS", "https://store.invalid"), (TOKEN, "s3$(cret)"), (CA_FILE, certificate)):
        monkeypatch.setenv(name, str(value))
    shown = cloud.deploy("--dry-run").passes()
    assert "store.invalid" in shown.out and "cret" not in shown.out + shown.err
    cloud.deploy().passes()
    passed = {one["name"]: one["value"] for one in cloud.models["scorer-ens"][0]["containerSpec"]["env"]}
    public = "-----BEGIN CERTIFICATE" + certificate.read_text().partition("-----BEGIN CERTIFICATE")[2]
    assert passed == {f"{URL}_USERS": "https://store.invalid", TOKEN: "s3$$(cret)", CA_FILE: public}
    monkeypatch.setenv(URL, "http://localhost:6566")
    cloud.deploy().fails(2, URL, "loopback")


@pytest.fixture
def repository(scorer):
    """What `cloud` deploys."""
    return scorer.repository


def test_triton_loads_without_the_store_and_survives_two_tables_that_fail_at_once(scorer, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv(URL, f"http://127.0.0.1:{closed.getsockname()[1]}")
        with serving(scorer.repository) as server, ThreadPoolExecutor(3) as pool:
            assert all("cannot be reached" in one for one in pool.map(send, [server] * 600, [scorer.rows] * 600))


def test_the_steps_that_start_together_end_in_one_for_all_live_tables(shop, store, tmp_path):
    """Triton can hang if any but the last fails at once. Here a model starts too, and both tables have one key."""
    signature = "(int64[rows, 1] user) => (float[rows, 1] base)"
    tables = {
        "wallets": {"key": "user", "feast": feast(store, "users:budget")},
        "kinds": {"key": "user", "feast": feast(store, "kinds:f32", entity="account", instances=2)},
    }
    spec = {"name": "beside", "tables": tables, "inputs": {"user": {"dtype": "int64"}}}
    spec["model"] = onnx_model(tmp_path, "model", signature, "base = Cast<to=1>(user)")
    spec["top_k"] = {"k": 3, "over": "rows", "item": "user", "score": "base + budget.fillna(0) + f32.fillna(50)"}
    repository = build(tmp_path, spec | {"serving": {"fuse": False}})
    steps = [one.model_name for one in read_config(repository / "beside_ens").ensemble_scheduling.step]
    assert steps[1:-1] == ["beside", "beside_live_wallets_and_others"]
    assert read_config(repository / steps[2]).instance_group[0].count == 2
    budgets = shop.users.set_index("user")["budget"].fillna(0)
    # Of these, only -5 is an account, whose value is 0, and it has no wallet.
    wanted = sorted([-5, 1 + budgets[1] + 50, 2 + budgets[2] + 50], reverse=True)
    with serving(repository) as server:
        for flags in (), ("--url", server.http):
            scores = predict(repository, pa.table({"user": [-5, 1, 2]}), *flags)["scores"].to_pylist()
            assert np.ravel(scores) == pytest.approx(wanted)


@pytest.mark.thorough
def test_killing_and_restarting_the_store_under_load_gives_only_right_answers_and_clear_errors(
    store, scorer, monkeypatch
):
    def load(row):
        while not done.is_set():
            answer = send(server, scorer.rows[row : row + 3])
            if isinstance(answer, str):
                assert "the live table " in answer and "cannot be read: Feast " in answer
                time.sleep(0.05)
            else:
                assert answer == scorer.scores[row : row + 3]
            outcomes.append(not isinstance(answer, str))

    def until(answered):
        deadline = time.monotonic() + 30
        outcomes.clear()
        while outcomes[-8:] != [answered] * 8:
            assert time.monotonic() < deadline and not any(one.done() and one.result() is None for one in clients)
            time.sleep(0.02)

    monkeypatch.setenv(URL, store.url)
    done, outcomes = threading.Event(), []
    store.kill("redis")
    with serving(scorer.repository) as server, ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(load, row) for row in (0, 4, 9)]
        try:
            until(answered=False)
            store.start("redis")
            for name in ("feast", "redis"):
                until(answered=True)
                store.kill(name)
                until(answered=False)
                store.start(name)
            until(answered=True)
        finally:
            done.set()
    for client in clients:
        client.result()


@pytest.mark.thorough
def test_the_example_starts_its_store_with_one_command(tmp_path, monkeypatch):
    example, port, log = ROOT / "examples/shop", free_port(), tmp_path / "log"
    environment = feast_environment(tmp_path) | {"FEAST_PORT": str(port), "REDIS_PORT": str(free_port())}
    monkeypatch.setenv(URL, url := f"http://127.0.0.1:{port}")
    with log.open("wb") as output:
        store = subprocess.Popen(
            [example / "live/start"], env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        cli("build", example / "live.yaml", "--out", tmp_path / "out").passes()
        asked = {"features": ["stock:stock"], "entities": {"item_id": ["SKU-0000"]}}
        wait_until(lambda: ask(f"{url}/get-online-features", asked)[0] == 200, store, log)
        rows = pq.read_table(example / "rows.parquet")[:20]
        found = predict(tmp_path / "out/model_repository", rows)["item_ids"].to_pylist()
        store.terminate()
        store.wait(30)
    finally:
        kill(store)
    sold_out = set(pd.read_parquet(example / "items.parquet").query("stock == 0")["item_id"])
    assert not sold_out & {item for items in found for item in items}
    assert [len(items) for items in found] == [10] * 20
    # Every item is a candidate here, so the ranker may find better ones than among the 50 of spec.yaml.
    assert all(set(ours) & set(theirs) for ours, theirs in zip(found, rows["expected"].to_pylist(), strict=True))
