"""Joins preprocessing, the model and the response into a plan."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from gen_ensemble.columns import OUT, Field, type_name
from gen_ensemble.compiler.catalog import Catalog
from gen_ensemble.compiler.engine import PREFIX
from gen_ensemble.compiler.fuse import fuse
from gen_ensemble.compiler.ranking import Ranking, Scores, choose_scores, name_scores, rank_rows
from gen_ensemble.compiler.response import Response
from gen_ensemble.compiler.serving import choose_image, configure
from gen_ensemble.compiler.sources import Sources
from gen_ensemble.errors import Problems, SpecError
from gen_ensemble.graph.builder import Graph
from gen_ensemble.graph.column import Rows, common_rows
from gen_ensemble.graph.request import Wanted
from gen_ensemble.models.base import Connected, Context, onnx_step
from gen_ensemble.models.probe import evaluate
from gen_ensemble.plan.contract import KEPT_ROWS, PLACES, Contract
from gen_ensemble.plan.steps import Plan, Step, Wired
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.spec.schema import ModelSpec, Spec

# Imported on demand, because most import a framework.
_FRAMEWORKS = {
    "hugectr": "hugectr.connect",
    "pytorch": "pytorch.connect",
    "tensorflow": "tensorflow.connect",
    "onnx": "onnx_file",
}
TO_MODEL, FROM_MODEL = "to_model:", "from_model:"


@dataclass(frozen=True)
class Assembled:
    plan: Plan
    contract: Contract
    image: str
    notes: tuple[str, ...]
    differences: dict[str, list[str]]
    model: Connected | None
    ranking: Ranking | None


def assemble(spec: Spec, sources: Sources, model_path: Path | None, scratch: Path) -> Assembled:
    response, model, ranking = Response(sources.graph), None, None
    notes: tuple[str, ...] = ()
    try:
        if spec.model and model_path:
            model = _connect(spec, spec.model, model_path, sources, scratch)
            rows = model.rows
            ranking, ranked = _answer(spec, model, sources, response)
            notes = (*model.notes, *ranked)
        else:
            rows = _serve_columns(spec, sources, response)
    finally:  # a placeholder may have caused any other error
        sources.check_functions()
    if not (spec.top_k and spec.top_k.over == "rows"):
        response.add_identity(rows)
        _keep(spec, rows, sources, response)

    if rows.position:
        sources.graph.output(PLACES, rows.position, [-1])
    if rows.weight:
        sources.graph.output(KEPT_ROWS, rows.weight.sum(0, keep=True), [1])

    sources.request.finish()

    library = [sources.engine.step(f"{spec.name}_nvtabular")] if sources.engine else []
    read = {tensor.name for tensor in sources.graph.inputs}
    sent = {name for name in read if not name.startswith(PREFIX)} | {t.name for step in library for t in step.inputs}
    fields = tuple(field for field in sources.request.fields.values() if sent.intersection(field.tensors()))
    sources.inputs.refuse_unused(sources.request.fields)
    for tensor in response.tensors:
        if tensor.name in sent:
            raise SpecError(
                f"the request column {tensor.name} is named like an output, on which Triton would hang",
                "Rename the column.",
                key=("top_k",) if spec.top_k else ("name",),
            )
    image = choose_image(spec, model.step.backend if model else "onnxruntime")
    steps = [_wire_own(configure(step, spec, "workflow", image), read) for step in library]
    steps += _steps(spec, model, response, sources, image)
    if sources.engine:
        notes += sources.engine.notes(image)
    if model and spec.serving.model.dynamic_batching and not any(one.step.dynamic_batching for one in steps):
        notes += ("The model's inputs cannot be joined across requests, so dynamic batching stays off.",)
    if model and spec.serving.fuse and not _fuses(spec, model):
        notes += (f"The model runs on the {model.step.backend} backend, so there are no neighbours to fuse.",)

    plan = Plan(
        f"{spec.name}_ens",
        spec.serving.version,
        tuple(t for t in sources.graph.declared.values() if t.name in sent),
        tuple(response.tensors),
        tuple(steps),
        response.files,
    )
    contract = Contract(
        spec.serving.max_rows,
        fields,
        tuple(response.outputs.values()),
        sources.request.cohesion,
        top_k=spec.top_k.over if spec.top_k else None,
        k=spec.top_k.k if spec.top_k else 0,
        ranked_within=spec.top_k.group if spec.top_k else None,
        item=spec.top_k.item if spec.top_k else None,
        ordered_by=sources.request.ordered_by,
    )
    differences = sources.lowering.differences if sources.lowering else {}
    return Assembled(plan, contract, image, notes, differences, model, ranking)


def _fuses(spec: Spec, model: Connected) -> bool:
    return spec.serving.fuse and model.step.backend == "onnxruntime"


def _steps(spec: Spec, model: Connected | None, response: Response, sources: Sources, image: str) -> list[Wired]:
    steps = {"workflow": _wire_own(onnx_step(f"{spec.name}_nvt", response.first))}
    if model:
        last = _wire_own(onnx_step(f"{spec.name}_{'topk' if spec.top_k else 'out'}", response.last))
        outputs = {
            one.name: FROM_MODEL + one.name for one in model.step.outputs if FROM_MODEL + one.name in last.inputs
        }
        steps |= {"model": Wired(model.step, {name: TO_MODEL + name for name in model.inputs}, outputs), "top_k": last}
        if _fuses(spec, model):

            def sample() -> Tensors:
                return dict(zip(model.inputs, evaluate(list(model.inputs.values()), sources.sample()), strict=True))

            steps = {"model": _wire_own(fuse(spec.name, list(steps.values()), sample))}
    return [replace(wired, step=configure(wired.step, spec, role, image)) for role, wired in steps.items()]


def _wire_own(step: Step, read: Collection[str] | None = None) -> Wired:
    """Our own steps name their tensors as the ensemble does. Triton refuses a mapped output that nobody reads."""
    outputs = (tensor.name for tensor in step.outputs if tensor.name not in (KEPT_ROWS, PLACES))
    return Wired(
        step, {t.name: t.name for t in step.inputs}, {name: name for name in outputs if read is None or name in read}
    )


def _connect(spec: Spec, model: ModelSpec, path: Path, sources: Sources, scratch: Path) -> Connected:
    framework = importlib.import_module(f"gen_ensemble.models.{_FRAMEWORKS[model.framework]}")
    context = Context(
        spec, path, sources.request, sources.feature, sources.cardinalities, sources.outputs, sources.sample, scratch
    )
    connected: Connected = framework.connect(context, model)
    if _fuses(spec, connected):
        connected = replace(connected, step=replace(connected.step, max_batch_size=0))
    for tensor in connected.step.inputs:
        # A config needs a dimension besides the batch, so Triton passes a 1-D tensor around as [rows, 1].
        value, widened = connected.inputs[tensor.name], len(tensor.shape) == 1 and connected.step.max_batch_size
        sources.graph.output(
            TO_MODEL + tensor.name, *((value.unsqueeze(1), (-1, 1)) if widened else (value, tensor.shape))
        )
    return connected


def _model_outputs(model: Connected, last: Graph) -> dict[str, Scores]:
    """They still have the filler row that the model gets when there are no others."""
    outputs = {}
    for tensor in model.step.outputs:
        widened = len(tensor.shape) == 1 and model.step.max_batch_size
        shape = model.sent_shapes.get(tensor.name, (*tensor.shape, 1) if widened else tensor.shape)
        name, values = (
            model.names.get(tensor.name, tensor.name),
            last.input(FROM_MODEL + tensor.name, tensor.dtype, shape),
        )
        if len(shape) == 1:
            values, shape = values.unsqueeze(1), (*shape, 1)
        outputs[name] = values, (-1, *shape[1:])
    return outputs


def _answer(spec: Spec, model: Connected, sources: Sources, response: Response) -> tuple[Ranking | None, list[str]]:
    """Also returns notes for the user."""
    outputs, top_k = _model_outputs(model, response.last), spec.top_k
    if top_k is None:
        for name, (values, shape) in outputs.items():
            values = values.slice(0, response.carry(model.rows.count, [1]))
            response.add(
                Field(name, type_name(values.dtype)), values, shape, OUT if name in sources.request.fields else ""
            )
        return None, []
    for name, shape in model.observed.items():
        values, declared = outputs[name]
        if len(shape) == len(declared) and shape != declared:
            message = f"the model's {name} has another shape than it had for the sample"
            outputs[name] = values.op("Reshape", values.size().append(list(shape[1:])), label=message), shape
    if top_k.over == "rows" or top_k.item is None:
        rank_rows(spec, top_k, choose_scores(top_k.score, outputs, model.labels), model.rows, sources, response)
        return Ranking(*name_scores(top_k.score, outputs, model.labels)), []
    return Catalog(top_k, top_k.item, sources, response, model.rows).rank(outputs, model.answers)


def _serve_columns(spec: Spec, sources: Sources, response: Response) -> Rows:
    problems, columns = Problems(), {}
    for name in (spec.workflow and spec.workflow.columns) or sources.outputs:
        with problems.gather():
            columns[name] = sources.feature(name, Wanted(), ("workflow", "columns"))
    problems.raise_any()
    for name, column in columns.items():
        response.add_column(name, column)
    return common_rows(columns)


def _keep(spec: Spec, rows: Rows, sources: Sources, response: Response) -> None:
    problems = Problems()
    for name in dict.fromkeys(spec.keep):
        with problems.gather():
            if name not in rows.keys:
                response.add_column(name, sources.original(name, rows, ("keep",)))
    problems.raise_any()
