"""What Cloud Build needs in order to repeat a build."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

from gen_ensemble.deploy.container import Recipe
from gen_ensemble.models.registry import FRAMEWORKS
from gen_ensemble.spec.schema import Spec


def recipe(spec: Spec, path: Path, overrides: Sequence[str], root: str | None) -> Recipe:
    """The folder to submit is the nearest one that holds the spec and the artifacts that it names."""
    locations = [
        spec.sample,
        spec.expected,
        *(table.feast.repo if table.feast else table.path for table in spec.tables.values()),
        *(section.path for section in (spec.workflow, *spec.models().values()) if section),
        *spec.source_files().values(),
        *spec.vocabulary_files().values(),
    ]
    locations += spec.workflow.modules if spec.workflow else []
    up = max((Path(os.path.normpath(location)).parts.count("..") for location in locations if location), default=0)
    path = path.absolute()
    submitted = path.parents[min(up, len(path.parents) - 1)]
    arguments = [f"./{path.relative_to(submitted).as_posix()}", *(f"--set={text}" for text in overrides)]
    if root:
        arguments.append(f"--set=target.root={json.dumps(root, ensure_ascii=False)}")
    extras = ["gcp"]
    extras += dict.fromkeys(extra for model in spec.models().values() for extra in FRAMEWORKS[model.framework].extras)
    if any(key[-1] == "embeddings" and not path.endswith(".parquet") for key, path in spec.source_files().items()):
        extras.append("faiss")
    if spec.workflow and spec.workflow.engine == "nvtabular":
        extras.append("nvtabular")
    return Recipe(
        arguments=arguments, extras=extras, needs_wheel=not (submitted / "generator" / "gen_ensemble").is_dir()
    )
