from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gen_ensemble.cli import terminal
from gen_ensemble.errors import SpecError

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Deploy a built repository.")


@app.command()
def vertex(
    project: Annotated[str, Option(metavar="ID", help="The Google Cloud project.")],
    region: Annotated[str, Option(metavar="NAME", help="Such as us-central1.")],
    image: Annotated[str, Option(metavar="URI", help="The pushed image of Dockerfile.triton.")],
    bucket: Annotated[str, Option(metavar="URL", help="gs://BUCKET/PREFIX, under which each build gets a folder.")],
    repo: Annotated[str, typer.Argument(metavar="REPO", help="A model_repository folder or URL.")] = "model_repository",
    machine_type: Annotated[str | None, Option(metavar="TYPE", help="Default: n1-standard-4, or G2 for an L4.")] = None,
    accelerator: Annotated[str | None, Option(metavar="TYPE", help="Such as NVIDIA_L4 or NVIDIA_TESLA_T4.")] = None,
    accelerator_count: Annotated[int | None, Option(metavar="N", min=1, max=64, help="Default: 1.")] = None,
    min_replicas: Annotated[int, Option(metavar="N", min=1, max=10_000, help="Replicas that always run.")] = 1,
    max_replicas: Annotated[int | None, Option(metavar="N", min=1, max=10_000, help="Default: the minimum.")] = None,
    traffic: Annotated[int, Option(metavar="PERCENT", min=0, max=100, help="This deployment's share.")] = 100,
    service_account: Annotated[str | None, Option(metavar="EMAIL", help="The container's identity.")] = None,
    model_id: Annotated[str | None, Option(metavar="ID", help="Default: the ensemble's name.")] = None,
    endpoint_id: Annotated[str | None, Option(metavar="ID", help="Default: the ensemble's name.")] = None,
    dedicated: Annotated[bool, Option("--dedicated", help="Create a dedicated endpoint, for larger bodies.")] = False,
    shared_memory: Annotated[int, Option(metavar="MB", min=64, max=2**24, help="The size of /dev/shm.")] = 1024,
    startup_timeout: Annotated[int, Option(metavar="SECONDS", min=60, max=7200, help="To fetch and load.")] = 1800,
    timeout: Annotated[int, Option(metavar="SECONDS", min=1, help="How long to wait for each operation.")] = 3600,
    api_endpoint: Annotated[str | None, Option(metavar="URL", help="Instead of the region's Vertex AI API.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would be created, as JSON.")] = False,
) -> None:
    """Upload, register and deploy to a Vertex AI endpoint. Safe to run again."""
    from gen_ensemble.deploy.vertex import deploy
    from gen_ensemble.deploy.vertex_plan import VertexOptions

    options = VertexOptions(
        project=project,
        region=region,
        image=image,
        bucket=bucket,
        machine_type=machine_type,
        accelerator=accelerator.upper().replace("-", "_") if accelerator else None,
        accelerator_count=accelerator_count,
        min_replicas=min_replicas,
        max_replicas=max_replicas,
        traffic=traffic,
        service_account=service_account,
        model_id=model_id,
        endpoint_id=endpoint_id,
        dedicated=dedicated,
        shared_memory=shared_memory,
        startup_timeout=startup_timeout,
        timeout=timeout,
        api_endpoint=api_endpoint,
    )
    print(deploy(repo, options, dry_run))


@app.command()
def kubernetes(
    repo: terminal.Repo,
    image: Annotated[str, Option(metavar="URI", help="The pushed image of Dockerfile.triton.")],
    out: Annotated[str, Option("--out", "-o", metavar="DIR", help="The folder for NAME.yaml.")],
    kserve: Annotated[bool, Option("--kserve", help="Write a KServe InferenceService instead.")] = False,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="Default: from the ensemble's name.")] = None,
    namespace: Annotated[str | None, Option(metavar="NAME", help="Default: that of kubectl.")] = None,
    source: Annotated[str | None, Option(metavar="URL", help="gs:// or pvc://CLAIM/PATH. Default: the image.")] = None,
    control: Annotated[str, Option(metavar="MODE", help="none, or poll or explicit to watch --source.")] = "none",
    metrics: Annotated[bool, Option(help="Prometheus metrics on port 8002.")] = True,
    min_replicas: Annotated[int | None, Option(metavar="N", min=1, max=10_000, help="Default: 2; explicit: 1.")] = None,
    max_replicas: Annotated[
        int | None, Option(metavar="N", min=1, max=10_000, help="Default: 10; explicit: 1.")
    ] = None,
    cpu: Annotated[str | None, Option(metavar="CORES", help="To request. Default: an estimate.")] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="Request and limit. Default: an estimate.")] = None,
    service_account: Annotated[str | None, Option(metavar="NAME", help="The pods' identity.")] = None,
    feast_url: Annotated[list[str] | None, Option(metavar="[TABLE=]URL", help="Default: the spec's.")] = None,
    feast_secret: Annotated[str | None, Option(metavar="NAME", help="Holds the token. Default: NAME-feast.")] = None,
    gateway_image: Annotated[
        str | None, Option(metavar="URI", help="The pushed image of Dockerfile.gateway, to put in front of Triton.")
    ] = None,
    gateway_secret: Annotated[
        str | None, Option(metavar="NAME", help="Holds GEN_ENSEMBLE_API_KEY. Default: no key is asked for.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace a file that was edited, or is not ours.")] = False,
) -> None:
    """Write a Deployment, a Service and an autoscaler. No cluster is contacted."""
    from gen_ensemble.deploy.kubernetes import write_manifests
    from gen_ensemble.deploy.kubernetes_options import KubernetesOptions

    if "://" in out:
        raise SpecError("the manifests are written to a local folder", "Give one.", where="--out")
    options = KubernetesOptions(
        image=image,
        kserve=kserve,
        name=name,
        namespace=namespace,
        control=control,
        source=source,
        metrics=metrics,
        min_replicas=min_replicas,
        max_replicas=max_replicas,
        cpu=cpu,
        memory=memory,
        service_account=service_account,
        feast_url=feast_url or (),
        feast_secret=feast_secret,
        gateway_image=gateway_image,
        gateway_secret=gateway_secret,
    )
    path = write_manifests(Path(repo), options, Path(out), force)
    print(path)
    terminal.say(f"Next: kubectl apply -f {shlex.quote(str(path))}")
