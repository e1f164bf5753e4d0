"""Runs the passes that make the pipeline's graph, and cuts that into a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gen_ensemble.codegen import facts
from gen_ensemble.codegen.emit import passes
from gen_ensemble.codegen.emit.passes import Compilation
from gen_ensemble.codegen.emit.ranking import Ranking
from gen_ensemble.codegen.emit.retrieve import Retrieval
from gen_ensemble.codegen.emit.sources import Sources
from gen_ensemble.codegen.model_interface import Connected
from gen_ensemble.codegen.partition.lineage import lineage
from gen_ensemble.codegen.partition.lookups import visible_lookups
from gen_ensemble.codegen.partition.partition import Names, partition
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.codegen.tables.joined import JoinedTable
from gen_ensemble.codegen.tables.live import LiveTable
from gen_ensemble.compiler.serving import choose_image, configure
from gen_ensemble.data.contract import Contract, Live
from gen_ensemble.errors import SpecError
from gen_ensemble.repository.lineage import Part
from gen_ensemble.repository.lookups import Lookup
from gen_ensemble.repository.stages import Probe, Stage
from gen_ensemble.repository.steps import StepPlan, Tensor
from gen_ensemble.spec.schema import Spec

# In order. Each adds columns, calls or outputs to the one graph, and does nothing where the spec does not ask for it.
PASSES: tuple[Callable[[Compilation], None], ...] = (
    passes.retrieve_candidates,
    passes.call_the_model,
    passes.answer_with_columns,
    passes.answer_with_scores,
    passes.answer_with_best_rows,
    passes.answer_with_best_items,
    passes.answer_with_best_candidates,
    passes.identify_results,
    passes.account_for_rows,
    passes.pack_tables,
    passes.finish_the_request,
)


@dataclass(frozen=True)
class Assembled:
    plan: StepPlan
    contract: Contract
    stages: tuple[Stage, ...]
    lineage: tuple[Part, ...]
    lookups: tuple[Lookup[Probe], ...]
    image: str
    notes: tuple[str, ...]
    differences: dict[str, list[str]]
    model: Connected | None
    ranking: Ranking | None
    shelves: Sequence[JoinedTable | Catalog]
    retrieval: Retrieval | None
    live: Sequence[LiveTable]


def assemble(spec: Spec, sources: Sources, folder: Path, scratch: Path) -> Assembled:
    work = Compilation(spec, sources, folder, scratch)
    try:
        for one in PASSES:
            one(work)
    finally:  # a placeholder may have caused any other error
        sources.check_functions()
    inputs, contract = _contract(work)

    names = Names(f"{spec.name}_nvt", f"{spec.name}_{'topk' if spec.top_k else 'out'}", f"{spec.name}_step")
    cut = partition(sources.graph, names, (work.retrieval.view if work.retrieval else sources.view).sample)
    image = choose_image(spec, [wired.step for wired in cut.steps])
    steps = configure(cut.steps, spec, image)
    plan = StepPlan(
        f"{spec.name}_ens", spec.serving.version, inputs, tuple(work.response.tensors), steps, work.response.files
    )

    notes = [
        *(sources.lowering.assumed if sources.lowering else ()),
        *work.notes,
        *(sources.engine.notes(image) if sources.engine else ()),
    ]
    if work.model and spec.serving.model.dynamic_batching and not any(one.step.dynamic_batching for one in steps):
        notes.append("The model's inputs cannot be joined across requests, so dynamic batching stays off.")
    if work.model and spec.serving.fuse and work.model.step.backend != "onnxruntime":
        notes.append(f"The model runs on the {work.model.step.backend} backend, so there are no neighbours to fuse.")
    differences = sources.lowering.differences if sources.lowering else {}
    parts = lineage(sources.graph, contract, cut.probes)
    return Assembled(
        plan,
        contract,
        cut.stages,
        parts,
        visible_lookups(sources.graph, cut.probes),
        image,
        tuple(notes),
        differences,
        work.model,
        work.ranking,
        work.shelves,
        work.retrieval,
        work.live,
    )


def _contract(work: Compilation) -> tuple[tuple[Tensor, ...], Contract]:
    """What the finished graph reads and gives, and what its live values say of the rows."""
    spec, graph, top_k = work.spec, work.sources.graph, work.spec.top_k
    inputs, noted = graph.whole().inputs, graph.facts(tensor.name for tensor in graph.outputs)
    sent = {tensor.name for tensor in inputs}
    work.sources.inputs.refuse_unused(
        [*work.sources.request.fields, *work.sources.raw.suppliers, *work.sources.raw.keys]
    )
    for tensor in work.response.tensors:
        if tensor.name in graph.declared:
            raise SpecError(
                f"the request column {tensor.name} is named like an output, on which Triton would hang",
                "Rename the column.",
                key=("top_k",) if top_k else ("name",),
            )
    fields = [field for field in work.sources.request.fields.values() if sent.intersection(field.tensors())]
    names = {field.name for field in fields}
    cohesion, max_rows = facts.cohesion(noted, names), work.sources.request.max_rows
    if cohesion.max_results and not cohesion.grouped_by:
        max_rows = min(max_rows, cohesion.max_results)
    return inputs, Contract(
        max_rows,
        facts.with_lengths(fields, noted),
        tuple(work.response.outputs.values()),
        cohesion,
        work.merge,
        top_k=top_k.over if top_k else None,
        k=top_k.k if top_k else 0,
        item=spec.retrieve.item if spec.retrieve else top_k.item if top_k else None,
        ordered_by=facts.ordered_by(noted, names),
        live=tuple(Live(one.name, tuple(one.needed()), not one.place) for one in work.live),
        packaged={
            column: shelf.name or shelf.stage
            for shelf in work.shelves
            for column in shelf.fields
            if column != shelf.key_field.name
        },
    )
