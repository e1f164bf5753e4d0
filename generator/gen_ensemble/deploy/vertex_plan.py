"""Decides what a deployment to Vertex AI consists of, without calling any service.

Every id follows from the inputs, so that a rerun finds what an earlier run created.
"""

from __future__ import annotations

import hashlib
import ipaddress
import json
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gen_ensemble.errors import Error, Problem, SpecError, listing, suggest
from gen_ensemble.repository import transfer
from gen_ensemble.repository.config import CONFIG, read_config
from gen_ensemble.repository.manifest import MANIFEST, files_in, read_manifest
from gen_ensemble.runtime.runners.feast_client import variables

PORT = 8080
HEALTH_ROUTE = "/health"
PREDICT_ROUTE = "/predict"
# In a traffic split, this key stands for the deployment that the request creates.
NEW = "0"
_PROBE_SECONDS = 10
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


@dataclass(frozen=True)
class VertexOptions:
    """The flags of `deploy vertex`, under the same names."""

    project: str
    region: str
    image: str
    bucket: str
    machine_type: str | None
    accelerator: str | None
    accelerator_count: int | None
    min_replicas: int
    max_replicas: int | None
    traffic: int
    service_account: str | None
    model_id: str | None
    endpoint_id: str | None
    dedicated: bool
    shared_memory: int
    startup_timeout: int
    timeout: int
    api_endpoint: str | None

    @property
    def api(self) -> str:
        return (self.api_endpoint or f"https://{self.region}-aiplatform.googleapis.com").rstrip("/")

    @property
    def parent(self) -> str:
        return f"projects/{self.project}/locations/{self.region}"

    @property
    def gpus(self) -> int:
        return (self.accelerator_count or 1) if self.accelerator else 0

    @property
    def machine(self) -> str | None:
        if self.machine_type:
            return self.machine_type
        if self.accelerator == "NVIDIA_L4":
            return {1: "g2-standard-4", 2: "g2-standard-24", 4: "g2-standard-48", 8: "g2-standard-96"}.get(self.gpus)
        return "n1-standard-4" if self.accelerator in (None, "NVIDIA_TESLA_T4") else None


@dataclass(frozen=True)
class Deployment:
    """The three resources are in the JSON form of the API."""

    options: VertexOptions
    model_id: str
    endpoint_id: str
    model: dict[str, Any]
    endpoint: dict[str, Any]
    deployed_model: dict[str, Any]

    @property
    def model_name(self) -> str:
        return f"{self.options.parent}/models/{self.model_id}"

    @property
    def endpoint_name(self) -> str:
        return f"{self.options.parent}/endpoints/{self.endpoint_id}"


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_options(options: VertexOptions, accelerators: Collection[str]) -> None:
    if problems := list(_problems(options, accelerators)):
        raise SpecError.of(problems)


def _problems(options: VertexOptions, accelerators: Collection[str]) -> Iterator[Problem]:
    for name, pattern, remedy in (
        ("project", r"[a-z0-9][a-z0-9.:-]*", "Give the project's id or number, not its display name."),
        ("region", r"[a-z]+(-[a-z]+)+\d+", "Give a region such as us-central1, not a zone."),
        ("image", r"[\w.:-]+/[\w./:@-]+", "Give the pushed image, as REGION-docker.pkg.dev/PROJECT/REPO/IMAGE:TAG."),
        ("bucket", r"gs://[a-z0-9][a-z0-9._-]*(/(?!\.\.?(/|$))[^/#?*\[\]\x00-\x1f]+)*/?", "Give gs://BUCKET/PREFIX."),
        ("machine_type", r"[a-z][a-z0-9-]+", "Give a machine type such as n1-standard-4."),
        ("service_account", r"[^@\s]+@[^@\s]+", "Give the account's email address."),
        ("model_id", r"[a-z_][a-z0-9_-]{0,62}", "Use up to 63 of a-z, 0-9, _ and -, with no digit or - first."),
        ("endpoint_id", r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?|[1-9]\d{0,18}", "Use up to 63 of a-z, 0-9 and inner -."),
        ("api_endpoint", r"https?://[\w.:\[\]-]+/?", "Give a URL with no path, such as https://HOST."),
    ):
        value = getattr(options, name)
        if value is not None and not re.fullmatch(pattern, value, re.ASCII):
            yield Problem(f"{value!r} is not valid here", remedy, "--" + name.replace("_", "-"))
    if options.api.startswith("http://") and not is_loopback(options.api):
        yield Problem("your credentials would travel unencrypted", "Use https://.", "--api-endpoint")
    if options.accelerator is None:
        if options.accelerator_count is not None:
            yield Problem("there is no accelerator to count", "Add --accelerator.", "--accelerator-count")
    elif options.accelerator not in accelerators:
        remedy = suggest(options.accelerator, accelerators)
        yield Problem(f"there is no accelerator {options.accelerator!r}", remedy, "--accelerator")
    elif options.machine is None:
        cause = f"there is no default machine for {options.gpus} x {options.accelerator}"
        yield Problem(cause, "Name one that carries them.", "--machine-type")
    if options.max_replicas is not None and options.max_replicas < options.min_replicas:
        yield Problem(f"it is below --min-replicas, {options.min_replicas}", "Raise it.", "--max-replicas")


def plan(repository: Path, options: VertexOptions) -> Deployment:
    digest = transfer.verify(repository)
    manifest = read_manifest(repository)
    if added := [name for name in files_in(repository) if name not in manifest.files and name != MANIFEST]:
        raise Error(
            f"the build did not write these files, so its digest does not cover them: {listing(added, 6)}",
            "Move them away, or build again with --force.",
            where=repository,
        )
    _check_gpus(repository, options.gpus)

    name = re.sub(r"[^a-z0-9]+", "-", manifest.entry.lower()).strip("-")
    name = (name if name[:1].isalpha() else f"m-{name}")[:63].rstrip("-")
    model_id = options.model_id or name
    endpoint_id = options.endpoint_id or name
    container = {
        "imageUri": options.image,
        "ports": [{"containerPort": PORT}],
        "healthRoute": HEALTH_ROUTE,
        "predictRoute": PREDICT_ROUTE,
        "sharedMemorySizeMb": options.shared_memory,
        "deploymentTimeout": f"{options.startup_timeout}s",
        # Triton opens its port only after loading. Without this probe, Vertex AI restarts it after 40 seconds.
        "startupProbe": {
            "exec": {"command": ["curl", "--fail", "--silent", f"http://127.0.0.1:{PORT}{HEALTH_ROUTE}"]},
            "periodSeconds": _PROBE_SECONDS,
            "timeoutSeconds": _PROBE_SECONDS,
            "failureThreshold": -(-options.startup_timeout // _PROBE_SECONDS),
        },
    }
    if passed := list(_live_settings([table.name for table in manifest.contract.live])):
        container["env"] = passed
    alias = f"build-{_fingerprint(digest, container)[:20]}"
    model = {
        "displayName": model_id,
        "versionAliases": [alias],
        "versionDescription": f"gen-ensemble build {digest}",
        "artifactUri": f"{options.bucket.rstrip('/')}/{digest}",
        "containerSpec": container,
    }
    machine: dict[str, Any] = {"machineType": options.machine}
    if options.accelerator:
        machine |= {"acceleratorType": options.accelerator, "acceleratorCount": options.gpus}
    deployed: dict[str, Any] = {
        "displayName": f"{model_id}-{alias}",
        "dedicatedResources": {
            "machineSpec": machine,
            "minReplicaCount": options.min_replicas,
            "maxReplicaCount": options.max_replicas or options.min_replicas,
        },
        **({"serviceAccount": options.service_account} if options.service_account else {}),
    }
    deployed["id"] = str(10**9 + int(_fingerprint(deployed), 16) % 10**9)
    endpoint = {"displayName": endpoint_id, "dedicatedEndpointEnabled": options.dedicated}
    return Deployment(options, model_id, endpoint_id, model, endpoint, deployed)


def _live_settings(tables: list[str]) -> Iterator[dict[str, str]]:
    """Yields the live tables' settings from this environment.

    The container has none of our files, so a CA file travels as its certificates.
    """
    for name, setting in variables(tables).items():
        if not (value := os.environ.get(name)):
            continue
        if setting == "URL" and is_loopback(value):
            raise SpecError("Vertex AI cannot reach this machine's loopback", "Give the store's address.", where=name)
        if setting == "CA_FILE":
            try:
                text = value if "-----BEGIN" in value else Path(value).read_text(errors="replace")
            except OSError as error:
                raise SpecError(f"{value} cannot be read: {error.strerror}", "Name a PEM file.", where=name) from error
            # Such a file may hold a private key too.
            value = "".join(f"{certificate}\n" for certificate in _CERTIFICATE.findall(text))
            if not value:
                raise SpecError("it holds no certificate", "Name a PEM file.", where=name)
        # Vertex AI would expand $(NAME).
        yield {"name": name, "value": value.replace("$(", "$$(")}


def without_tokens(model: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy without tokens, which is safe to show."""
    container = model["containerSpec"]
    shown = [
        variable | {"value": "(hidden)"} if "_FEAST_TOKEN" in variable["name"] else variable
        for variable in container.get("env", ())
    ]
    return model | {"containerSpec": container | {"env": shown}} if shown else model


def _fingerprint(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _check_gpus(repository: Path, gpus: int) -> None:
    problems = []
    for path in sorted(repository.glob(f"*/{CONFIG}")):
        groups = [group for group in read_config(path.parent).instance_group if group.kind == group.KIND_GPU]
        needed = max((max(group.gpus, default=0) + 1 for group in groups), default=0)
        if needed > gpus:
            cause = f"this step runs on GPU {needed - 1}, and the machine would have {gpus or 'none'}"
            flag = f"--accelerator-count {needed}" if gpus else "--accelerator, such as NVIDIA_L4"
            problems.append(Problem(cause, f"Pass {flag}, or build the step for the CPU.", str(path)))
    if problems:
        raise SpecError.of(problems)


def split_traffic(current: Mapping[str, int], ours: str, percent: int) -> dict[str, int]:
    """The others share the rest in their present proportions. Where none has traffic, ours takes it all."""
    others = {name: share for name, share in sorted(current.items()) if name != ours and share}
    if not others:
        return {ours: 100}
    total = sum(others.values())
    rest = 100 - percent
    split = {name: share * rest // total for name, share in others.items()}
    for name in sorted(others, key=lambda name: -(others[name] * rest % total))[: rest - sum(split.values())]:
        split[name] += 1
    return {**split, ours: percent}


def raw_predict_call(deployment: Deployment, repository: Path | None, dedicated_host: str = "") -> str:
    """Returns a shell command that sends the sample request, from the uploaded copy if there is no local repository."""
    host = f"https://{dedicated_host.removeprefix('https://')}" if dedicated_host else deployment.options.api
    token = "" if is_loopback(host) else ' -H "Authorization: Bearer $(gcloud auth print-access-token)"'
    body = f"@{repository.absolute() / 'request.json'}" if repository else "@-"
    url = f"{host}/v1/{deployment.endpoint_name}:rawPredict"
    call = f"curl -sS{token} {shlex.join(['-H', 'Content-Type: application/json', '--data-binary', body, url])}"
    uploaded = shlex.quote(f"{deployment.model['artifactUri']}/request.json")
    return call if repository else f"gcloud storage cat {uploaded} | {call}"
