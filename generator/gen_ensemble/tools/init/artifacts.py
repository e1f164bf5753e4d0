"""Finds the workflow and the model in a folder, such as one that merlin-systems exported."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.frontends.nvtabular.pickled import operators_in
from gen_ensemble.frontends.nvtabular.read import is_workflow, parse_file
from gen_ensemble.models.checkpoints import refuse_checkpoint
from gen_ensemble.models.framework import Framework
from gen_ensemble.models.registry import FRAMEWORKS
from gen_ensemble.repository.manifest import is_ours

_CHECKPOINT_SUFFIXES = (
    *(".ckpt", ".pth", ".safetensors", ".bin", ".h5", ".hdf5", ".index"),
    *(".joblib", ".pkl", ".pickle", ".sav", ".gz", ".npz"),
)
_SERVED = ("SelectionOp", "SubsetColumns", "TransformWorkflow", "PredictTensorflow", "PredictPyTorch")


def _framework(path: Path) -> Framework[Any] | None:
    found = [framework for framework in FRAMEWORKS.values() if framework.found_by.match(path)]
    named = [framework for framework in FRAMEWORKS.values() if framework.named_by.match(path)]
    return next(iter(found + named), None)


def framework_of(path: Path) -> Framework[Any]:
    refuse_checkpoint(path)
    if path.exists() and (found := _framework(path)):
        return found
    frameworks = sorted(FRAMEWORKS.values(), key=lambda framework: not framework.folder)
    folders = ", ".join(framework.folder for framework in frameworks if framework.folder)
    *suffixes, last = dict.fromkeys(suffix for framework in frameworks for suffix in framework.found_by.suffixes)
    raise SpecError(
        "this is no model that can be served" if path.exists() else "it does not exist",
        f"Give {folders}, or a {', '.join(suffixes)} or {last} file.",
        where=path,
    )


def holds_artifacts(path: Path) -> bool:
    """Tells whether it is a folder to search, and not itself a model."""
    return path.is_dir() and _framework(path) is None


def _contents(folder: Path) -> Iterator[Path]:
    """Leaves out what is hidden, our own builds, and the older versions of a Triton model."""
    for root, folders, files in os.walk(folder):
        here = Path(root)
        if is_ours(here):
            folders.clear()
            continue
        older = sorted(filter(str.isdecimal, folders), key=int)[:-1] if "config.pbtxt" in files else []
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in older)
        yield here
        yield from (here / name for name in sorted(files) if not name.startswith("."))
        yield from (here / name for name in folders if (here / name).is_symlink())


def models_in(folder: Path) -> list[Path]:
    return [
        path for path in _contents(folder) if any(framework.found_by.match(path) for framework in FRAMEWORKS.values())
    ]


def refuse_checkpoints_in(folder: Path) -> None:
    """Refuses a folder in which training left a checkpoint but no model, since a draft would leave that out."""
    refuse_checkpoint(folder)
    if not models_in(folder):
        for path in (path for suffix in _CHECKPOINT_SUFFIXES for path in loose_files(folder, suffix)):
            refuse_checkpoint(path, "To draft a spec without it, name the other files with --workflow or --table.")


def holds_only_data(folder: Path) -> bool:
    """Tells whether it is a folder without a workflow, a model or an ensemble."""
    is_trained = (is_workflow(path) or path.name == "ensemble.pkl" for path in _contents(folder))
    return folder.is_dir() and not any(is_trained) and not models_in(folder)


def loose_files(folder: Path, suffix: str) -> list[Path]:
    """Returns the files that are no part of a workflow."""
    paths = list(_contents(folder))
    workflows = set(filter(is_workflow, paths))
    return [path for path in paths if path.suffix == suffix and path.is_file() and workflows.isdisjoint(path.parents)]


def _only(found: list[Path], kind: str, folder: Path) -> Path | None:
    if len(found) > 1:
        names = listing(path.relative_to(folder) for path in found)
        towers = " For retrieval, give --query-tower and --item-tower too." if kind == "model" else ""
        raise SpecError(f"it holds several {kind}s: {names}", f"Choose one with --{kind}.{towers}", where=folder)
    return found[0] if found else None


def find_artifacts(folder: Path, workflow: Path | None, model: Path | None) -> tuple[Path | None, Path | None]:
    """Returns the workflow and the model. Those that are given are not looked for."""
    if not folder.is_dir():
        raise SpecError("this is not a folder", "Give a model's file with --model.", where=folder)
    paths = list(_contents(folder))
    for path in paths:
        if path.name == "ensemble.pkl":
            _refuse_other_operators(path)
    workflow = workflow or _only([path for path in paths if is_workflow(path)], "workflow", folder)
    model = model or _only(models_in(folder), "model", folder)
    if not (workflow or model):
        raise SpecError(
            "it holds no saved workflow and no model", "Name them with --workflow and --model.", where=folder
        )
    return workflow, model


def _refuse_other_operators(ensemble: Path) -> None:
    """A draft that left out retrieval, filtering or sampling would answer something else than the export does."""
    others = [name for name in parse_file(ensemble, operators_in) if name.removesuffix("Triton") not in _SERVED]
    if others:
        raise Error(
            f"this ensemble also runs {listing(others)}, which a draft would leave out",
            "To serve one workflow and one model of it, name their own paths with --workflow and --model.\n"
            "For its retrieval, add --query-tower, --embeddings and a --table for each feature view.",
            where=ensemble,
        )
