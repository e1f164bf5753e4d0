"""Compile an NVTabular workflow and a recommender into a Triton model repository."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gen_ensemble.errors import Error, SpecError
from gen_ensemble.version import __version__

if TYPE_CHECKING:
    from gen_ensemble.compiler.build import Built
    from gen_ensemble.runtime.client import Client
    from gen_ensemble.runtime.pipeline import Pipeline

__all__ = ["Error", "SpecError", "__version__", "build", "connect", "export", "load"]

# The imports below are deferred so that `--help` loads no numerical library.


def build(
    spec: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    root: str | None = None,
    overrides: Sequence[str] = (),
    force: bool = False,
) -> Built:
    """Compile a spec file. `overrides` are `KEY=VALUE` texts, as for `--set`."""
    from gen_ensemble.compiler import build

    return build.build(spec, out, root=root, overrides=overrides, force=force)


def export(
    folder: str | os.PathLike[str],
    model: Any,
    *,
    rows: Any,
    inputs: Any = None,
    encoders: Mapping[Any, Any] | None = None,
    method: str | None = None,
    name: str = "model",
    role: str | None = None,
    truncate: str | Mapping[str, str] | None = None,
) -> Path:
    """Write a live model, its encoders and a spec into a folder, and return the spec's path."""
    from gen_ensemble.tools.export import export

    return export.export(
        Path(folder),
        model,
        rows,
        inputs=inputs,
        encoders={} if encoders is None else encoders,
        method=method,
        name=name,
        role=role,
        truncate=truncate,
    )


def load(repo: str | os.PathLike[str]) -> Pipeline:
    """Open a built `model_repository` folder, to predict with it in this process."""
    from gen_ensemble.deploy.releases.reading import open_build
    from gen_ensemble.runtime.pipeline import Pipeline

    with contextlib.ExitStack() as files:
        pipeline = Pipeline(files.enter_context(open_build(os.fspath(repo))).repository)
        # A published release is read from a temporary copy, which must last as long as the pipeline.
        weakref.finalize(pipeline, files.pop_all().close)
    return pipeline


def connect(url: str, name: str | None = None) -> Client:
    """Reach a pipeline on a running server, to predict with it there. `name` is needed if the server has several."""
    from gen_ensemble.runtime.client import Client

    return Client(url, name)
