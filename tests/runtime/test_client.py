"""Predicting on a server without its repository, while the pipeline is replaced."""

import json
import shlex
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tritonclient.http

import gen_ensemble
from gen_ensemble.repository.config import read_config, write_config
from gen_ensemble.repository.identity import CONTRACT_PARAMETER
from gen_ensemble.runtime.remote import Remote
from gen_ensemble.runtime.server import Server
from tests.support import build, cli, post, save_identity

pytestmark = pytest.mark.server
# By number. The model answers with its input, so a null comes back as NaN only if it was sent as the marker.
RELEASES = {1: {}, 2: {}, 3: {"inputs": {"x": {"null_value": -1.0}}}, 4: {"serving": {"max_rows": 2}}}
STEPS = {1: 1, 2: 1, 3: 2, 4: 3}
ROWS = pa.table({"x": pa.array([1, 2, 3, 4, 5, 6, 7], pa.float32())})


class Site:
    """Steps are slow to load, so they stay, and only ensembles come and go."""

    def __init__(self, folder):
        self.folder, self.served, model = folder, folder / "served", save_identity(folder)
        model["path"] = str(folder / "m.onnx")
        for number, keys in RELEASES.items():
            serving = {"max_rows": 3, "fuse": True} | keys.get("serving", {})
            built = build(folder / str(number), {"name": "echo", "model": model, **keys, "serving": serving})
            step = read_config(built / "echo")
            step.name = f"step{STEPS[number]}"
            shutil.copytree(built / "echo", self.served / step.name, dirs_exist_ok=True)
            write_config(step, self.served / step.name)
        self.place(1)
        pq.write_table(ROWS, folder / "rows.parquet")

    def place(self, number, name="echo_ens"):
        config = read_config(self.folder / f"{number}/out/model_repository/echo_ens")
        config.name, config.ensemble_scheduling.step[0].model_name = name, f"step{STEPS[number]}"
        config.ClearField("version_policy")
        if name == "dated_ens":
            del config.parameters[CONTRACT_PARAMETER]
        shutil.rmtree(self.served / name, ignore_errors=True)
        (self.served / name / str(number)).mkdir(parents=True)
        write_config(config, self.served / name)

    def switch(self, number, name="echo_ens"):
        self.place(number, name)
        with tritonclient.http.InferenceServerClient(self.http) as client:
            client.load_model(name)

    def switch_after_a_request(self, monkeypatch, number):
        answer = Remote.answer

        def then_switch(remote, request):
            monkeypatch.setattr(Remote, "answer", answer)
            answered = answer(remote, request)
            self.switch(number)
            return answered

        monkeypatch.setattr(Remote, "answer", then_switch)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("client"))
    flags = ["--model-control-mode=explicit", *(f"--load-model=step{number}" for number in (1, 2, 3))]
    with Server(site.served, flags=flags) as server:
        site.http, site.grpc = server.http, f"grpc://{server.grpc}"
        yield site


@pytest.fixture
def site(running):
    running.switch(1)
    return running


def echoed(text):
    return [json.loads(line)["y"] for line in text.splitlines()]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_client_follows_the_releases(site, protocol, monkeypatch):
    client = gen_ensemble.connect(getattr(site, protocol))
    for number in (1, 2, 3, 4, 1):
        site.switch(number)
        results = client.predict(iter([*ROWS.to_pylist(), {"x": None}]))
        np.testing.assert_array_equal(results["y"], [*range(1, 8), np.nan])
        manifest = json.loads((site.folder / f"{number}/out/model_repository/manifest.json").read_text())
        assert (client.release.number, client.release.build) == (number, manifest["build"])
        assert client.release.contract.max_rows == manifest["max_rows"]
    site.switch_after_a_request(monkeypatch, 2)
    assert client.predict(ROWS).schema.metadata[b"gen_ensemble_release"] == b"2"
    with pytest.raises(gen_ensemble.Error, match="x"):
        client.predict([{"z": 1}])


def test_predict_needs_no_repository(site):
    rows, whole = site.folder / "rows.parquet", f"http://{site.http}/v2/models/echo_ens/infer"
    for arguments in (
        [rows],
        ["echo", rows],
        ["echo_ens", rows],
        [rows, "--name", "echo"],
        [site.folder / "1/out", rows],
    ):
        for url in (site.http, site.grpc, whole):
            result = cli("predict", *arguments, "--url", url).passes()
            assert echoed(result.out) == ROWS["x"].to_pylist()
            assert "Release 1 of echo_ens answered" in result.err
    cli("predict", rows).fails(2, "REPO or INPUT is missing")
    cli("predict", site.folder / "1/out", "--url", site.http).fails(2, "REPO or INPUT is missing")
    cli("predict", "ecko", rows, "--url", site.grpc).fails(1, "Did you mean 'echo'?")


def test_a_job_says_that_several_releases_answered(site, monkeypatch, tmp_path):
    command = ("predict", site.folder / "rows.parquet", "--url", site.http, "-o", tmp_path / "y.parquet")
    site.switch_after_a_request(monkeypatch, 2)
    assert "the results are of releases 1, 2." in cli(*command).passes().err
    site.switch_after_a_request(monkeypatch, 3)
    cli(*command).fails(1, "release 3", "null marker -1.0")


def test_other_pipelines_on_the_server(site):
    rows = site.folder / "rows.parquet"
    for name in ("other_ens", "dated_ens"):
        site.switch(1, name)
    try:
        cli("predict", rows, "--url", site.http).fails(2, "several pipelines: dated, echo, other")
        assert echoed(cli("predict", "other", rows, "--url", site.http).passes().out) == ROWS["x"].to_pylist()
        for url in (site.http, site.grpc):
            cli("predict", "dated", rows, "--url", url).fails(1, "carries no contract", "predict REPO INPUT")
    finally:
        with tritonclient.http.InferenceServerClient(site.http) as client:
            for name in ("other_ens", "dated_ens"):
                client.unload_model(name)


def test_inspect_writes_requests_that_the_server_takes(site, tmp_path):
    request, load, repository = tmp_path / "a b.json", tmp_path / "load.json", site.folder / "1/out"
    flags = ("--request", request, "--perf-data", load, "--rows", site.folder / "rows.parquet", "--batch", 2)
    shown = json.loads(cli("inspect", repository, *flags, "--json").passes().out)
    assert f"@{request}" in shlex.split(shown["curl"])
    assert shlex.split(shown["perf_analyzer"])[-2:] == ["--input-data", str(load)]
    status, answer = post(f"http://{site.http}/v2/models/echo_ens/infer", request.read_bytes())
    assert (status, answer["outputs"][0]["data"]) == (200, [1, 2])
    steps = [{"x": {"content": values, "shape": [len(values), 1]}} for values in ([1, 2], [3, 4], [5, 6], [7])]
    assert json.loads(load.read_text()) == {"data": steps}
    cli("inspect", repository, "--rows", "rows.parquet").fails(2, "--request")
