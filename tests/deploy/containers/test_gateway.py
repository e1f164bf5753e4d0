"""The gateway's image in front of a real Triton, with the settings and the probes of a pod."""

import importlib.metadata
import io
import json
import subprocess
import urllib.error
import urllib.request

import pytest
import yaml
from packaging.requirements import Requirement

from gen_ensemble.deploy.wheel import gateway_requirements
from gen_ensemble.runtime.server import Server
from tests.support import build, cli, free_port, save_identity
from tests.support.containers import await_health

# With no network, pip installs only the wheel. It is told that the other packages are there, and `engine.run` mounts the
# test environment's.
OFFLINE = """FROM {base}
ENV PIP_NO_INDEX=1 PIP_NO_DEPS=1 PIP_COMPILE=0 PYTHONPATH=/opt/frameworks
WORKDIR /usr/local/lib/python3.11/dist-packages
RUN {records}
WORKDIR /
"""


def record_as_installed(requirement):
    name = Requirement(requirement).name
    version = importlib.metadata.version(name)
    folder = f"{name.replace('-', '_')}-{version}.dist-info"
    metadata = rf"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    return f"mkdir -p {folder} && printf '{metadata}' >{folder}/METADATA"


def build_gateway_image(engine, out):
    arguments = {}
    if engine.substitute:
        records = " && ".join(map(record_as_installed, gateway_requirements()))
        offline = OFFLINE.format(base=engine.substitute, records=records)
        base, _ = engine.client.images.build(fileobj=io.BytesIO(offline.encode()), rm=True)
        arguments = {"BASE_IMAGE": base.id}
    context = str(out / "container")
    engine.client.images.build(
        path=context, dockerfile="Dockerfile.gateway", tag="fronted-gateway", buildargs=arguments, rm=True
    )
    return "fronted-gateway"


def ask(url, key):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, b'{"x": 3}', headers)) as response:
        return json.load(response)


def test_a_request_passes_through_the_image_to_triton(engine, tmp_path):
    repository = build(tmp_path, {"name": "fronted", "model": save_identity(tmp_path), "target": {"gateway": True}})
    flags = ["--gateway-image", build_gateway_image(engine, repository.parent), "--gateway-secret", "key"]
    cli("deploy", "kubernetes", repository, "--image", "triton", *flags, "-o", tmp_path).passes()
    deployment = next(yaml.safe_load_all((tmp_path / "fronted.yaml").read_text()))
    triton, gateway = deployment["spec"]["template"]["spec"]["containers"]
    options = {
        "environment": {variable["name"]: "a key" for variable in gateway["env"]},
        "read_only": gateway["securityContext"]["readOnlyRootFilesystem"],
        "cap_drop": gateway["securityContext"]["capabilities"]["drop"],
    }
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with Server(repository) as server:

        def for_this_server(words):
            return [word.replace("127.0.0.1:8000", server.http) for word in words]

        subprocess.run(for_this_server(triton["readinessProbe"]["exec"]["command"]), check=True)
        arguments = [*for_this_server(gateway["args"]), "--host", "127.0.0.1", "--port", str(port)]
        with engine.run(gateway["image"], arguments, **options) as container:
            await_health(container, url + gateway["readinessProbe"]["httpGet"]["path"])
            assert ask(f"{url}/v1/fronted", "a key") == {"y": 3}
            with pytest.raises(urllib.error.HTTPError, match="401"):
                ask(f"{url}/v1/fronted", "another")
            # Kubernetes can tell that a user is not root only from a number.
            assert container.attrs["Config"]["User"] == "1000:1000"
            container.stop(timeout=20)
            assert container.wait()["StatusCode"] == 0
