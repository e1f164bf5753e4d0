"""The image on a folder that `publish` writes to, started as a pod and by Compose."""

import json
import shutil
import subprocess
import urllib.error
import urllib.request

import onnx
import pytest
import yaml

from tests.containers.conftest import wait_for
from tests.containers.test_containers import await_health
from tests.support import build, cli, contents, free_port, post, save_identity

IMAGE = "watched-triton"
REQUEST = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [3]}]}).encode()
SCRIPT = "class TritonPythonModel:\n    def execute(self, requests): ...\n"


@pytest.fixture(scope="module")
def builds(engine, tmp_path_factory):
    """By their answer to 3. The image holds the first, which must never answer."""
    built = {}
    for operator, answer in (("Identity", 3), ("Neg", -3), ("Sign", 1)):
        folder = tmp_path_factory.mktemp(operator)
        section = save_identity(folder)
        model = onnx.load(folder / "m.onnx")
        model.graph.node[0].op_type = operator
        onnx.save(model, folder / "m.onnx")
        built[answer] = build(folder, {"name": "watched", "model": section})
    engine.build(built[3].parent, IMAGE)
    return built


def status(url):
    try:
        return urllib.request.urlopen(url, timeout=5).status
    except urllib.error.HTTPError as error:
        return error.code


def answer(url):
    code, body = post(f"{url}/v2/models/watched_ens/infer", REQUEST)
    return body["outputs"][0]["data"][0] if code == 200 else None


def leave_half_written_steps(repository, published):
    (published / "watched_0000000000").mkdir()
    step = published / "watched_1111111111"
    (step / "1").mkdir(parents=True)
    (step / "config.pbtxt").write_text((repository / "watched/config.pbtxt").read_text().replace("watched", step.name))
    (step / "1/model.onnx").write_bytes((repository / "watched/1/model.onnx").read_bytes()[:20])


@pytest.mark.parametrize("control", ["poll", "explicit"])
def test_a_pod_serves_what_is_published_and_restarts_beside_half_written_steps(engine, builds, tmp_path, control):
    published = tmp_path / "claim/mes modèles"
    published.mkdir(parents=True)
    flags = ["--image", IMAGE, "-o", tmp_path, "--source", "pvc://claim/mes modèles", "--control", control]
    cli("deploy", "kubernetes", builds[3], *flags, "--metrics" if control == "poll" else "--no-metrics").passes()
    deployment = next(yaml.safe_load_all((tmp_path / "watched.yaml").read_text()))
    (pod,) = deployment["spec"]["template"]["spec"]["containers"]
    port, metrics = free_port(), free_port()
    url = f"http://127.0.0.1:{port}"
    startup, ready, live = (
        url + pod[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")
    )
    flags = ["--http-address=127.0.0.1", f"--http-port={port}", f"--metrics-port={metrics}", "--allow-grpc=false"]
    options = {
        # The last one only points the image's health check at this test's port.
        "environment": {one["name"]: one["value"] for one in pod["env"]}
        | {"GEN_ENSEMBLE_POLL_SECONDS": "1", "AIP_HTTP_PORT": str(port)},
        "volumes": {str(published.parent): {"bind": pod["volumeMounts"][-1]["mountPath"], "mode": "ro"}},
        "cap_drop": pod["securityContext"]["capabilities"]["drop"],
    }
    check = ["sh", "-c", (builds[3].parent / "Dockerfile.triton").read_text().partition("\n  CMD ")[2].splitlines()[0]]
    with engine.run(IMAGE, [*flags, "--metrics-address=127.0.0.1"], **options) as container:
        await_health(container, startup)
        assert (status(live), answer(url)) == (200, None)
        assert status(ready) != 200 and container.exec_run(check).exit_code == 1
        for expected in (-3, 1):
            cli("publish", builds[expected], published, "--url", url, "--timeout", 90).passes()
            assert (status(ready), answer(url)) == (200, expected)
        if control == "poll":
            assert b'model="watched_ens"' in urllib.request.urlopen(f"http://127.0.0.1:{metrics}/metrics").read()
        else:
            with pytest.raises(urllib.error.URLError, match="refused"):
                urllib.request.urlopen(f"http://127.0.0.1:{metrics}/metrics")
        leave_half_written_steps(builds[3], published)
        container.stop(timeout=40)
        assert container.wait()["StatusCode"] == 0
        container.start()
        await_health(container, ready)
        assert status(f"{url}/v2/health/ready") != 200
        assert (status(live), answer(url), container.exec_run(check).exit_code) == (200, 1, 0)
        cli("rollback", published, "--url", url, "--timeout", 90).passes()
        assert answer(url) == -3


def test_a_writable_plain_repository_is_served_and_left_as_it_is(engine, builds, tmp_path):
    folder = shutil.copytree(builds[-3], tmp_path / "plain")
    (folder / "script/1").mkdir(parents=True)
    (folder / "script/1/model.py").write_text(SCRIPT)
    tensor = '[{name: "%s", data_type: TYPE_FP32, dims: [1]}]'
    (folder / "script/config.pbtxt").write_text(f'backend: "python" input: {tensor % "a"} output: {tensor % "b"}')
    subprocess.run(["chmod", "-R", "a+rwX", folder], check=True)
    before, port = contents(folder), free_port()
    flags = ["/model", "--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false"]
    environment = {"GEN_ENSEMBLE_CONTROL": "poll", "GEN_ENSEMBLE_METRICS": "false"}
    with engine.run(IMAGE, flags, environment=environment, volumes={str(folder): {"bind": "/model"}}) as container:
        await_health(container, f"http://127.0.0.1:{port}/v2/health/ready")
        assert answer(f"http://127.0.0.1:{port}") == -3
    assert contents(folder) == before


def test_compose_watches_a_folder_of_the_host(engine, builds, tmp_path, tool):
    published, out = tmp_path / "published $1", builds[3].parent
    cli("publish", builds[-3], published).passes()
    port = free_port()
    variables = {"GEN_ENSEMBLE_CONTROL": "poll", "GEN_ENSEMBLE_POLL_SECONDS": "1", "GEN_ENSEMBLE_METRICS": "false"}
    ports = {"HTTP_PORT": str(port), "GRPC_PORT": str(free_port()), "METRICS_PORT": str(free_port())}
    environment = {**engine.environment, **variables, **ports, "PUBLISHED": str(published)}
    if engine.substitute:  # containers share the host's network there
        flags = ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false"]
        override = {"services": {"triton": {"network_mode": "host", "command": flags}}}
        (out / "compose.override.yaml").write_text(json.dumps(override))
    compose, url = [tool("docker-compose"), "--project-directory", out], f"http://127.0.0.1:{port}"
    try:
        subprocess.run([*compose, "up", "-d", "--pull", "never", "--no-build", "triton"], env=environment, check=True)
        await_health(engine.client.containers.get("watched-triton-1"), f"{url}/v2/models/watched_ens/ready")
        assert answer(url) == -3
        cli("publish", builds[1], published).passes()
        wait_for(lambda: answer(url) == 1)
    finally:
        subprocess.run([*compose, "down"], env=environment, check=True)
