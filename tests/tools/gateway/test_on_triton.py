"""The gateway in front of a real Triton."""

import concurrent.futures
import itertools
import os
import signal
import threading
import time

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

import gen_ensemble
from gen_ensemble.runtime.server import Server
from tests.support import ROOT, cli, free_port
from tests.support.gateway import films, gateway
from tests.support.releasing import THOROUGH, serve, wait_until

pytestmark = [pytest.mark.server, pytest.mark.slow]
PATIENT = ["--timeout", 60]
# The other two take longer to build and load than the rest of this file.
EXAMPLES = {"criteo": ROOT, "next-item": ROOT / "examples/next-item"}
EXAMPLES |= {name: ROOT / "examples" / name for name in ("ranking", "shop") if THOROUGH}


def assert_answers_as_predict(api, pipeline, rows, padding):
    table = rows.select([field.name for field in pipeline.manifest.contract.inputs])
    body = table.to_pandas(integer_object_nulls=True).to_json(orient="records", date_format="iso", double_precision=15)
    answer = api.post(f"/v1/{pipeline.manifest.entry.removesuffix('_ens')}", content=body + padding)
    assert answer.status_code == 200, answer.text
    expected = pipeline.predict(table).to_pylist()
    assert len(answer.json()) == len(expected) > 0
    for result, wanted in zip(answer.json(), expected, strict=True):
        items = result.pop("items")
        assert len(items) == wanted.pop("count")
        np.testing.assert_allclose([item.pop("score") for item in items], wanted.pop("scores"), atol=1e-5)
        of_items = {"id" if name == "item_ids" else name: wanted[name] for name in wanted.keys() - result.keys()}
        assert items == [dict(zip(of_items, cells, strict=True)) for cells in zip(*of_items.values(), strict=True)]
        assert result.items() <= wanted.items()


def test_every_example_answers_as_predict_does_and_publishes_lose_no_request(tmp_path):
    published = tmp_path / "published"
    pipelines = {}
    for name, folder in EXAMPLES.items():
        cli("build", folder / "spec.yaml", "--out", tmp_path / name).passes()
        cli("publish", tmp_path / name, published).passes()
        pipelines[name] = gen_ensemble.load(tmp_path / name)
    nights = [films(tmp_path / f"night{boost}", boost=boost) for boost in (1, 2)]
    cli("publish", nights[0], published).passes()

    with (
        serve(published, tmp_path / "log") as url,
        gateway("--url", url, *PATIENT) as remote,
        gateway(published, *PATIENT) as local,
    ):
        wait_until(lambda: len(remote.get("/openapi.json").json().get("paths", ())) == len(EXAMPLES) + 1)
        for name, pipeline in pipelines.items():
            rows = pq.read_table(ROOT / "examples" / name / "rows.parquet")
            # A small body is converted directly, and a large one goes through the request splitter.
            for api, padding in itertools.product((remote, local), ("", " " * 100_000)):
                assert_answers_as_predict(api, pipeline, rows[:40], padding)

        stop = threading.Event()

        def ask(api):
            answer = api.post("/v1/films", json={"user": 1})
            assert answer.status_code == 200, answer.text
            return int(answer.headers["x-release"]), answer.json()["items"][0]["score"]

        def keep_asking(api):
            seen = set()
            while not stop.wait(0.02):
                seen.add(ask(api))
            return seen

        # The third release takes another key, which may be left out.
        inputs = {"hidden": {"dtype": "int64", "list": True, "default": []}, "page": {"dtype": "int64", "default": 1}}
        wider = films(tmp_path / "wider", boost=3, inputs=inputs, keep=["price", "released", "genres", "page"])
        with concurrent.futures.ThreadPoolExecutor(10) as pool:
            clients = [pool.submit(keep_asking, api) for api in [remote] * 8 + [local] * 2]
            try:
                for number, repository in enumerate([nights[1], wider], 2):
                    cli("publish", repository, published, "--force").passes()
                    wait_until(lambda number=number: ask(remote)[0] == ask(local)[0] == number)
            finally:
                stop.set()
        assert {(1, 4), (2, 8)} <= set().union(*(client.result() for client in clients)) <= {(1, 4), (2, 8), (3, 12)}
        assert remote.post("/v1/films", json={"user": 1, "page": 5}).json()["page"] == 5


def test_a_stuck_or_dead_server_gives_clear_errors_and_the_gateway_recovers(tmp_path):
    port = free_port(2)
    first = films(tmp_path / "first")
    other = films(tmp_path / "other", keep=["views"])
    split = ["--split", "test=films:1,unpublished:1", "--by", "user"]
    with gateway("--url", f"http://127.0.0.1:{port}", "--timeout", 2, "--max-requests", 3, *split) as api:

        def ask(_=None):
            return api.post("/v1/films", json={"user": 1})

        assert (ask().status_code, api.get("/healthz").status_code) == (503, 503)
        before = set(psutil.Process().children(recursive=True))
        with Server(first, port):
            assert (ask().json()["items"][0]["price"], api.get("/healthz").status_code) == (9.5, 200)
            answers = [api.post("/v1/test", json={"user": user, "its_own_key": 1}) for user in range(8)]
            assert {answer.status_code for answer in answers} == {200, 503}
            assert all("unpublished" in answer.text for answer in answers if answer.is_error)
            assert {api.post("/v1/test", json={"user": user, "hiden": [1]}).status_code for user in range(8)} == {422}
            triton = set(psutil.Process().children(recursive=True)) - before
            try:
                for process in triton:
                    os.kill(process.pid, signal.SIGSTOP)
                with concurrent.futures.ThreadPoolExecutor(5) as pool:
                    assert sorted(answer.status_code for answer in pool.map(ask, range(5))) == [503, 503, 504, 504, 504]
            finally:
                for process in triton:
                    process.kill()
            wait_until(lambda: "does not answer" in ask().text)
            assert ask().status_code == 503
            assert 'requests_total{pipeline="",release="",status="503"} 3.0' in api.get("/metrics").text
        time.sleep(0.5)
        # Another build has the same release number.
        with Server(other, port):
            assert ask().json()["items"][0] == {"id": 1, "score": 4.0, "views": 1}
