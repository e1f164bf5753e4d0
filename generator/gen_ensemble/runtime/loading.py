"""The part of `check` that needs a runner."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from gen_ensemble.errors import Problem
from gen_ensemble.repository.check import read_models
from gen_ensemble.repository.config import as_json
from gen_ensemble.runtime.runners import open_runner
from gen_ensemble.runtime.runners.base import ModelLocation, Unloadable


def loading_problems(repository: Path, known: Sequence[Problem]) -> list[Problem]:
    """Loads the ONNX models that are sound so far, since only the runtime knows their exact signatures."""
    problems = []
    for model in filter(None, read_models(repository)[0].values()):
        config = model.config
        # Triton completes the first kind of config, and supplies inputs or operators for the others.
        special = (
            not config.input
            or config.batch_input
            or config.HasField("sequence_batching")
            or config.model_operations.op_library_filename
        )
        if (
            model.backend != "onnxruntime"
            or special
            or any(Path(problem.where).is_relative_to(model.folder) for problem in known)
        ):
            continue
        for folder in model.loaded:
            try:
                open_runner(as_json(config) | {"backend": model.backend}, ModelLocation(folder))
            except Unloadable as error:
                problems.append(model.problem(str(error), "Make the config agree with the model's file."))
    return problems
