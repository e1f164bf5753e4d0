"""`deploy vertex`, through Google's own clients, against loopback fakes."""

import json
import shlex
import shutil
import sys

import pytest

from gen_ensemble.deploy import vertex_api
from gen_ensemble.deploy.vertex_plan import split_traffic
from tests.support import CRITEO, build, cli, contents, criteo_spec
from tests.support.fakes.cloud import FLAGS, IMAGE

ACTIONS = ["upload", "create", "deploy"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    spec = {"name": "Small", "workflow": {"path": str(CRITEO / "workflow"), "columns": ["I1"]}}
    return build(tmp_path_factory.mktemp("vertex") / "it's a $folder", spec)


def test_first_deployment(cloud, repository):
    machine = ["--accelerator", "nvidia-l4", "--min-replicas", 2, "--max-replicas", 5]
    result = cloud.deploy(*machine, "--service-account", "serve@shop.invalid").passes()
    folder = f"bucket/models/{json.loads((repository / 'manifest.json').read_text())['digest']}"
    assert cloud.gcs.objects == {f"{folder}/{name}": data for name, data in contents(repository).items()}
    assert cloud.gcs.written[-1] == f"{folder}/manifest.json"
    [model] = cloud.models["small-ens"]
    assert model["artifactUri"] == f"gs://{folder}"
    container = model["containerSpec"]
    assert not {"command", "args", "env"} & set(container)
    assert container["ports"] == [{"containerPort": 8080}]
    assert (container["healthRoute"], container["predictRoute"]) == ("/health", "/predict")
    assert container["sharedMemorySizeMb"] == "1024"
    assert container["startupProbe"]["failureThreshold"] == 180
    assert container["startupProbe"]["exec"]["command"][-1] == "http://127.0.0.1:8080/health"
    [deployed] = cloud.endpoints["small-ens"]["deployedModels"]
    assert deployed["model"].endswith("/models/small-ens@1")
    assert deployed["serviceAccount"] == "serve@shop.invalid"
    machine = {"machineType": "g2-standard-4", "acceleratorCount": 1}
    machine["acceleratorType"] = vertex_api.sdk().AcceleratorType.NVIDIA_L4
    assert deployed["dedicatedResources"] == {"machineSpec": machine, "minReplicaCount": 2, "maxReplicaCount": 5}
    assert cloud.traffic == [100]
    url = f"{cloud.url}/v1/projects/shop/locations/us-central1/endpoints/small-ens:rawPredict"
    assert shlex.split(result.out)[-2:] == [f"@{repository}/request.json", url]


def test_a_rerun_changes_nothing(cloud):
    first = cloud.deploy().passes()
    cloud.requests.clear()
    cloud.gcs.written.clear()
    assert cloud.deploy().passes().out == first.out
    assert {method for method, _, _ in cloud.requests} == {"GET"}
    assert not cloud.gcs.written


def test_canary_promotion_and_rollback(cloud):
    assert "could not apply" in cloud.deploy("--traffic", 10).passes().err
    old = cloud.endpoints["small-ens"]["deployedModels"][0]["id"]
    result = cloud.deploy("--image", f"{IMAGE}:2", "--traffic", 10).passes()
    assert "still runs and is billed, with 90%" in result.err
    assert f"--deployed-model-id={old}" in result.err
    assert cloud.traffic == [90, 10]
    cloud.deploy("--image", f"{IMAGE}:2").passes()
    assert cloud.traffic == [0, 100]
    cloud.deploy().passes()
    assert (cloud.traffic, cloud.counts) == ([100, 0], (2, 1, 2))
    cloud.deploy("--machine-type", "n1-standard-8").passes()
    assert (cloud.traffic, cloud.counts) == ([0, 0, 100], (2, 1, 3))


def test_traffic_always_sums_to_100():
    for percent in range(101):
        split = split_traffic({"1": 33, "2": 33, "3": 34, "4": 0}, "0", percent)
        assert (sum(split.values()), split["0"]) == (100, percent)


@pytest.mark.parametrize("faults", [[503, 503], ["lost"], [429, "lost"]], ids=str)
def test_transient_faults_create_no_duplicate(cloud, faults):
    cloud.polls = dict.fromkeys(ACTIONS, 3)
    for number in (1, 2):
        cloud.fail_next = 2
        cloud.faults = {action: list(faults) for action in ACTIONS}
        cloud.deploy("--image", f"{IMAGE}:{number}").passes()
        assert cloud.counts == (number, 1, number)
    assert len(cloud.operations) == 5


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize(
    ("faults", "phrase"),
    [([503] * 6, "answered 503"), ([403], "roles/aiplatform.user"), (["failed"], "Model server exited.")],
)
@pytest.mark.ci_cases(4)
def test_a_rerun_finishes_after_a_failure(cloud, action, faults, phrase):
    cloud.faults[action] = list(faults)
    assert not cloud.deploy().fails(1, phrase).out
    cloud.deploy().passes()
    assert (cloud.counts, cloud.traffic) == ((1, 1, 1), [100])


@pytest.mark.parametrize("action", ACTIONS)
def test_a_rerun_waits_for_a_running_operation(cloud, action):
    cloud.deploy("--endpoint-id", "earlier").passes()
    cloud.polls[action] = 10**6
    cloud.deploy("--image", f"{IMAGE}:2", "--timeout", 1).fails(1, "still running after 1 s")
    cloud.polls[action] = 1
    assert "Waiting for" in cloud.deploy("--image", f"{IMAGE}:2").passes().err
    assert (cloud.counts, len(cloud.operations)) == ((2, 2, 2), 6)


def test_a_lost_request_is_not_repeated_blindly(cloud):
    cloud.hide_operations = True
    assert "Cannot see" in cloud.deploy().passes().err
    cloud.faults["upload"] = ["lost"]
    cloud.deploy("--image", f"{IMAGE}:2").fails(1, "It may be working on the request")
    assert len(cloud.operations) == 4


def test_an_outage_ends_before_the_upload(cloud):
    cloud.fail_next = 100
    cloud.deploy().fails(1, "answered 503", "Run the same command again")
    assert (len(cloud.requests), cloud.gcs.objects) == (vertex_api.ATTEMPTS, {})


def test_an_unfinished_upload_is_not_registered(cloud):
    cloud.gcs.writes_left = 2
    cloud.deploy().fails(1, "The upload is unfinished")
    assert not cloud.operations
    cloud.gcs.writes_left = None
    cloud.deploy().passes()
    assert len(cloud.gcs.written) == len(cloud.gcs.objects)


def test_a_repository_at_a_url_and_a_dedicated_endpoint(cloud, repository):
    cloud.gcs.objects |= {f"bucket/built/{name}": data for name, data in contents(repository).items()}
    call = cloud.deploy("--dedicated", repository="gs://bucket/built").passes().out
    assert call.startswith("gcloud storage cat gs://bucket/models/")
    assert " https://small-ens.prediction.invalid/v1/" in call
    cloud.deploy("--endpoint-id", "shared").passes()
    cloud.deploy("--endpoint-id", "shared", "--dedicated").fails(2, "is a shared one")


def test_a_long_numeric_id_can_only_name_an_existing_endpoint(cloud):
    cloud.deploy("--endpoint-id", "1234567890").fails(2, "--endpoint-id", "at most 9 digits")
    assert (cloud.gcs.objects, cloud.counts) == ({}, (0, 0, 0))
    cloud.deploy("--endpoint-id", "123456789").passes()
    given = "1234567890123456789"
    name = f"projects/shop/locations/us-central1/endpoints/{given}"
    cloud.endpoints[given] = {"name": name, "deployedModels": [], "trafficSplit": {}}
    cloud.deploy("--endpoint-id", given).passes()
    assert len(cloud.endpoints[given]["deployedModels"]) == 1


def test_cuda_13_is_mentioned_only_with_a_gpu_and_an_image_that_has_it(cloud, tmp_path):
    gpu = ["--dry-run", "--accelerator", "NVIDIA_L4"]
    assert "CUDA 13" in cloud.deploy(*gpu).passes().err
    assert "CUDA" not in cloud.deploy("--dry-run").passes().err
    spec = {"name": "Small", "workflow": {"path": str(CRITEO / "workflow"), "columns": ["I1"]}}
    older = build(tmp_path, spec, "--set", "target.image=nvcr.io/nvidia/tritonserver:25.02-py3")
    assert "CUDA" not in cloud.deploy(*gpu, repository=older).passes().err


def test_dry_run(cloud, repository, monkeypatch):
    monkeypatch.chdir(repository.parent)
    described = json.loads(cli("deploy", "vertex", *FLAGS, "--api-endpoint", cloud.url, "--dry-run").passes().out)
    assert not cloud.requests + cloud.gcs.requests
    assert described["call"] == cloud.deploy().passes().out.strip()
    assert described["deployedModel"]["id"] in cloud.endpoints["small-ens"]["trafficSplit"]


def test_a_gpu_step_needs_an_accelerator(cloud, tmp_path):
    native = build(tmp_path, criteo_spec(runtime="native"))
    cloud.deploy(repository=native).fails(2, "deepfm/config.pbtxt", "runs on GPU 0", "--accelerator")
    assert not cloud.requests
    cloud.deploy("--accelerator", "NVIDIA_TESLA_T4", repository=native).passes()


@pytest.mark.parametrize("name", ["request.json", "manifest.json", "added.txt"])
def test_a_changed_repository_is_refused(cloud, repository, tmp_path, name):
    copy = shutil.copytree(repository, tmp_path / "copy")
    (copy / name).write_text(json.dumps({**json.loads((copy / "manifest.json").read_text()), "root": "/edited"}))
    cloud.deploy(repository=copy).fails(1, name, "--force")


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--region", "us-central1-a"], "not a zone"),
        (["--project", "My Shop"], "display name"),
        (["--bucket", "bucket/models"], "gs://BUCKET/PREFIX"),
        (["--model-id", "1st"], "--model-id"),
        (["--endpoint-id", "a_b"], "--endpoint-id"),
        (["--accelerator", "NVIDIA_L44"], "Did you mean 'NVIDIA_L4'?"),
        (["--accelerator", "NVIDIA_TESLA_A100"], "--machine-type"),
        (["--accelerator-count", 2], "Add --accelerator"),
        (["--min-replicas", 3, "--max-replicas", 2], "below --min-replicas"),
        (["--traffic", 101], "--traffic"),
        (["--api-endpoint", "http://vertex.invalid"], "unencrypted"),
    ],
)
def test_bad_flags(cloud, flags, phrase):
    cloud.deploy("--dry-run", *flags).fails(2, phrase)


def test_a_missing_extra(cloud, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.cloud.aiplatform_v1", None)
    assert cloud.deploy().fails(1, "pip install '.[gcp]'").err.count("\n") == 1
