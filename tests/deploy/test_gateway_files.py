"""The files that `target.gateway` adds or changes, without a container engine."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml
from google.cloud.devtools import cloudbuild_v1

from tests.support import build, contents, save_identity

# Records each call, and fails those that have the word in FAIL.
DOCKER = """
import json, os, sys
with open(os.environ["CALLS"], "a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
print("container")
sys.exit(any(os.environ["FAIL"] in word for word in sys.argv[1:]))
"""


def build_with(folder, gateway, device="cpu"):
    spec = {"name": "My.Shop", "model": save_identity(folder), "serving": {"model": {"device": device}}}
    return build(folder, spec, "--set", f"target.gateway={gateway}").parent


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def out(request, tmp_path_factory):
    return build_with(tmp_path_factory.mktemp("gateway"), True, request.param)


def run_step(out, folder, step_id, fail):
    """Returns the step's exit status, and its calls of Docker."""
    (folder / "docker").write_text(f"#!{sys.executable} -S{DOCKER}")
    (folder / "docker").chmod(0o755)
    calls = folder / "calls"
    calls.write_text("")
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", "CALLS": str(calls), "FAIL": fail}
    environment |= {"IMAGE": "triton-image", "GATEWAY_IMAGE": "gateway-image"}
    steps = yaml.safe_load((out / "cloudbuild.yaml").read_text())["steps"]
    (script,) = (step["script"] for step in steps if step["id"] == step_id)
    status = subprocess.run(["bash", "-c", script], env=environment, capture_output=True).returncode
    return status, [json.loads(line) for line in calls.read_text().splitlines()]


def test_compose_publishes_the_gateway_in_place_of_tritons_inference_ports(out, tool):
    command = [tool("docker-compose"), "--project-directory", out, "config", "--format", "json"]
    environment = {**os.environ, "GEN_ENSEMBLE_API_KEY": "a: #b", "GATEWAY_PORT": "9000"}
    services = json.loads(subprocess.check_output(command, env=environment))["services"]
    published = {
        (name, port["host_ip"], port["published"], port["target"])
        for name, service in services.items()
        for port in service.get("ports", ())
    }
    assert published == {("gateway", "127.0.0.1", "9000", 8080), ("triton", "127.0.0.1", "8002", 8002)}
    gateway = services["gateway"]
    assert gateway["environment"]["GEN_ENSEMBLE_API_KEY"] == "a: #b"
    context = out / gateway["build"]["context"]
    (copied,) = re.findall(r"^COPY (\S+)", (context / gateway["build"]["dockerfile"]).read_text(), re.MULTILINE)
    assert (context / copied).is_file()


def test_cloud_build_parses_and_tries_the_gateway_before_it_pushes(out, tool):
    values = yaml.safe_load((out / "cloudbuild.yaml").read_text())
    message = cloudbuild_v1.Build.from_json(json.dumps(values))
    order = [step.id for step in message.steps]
    assert order.index("image") < order.index("gateway-smoke-test") < order.index("push")
    variables = dict(setting.split("=", 1) for setting in message.options.env)
    assert variables["GATEWAY_IMAGE"] == variables["IMAGE"].replace("/my-shop:", "/my-shop-gateway:")
    for step in values["steps"]:
        subprocess.run([tool("shellcheck"), "-"], input=step["script"], text=True, check=True)


@pytest.mark.parametrize("step_id", ["image", "push"])
def test_cloud_build_handles_both_images_and_fails_with_either(out, tmp_path, step_id):
    status, calls = run_step(out, tmp_path, step_id, fail="nothing")
    assert status == 0
    for image in ("triton-image", "gateway-image"):
        assert sum(image in call for call in calls) == 1
        assert run_step(out, tmp_path, step_id, fail=image)[0] != 0


def test_the_smoke_test_fails_if_the_gateway_never_answers_and_cleans_up(out, tmp_path):
    assert run_step(out, tmp_path, "gateway-smoke-test", fail="nothing")[0] == 0
    status, calls = run_step(out, tmp_path, "gateway-smoke-test", fail=":8080/")
    assert status == 1
    assert calls[-2:] == [["rm", "--force", "container"]] * 2


def test_the_gateway_can_be_switched_on_and_off_and_leaves_nothing_behind(tmp_path):
    without = contents(build_with(tmp_path, False))
    assert (build_with(tmp_path, True) / "container/Dockerfile.gateway").exists()
    assert contents(build_with(tmp_path, False)) == without

    dockerfile = build_with(tmp_path, True) / "container/Dockerfile.gateway"
    dockerfile.write_text("mine")
    build_with(tmp_path, False)
    assert dockerfile.read_text() == "mine"


def test_the_image_gets_its_wheel_inside_a_checkout_too(tmp_path):
    (tmp_path / "generator/gen_ensemble").mkdir(parents=True)
    assert not list(build_with(tmp_path, False).glob("container/*.whl"))
    assert len(list(build_with(tmp_path, True).glob("container/*.whl"))) == 1
