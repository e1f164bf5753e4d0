"""A plan as the folders that Triton loads."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from gen_ensemble.repository.config import ensemble_config, step_config, write_config
from gen_ensemble.repository.manifest import files_in
from gen_ensemble.repository.steps import Content, Step, StepPlan

PARAMETER_SERVER = "ps.json"
_SHARED_SETTINGS = ("volatile_db", "persistent_db", "update_source")
_PLACEHOLDER = b"Triton needs this folder, and git and object stores drop empty ones.\n"


def write_repository(plan: StepPlan, repository: Path) -> None:
    for wired in plan.steps:
        write_step(wired.step, repository, plan.version)
    for name, content in plan.files.items():
        write_content(content, repository / name)
    write_content(_PLACEHOLDER, repository / plan.entry / str(plan.version) / "README.txt")
    write_config(ensemble_config(plan), repository / plan.entry)


def write_step(step: Step, repository: Path, version: int) -> None:
    for name, content in step.files.items():
        write_content(content, repository / step.name / str(version) / name)
    write_config(step_config(step), repository / step.name)
    if step.parameter_server:
        entry = dict(step.parameter_server)
        shared = {name: entry.pop(name) for name in _SHARED_SETTINGS if name in entry}
        text = json.dumps({"supportlonglong": True, **shared, "models": [entry]}, indent=2, ensure_ascii=False)
        write_content(f"{text}\n".encode(), repository / PARAMETER_SERVER)


def write_content(content: Content, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif not isinstance(content, Path):
        content(path)
    elif content.is_dir():
        for name in files_in(content):
            write_content(content / name, path / name)
    else:
        shutil.copyfile(content, path)
