"""The files that ship a repository: Dockerfile, entrypoint, Compose and Cloud Build."""

from __future__ import annotations

import functools
import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import jinja2

from gen_ensemble.deploy.wheel import PACKAGE, TEMPLATES, WHEEL_NAME, gateway_requirements, own_wheel, zipped
from gen_ensemble.repository.manifest import Manifest
from gen_ensemble.repository.steps import Content, StepPlan
from gen_ensemble.runtime.runners.feast_client import variables

_RENDERED = ("Dockerfile.triton", ".dockerignore", "entrypoint.sh", "compose.yaml", "cloudbuild.yaml")
# The modules that the image runs. They import only each other and the standard library.
_ENTRYPOINT_MODULES = (
    "errors",
    "deploy/copying",
    "deploy/stores",
    *(f"deploy/entrypoint/{name}" for name in ("fetch", "liveness", "main", "settings", "start")),
    *(f"deploy/releases/{name}" for name in ("config_text", "follower", "layout", "placeholder", "trial")),
    "repository/instances",
    "repository/relocation",
    "runtime/triton_api",
    "runtime/triton_process",
)
_MAIN = b"import sys\nfrom gen_ensemble.deploy.entrypoint.main import main\nsys.exit(main(*sys.argv[1:]))\n"


@dataclass(frozen=True)
class Recipe:
    """How Cloud Build repeats this build."""

    arguments: Sequence[str]
    extras: Sequence[str]
    # False where the submitted folder is gen-ensemble's own source.
    needs_wheel: bool


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"shell": _shell, "json": lambda value: json.dumps(value, ensure_ascii=False)}
    return environment


def container_files(plan: StepPlan, manifest: Manifest, recipe: Recipe, gateway: bool) -> dict[str, Content]:
    steps = [wired.step for wired in plan.steps]
    values = {
        "entry": plan.entry,
        "slug": re.sub(r"[^a-z0-9]+", "-", plan.entry.removesuffix("_ens").lower()).strip("-"),
        "root": manifest.root,
        "image": manifest.image,
        "gpu": any(step.device == "gpu" for step in steps),
        "first_step": steps[0],
        "packages": sorted({package for step in steps for package in step.packages}),
        "python": next((step.python for step in steps if step.python), None),
        "recipe": recipe,
        "live": variables([table.name for table in manifest.contract.live]),
        "gateway": gateway,
        "wheel": WHEEL_NAME,
        "gateway_requirements": gateway_requirements() if gateway else [],
    }

    def render(name: str) -> bytes:
        return _templates().get_template(f"{name.lstrip('.')}.j2").render(values).encode()

    files: dict[str, Content] = {name: render(name) for name in _RENDERED}
    if gateway:  # That folder is the image's context, so the models are never sent to Docker for it.
        files["container/Dockerfile.gateway"] = render("Dockerfile.gateway")
    files["container/entrypoint.pyz"] = _entrypoint_program()
    if recipe.needs_wheel or gateway:
        files[f"container/{WHEEL_NAME}"] = own_wheel()
    return files


@functools.cache
def _entrypoint_program() -> bytes:
    """Returns a zip file that Python runs as it is."""
    members = {"__main__.py": _MAIN}
    for module in _ENTRYPOINT_MODULES:
        path = PurePosixPath("gen_ensemble", f"{module}.py")
        members[str(path)] = (PACKAGE / f"{module}.py").read_bytes()
        members |= {f"{package}/__init__.py": b"" for package in path.parents if package.name}
    return zipped(members)


def _shell(text: str) -> str:
    """One word for bash, on one line."""
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in text.encode(errors="surrogateescape")) + "'"
