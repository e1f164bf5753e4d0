"""`deploy kubernetes`, judged by a real API server. The container suite runs the pod's settings and probes."""

import json
import re

import numpy as np
import onnx
import pytest
import yaml

from gen_ensemble.repository.manifest import read_manifest
from tests.support import ROOT, build, cli, criteo_spec, save_identity
from tests.support.kube_api import api_server

EXAMPLE = ROOT / "model_repository"
IMAGE = "registry.example/team/triton:1"
# A name that YAML 1.1 reads as false.
SPACE = "n"
ROUTES = {
    "Deployment": f"/apis/apps/v1/namespaces/{SPACE}/deployments",
    "Service": f"/api/v1/namespaces/{SPACE}/services",
    "HorizontalPodAutoscaler": f"/apis/autoscaling/v2/namespaces/{SPACE}/horizontalpodautoscalers",
}
PODS = f"/api/v1/namespaces/{SPACE}/pods"


@pytest.fixture(scope="module")
def api(tmp_path_factory, tool):
    tool("micromamba"), tool("openssl")
    with api_server(tmp_path_factory.mktemp("kubernetes")) as api:
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        space = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": SPACE, "labels": labels}}
        api.create("/api/v1/namespaces", json.dumps(space), dry_run=False)
        yield api


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    feast = {"url": "http://localhost:6566", "features": ["users:x"], "types": {"x": "float32", "user": "int64"}}
    tables = {"my-users": {"key": "user", "feast": feast}}
    return build(folder, {"name": "Live", "model": save_identity(folder), "tables": tables})


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return build(tmp_path_factory.mktemp("native"), criteo_spec(runtime="native"))


def deploy(repository, out, *flags):
    return cli("deploy", "kubernetes", repository, "--image", IMAGE, "-o", out, *flags)


def documents(repository, out, *flags):
    with open(deploy(repository, out, *flags).passes().out.strip()) as file:
        return re.split(r"^---\n", file.read(), flags=re.MULTILINE)


def admit_pod(api, pod):
    return api.create(PODS, json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": pod}))


def applied(api, repository, out, *flags):
    """The Deployment, the Service and the autoscaler, as the server understood them."""
    texts = documents(repository, out, "--namespace", SPACE, *flags)
    objects = [api.create(ROUTES[yaml.safe_load(text)["kind"]], text) for text in texts]
    assert [one["kind"] for one in objects] == list(ROUTES)
    admit_pod(api, pod_of(objects))
    return objects


def pod_of(objects):
    return objects[0]["spec"]["template"]["spec"]


def variables(pod):
    return {one["name"]: one.get("value") or one["valueFrom"] for one in pod["containers"][0]["env"]}


def test_the_objects_are_accepted_and_refer_to_each_other(api, tmp_path):
    deployment, service, autoscaler = objects = applied(api, EXAMPLE, tmp_path)
    (container,) = (pod := pod_of(objects))["containers"]
    assert service["spec"]["selector"].items() <= deployment["spec"]["template"]["metadata"]["labels"].items()
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert [ports[port["targetPort"]] for port in service["spec"]["ports"]] == [8000, 8001, 8002]
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": deployment["metadata"]["name"]}
    assert autoscaler["spec"]["scaleTargetRef"] == target
    assert container["readinessProbe"]["httpGet"]["path"] == "/v2/models/deepfm_ens/ready"
    assert pod["terminationGracePeriodSeconds"] > int(container["lifecycle"]["preStop"]["exec"]["command"][1]) + 30
    assert set(container["resources"]["requests"]) == {"cpu", "memory"}
    assert "volumes" not in pod


@pytest.mark.parametrize("metrics", ["--metrics", "--no-metrics"])
def test_the_gateway_is_the_only_way_to_triton_and_stops_first(api, tmp_path, metrics):
    flags = ["--gateway-image", "registry.example/gateway:1", "--gateway-secret", "1e3", metrics]
    _, service, autoscaler = objects = applied(api, EXAMPLE, tmp_path, *flags)
    pod = pod_of(objects)
    triton, gateway = pod["containers"]
    opened = {port["name"]: port["containerPort"] for one in (triton, gateway) for port in one.get("ports", ())}
    served = {port["port"]: opened[port["targetPort"]] for port in service["spec"]["ports"]}
    assert served == ({8080: 8080, 8002: 8002} if metrics == "--metrics" else {8080: 8080})
    assert {"--http-address=127.0.0.1", "--grpc-address=127.0.0.1"} <= set(triton["args"])
    assert all("exec" in triton[probe] for probe in ("startupProbe", "readinessProbe", "livenessProbe"))
    assert "tcpSocket" in gateway["livenessProbe"]
    # Without `optional`, no pod starts until the key is there.
    assert [one["valueFrom"] for one in gateway["env"]] == [
        {"secretKeyRef": {"name": "1e3", "key": "GEN_ENSEMBLE_API_KEY"}}
    ]
    triton_stop, gateway_stop = (int(one["lifecycle"]["preStop"]["exec"]["command"][1]) for one in (triton, gateway))
    assert 0 < gateway_stop <= triton_stop - 30 < pod["terminationGracePeriodSeconds"] - 60
    assert [one["containerResource"]["container"] for one in autoscaler["spec"]["metrics"]] == ["triton", "gateway"]


def test_a_gateway_without_a_key_is_pointed_out(tmp_path):
    assert "--gateway-secret" in deploy(EXAMPLE, tmp_path, "--gateway-image", "gateway:1").passes().err


def test_the_server_refuses_a_misspelt_field(api, tmp_path):
    text = documents(EXAMPLE, tmp_path)[0].replace("livenessProbe", "liveProbe")
    with pytest.raises(AssertionError, match="unknown field"):
        api.create(ROUTES["Deployment"], text)


def test_a_gpu_step_gets_a_gpu_and_a_python_step_shared_memory(api, native, tmp_path):
    pod = pod_of(applied(api, native, tmp_path, "--memory", "3Gi", "--source", "gs://b/p"))
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "3Gi", "nvidia.com/gpu": "1"}
    assert [mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]] == ["/dev/shm"]
    assert variables(pod)["AIP_STORAGE_URI"] == "gs://b/p"
    deploy(native, tmp_path, "--control", "poll", "--source", "gs://b/p").fails(2, "ps.json")


def test_requests_grow_with_the_instances_and_the_releases(tmp_path):
    def requests(repository, *flags):
        pod = pod_of([yaml.safe_load(documents(repository, tmp_path, *flags)[0])])
        asked = pod["containers"][0]["resources"]["requests"]
        return int(asked["cpu"]), int(asked["memory"].removesuffix("Mi"))

    section = save_identity(tmp_path)
    model = onnx.load(tmp_path / "m.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((2**20, 1), np.float32), "weights"))
    model.graph.ClearField("node")
    model.graph.node.append(onnx.helper.make_node("Cast", ["x"], ["at"], to=onnx.TensorProto.BOOL))
    model.graph.node.append(onnx.helper.make_node("Cast", ["at"], ["row"], to=onnx.TensorProto.INT64))
    model.graph.node.append(onnx.helper.make_node("GatherElements", ["weights", "row"], ["y"]))
    onnx.save(model, tmp_path / "m.onnx")
    many = build(tmp_path, {"name": "m", "model": section, "serving": {"model": {"instances": 64}}})
    cores, memory = requests(many)
    assert cores == 64
    assert memory >= 1024 + 64 * 4
    assert requests(many, "--control", "poll", "--source", "pvc://c")[1] >= 1024 + 3 * 64 * 4


def test_a_watched_claim_is_read_only_and_its_path_stays_text(api, tmp_path):
    flags = ["--control", "explicit", "--source", "pvc://y/modèles: #1/$(HOME)", "--no-metrics", "--name", "y"]
    _, service, autoscaler = objects = applied(api, EXAMPLE, tmp_path, *flags, "--service-account", "1e3")
    assert variables(pod := pod_of(objects)) == {
        "GEN_ENSEMBLE_CONTROL": "explicit",
        "GEN_ENSEMBLE_CORES": "2",
        "GEN_ENSEMBLE_CONTROL_TOKEN": {
            "secretKeyRef": {"name": "y-control", "key": "GEN_ENSEMBLE_CONTROL_TOKEN", "optional": True}
        },
        "GEN_ENSEMBLE_METRICS": "false",
        "GEN_ENSEMBLE_REPOSITORY": "/published/modèles: #1/$$(HOME)",
    }
    assert {"name": "published", "mountPath": "/published", "readOnly": True} in pod["containers"][0]["volumeMounts"]
    assert pod["serviceAccountName"] == "1e3"
    assert [port["name"] for port in service["spec"]["ports"]] == ["http", "grpc"]
    assert autoscaler["spec"]["maxReplicas"] == 1


def test_any_spec_name_gives_a_valid_name(api, tmp_path):
    names = ["9.Lives_", "No", "a" * 99 + "b", "a" * 99 + "c"]
    for name in names:
        repository = build(tmp_path, {"name": name, "model": save_identity(tmp_path)})
        probe = pod_of(applied(api, repository, tmp_path / "k"))["containers"][0]["readinessProbe"]
        assert probe["httpGet"]["path"] == f"/v2/models/{read_manifest(repository).entry}/ready"
    assert len(list((tmp_path / "k").iterdir())) == len(names)


def test_a_live_table_gets_its_address_and_an_optional_token(api, live, tmp_path):
    assert "the pod itself" in deploy(live, tmp_path).passes().err
    flags = ["--feast-url", "my-users=http://feast:80/a=b", "--feast-url", "http://other", "--feast-secret", "s"]
    found = variables(pod_of(applied(api, live, tmp_path, *flags)))
    assert found["GEN_ENSEMBLE_FEAST_URL_MY_USERS"] == "http://feast:80/a=b"
    for name in (f"GEN_ENSEMBLE_FEAST_{one}" for one in ("TOKEN", "TOKEN_MY_USERS", "CA_FILE")):
        assert found[name] == {"secretKeyRef": {"name": "s", "key": name, "optional": True}}
    deploy(live, tmp_path, "--feast-url", "my_users=http://a").fails(2, "Did you mean 'my-users'")
    assert "hunter2" not in deploy(live, tmp_path, "--feast-url", "http://me:hunter2@a").fails(2, "Secret").err


def test_a_live_tables_instances_ask_for_no_cores(live, tmp_path):
    (text,) = documents(live, tmp_path, "--kserve")
    (container,) = yaml.safe_load(text)["spec"]["predictor"]["containers"]
    assert container["resources"]["requests"]["cpu"] == "2"


def test_kserves_predictor_is_a_valid_pod(api, live, tmp_path):
    (text,) = documents(live, tmp_path, "--kserve", "--max-replicas", "1")
    predictor = yaml.safe_load(text)["spec"]["predictor"]
    scaling = [predictor.pop(key) for key in ("minReplicas", "maxReplicas", "scaleMetric", "scaleTarget")]
    assert scaling == [1, 1, "cpu", 70]
    assert predictor.pop("deploymentStrategy")["rollingUpdate"]["maxUnavailable"] == 0
    (container,) = admit_pod(api, predictor)["spec"]["containers"]
    assert (container["name"], len(container["ports"])) == ("kserve-container", 1)


@pytest.mark.parametrize("flags", [[], ["--cpu", "2500m", "--memory", "3Gi"], ["--cpu", "1.5"]], ids=" ".join)
def test_kserves_default_limits_do_not_stop_the_pod(api, native, tmp_path, flags):
    (text,) = documents(native, tmp_path, "--kserve", "--cpu", 4, *flags)
    pod = {
        "containers": yaml.safe_load(text)["spec"]["predictor"]["containers"],
        "volumes": [{"name": "shm", "emptyDir": {}}],
    }
    resources = pod["containers"][0]["resources"]
    # KServe's webhook fills these in, and the API server refuses a request that is above its limit.
    resources["limits"] = {"cpu": "1", "memory": "2Gi"} | resources["limits"]
    admit_pod(api, pod)


def test_a_gpu_image_with_cuda_13_is_pointed_out(tmp_path):
    spec = {"name": "m", "model": save_identity(tmp_path), "serving": {"model": {"device": "gpu"}}}
    assert "CUDA 13" in deploy(build(tmp_path, spec), tmp_path).passes().err
    assert "CUDA" not in deploy(EXAMPLE, tmp_path).passes().err


def test_only_its_own_unedited_file_is_replaced(tmp_path):
    path = tmp_path / "deepfm.yaml"
    deploy(EXAMPLE, tmp_path).passes()
    deploy(EXAMPLE, tmp_path, "--kserve").passes()
    ours = path.read_text()
    assert "InferenceService" in ours
    for text in (ours + "# mine\n", "mine", ""):
        path.write_text(text)
        deploy(EXAMPLE, tmp_path).fails(1, str(path), "--force")
        assert path.read_text() == text
    deploy(EXAMPLE, tmp_path, "--kserve", "--force").passes()
    assert (path.read_text(), list(tmp_path.iterdir())) == (ours, [path])
    deploy(EXAMPLE, path).fails(1, "cannot be written")


@pytest.mark.parametrize(
    "flags",
    [
        ["--image", "a b"],
        ["--name", "../a"],
        ["--name", "a" * 50, "--kserve"],
        ["--namespace", "A"],
        ["--control", "pol"],
        ["--control", "poll"],
        ["--source", "pvc://c/../etc"],
        ["--source", "/a/folder"],
        ["--cpu", "0"],
        ["--memory", "512m"],
        ["--max-replicas", "2", "--min-replicas", "3"],
        ["--feast-url", "http://a"],
        ["--gateway-image", "a b"],
        ["--gateway-image", "gateway:1", "--kserve"],
        ["--gateway-secret", "key"],
        ["--gateway-secret", "A", "--gateway-image", "gateway:1"],
        ["--out", "gs://b/p"],
    ],
    ids=" ".join,
)
def test_a_bad_flag_is_named_and_nothing_is_written(tmp_path, flags):
    deploy(EXAMPLE, tmp_path, *flags).fails(2, flags[0])
    assert not list(tmp_path.iterdir())


def test_instances_and_memory_follow_the_cores_that_a_pod_requests(tmp_path):
    def container(cpu):
        (text,) = documents(EXAMPLE, tmp_path / cpu, "--kserve", "--cpu", cpu)
        return yaml.safe_load(text)["spec"]["predictor"]["containers"][0]

    small, large = container("500m"), container("7500m")
    assert {"name": "GEN_ENSEMBLE_CORES", "value": "8"} in large["env"]
    small_mib, large_mib = (int(pod["resources"]["requests"]["memory"].removesuffix("Mi")) for pod in (small, large))
    assert large_mib - small_mib >= 7 * 3 * 128 - 256
