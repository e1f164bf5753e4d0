"""The gateway's routes, with pipelines in its own process."""

import hashlib
import json
import resource
import shutil
import socket
import subprocess
import sys

import pandas as pd
import pytest

from tests.support import CASES, build, cli, predict
from tests.support.gateway import AS_IN_THE_IMAGE, LARGE, films, gateway
from tests.support.releasing import wait_until

pytestmark = pytest.mark.slow
EVERY_TYPE = {
    "flag": {"dtype": "bool"},
    "small": {"dtype": "int8"},
    "huge": {"dtype": "uint64"},
    "ratio": {"dtype": "float32"},
    "text": {"dtype": "string", "default": "none"},
    "time": {"dtype": "timestamp"},
    "tags": {"separator": "|", "default": "a|b"},
}
ROW = {"flag": True, "small": -3, "huge": 2**63 + 1, "ratio": 0.5, "time": "2024-03-15T10:30:00.000000007+01:00"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gateway")


@pytest.fixture(scope="module")
def api(folder):
    echo = {"name": "echo", "inputs": EVERY_TYPE, "encoders": {"twice": "ratio * 2"}, "keep": list(EVERY_TYPE)}
    repositories = [
        films(folder / "films"),
        films(folder / "large", "large", ids=[1, LARGE, 3, 4]),
        films(folder / "bold", "bold", boost=10),
        build(folder / "echo", echo),
    ]
    options = ["--split", "test=films:3,bold:1", "--by", "user", "--log", folder / "log", "--max-body", 200_000]
    with gateway(*repositories, *options) as client:
        yield client


def metrics(api):
    lines = (line.rpartition(" ") for line in api.get("/metrics").text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, _, value in lines}


def test_an_object_gets_one_result_with_no_padding_or_markers(api):
    answer = api.post("/v1/films", json={"user": 1, "hidden": ["4"]})
    assert answer.json() == {
        "items": [
            {"id": 1, "score": 4.0, "price": 9.5, "released": "1979-05-25T00:00:00Z", "genres": ["a", "b"]},
            {"id": 2, "score": 3.0, "price": None, "released": "1985-02-20T10:30:00.000000001Z", "genres": []},
            {"id": 3, "score": 2.0, "price": 1.0, "released": None, "genres": ["<b>"]},
        ]
    }
    assert (answer.headers["x-pipeline"], answer.headers["x-release"]) == ("films", "1")


def test_an_array_gets_an_array_and_pages_and_metrics_count_the_poor_results(api):
    before = metrics(api)
    answer = api.post("/v1/films?offset=1&limit=1", json=[{"user": 1}, {"user": "2"}, {"user": 9}, {"user": None}])
    found = [[(item["id"], item["score"]) for item in result["items"]] for result in answer.json()]
    assert found == [[(2, 3.0)], [], [(3, None)], [(3, None)]]
    api.post("/v1/films", json={})
    grown = {name: value - before.get(name, 0) for name, value in metrics(api).items()}
    counts = {"results": 4, "empty_results": 1, "fallback_results": 2, "unknown_key_results": 2}
    assert {name: grown[f'gen_ensemble_{name}_total{{pipeline="films",release="1"}}'] for name in counts} == counts
    assert grown['gen_ensemble_requests_total{pipeline="films",release="1",status="422"}'] == 1
    assert grown['gen_ensemble_request_seconds_bucket{le="+Inf",pipeline="films",release="1"}'] == 2
    assert 0 < grown['gen_ensemble_request_seconds_sum{pipeline="films",release="1"}'] < 60
    assert api.post("/v1/films", json=[]).json() == []


def test_all_ids_are_text_if_any_is_large(api):
    answer = api.post("/v1/large", json={"user": 1, "hidden": [3]}).json()
    assert [item["id"] for item in answer["items"]] == ["1", str(LARGE), "4"]
    answer = api.post("/v1/large", json={"user": 1, "hidden": [str(LARGE)]}).json()
    assert [item["id"] for item in answer["items"]] == ["1", "3", "4"]


def test_values_come_back_as_they_were_sent(api):
    expected = ROW | {"twice": 1.0, "text": "none", "tags": ["a", "b"], "time": "2024-03-15T09:30:00.000000007Z"}
    assert api.post("/v1/echo", json=ROW).json() == expected
    assert api.post("/v1/echo", json=ROW | {"ratio": True}).json()["twice"] == 2
    changed = {"ratio": None, "time": None, "text": "é\n", "tags": ["a|b"]}
    assert api.post("/v1/echo", json=[ROW | changed, ROW]).json() == [expected | changed | {"twice": None}, expected]


@pytest.mark.parametrize(
    ("route", "body", "location", "phrase"),
    [
        ("films", '{"user": 1, "hiden": [2]}', ["body", "hiden"], "Did you mean 'hidden'"),
        ("films", '{"user": 1, "taste": [2]}', ["body", "taste"], "The table users supplies"),
        ("films", '[{"user": 1}, {}]', ["body", 1, "user"], "required"),
        ("films", '{"user": true}', ["body", "user"], "integer"),
        ("films", '{"user": 1.5}', ["body", "user"], "integer"),
        ("films", '{"user": 9007199254740993.0}', ["body", "user"], "integer"),
        ("films", '{"user": [1]}', ["body", "user"], "integer"),
        ("films", '{"user": 1, "hidden": 2}', ["body", "hidden"], "array"),
        ("films", '{"user": 1', ["body"], "Invalid JSON"),
        ("films", json.dumps([{"user": 1}] * 10_001), ["body"], "at most 10000"),
        ("films?limt=1", '{"user": 1}', ["query", "limt"], "`limit`"),
        ("films?limit=-1", '{"user": 1}', ["query", "limit"], "from 0"),
        ("echo?limit=1", json.dumps(ROW), ["query"], "no top_k"),
        ("echo", json.dumps(ROW | {"small": 128}), ["body", "small"], "127"),
        ("echo", json.dumps(ROW | {"ratio": 1e39}), ["body", "ratio"], "less than"),
        ("echo", json.dumps(ROW | {"time": "9999-12-31"}), ["body", "time"], "2262"),
        ("echo", json.dumps(ROW | {"time": "1710495000"}), ["body", "time"], "ISO 8601"),
        ("echo", json.dumps(ROW | {"text": "a\0"}), ["body"], "text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_a_422_that_names_the_field(api, route, body, location, phrase):
    answer = api.post(f"/v1/{route}", content=body)
    (detail,) = answer.json()["detail"]
    assert (answer.status_code, detail["loc"]) == (422, location)
    assert phrase in detail["msg"]


def test_other_failures_have_the_same_shape(api):
    chunks = iter([b" " * 150_000] * 2)
    answers = [api.post("/v1/flims", json={}), api.get("/v1/films"), api.post("/v1/films", content=chunks)]
    assert [answer.status_code for answer in answers] == [404, 405, 413]
    assert "Did you mean 'films'" in answers[0].json()["detail"][0]["msg"]
    assert not any("flims" in name for name in metrics(api))
    assert api.get("/healthz").status_code == 200


def test_a_split_follows_the_documented_hash_and_the_log_can_be_replayed(api, folder):
    users = [1, *range(100, 299)]
    answer = api.post("/v1/test", json=[{"user": user} for user in users])
    points = [int.from_bytes(hashlib.sha256(f"test:{user}".encode()).digest()[:8], "big") / 2**64 for user in users]
    expected = ["films" if point < 0.75 else "bold" for point in points]
    assert [result["pipeline"] for result in answer.json()] == expected
    assert answer.json()[0]["items"][0]["score"] == {"films": 4, "bold": 40}[expected[0]]
    assert api.post("/v1/test", json={"user": "0100"}).json()["pipeline"] == expected[1]

    def logged():
        return [json.loads(line) for file in (folder / "log/test").glob("*") for line in file.read_text().splitlines()]

    wait_until(lambda: len(logged()) == len(users) + 1)
    lines = pd.DataFrame(logged()[:-1]).sort_values("user")
    assert set(lines["served_request_id"]) == {answer.headers["x-request-id"]}
    assert lines["served_pipeline"].tolist() == expected
    repository = folder / "films/out/model_repository"
    assert predict(repository, folder / "log/test")["item_ids"].to_pylist() == [line["served_ids"] for line in logged()]
    assert "201 rows" in cli("compare", repository, repository, folder / "log/test").passes().out
    report = cli("evaluate", repository, folder / "log/test", "--label", "served_ids", "--json").passes().out
    assert json.loads(report)["metrics"]["recall@3"] == 1


def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_schema(api, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{api.base_url}/openapi.json", "--checks", checks]
    options = ["--max-examples", "15", "--seed", "1", "--phases", "fuzzing", "--no-color", "--no-shrink"]
    run = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Tested: 5" in run.stdout


def test_a_key_a_full_disk_a_slow_body_and_a_rebuild(tmp_path):
    repository = films(tmp_path)

    def limit_file_sizes():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    options = {"key": "s3cret", "preexec_fn": limit_file_sizes, "stderr": subprocess.DEVNULL}
    with gateway(repository, "--log", tmp_path / "log", "--timeout", 2, **options) as api:
        assert [api.get(route).status_code for route in ("/metrics", "/openapi.json", "/healthz")] == [401, 401, 200]
        assert api.post("/v1/films", json={"user": 1}, headers={"Authorization": "Bearer s3cre"}).status_code == 401
        api.headers["Authorization"] = "Bearer s3cret"
        stalled = socket.create_connection((api.base_url.host, api.base_url.port))
        stalled.sendall(
            b"POST /v1/films HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer s3cret\r\nContent-Length: 9\r\n\r\n"
        )

        assert {api.post("/v1/films", json={"user": 1}).status_code for _ in range(30)} == {200}
        wait_until(lambda: metrics(api)["gen_ensemble_lost_log_lines_total"] > 0)
        films(tmp_path, boost=10)
        wait_until(lambda: api.post("/v1/films", json={"user": 1}).json()["items"][0]["score"] == 40)
        with stalled:
            assert stalled.recv(100).startswith(b"HTTP/1.1 408")
    assert len(predict(repository, tmp_path / "log/films")) > 5


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ([], "nothing to serve"),
        (["--url", "http://127.0.0.1:1", "--split", "a=b:1"], "go together"),
        (["--url", "http://127.0.0.1:1", "--split", "a=b:0.9", "--by", "c"], "whole numbers"),
        (["--url", "ftp://127.0.0.1"], "not a server's address"),
        ([CASES / "nowhere"], "no such folder"),
    ],
)
def test_wrong_options_are_refused(arguments, phrase):
    result = cli("gateway", *arguments, "--port", 0)
    assert result.status and phrase in result.err


def test_the_image_says_that_it_cannot_run_a_repository():
    run = subprocess.run([*AS_IN_THE_IMAGE, "gateway", ".", "--port", "0"], capture_output=True, text=True)
    assert run.returncode == 2 and "Give only --url" in run.stderr


def test_pipelines_that_differ_never_stand_in_for_each_other(tmp_path):
    def echo(name, **inputs):
        return build(tmp_path / name, {"name": name, "inputs": inputs, "encoders": {"y": "n * 2"}, "keep": [*inputs]})

    floats = echo("floats", n={"dtype": "float64"}, time={"dtype": "string", "default": "noon"})
    integers = echo("integers", n={"dtype": "int64"})
    shutil.unpack_archive(CASES / "format-1/repositories.tar.xz", tmp_path / "older")
    older = [tmp_path / "older" / name for name in ("criteo-onnx", "t4rec")]
    splits = ["--split", "both=floats:1,integers:1", "--by", "visitor"]
    with gateway(floats, integers, *older, *splits, "--log", tmp_path / "log") as api:
        rows = [{"visitor": visitor, "n": 1} for visitor in (None, *range(20))]
        assert {result["pipeline"] for result in api.post("/v1/both", json=rows).json()} == {"floats", "integers"}
        for padding in ("", " " * 100_000):
            answer = api.post("/v1/both", content=json.dumps([row | {"n": 1.5} for row in rows]) + padding)
            assert (answer.status_code, answer.json()["detail"][0]["loc"]) == (422, ["body", 0, "n"])

        # Builds of the first format have no id.
        routes = set(api.get("/openapi.json").json()["paths"]) - {"/v1/both", "/v1/floats", "/v1/integers"}
        missing = {tuple(api.post(route, json={}).json()["detail"][0]["loc"]) for route in routes}
        assert len(missing) == len(older)

        # Only the contract differs in this build.
        echo("floats", n={"dtype": "float64"}, time={"dtype": "string", "default": "dusk"})
        wait_until(lambda: api.post("/v1/floats", json={"n": 1}).json()["time"] == "dusk")
    line = json.loads(next((tmp_path / "log/floats").iterdir()).read_text().splitlines()[-1])
    assert line["served_time__out"] == "dusk" and line["served_time"].endswith("Z")
