"""The gateway's image beside Triton's, with the arguments and the probes of their pod."""

import io
import json
import urllib.error
import urllib.request

import pytest
import yaml

from tests.support import build, cli, free_port, save_identity
from tests.support.containers import await_health

# With no network, pip installs only the wheel. Its dependencies are the test environment's, which `engine.run` mounts.
OFFLINE = "FROM {base}\nENV PIP_NO_INDEX=1 PIP_NO_DEPS=1 PIP_COMPILE=0 PYTHONPATH=/opt/frameworks\n"


def build_gateway_image(engine, out):
    arguments = {}
    if engine.substitute:
        base, _ = engine.client.images.build(
            fileobj=io.BytesIO(OFFLINE.format(base=engine.substitute).encode()), rm=True
        )
        arguments = {"BASE_IMAGE": base.id}
    context, dockerfile = str(out / "container"), str(out / "Dockerfile.gateway")
    engine.client.images.build(path=context, dockerfile=dockerfile, tag="fronted-gateway", buildargs=arguments, rm=True)
    return "fronted-gateway"


def ask(url, key):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, b'{"x": 3}', headers)) as response:
        return json.load(response)


def test_a_request_passes_through_both_containers_of_a_pod(engine, tmp_path):
    repository = build(tmp_path, {"name": "fronted", "model": save_identity(tmp_path), "target": {"gateway": True}})
    images = ["--image", engine.build(repository.parent, "fronted-triton")]
    images += ["--gateway-image", build_gateway_image(engine, repository.parent)]
    cli("deploy", "kubernetes", repository, *images, "--gateway-secret", "key", "-o", tmp_path).passes()
    deployment = next(yaml.safe_load_all((tmp_path / "fronted.yaml").read_text()))
    triton, gateway = deployment["spec"]["template"]["spec"]["containers"]
    triton_port, port = free_port(), free_port()

    def on_free_port(words):
        return [word.replace(":8000", f":{triton_port}") for word in words]

    triton_flags = [*triton["args"], f"--http-port={triton_port}", "--allow-grpc=false", "--allow-metrics=false"]
    gateway_flags = [*on_free_port(gateway["args"]), "--host", "127.0.0.1", "--port", str(port)]
    options = {
        "environment": {variable["name"]: "a key" for variable in gateway["env"]},
        "read_only": gateway["securityContext"]["readOnlyRootFilesystem"],
        "cap_drop": gateway["securityContext"]["capabilities"]["drop"],
    }
    url = f"http://127.0.0.1:{port}"
    with (
        engine.run(triton["image"], triton_flags) as server,
        engine.run(gateway["image"], gateway_flags, **options) as front,
    ):
        await_health(front, url + gateway["readinessProbe"]["httpGet"]["path"])
        assert server.exec_run(on_free_port(triton["readinessProbe"]["exec"]["command"])).exit_code == 0
        assert ask(f"{url}/v1/fronted", "a key") == {"y": 3}
        with pytest.raises(urllib.error.HTTPError, match="401"):
            ask(f"{url}/v1/fronted", "another")
        # Kubernetes can tell that a user is not root only from a number.
        assert front.attrs["Config"]["User"] == "1000:1000"
        front.stop(timeout=20)
        assert front.wait()["StatusCode"] == 0
