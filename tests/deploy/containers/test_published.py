"""The image on a folder that `publish` writes to, started as a pod and by Compose."""

import json
import shutil
import subprocess
import urllib.error
import urllib.request

import onnx
import pytest
import yaml

from tests.support import build, cli, contents, free_port, post, save_identity
from tests.support.containers import await_health, wait_for
from tests.support.fakes.storage import FakeStorage
from tests.support.nightly import train
from tests.support.releasing import BUCKET, THOROUGH, Site, status, withstand_bad_nights

IMAGE = "watched-triton"
REQUEST = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [3]}]}).encode()
SCRIPT = "class TritonPythonModel:\n    def execute(self, requests): ...\n"
TOKEN = "GEN_ENSEMBLE_CONTROL_TOKEN"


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
@pytest.mark.ci_cases(1)
def test_a_pod_serves_what_is_published_and_restarts_beside_half_written_steps(
    engine, builds, tmp_path, control, monkeypatch
):
    published = tmp_path / "claim/mes modèles"
    published.mkdir(parents=True)
    flags = ["--image", IMAGE, "-o", tmp_path, "--source", "pvc://claim/mes modèles", "--control", control]
    cli("deploy", "kubernetes", builds[3], *flags, "--metrics" if control == "poll" else "--no-metrics").passes()
    deployment = next(yaml.safe_load_all((tmp_path / "watched.yaml").read_text()))
    (pod,) = deployment["spec"]["template"]["spec"]["containers"]
    port, metrics = free_port(), free_port()
    url = f"http://127.0.0.1:{port}"
    startup, ready = (url + pod[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness"))
    live = pod["livenessProbe"]["exec"]["command"]
    flags = ["--http-address=127.0.0.1", f"--http-port={port}", f"--metrics-port={metrics}", "--allow-grpc=false"]
    options = {
        # The last one only points the image's health check at this test's port.
        "environment": {variable["name"]: variable.get("value", "secret") for variable in pod["env"]}
        | {"GEN_ENSEMBLE_POLL_SECONDS": "1", "AIP_HTTP_PORT": str(port)},
        "volumes": {str(published.parent): {"bind": pod["volumeMounts"][-1]["mountPath"], "mode": "ro"}},
        "cap_drop": pod["securityContext"]["capabilities"]["drop"],
    }
    check = ["sh", "-c", (builds[3].parent / "Dockerfile.triton").read_text().partition("\n  CMD ")[2].splitlines()[0]]
    with engine.run(IMAGE, [*flags, "--metrics-address=127.0.0.1"], **options) as container:
        await_health(container, startup)
        assert (container.exec_run(live).exit_code, answer(url)) == (0, None)
        assert post(f"{url}/v2/repository/models/watched_ens/unload", b"{}")[0] == 403
        if control == "explicit":
            cli("publish", builds[-3], published, "--url", url).fails(1, TOKEN, "is not set here")
            monkeypatch.setenv(TOKEN, "wrong")
            cli("publish", builds[-3], published, "--url", url).fails(1, TOKEN, "does not hold its token")
            assert not list(published.iterdir())
            monkeypatch.setenv(TOKEN, "secret")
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
        assert (status(f"{url}/v2/health/ready") == 200) == (control == "poll")
        assert (container.exec_run(live).exit_code, answer(url), container.exec_run(check).exit_code) == (0, 1, 0)
        cli("rollback", published, "--url", url, "--timeout", 90).passes()
        assert answer(url) == -3

        # The stand-in for the ONNX backend makes each step a Python step.
        assert container.exec_run(live).exit_code == 0
        container.exec_run(
            ["sh", "-c", "kill -9 $(grep -l 'watched_[0-9a-f]\\{10\\}_0' /proc/[0-9]*/cmdline | cut -d/ -f3)"]
        )
        assert (answer(url), status(ready)) == (None, 200)
        probed = container.exec_run(live)
        assert (probed.exit_code, b"has died" in probed.output) == (1, True)


@pytest.mark.parametrize("kind", ["folder", "bucket"] if THOROUGH else ["bucket"])
@pytest.mark.thorough
def test_no_request_fails_whatever_happens_to_the_destination(engine, builds, tmp_path, kind, monkeypatch):
    nights = [train(tmp_path / f"night{night}", night) for night in range(3)]
    (tmp_path / "claim").mkdir()
    destination = BUCKET if kind == "bucket" else tmp_path / "claim/published"
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = ["--http-address=127.0.0.1", "--http-port", str(port), "--allow-grpc=false"]
    with FakeStorage() as storage:
        storage.latency = 0.03
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", storage.url)
        environment = {
            "GEN_ENSEMBLE_CONTROL": "poll",
            "GEN_ENSEMBLE_POLL_SECONDS": "1",
            "GEN_ENSEMBLE_METRICS": "false",
            "GEN_ENSEMBLE_REPOSITORY": BUCKET if kind == "bucket" else "/claim/published",
            "STORAGE_EMULATOR_HOST": storage.url,
        }
        volumes = {str(tmp_path / "claim"): {"bind": "/claim", "mode": "ro"}}
        with engine.run(IMAGE, flags, environment=environment, volumes=volumes) as container:
            await_health(container, f"{url}/v2/health/live")
            site = Site(url, destination, nights)
            site.publish(0).passes()
            site.await_night(0)
            assert post(f"{url}/v2/repository/models/shop_ens/unload", b"{}")[0] == 403
            withstand_bad_nights(site, storage if kind == "bucket" else None, lambda: container.logs().decode())
            # Neither the copies nor the processes of earlier releases and their trials stay behind.
            assert container.exec_run(["sh", "-c", "ls -d /tmp/*/*/shop_nvt*"]).output.count(b"\n") == 1
            wait_for(lambda: not container.exec_run(["sh", "-c", "grep -ls 'Z (zombie' /proc/[0-9]*/status"]).output)


@pytest.mark.parametrize("control", ["poll", "explicit"])
@pytest.mark.ci_cases(1)
def test_a_writable_plain_repository_is_served_and_left_as_it_is(engine, builds, tmp_path, control):
    folder = shutil.copytree(builds[-3], tmp_path / "plain")
    # Python would leave a cache beside this model's script.
    (folder / "script/1").mkdir(parents=True)
    (folder / "script/1/model.py").write_text(SCRIPT)
    tensor = '[{name: "%s", data_type: TYPE_FP32, dims: [1]}]'
    (folder / "script/config.pbtxt").write_text(f'backend: "python" input: {tensor % "a"} output: {tensor % "b"}')
    subprocess.run(["chmod", "-R", "a+rwX", folder], check=True)
    before, port = contents(folder), free_port()
    flags = ["/model", "--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false"]
    environment = {"GEN_ENSEMBLE_CONTROL": control, "GEN_ENSEMBLE_METRICS": "false"}
    with engine.run(IMAGE, flags, environment=environment, volumes={str(folder): {"bind": "/model"}}) as container:
        await_health(container, f"http://127.0.0.1:{port}/v2/health/ready")
        assert answer(f"http://127.0.0.1:{port}") == -3
    assert contents(folder) == before


@pytest.mark.thorough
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
