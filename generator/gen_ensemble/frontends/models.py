"""Hands a model of the spec to its framework."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path

from gen_ensemble.codegen.emit.sources import Sources, View
from gen_ensemble.codegen.model_interface import Connected, Context, Serving
from gen_ensemble.errors import Error, Key
from gen_ensemble.models.framework import placed
from gen_ensemble.models.registry import FRAMEWORKS
from gen_ensemble.spec.model import ModelSpec
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import Spec


def connect_model(
    model: ModelSpec, name: str, place: Key, spec: Spec, sources: Sources, view: View, folder: Path, scratch: Path
) -> Connected:
    """`name` is its step's, and `place` the key at which it stands in the spec."""
    framework, step = FRAMEWORKS[model.framework], spec.serving.model
    context = Context(
        name=name,
        path=resolve(folder, model.path),
        serving=Serving(
            view.max_rows or sources.request.max_rows,
            spec.serving.version,
            step.instances,
            step.device,
            spec.target.root,
        ),
        has_workflow=spec.workflow is not None,
        is_tower=place != ("model",),
        has_sample=spec.sample is not None,
        # They are the scores of the top-level model, and settle nothing about another.
        has_expected=spec.expected is not None and place == ("model",),
        described=tuple(spec.inputs),
        known=sources.known,
        request=sources.request,
        column=functools.partial(sources.feature, view=view),
        raw=lambda name, wanted: view.resolver.broadcast(view.resolver.column(name, wanted)),
        cardinalities=sources.cardinalities,
        outputs=list(dict.fromkeys([*sources.outputs, *view.raw])),
        sample=view.sample,
        scratch=Path(tempfile.mkdtemp(dir=scratch)),
    )
    try:
        return framework.connect(context, framework.own_keys(model))
    except Error as error:
        error.problems = [placed(problem, place) for problem in error.problems]
        raise
