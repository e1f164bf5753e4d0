"""Generates a plan's code: one ONNX graph with calls in it, the steps that it is cut into, and the contract."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gen_ensemble.codegen import facts
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.explain import explain_sections
from gen_ensemble.codegen.emit.nodes import emit
from gen_ensemble.codegen.emit.output import Answer, emit_output
from gen_ensemble.codegen.emit.relation import Relation, Retrieval, ScoredItems
from gen_ensemble.codegen.emit.top_k import Ranking
from gen_ensemble.codegen.explanation import explanation_file
from gen_ensemble.codegen.features import BoundEncoder
from gen_ensemble.codegen.limits import Lengths
from gen_ensemble.codegen.model_interface import Connected
from gen_ensemble.codegen.partition.lineage import lineage
from gen_ensemble.codegen.partition.lookups import visible_lookups
from gen_ensemble.codegen.partition.partition import Names, partition
from gen_ensemble.codegen.sample_rows import SampleRows
from gen_ensemble.codegen.tables.lookups import JoinedTables
from gen_ensemble.codegen.tables.packaging import UsedTables, package_tables
from gen_ensemble.data.contract import Contract, Live
from gen_ensemble.errors import SpecError
from gen_ensemble.ir.plan import Join, Plan, Predict, SelectCandidates
from gen_ensemble.ir.suppliers import tables_among
from gen_ensemble.repository.explanation import EXPLANATION
from gen_ensemble.repository.lineage import Part
from gen_ensemble.repository.lookups import Lookup
from gen_ensemble.repository.stages import MODEL, Probe, Stage
from gen_ensemble.repository.steps import Step, StepPlan


@dataclass(frozen=True)
class CodegenOptions:
    # It says whether a model's step, which must then be ONNX, joins the step around it.
    fuses: Callable[[Step], bool]
    max_lengths: Lengths
    version: int


@dataclass(frozen=True)
class Generated:
    steps: StepPlan
    contract: Contract
    stages: tuple[Stage, ...]
    lineage: tuple[Part, ...]
    lookups: tuple[Lookup[Probe], ...]
    notes: Sequence[str]
    # The rest lets the build, and `verify`, compute on the graph.
    samples: SampleRows
    features: BoundEncoder | None
    request_tables: JoinedTables
    tables: UsedTables
    # The last model, and the last ranking.
    model: Connected | None
    ranking: Ranking | None
    retrieval: Retrieval | None
    # Every model that scores rows, by its stage, and the rows that the response is made of.
    models: Mapping[str, Connected]
    rows: Relation


def generate(plan: Plan, options: CodegenOptions, scratch: Path) -> Generated:
    """`scratch` is a folder that lasts until the steps are written."""
    context = EmitContext(plan, options.fuses, scratch, emit)
    try:
        answer = emit_output(context, plan.root)
        table_names = [table.name for join in plan.nodes(Join) for table in tables_among(join.suppliers)]
        tables = package_tables(context.tables, table_names, context.notes)
        context.request.finish(options.max_lengths)
    finally:  # A placeholder may have caused any other error.
        context.check_features()
    contract = _contract(context, answer, tables, options.max_lengths)

    names = Names(f"{plan.name}_nvt", f"{plan.name}_{'topk' if answer.ranked else 'out'}", f"{plan.name}_step")
    cut = partition(context.graph, names, answer.source.sample)
    response = answer.response
    inputs = context.graph.whole().inputs
    parts = lineage(context.graph, contract, cut.probes)
    if answer.ranked:
        sections = explain_sections(context, answer.ranked, cut.probes)
        response.files[EXPLANATION] = explanation_file(context.graph, sections, cut.probes, cut.own_steps)
    steps = StepPlan(f"{plan.name}_ens", options.version, inputs, tuple(response.tensors), cut.steps, response.files)
    models = {node.label: outputs.model for node in plan.nodes(Predict) if (outputs := context.relation(node).outputs)}
    origin = answer.source.pairs.origin if answer.source.pairs else None
    return Generated(
        steps,
        contract,
        cut.stages,
        parts,
        visible_lookups(context.graph, cut.probes),
        context.notes,
        context.samples,
        context.features,
        answer.source.request_tables,
        tables,
        models.get(MODEL),
        answer.ranked.ranked_by if answer.ranked else None,
        origin if isinstance(origin, Retrieval) else None,
        models,
        answer.source,
    )


def _contract(context: EmitContext, answer: Answer, tables: UsedTables, max_lengths: Lengths) -> Contract:
    """Returns what the finished graph reads and gives, and what its live values say of the rows."""
    graph = context.graph
    request = context.request
    request_tables = answer.source.request_tables
    # Without its ranker, a pipeline may read fewer columns than the spec describes.
    if not isinstance(context.plan.root, SelectCandidates):
        context.column_types.refuse_unused([*request.fields, *request_tables.suppliers, *request_tables.keys])
    for tensor in answer.response.tensors:
        if tensor.name in graph.declared:
            raise SpecError(
                f"the request column {tensor.name} is named like an output, on which Triton would hang",
                "Rename the column.",
                key=("top_k",) if answer.ranked else ("name",),
            )
    sent_tensors = {tensor.name for tensor in graph.whole().inputs}
    fields = [field for field in request.fields.values() if sent_tensors.intersection(field.tensors())]
    names = {field.name for field in fields}
    live_facts = graph.facts(tensor.name for tensor in graph.outputs)
    batching = facts.cohesion(live_facts, names)
    max_rows = request.max_rows
    if batching.max_results and not batching.grouped_by:
        max_rows = min(max_rows, batching.max_results)
    ranking = answer.ranked.node if answer.ranked else None
    pairs = answer.source.pairs
    return Contract(
        max_rows,
        facts.with_lengths(fields, live_facts),
        tuple(answer.response.outputs.values()),
        batching,
        answer.merge,
        top_k=(
            ("catalog" if isinstance(pairs.origin, ScoredItems) else "candidates")
            if pairs
            else ("rows" if ranking else None)
        ),
        k=ranking.k if ranking else 0,
        item=ranking.item if ranking else None,
        ordered_by=facts.ordered_by(live_facts, names),
        live=tuple(Live(table.name, tuple(table.needed()), not table.place) for table in tables.live),
        monitored=tuple(answer.response.monitored),
        has_large_ids=answer.response.has_large_ids,
        max_text_length=max_lengths.text if any(field.type == "string" for field in fields) else None,
        max_list_length=max_lengths.list if any(field.is_list for field in fields) else None,
        packaged={
            column: table.name or table.stage
            for table in tables.packaged
            for column in table.fields
            if column not in table.source.keys
        },
    )
