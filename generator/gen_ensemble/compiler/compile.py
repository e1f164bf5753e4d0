"""Compiles a spec to steps and a manifest: open the artifacts, plan, optimize, generate, and configure for serving."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gen_ensemble.codegen.generate import CodegenOptions, Generated, generate
from gen_ensemble.codegen.limits import Lengths
from gen_ensemble.compiler.outline import outline
from gen_ensemble.compiler.serving import choose_image, configure, fuses
from gen_ensemble.frontends.ambiguity import refuse_lookups_by_either_item
from gen_ensemble.frontends.artifacts import Artifacts, open_artifacts
from gen_ensemble.frontends.planner import plan_pipeline
from gen_ensemble.ir.plan import Plan
from gen_ensemble.ir.printing import plan_text
from gen_ensemble.passes.optimize import optimize
from gen_ensemble.repository.manifest import Manifest
from gen_ensemble.repository.steps import StepPlan
from gen_ensemble.spec.schema import Spec

# It takes a folder that lasts until the repository is written.
Planner = Callable[[Artifacts, Path], Plan]


@dataclass(frozen=True)
class Compiled:
    generated: Generated
    # The generated steps, with the spec's `serving` applied.
    steps: StepPlan
    # It lists no files yet.
    manifest: Manifest


def compile_spec(
    spec: Spec, folder: Path, scratch: Path, precompute: bool = True, planner: Planner | None = None
) -> Compiled:
    """The spec's relative paths start from `folder`. `scratch` must last until the steps are written."""
    artifacts = open_artifacts(spec, folder)
    planned = (planner or plan_pipeline)(artifacts, scratch)
    optimized = optimize(planned, precompute)
    serving = spec.serving
    max_lengths = Lengths(serving.max_text_length, serving.max_list_length)
    options = CodegenOptions(functools.partial(fuses, spec), max_lengths, serving.version)
    generated = generate(optimized, options, scratch)
    refuse_lookups_by_either_item(spec, [field.name for field in generated.contract.inputs])

    image = choose_image(spec, [wired.step for wired in generated.steps.steps])
    steps = replace(generated.steps, steps=configure(generated.steps.steps, spec, image))
    features = generated.features
    notes = (
        *(features.assumptions if features else ()),
        *generated.notes,
        *_ignored_settings(spec, generated, steps),
        *(features.serving_notes(image, generated.contract.inputs) if features else ()),
        *artifacts.column_types.notes.values(),
    )
    manifest = Manifest(
        steps.entry,
        spec.target.root,
        image,
        generated.contract,
        notes,
        dict(features.differences) if features else {},
        _summary(generated) | outline(spec, planned),
        stages=generated.stages,
        lineage=generated.lineage,
        lookups=generated.lookups,
        plans={"planned": plan_text(planned), "optimized": plan_text(optimized)},
    )
    return Compiled(generated, steps, manifest)


def _ignored_settings(spec: Spec, generated: Generated, steps: StepPlan) -> Iterator[str]:
    if generated.model is None:
        return
    if spec.serving.model.dynamic_batching and not any(wired.step.dynamic_batching for wired in steps.steps):
        yield "The model's inputs cannot be joined across requests, so dynamic batching stays off."
    backend = generated.model.step.backend
    if spec.serving.fuse and backend != "onnxruntime":
        yield f"The model runs on the {backend} backend, so there are no neighbours to fuse."


def _summary(generated: Generated) -> dict[str, Any]:
    packaged = generated.tables.packaged
    tables = {
        table.name or table.stage: {"key": table.key_name, "rows": table.row_count, "columns": list(table.fields)}
        for table in packaged
    }
    summary: dict[str, Any] = {"tables": tables} if tables else {}
    if generated.features is None:
        return summary
    request_tables = generated.request_tables
    read_columns = {
        *(field.name for field in generated.contract.inputs),
        *(column for table in packaged for column in table.fields),
        *(column for column in request_tables.fields if column in request_tables.suppliers),
    }
    return summary | generated.features.summary(read_columns)
