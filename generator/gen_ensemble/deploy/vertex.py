"""Deploys a repository to Vertex AI: upload, model version, endpoint, deployment, traffic."""

from __future__ import annotations

import json
import logging
import shlex
from pathlib import Path
from typing import Any

from gen_ensemble.data import storage
from gen_ensemble.deploy.vertex_api import Api, sdk
from gen_ensemble.deploy.vertex_plan import (
    NEW,
    Deployment,
    VertexOptions,
    check_options,
    plan,
    raw_predict_call,
    split_traffic,
    without_tokens,
)
from gen_ensemble.errors import SpecError
from gen_ensemble.repository import images, transfer
from gen_ensemble.repository.manifest import find_repository, read_manifest

log = logging.getLogger(__name__)
# The ids that Vertex AI itself gives to endpoints are longer.
_NEW_ID_DIGITS = 9


def deploy(location: str, options: VertexOptions, dry_run: bool) -> str:
    """Returns the command that calls the endpoint or, for a dry run, a JSON description of the work."""
    check_options(options, [kind.name for kind in sdk().AcceleratorType if kind.name.startswith("NVIDIA")])
    if not options.image.startswith(f"{options.region}-docker.pkg.dev/"):
        log.warning("Vertex AI expects the image in Artifact Registry, at %s-docker.pkg.dev.", options.region)
    with transfer.local_copy(location) as folder:
        repository = find_repository(folder)
        lasting = repository if storage.local_path(location) else None
        deployment = plan(repository, options)
        _mention_driver(repository, options)
        if passed := [variable["name"] for variable in deployment.model["containerSpec"].get("env", ())]:
            log.info("The container gets %s. Whoever may view the model can read them.", ", ".join(passed))
        if dry_run:
            return _describe(deployment, lasting)
        api = Api(options)
        # Wrong credentials or a wrong endpoint should fail before a long upload.
        _check_endpoint(api, deployment)
        transfer.upload_repository(repository, storage.locate(deployment.model["artifactUri"]))
    version = _register(api, deployment)
    _create_endpoint(api, deployment)
    endpoint = _route(api, deployment, _deploy(api, deployment, version))
    _report(deployment, endpoint)
    return raw_predict_call(deployment, lasting, endpoint.dedicated_endpoint_dns)


def _mention_driver(repository: Path, options: VertexOptions) -> None:
    """The API can neither tell nor choose the driver, and a start that fails shows only after a long wait."""
    warning = images.driver_warning(read_manifest(repository).image, "Vertex AI's GPU driver")
    if options.accelerator and warning:
        log.warning("%s", warning)


def _describe(deployment: Deployment, repository: Path | None) -> str:
    log.info("Dry run: nothing is uploaded or created. A real run skips whatever exists already.")
    described = {
        "model": {"name": deployment.model_name, **without_tokens(deployment.model)},
        "endpoint": {"name": deployment.endpoint_name, **deployment.endpoint},
        "deployedModel": deployment.deployed_model,
        "traffic": deployment.options.traffic,
        "call": raw_predict_call(deployment, repository, "DEDICATED_DNS" if deployment.options.dedicated else ""),
    }
    return json.dumps(described, indent=2)


def _check_endpoint(api: Api, deployment: Deployment) -> None:
    endpoint = api.get(api.endpoints.get_endpoint, deployment.endpoint_name)
    if endpoint is None and deployment.endpoint_id.isdecimal() and len(deployment.endpoint_id) > _NEW_ID_DIGITS:
        raise SpecError(
            f"there is no endpoint {deployment.endpoint_id}, and a new one's id has at most {_NEW_ID_DIGITS} digits",
            "Check the id, --project and --region, or choose a shorter id or one that starts with a letter.",
            where="--endpoint-id",
        )
    if endpoint is not None and deployment.options.dedicated and not endpoint.dedicated_endpoint_enabled:
        cause = f"the endpoint {deployment.endpoint_id} exists, and is a shared one"
        raise SpecError(cause, "Leave this flag out, or choose another --endpoint-id.", where="--dedicated")


def _register(api: Api, deployment: Deployment) -> str:
    """Returns the version's resource name."""
    name = deployment.model_name

    def look() -> Any:
        return api.get(api.models.get_model, f"{name}@{deployment.model['versionAliases'][0]}")

    def request() -> dict[str, Any]:
        log.info("Registering %s", name)
        first = api.get(api.models.get_model, name) is None
        return {
            "parent": deployment.options.parent,
            "model": api.types.Model.from_json(json.dumps(deployment.model)),
            **({"model_id": deployment.model_id} if first else {"parent_model": name}),
        }

    model, existed = api.ensure(name, look, api.models.upload_model, request)
    if existed:
        log.info("Version %s of %s is this build already", model.version_id, name)
        if "@sha256:" not in deployment.options.image:
            log.warning("That version keeps the image it was registered with. If the tag has moved, give a new tag.")
    return f"{name}@{model.version_id}"


def _create_endpoint(api: Api, deployment: Deployment) -> None:
    name = deployment.endpoint_name

    def request() -> dict[str, Any]:
        log.info("Creating %s", name)
        endpoint = api.types.Endpoint.from_json(json.dumps(deployment.endpoint))
        return {"parent": deployment.options.parent, "endpoint_id": deployment.endpoint_id, "endpoint": endpoint}

    api.ensure(name, lambda: api.get(api.endpoints.get_endpoint, name), api.endpoints.create_endpoint, request)


def _deploy(api: Api, deployment: Deployment, version: str) -> Any:
    """Returns the endpoint, with the deployment on it."""
    name = deployment.endpoint_name
    ours = deployment.deployed_model["id"]

    def look() -> Any:
        endpoint = api.call(api.endpoints.get_endpoint, name, {"name": name})
        return endpoint if any(deployed.id == ours for deployed in endpoint.deployed_models) else None

    def request() -> dict[str, Any]:
        log.info("Deploying %s as %s", version, ours)
        current = api.call(api.endpoints.get_endpoint, name, {"name": name}).traffic_split
        deployed = api.types.DeployedModel.from_json(json.dumps({**deployment.deployed_model, "model": version}))
        split = split_traffic(current, NEW, deployment.options.traffic)
        return {"endpoint": name, "deployed_model": deployed, "traffic_split": split}

    return api.ensure(name, look, api.endpoints.deploy_model, request)[0]


def _route(api: Api, deployment: Deployment, endpoint: Any) -> Any:
    """Moves traffic to a deployment that was there already, as in a promotion or a rollback."""
    ours = deployment.deployed_model["id"]
    split = split_traffic(endpoint.traffic_split, ours, deployment.options.traffic)
    if endpoint.traffic_split.get(ours, 0) == split[ours]:
        return endpoint
    changed = api.types.Endpoint(name=deployment.endpoint_name, traffic_split=split)
    request = {"endpoint": changed, "update_mask": {"paths": ["traffic_split"]}}
    api.call(api.endpoints.update_endpoint, changed.name, request)
    return api.call(api.endpoints.get_endpoint, changed.name, {"name": changed.name})


def _report(deployment: Deployment, endpoint: Any) -> None:
    options = deployment.options
    ours = deployment.deployed_model["id"]
    share = endpoint.traffic_split.get(ours, 0)
    log.info("Deployment %s has %d%% of the traffic of %s", ours, share, deployment.endpoint_name)
    if share != options.traffic:
        log.warning("No other deployment has traffic, so --traffic %d could not apply.", options.traffic)
    for other in endpoint.deployed_models:
        if other.id != ours:
            command = ["gcloud", "ai", "endpoints", "undeploy-model", deployment.endpoint_id]
            command += [f"--project={options.project}", f"--region={options.region}", f"--deployed-model-id={other.id}"]
            log.warning(
                "Deployment %s (%s) still runs and is billed, with %d%% of the traffic. To remove it:\n  %s",
                other.id,
                other.display_name,
                endpoint.traffic_split.get(other.id, 0),
                shlex.join(command),
            )
