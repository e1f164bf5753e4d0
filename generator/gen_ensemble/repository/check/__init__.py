"""Finds what would stop a Triton repository from working, whoever wrote it. It runs none of its code."""

from __future__ import annotations

from pathlib import Path

from gen_ensemble.errors import Error, Problem
from gen_ensemble.repository import images
from gen_ensemble.repository.check.backends import check_backend
from gen_ensemble.repository.check.ensemble import check_ensemble
from gen_ensemble.repository.check.model import ModelFolder, check_model, read_model
from gen_ensemble.repository.check.parameter_server import check_parameter_server
from gen_ensemble.repository.check.paths import check_paths
from gen_ensemble.repository.manifest import is_ours, read_manifest


def read_models(repository: Path) -> tuple[dict[str, ModelFolder | None], list[Problem]]:
    """Returns every model by name. One that cannot be read is None."""
    models: dict[str, ModelFolder | None] = {}
    problems = []
    for folder in sorted(path for path in repository.iterdir() if path.is_dir()):
        try:
            models[folder.name] = read_model(folder)
        except Error as error:
            models[folder.name] = None
            problems += error.problems
    return models, problems


def check_repository(repository: Path, image: str | None = None, root: str | None = None) -> list[Problem]:
    models, problems = read_models(repository)
    if not models:
        return [Problem("there are no models here", "Give the folder that holds the model folders.", str(repository))]
    if is_ours(repository):
        try:
            manifest = read_manifest(repository)
            image = image or manifest.image
            root = root or manifest.root
            missing = [repository / name for name in manifest.files if not (repository / name).exists()]
            problems += [
                Problem("the manifest lists this file, but it is missing", "Build again.", str(p)) for p in missing
            ]
        except Error as error:
            problems += error.problems
    readable = [model for model in models.values() if model]
    image = image or images.default_image({model.backend for model in readable})
    for model in readable:
        problems += check_model(model)
        problems += check_ensemble(model, models) if model.is_ensemble else check_backend(model, image)
    known = images.known_image(image)
    problems += check_parameter_server(repository, readable, known.release if known else "23.08")
    problems += check_paths(repository, root)
    return list(dict.fromkeys(problems))
