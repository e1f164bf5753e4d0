"""The `cloud` fixture: fakes of Vertex AI and Cloud Storage, for the `repository` fixture of the test that asks."""

import pytest

from gen_ensemble.deploy import vertex_api
from tests.support import cli
from tests.support.fakes.storage import FakeStorage
from tests.support.fakes.vertex import FakeVertex

IMAGE = "us-central1-docker.pkg.dev/shop/serving/triton"
FLAGS = ["--project", "shop", "--region", "us-central1", "--image", f"{IMAGE}:1", "--bucket", "gs://bucket/models"]


class Cloud(FakeVertex):
    def deploy(self, *flags, repository=None):
        return cli("deploy", "vertex", repository or self.repository, *FLAGS, "--api-endpoint", self.url, *flags)

    @property
    def counts(self):
        """Versions, endpoints and deployments."""
        deployed = sum(len(endpoint["deployedModels"]) for endpoint in self.endpoints.values())
        return sum(map(len, self.models.values())), len(self.endpoints), deployed

    @property
    def traffic(self):
        endpoint = self.endpoints["small-ens"]
        return [endpoint["trafficSplit"].get(deployed["id"], 0) for deployed in endpoint["deployedModels"]]


@pytest.fixture
def cloud(monkeypatch, repository):
    with FakeStorage() as gcs, Cloud() as fake:
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.url)
        pytest.importorskip("gcsfs")
        pytest.importorskip("google.cloud.aiplatform_v1")
        monkeypatch.setattr("google.auth.default", lambda *_, **__: pytest.fail("credentials were looked up"))
        monkeypatch.setattr(vertex_api, "FIRST_PAUSE", 0.001)
        fake.gcs, fake.repository = gcs, repository
        yield fake
        assert not any(token for _, _, token in gcs.requests + fake.requests)
