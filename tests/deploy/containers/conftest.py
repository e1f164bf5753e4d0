"""The container engine: Docker with NVIDIA's images, or with GEN_ENSEMBLE_CONTAINERS=podman a substitute."""

import contextlib
import os
import subprocess
import sysconfig
from dataclasses import dataclass

import docker
import pytest

from gen_ensemble.runtime.server import write_backends
from tests.support.containers import wait_for

PODMAN_SETTINGS = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
netns = "host"
[engine]
runtime = "runc"
"""
SUBSTITUTE = """
FROM localhost/gen-ensemble-substitute:1
ENV PATH=/opt/tritonserver/bin:/usr/local/bin:/usr/bin:/bin LD_LIBRARY_PATH=/opt/tritonserver/lib
COPY backends /opt/tritonserver/backends
COPY frameworks.pth /usr/local/lib/python3.11/dist-packages/
"""


@dataclass
class Engine:
    client: docker.DockerClient
    environment: dict
    # None with the official images.
    substitute: str | None

    def build(self, folder, tag, **options):
        arguments = {"BASE_IMAGE": self.substitute} if self.substitute else {}
        self.client.images.build(
            path=str(folder), dockerfile="Dockerfile.triton", tag=tag, buildargs=arguments, rm=True, **options
        )
        return tag

    @contextlib.contextmanager
    def run(self, image, command, **options):
        # The stand-ins for the PyTorch and TensorFlow backends borrow the test environment's packages.
        frameworks = {sysconfig.get_path("purelib"): {"bind": "/opt/frameworks", "mode": "ro"}}
        volumes = (frameworks if self.substitute else {}) | options.pop("volumes", {})
        container = self.client.containers.run(
            image, command, detach=True, network_mode="host", shm_size="1g", volumes=volumes, **options
        )
        try:
            yield container
        finally:
            print(container.logs().decode()[-20_000:])
            container.remove(force=True)


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    if os.environ.get("GEN_ENSEMBLE_CONTAINERS") != "podman":
        try:
            client = docker.from_env(timeout=3600)
        except docker.errors.DockerException:
            pytest.skip("there is no Docker engine")
        yield Engine(client, dict(os.environ), None)
        return
    folder = tmp_path_factory.mktemp("podman")
    (folder / "containers.conf").write_text(PODMAN_SETTINGS)
    host = f"unix://{folder}/socket"
    environment = {**os.environ, "CONTAINERS_CONF": str(folder / "containers.conf"), "DOCKER_HOST": host}
    with subprocess.Popen(["podman", "system", "service", "--time=0", host], env=environment) as service:
        try:
            wait_for((folder / "socket").exists)
            client = docker.DockerClient(host, timeout=600)
            context = folder / "context"
            write_backends(context / "backends")
            (context / "frameworks.pth").write_text("/opt/frameworks\n")
            (context / "Dockerfile").write_text(SUBSTITUTE)
            client.images.build(path=str(context), tag="localhost/gen-ensemble-substitute:runners", rm=True)
            yield Engine(client, environment, "localhost/gen-ensemble-substitute:runners")
        finally:
            service.terminate()
