"""A repository's Kubernetes objects: a Deployment with its Service and autoscaler, or KServe's InferenceService."""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import Any

from gen_ensemble.deploy import kubernetes_gateway as gateway
from gen_ensemble.deploy.kubernetes_options import KubernetesOptions, check_options, default_name, feast_urls
from gen_ensemble.deploy.needs import Needs, measure
from gen_ensemble.deploy.sealed_yaml import write_sealed
from gen_ensemble.deploy.vertex_plan import is_loopback
from gen_ensemble.errors import SpecError
from gen_ensemble.repository import images, transfer
from gen_ensemble.repository.instances import CORES_VARIABLE
from gen_ensemble.repository.manifest import find_repository, read_manifest
from gen_ensemble.repository.write import PARAMETER_SERVER
from gen_ensemble.runtime.runners.feast_client import variable, variables
from gen_ensemble.runtime.triton_api import TOKEN_VARIABLE

log = logging.getLogger(__name__)
Object = dict[str, Any]
_HTTP, _GRPC, _METRICS = 8000, 8001, 8002
_MOUNT = "/published"
_CPU_PERCENT = 70
# A stopping pod is sent requests until every proxy has heard of it. Triton then drains for up to 30 seconds.
_LINGER_SECONDS, _DRAIN_SECONDS = 10, 40
# One release serves while the next loads, and the one before may still be draining.
_WATCHED_RELEASES = 3
# An update stops an old pod only once a new one is ready.
_ROLLOUT = {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": "25%"}}
_SECURITY = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
# KServe's limits are this many times the requests.
_KSERVE_HEADROOM = 2
_PROGRAM = "/opt/gen-ensemble/container/entrypoint.pyz"
# The Dockerfile of a format 1 or 2 build makes an image that lacks the program.
_LIVENESS_SCRIPT = (
    f"if [ -e {_PROGRAM} ]; then exec python3 -B {_PROGRAM} alive; fi; "
    f"exec curl -fsS http://127.0.0.1:{_HTTP}/v2/health/live"
)


def write_manifests(folder: Path, options: KubernetesOptions, out: Path, force: bool) -> Path:
    repository = find_repository(folder)
    manifest = read_manifest(repository)
    name = options.name or default_name(manifest.entry)
    check_options(options, name)
    transfer.verify(repository)
    if options.watches and PARAMETER_SERVER in manifest.files:
        cause = "HugeCTR reads ps.json only as the server starts, so this repository cannot be switched live"
        raise SpecError(cause, "Leave --control out, or build with `runtime: onnx`.", where="--control")
    given_cores = math.ceil(_millicores(options.cpu) / 1000) if options.cpu else None
    needs = measure(repository, manifest, _WATCHED_RELEASES if options.watches else 1, given_cores)
    if options.control == "explicit" and options.replicas[1] > 1:
        log.warning("In explicit mode `publish` needs a --url for each pod. With an autoscaler, use --control poll.")
    if options.control == "explicit":
        log.warning("`publish --url` needs the %s of the Secret %s-control. Create that first.", TOKEN_VARIABLE, name)
    if options.gateway_image and not options.gateway_secret:
        log.warning("The gateway will answer anyone in the cluster. To ask for an API key, pass --gateway-secret.")
    if needs.gpus and (warning := images.driver_warning(manifest.image, "the nodes' GPU driver")):
        log.warning("%s", warning)
    environment = _environment(name, needs, options) + _feast_environment(name, needs, options)
    pod = _pod(manifest.entry, needs, options, environment)
    objects = [_inference_service(name, pod, options)] if options.kserve else _deployment(name, pod, options)
    path = out / f"{name}.yaml"
    write_sealed(objects, path, force)
    return path


def _plain(name: str, value: str) -> Object:
    # Kubernetes would expand $(NAME).
    return {"name": name, "value": value.replace("$", "$$")}


def _from_secret(secret: str, key: str) -> Object:
    return {"name": key, "valueFrom": {"secretKeyRef": {"name": secret, "key": key, "optional": True}}}


def _claim(options: KubernetesOptions) -> tuple[str, str] | None:
    """The volume claim of --source, and the folder in it."""
    if not options.source or not options.source.startswith("pvc://"):
        return None
    claim, _, path = options.source.removeprefix("pvc://").partition("/")
    return claim, f"{_MOUNT}/{path}".rstrip("/")


def _environment(name: str, needs: Needs, options: KubernetesOptions) -> list[Object]:
    values = {"GEN_ENSEMBLE_CONTROL": options.control, "GEN_ENSEMBLE_METRICS": str(options.metrics).lower()}
    # A pod without a CPU limit sees all of its node's cores, but can count only on those that it requests.
    values[CORES_VARIABLE] = str(needs.cores)
    if options.source:
        claim = _claim(options)
        setting = "GEN_ENSEMBLE_REPOSITORY" if options.watches else "AIP_STORAGE_URI"
        values[setting] = claim[1] if claim else options.source
    token = [_from_secret(f"{name}-control", TOKEN_VARIABLE)] if options.watches else []
    return [*(_plain(key, value) for key, value in values.items()), *token]


def _feast_environment(name: str, needs: Needs, options: KubernetesOptions) -> list[Object]:
    if not needs.stores:
        if options.feast_url or options.feast_secret:
            flag = "--feast-url" if options.feast_url else "--feast-secret"
            raise SpecError("this repository has no live table", "Leave the flag out.", where=flag)
        return []
    urls = needs.stores | feast_urls(options.feast_url, needs.stores)
    for table, url in urls.items():
        if is_loopback(url):
            log.warning("The live table %s is read from %s, which is the pod itself. Pass --feast-url.", table, url)
    secret = options.feast_secret or f"{name}-feast"
    # The runner takes a CA file's text in place of its path.
    keys = [key for key, setting in variables(list(urls)).items() if setting != "URL"]
    return [
        *(_plain(variable("URL", table), url) for table, url in urls.items()),
        *(_from_secret(secret, key) for key in keys),
    ]


def _probe(path: str, period: int, failures: int, options: KubernetesOptions) -> Object:
    call: Object = {"httpGet": {"path": path, "port": _HTTP}}
    if options.gateway_image:  # The kubelet cannot reach a port on the pod's loopback.
        call = {"exec": {"command": ["curl", "-fsS", "--noproxy", "*", f"http://127.0.0.1:{_HTTP}{path}"]}}
    return call | {"periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}


def _lingering(seconds: int) -> Object:
    return {"preStop": {"exec": {"command": ["sleep", str(seconds)]}}}


def _liveness_probe(needs: Needs, options: KubernetesOptions) -> Object:
    """No route of Triton's notices that a Python step has died. A later release may bring such a step."""
    if not (needs.python or options.watches):
        return _probe("/v2/health/live", 10, 6, options)
    command = {"command": ["sh", "-c", _LIVENESS_SCRIPT]}
    return {"exec": command, "periodSeconds": 10, "timeoutSeconds": 10, "failureThreshold": 3}


def _millicores(quantity: str) -> float:
    return float(quantity[:-1]) if quantity.endswith("m") else 1000 * float(quantity)


def _resources(needs: Needs, options: KubernetesOptions) -> Object:
    requests = {"cpu": options.cpu or str(needs.cores), "memory": options.memory or f"{needs.memory_mib}Mi"}
    # An estimate is no ground for killing a server, and a limit on CPU would stall requests.
    limits = {"memory": options.memory} if options.memory else {}
    if options.kserve:  # It fills in limits of 1 CPU and 2Gi, and no pod starts whose requests are above its limits.
        limits["cpu"] = f"{round(_KSERVE_HEADROOM * _millicores(requests['cpu']))}m"
        limits.setdefault("memory", f"{_KSERVE_HEADROOM * needs.memory_mib}Mi")
    # Only a Triton in explicit mode reads a claim in place. Anything else is copied to the node's disk.
    if options.source and not (options.control == "explicit" and _claim(options)):
        copies = _WATCHED_RELEASES if options.watches else 2
        requests["ephemeral-storage"] = f"{1024 + copies * needs.size_mib}Mi"
    if needs.gpus:
        requests["nvidia.com/gpu"] = limits["nvidia.com/gpu"] = str(needs.gpus)
    return _present(requests=requests, limits=limits)


def _pod(entry: str, needs: Needs, options: KubernetesOptions, environment: list[Object]) -> Object:
    volumes: list[Object] = []
    mounts: list[Object] = []
    if needs.python or options.watches:  # a later release may bring a Python step
        volumes.append({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}})
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})
    if claim := _claim(options):
        volumes.append({"name": "published", "persistentVolumeClaim": {"claimName": claim[0], "readOnly": True}})
        mounts.append({"name": "published", "mountPath": _MOUNT, "readOnly": True})
    # KServe routes to one port.
    ports = {"http": _HTTP} if options.kserve else _triton_ports(options)
    linger_seconds = _LINGER_SECONDS + (gateway.DRAIN_SECONDS if options.gateway_image else 0)
    # No port opens until the models have loaded: ten minutes, and more at 10 MiB a second.
    startup_failures = 120 + needs.size_mib * (_WATCHED_RELEASES if options.watches else 1) // 50
    container = _present(
        name="kserve-container" if options.kserve else "triton",
        image=options.image,
        args=list(gateway.TRITON_FLAGS) if options.gateway_image else [],
        env=environment,
        ports=[{"name": name, "containerPort": port, "protocol": "TCP"} for name, port in ports.items()],
        resources=_resources(needs, options),
        startupProbe=_probe("/v2/health/live", 5, startup_failures, options),
        # A half-written step that nothing uses keeps the server as a whole from being ready.
        readinessProbe=_probe(f"/v2/models/{entry}/ready", 5, 3, options),
        livenessProbe=_liveness_probe(needs, options),
        lifecycle=_lingering(linger_seconds),
        securityContext=_SECURITY,
        volumeMounts=mounts,
    )
    containers = [container]
    if options.gateway_image:
        containers.append(gateway.container(_HTTP, _lingering(_LINGER_SECONDS), _SECURITY, options))
    return _present(
        serviceAccountName=options.service_account,
        terminationGracePeriodSeconds=linger_seconds + _DRAIN_SECONDS,
        tolerations=[{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}] if needs.gpus else [],
        containers=containers,
        volumes=volumes,
    )


def _triton_ports(options: KubernetesOptions) -> dict[str, int]:
    """Returns those that can be reached from outside the pod."""
    inference = {} if options.gateway_image else {"http": _HTTP, "grpc": _GRPC}
    return inference | ({"metrics": _METRICS} if options.metrics else {})


def _present(**values: object) -> Object:
    return {name: value for name, value in values.items() if value}


def _labels(name: str) -> Object:
    return {"app.kubernetes.io/name": name, "app.kubernetes.io/managed-by": "gen-ensemble"}


def _scraping(options: KubernetesOptions) -> Object:
    return {"prometheus.io/scrape": "true", "prometheus.io/port": str(_METRICS)} if options.metrics else {}


def _object(
    api: str, kind: str, name: str, options: KubernetesOptions, spec: Object, annotations: Object | None = None
) -> Object:
    metadata = _present(name=name, namespace=options.namespace, labels=_labels(name), annotations=annotations)
    return {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec}


def _deployment(name: str, pod: Object, options: KubernetesOptions) -> list[Object]:
    least, most = options.replicas
    # It has no `replicas`, which each apply would take back from the autoscaler.
    deployment = {
        "selector": {"matchLabels": _labels(name)},
        "strategy": _ROLLOUT,
        "template": {"metadata": _present(labels=_labels(name), annotations=_scraping(options)), "spec": pod},
    }
    opened = [port for container in pod["containers"] for port in container.get("ports", ())]
    ports = [{"name": port["name"], "port": port["containerPort"], "targetPort": port["name"]} for port in opened]
    autoscaler = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": name},
        "minReplicas": least,
        "maxReplicas": most,
        "metrics": _scaling_metrics(pod),
    }
    return [
        _object("apps/v1", "Deployment", name, options, deployment),
        _object("v1", "Service", name, options, {"selector": _labels(name), "ports": ports}),
        _object("autoscaling/v2", "HorizontalPodAutoscaler", name, options, autoscaler),
    ]


def _scaling_metrics(pod: Object) -> list[Object]:
    cpu = {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": _CPU_PERCENT}}
    if len(pod["containers"]) == 1:
        return [{"type": "Resource", "resource": cpu}]
    # In the pod's total, an idle container would hide a saturated one.
    return [
        {"type": "ContainerResource", "containerResource": cpu | {"container": container["name"]}}
        for container in pod["containers"]
    ]


def _inference_service(name: str, pod: Object, options: KubernetesOptions) -> Object:
    least, most = options.replicas
    scaling = {"minReplicas": least, "maxReplicas": most, "scaleMetric": "cpu", "scaleTarget": _CPU_PERCENT}
    predictor = {**scaling, "deploymentStrategy": _ROLLOUT, **pod}
    # Without Knative, which restricts hooks and volumes. Newer releases read this name as Standard.
    annotations = {"serving.kserve.io/deploymentMode": "RawDeployment", **_scraping(options)}
    spec = {"predictor": predictor}
    return _object("serving.kserve.io/v1beta1", "InferenceService", name, options, spec, annotations)
