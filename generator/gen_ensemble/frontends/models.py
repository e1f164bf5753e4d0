"""Hands a model of the spec to its framework."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from gen_ensemble.codegen.model_interface import Connected, Context, Serving
from gen_ensemble.errors import Error, Key
from gen_ensemble.frontends.artifacts import Artifacts
from gen_ensemble.models.checkpoints import refuse_checkpoint
from gen_ensemble.models.framework import placed
from gen_ensemble.models.registry import FRAMEWORKS
from gen_ensemble.spec.model import ModelSpec
from gen_ensemble.spec.rules import resolve

_UNPROVEN = "Unproven: that the model is fed as it was in training. `sample` and `expected` prove that."


@dataclass(frozen=True)
class SpecModel:
    section: ModelSpec
    step_name: str
    key: Key
    artifacts: Artifacts

    @property
    def framework(self) -> str:
        return self.section.framework

    def connect(self, make_context: Callable[..., Context], max_rows: int) -> Connected:
        spec = self.artifacts.spec
        step, _ = spec.step_settings(self.step_name)
        is_ranker = self.key == ("model",)
        context = make_context(
            name=self.step_name,
            path=resolve(self.artifacts.folder, self.section.path),
            serving=Serving(max_rows, spec.serving.version, step.instances or 1, step.device, spec.target.root),
            has_workflow=spec.workflow is not None,
            is_tower=self.key[:2] == ("retrieve", "sources"),
            has_sample=spec.sample is not None,
            # They are the scores of the top-level model, and settle nothing about another.
            has_expected=spec.expected is not None and is_ranker,
            described=tuple(spec.inputs),
        )
        refuse_checkpoint(context.path)
        framework = FRAMEWORKS[self.framework]
        try:
            model = framework.connect(context, framework.own_keys(self.section))
        except Error as error:
            error.problems = [placed(problem, self.key) for problem in error.problems]
            raise
        return model if not is_ranker or spec.expected else replace(model, notes=(*model.notes, _UNPROVEN))
