"""The generated image, started as users start it, against `predict`."""

import json
import re
import subprocess

import numpy as np
import pytest
from docker.types import DeviceRequest

import gen_ensemble
from gen_ensemble.repository.manifest import Manifest, file_hash, read_manifest
from tests.support import ROOT, cli, contents, free_port, post, predict
from tests.support.containers import await_health, wait_for
from tests.support.fakes.storage import FakeStorage
from tests.support.fakes.vertex import FakeEndpoint
from tests.support.parity import assert_same

# tests/frontends/test_live.py runs the one that needs a feature store.
# tests/docs/test_movielens.py runs those that must be trained first.
ELSEWHERE = {ROOT / "examples/shop/live.yaml", *ROOT.glob("examples/movielens/*.yaml")}
EXAMPLES = [ROOT / "spec.yaml", *sorted(set(ROOT.glob("examples/*/*.yaml")) - ELSEWHERE)]
QUIET = ["--allow-grpc=false", "--allow-metrics=false"]


def build_example(engine, spec, folder, *flags):
    cli("build", spec, "--out", folder, *flags).passes()
    repository = folder / "model_repository"
    if engine.substitute:  # it has no GPU, which the stand-in backends do not need
        manifest = read_manifest(repository)
        for config in repository.glob("*/config.pbtxt"):
            config.write_text(re.sub(r"  gpus: .*\n", "", config.read_text()).replace("KIND_GPU", "KIND_CPU"))
        hashes = {name: file_hash(repository / name) for name in manifest.files}
        Manifest(**{**vars(manifest), "files": hashes}).write(repository)
    return repository


def gpus(repository):
    needed = any("KIND_GPU" in path.read_text() for path in repository.glob("*/config.pbtxt"))
    return [DeviceRequest(count=-1, capabilities=[["gpu"]])] if needed else []


def assert_matches_predict(answer, repository):
    pipeline = gen_ensemble.load(repository)
    sent = {one["name"]: one["data"] for one in json.loads((repository / "request.json").read_bytes())["inputs"]}
    rows = {}
    for field in pipeline.manifest.contract.inputs:
        values, *offsets = (sent[name] for name in field.tensors())
        rows[field.name] = [part.tolist() for part in np.split(values, offsets[0][1:-1])] if offsets else values
    expected = pipeline.predict(rows)
    outputs = {one["name"]: np.reshape(one["data"], one["shape"]) for one in answer["outputs"]}
    for monitored in pipeline.manifest.contract.monitored:
        del outputs[monitored.name]
    assert {name.removesuffix("__out") for name in outputs} == set(expected.column_names)
    for name, served in outputs.items():
        for row, value in zip(served, expected[name.removesuffix("__out")].to_pylist(), strict=True):
            value = np.atleast_1d(value)
            if value.dtype.kind == "f":
                np.testing.assert_allclose(row[: len(value)], value, atol=1e-5)
            else:
                assert row[: len(value)].tolist() == value.tolist()


@pytest.mark.parametrize("spec", EXAMPLES, ids=lambda path: str(path.relative_to(ROOT)))
@pytest.mark.ci_cases(2)
def test_each_example_answers_as_predict_does_and_drains_on_stop(engine, tmp_path, spec):
    repository = build_example(engine, spec, tmp_path, "--root", "/srv/mes modèles; (1)")
    port, entry = free_port(), read_manifest(repository).entry
    flags = ["--http-address=127.0.0.1", f"--http-port={port}", *QUIET]
    with engine.run(engine.build(tmp_path, "gen-ensemble-test"), flags, device_requests=gpus(repository)) as container:
        await_health(container, f"http://127.0.0.1:{port}/v2/health/ready")
        _, answer = post(f"http://127.0.0.1:{port}/v2/models/{entry}/infer", (repository / "request.json").read_bytes())
        assert container.exec_run("id -u").output.strip() == b"1000"
        container.stop(timeout=40)
        assert container.wait()["StatusCode"] == 0
    assert_matches_predict(answer, repository)


def test_vertex_mode_fetches_into_another_root(engine, tmp_path):
    tmp_path /= "out"
    repository = build_example(engine, ROOT / "examples/criteo/native.yaml", tmp_path)
    image, port = engine.build(tmp_path, "gen-ensemble-test-fetched", target="fetched"), free_port()
    with FakeStorage(page_size=4) as storage:
        storage.objects.update({f"b/v 1/{name}": data for name, data in contents(repository).items()})
        storage.fail_next = 2
        environment = {
            "AIP_MODE": "PREDICTION",
            "AIP_HTTP_PORT": str(port),
            "AIP_HEALTH_ROUTE": "/health",
            "AIP_PREDICT_ROUTE": "/predict",
            "AIP_STORAGE_URI": "gs://b/v 1",
            "STORAGE_EMULATOR_HOST": storage.url,
        }
        with engine.run(
            image, ["/model", *QUIET], environment=environment, device_requests=gpus(repository)
        ) as container:
            await_health(container, f"http://127.0.0.1:{port}/health")
            _, answer = post(f"http://127.0.0.1:{port}/predict", (repository / "request.json").read_bytes())
            with FakeEndpoint(f"http://127.0.0.1:{port}/predict") as endpoint:
                rows = ROOT / "examples/criteo/rows.parquet"
                served = predict(repository, rows, "--url", f"{endpoint.url}/v1/{endpoint.NAME}")
            assert_same(served, predict(repository, rows), tolerance=1e-5)
            assert b'"/model/deepfm/1/' in container.exec_run("cat /model/ps.json").output
            health = re.search(r"^  CMD (.*)", (tmp_path / "Dockerfile.triton").read_text(), re.MULTILINE)
            assert container.exec_run(["sh", "-c", health[1]]).exit_code == 0
    assert_matches_predict(answer, repository)


def test_compose_starts_the_server_and_sends_the_sample(engine, tmp_path, tool):
    repository = build_example(engine, ROOT / "spec.yaml", tmp_path)
    engine.build(tmp_path, "deepfm-triton")

    def compose(*arguments):
        return [tool("docker-compose"), "--project-directory", tmp_path, *arguments]

    def sent():
        if engine.substitute:  # podman runs health checks from systemd timers, which CI lacks
            subprocess.run(["podman", "healthcheck", "run", "deepfm-triton-1"], env=engine.environment)
        return up.poll() is not None

    if engine.substitute:  # containers share the host's network there
        override = {"services": {"triton": {"network_mode": "host", "command": ["--http-address=127.0.0.1", *QUIET]}}}
        (tmp_path / "compose.override.yaml").write_text(json.dumps(override))
    try:
        up = subprocess.Popen(compose("up", "--detach", "--pull", "never", "--no-build"), env=engine.environment)
        wait_for(sent)
        assert up.returncode == 0
        request = engine.client.containers.get("deepfm-request-1")
        assert request.wait()["StatusCode"] == 0
        assert_matches_predict(json.loads(request.logs(stderr=False)), repository)
    finally:
        subprocess.run(compose("down"), env=engine.environment, check=True)
