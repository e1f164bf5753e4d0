"""Telling one build from another: on disk, and on a server."""

import json
import os
import shutil
import signal
import urllib.request

import numpy as np
import pytest

from gen_ensemble.errors import Error
from gen_ensemble.runtime.server import Server
from tests.support import CASES, ROOT, build, cli, criteo_spec, predict, try_predict
from tests.support.fakes.vertex import FakeEndpoint

EXAMPLE = ROOT / "examples/criteo"
ROWS, SCORES = EXAMPLE / "rows.parquet", np.load(EXAMPLE / "expected_scores.npy")


class Redirecting(FakeEndpoint):
    """Follows the header by which Triton's Vertex AI frontend leads to its other routes."""

    def _forward(self, method, path, headers, body):
        if "X-Vertex-Ai-Triton-Redirect" not in headers:
            return super()._forward(method, path, headers, body)
        with urllib.request.urlopen(self.route.partition("v2/")[0] + headers["X-Vertex-Ai-Triton-Redirect"]) as answer:
            return answer.status, answer.read()


class Stripping(FakeEndpoint):
    """Passes on the body of a prediction, and none of its headers."""

    def _forward(self, *request):
        return super()._forward(*request)[:2]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return build(tmp_path_factory.mktemp("served"), criteo_spec(EXAMPLE))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return build(tmp_path_factory.mktemp("other"), criteo_spec(EXAMPLE), "--set", "model.dense=['I{13..1}']")


@pytest.fixture(scope="module")
def server(served):
    with Server(served) as running:
        yield running


@pytest.mark.server
@pytest.mark.parametrize("protocol", ["http", "route", "grpc", "vertex"])
def test_a_server_with_another_build_is_refused(served, other, server, protocol):
    route = f"http://{server.http}/v2/models/deepfm_ens/infer"
    with Redirecting(route) as endpoint:
        vertex = f"{endpoint.url}/v1/{endpoint.NAME}"
        url = {"http": server.http, "route": route, "grpc": f"grpc://{server.grpc}", "vertex": vertex}[protocol]
        np.testing.assert_allclose(predict(served, ROWS, "--url", url)["OUTPUT0"], SCORES, atol=1e-5)
        try_predict(other, ROWS, "--url", url).fails(1, "another build", "verify --url")
        cli("evaluate", other, ROWS, "--url", url).fails(1, "another build")
    assert not (other.parent.parent / "results.parquet").exists()


@pytest.mark.server
def test_a_build_without_a_name_is_not_the_named_one(server, tmp_path):
    shutil.unpack_archive(CASES / "format-1/repositories.tar.xz", tmp_path / "old")
    try_predict(tmp_path / "old/criteo-onnx", ROWS, "--url", server.http).fails(1, "another build", "unnamed")


@pytest.mark.server
def test_an_endpoint_that_drops_headers_and_hides_its_build_still_answers(served, server):
    with Stripping(f"http://{server.http}/v2/models/deepfm_ens/infer") as endpoint:
        url = f"{endpoint.url}/v1/{endpoint.NAME}"
        assert "does not say which build" in try_predict(served, ROWS, "--url", url).passes().err
        np.testing.assert_allclose(predict(served, ROWS, "--url", url)["OUTPUT0"], SCORES, atol=1e-5)


def test_the_name_is_in_the_config_and_survives_a_move(tmp_path):
    repository = build(tmp_path, criteo_spec(runtime="native"))
    name = json.loads((repository / "manifest.json").read_text())["build"]
    cli("relocate", repository, "--root", "/1").passes()
    for one in (repository, build(tmp_path / "there", criteo_spec(runtime="native"), "--root", "/1")):
        assert json.loads((one / "manifest.json").read_text())["build"] == name
        assert f'"{name}"' in (one / "deepfm_ens/config.pbtxt").read_text()


def test_check_finds_damaged_edited_and_added_files(served, tmp_path):
    repository = shutil.copytree(served, tmp_path / "copy")
    (repository / "deepfm/.DS_Store").touch()
    cli("check", repository).passes()
    tables = repository / "deepfm/1/model/tables.bin"
    with tables.open("r+b") as file:
        file.write(bytes(tables.stat().st_size // 10))
    shutil.copytree(served / "deepfm_ens/1", repository / "deepfm_ens/2")
    manifest = repository / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"max_rows": ', '"max_rows": 1'))
    findings = json.loads(cli("check", repository, "--json").fails(1).out)["findings"]
    assert [one["where"] for one in findings] == [str(manifest), str(tables), f"{repository}/deepfm_ens/2/README.txt"]


@pytest.mark.server
@pytest.mark.parametrize(("number", "phrase"), [(signal.SIGKILL, "was killed"), (signal.SIGUSR1, "on signal 10")])
@pytest.mark.ci_cases(1)
def test_a_killed_server_says_so_without_its_start_up_log(tmp_path, number, phrase):
    repository = build(tmp_path, {"name": "w", "workflow": {"path": str(EXAMPLE / "workflow"), "columns": ["I1"]}})
    with Server(repository) as running:
        os.kill(running.process.pid, number)
        with pytest.raises(Error, match=phrase) as raised:
            running.wait()
    assert len(str(raised.value).splitlines()) <= 2
