"""Emits `Select`: the response, with a ranking, a model's outputs or else features."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gen_ensemble.codegen.calls import without_filler
from gen_ensemble.codegen.column import common_rows
from gen_ensemble.codegen.emit.candidate_rows import add_candidate_rows
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.idle_sources import refuse_idle_sources
from gen_ensemble.codegen.emit.monitoring import add_monitored
from gen_ensemble.codegen.emit.ranked_response import RankedResponse
from gen_ensemble.codegen.emit.relation import Relation, Retrieval
from gen_ensemble.codegen.emit.response import Response, as_kept, with_finite_nulls
from gen_ensemble.codegen.emit.top_k import RankedRows, rank
from gen_ensemble.data.columns import OUT, Field, TypeHint, type_name
from gen_ensemble.data.contract import KEPT_ROWS, PLACES, Merge
from gen_ensemble.errors import Problems, listing
from gen_ensemble.ir import plan
from gen_ensemble.ir.suppliers import columns_of, depending_on


@dataclass(frozen=True)
class Answer:
    response: Response
    # The rows that were ranked or returned.
    source: Relation
    ranked: RankedRows | None = None
    # It is set where the answers to several requests rank the same rows.
    merge: Merge | None = None


def emit_output(context: EmitContext, node: plan.Select) -> Answer:
    response = Response()
    if isinstance(node, plan.SelectCandidates):
        return Answer(response, add_candidate_rows(context, node, response))
    if not isinstance(node.input, plan.TopK):
        results = context.relation(node.input)
        results = (
            _add_outputs(context, results, response) if results.outputs else _add_features(node, results, response)
        )
        _identify_results(context, node.keep, results, response, is_ranked=False)
        return Answer(response, results)

    ranked = rank(context, node.input)
    source = ranked.source
    writer = RankedResponse(ranked, response)
    if source.pairs is None:
        merge = writer.add_rows(node.keep)
        _account_for_rows(context, source)
        return Answer(response, source, ranked, merge)
    of_items = []
    if isinstance(source.pairs.origin, Retrieval):
        candidates = source.pairs.origin.candidates
        of_pairs = {*candidates.catalog.columns, *candidates.late_columns, *source.own_columns}
        of_items = [name for name in node.keep if name in of_pairs]
        refuse_idle_sources(context, ranked, source.pairs.origin)
    else:
        _note_kept_item_columns(context, node.keep, source, str(ranked.node.item))
    writer.add_items(of_items)
    users = replace(source, raw=source.request_tables, rows=source.pairs.users, computed={}, pair_features=())
    _identify_results(context, [name for name in node.keep if name not in of_items], users, response, is_ranked=True)
    if isinstance(source.pairs.origin, Retrieval):
        add_monitored(ranked, source.pairs.users, response)
    return Answer(response, source, ranked)


def _note_kept_item_columns(context: EmitContext, keep: tuple[str, ...], source: Relation, item: str) -> None:
    tables = source.request_tables
    of_item = columns_of(depending_on([item], [*tables.sources.values(), *tables.features.values()]))
    if names := [name for name in keep if name in of_item]:
        context.notes.append(
            f"With `over: catalog`, `keep` gives {listing(names)} for the request's own {item}, and not for the items "
            "that are returned."
        )


def _add_features(node: plan.Select, source: Relation, response: Response) -> Relation:
    problems = Problems()
    columns = {}
    for name in node.features:
        with problems.gather():
            columns[name] = source.model_input(name, TypeHint(), ("workflow", "columns"))
    problems.raise_any()
    for name, column in columns.items():
        response.add_column(name, column)
    return replace(source, rows=common_rows(columns))


def _add_outputs(context: EmitContext, source: Relation, response: Response) -> Relation:
    assert source.outputs
    for name, output in source.outputs.values.items():
        values = without_filler(output, source.known_rows)
        suffix = OUT if name in context.request.fields else ""
        response.add(Field(name, type_name(values.dtype)), values, values.shape, suffix)
    return source


def _identify_results(
    context: EmitContext, keep: list[str] | tuple[str, ...], results: Relation, response: Response, is_ranked: bool
) -> None:
    """Each result is about one row here, so the response says which that is, and adds the columns to keep."""
    rows = results.known_rows
    response.add_identity(rows)
    problems = Problems()
    for name in keep:
        with problems.gather():
            if name not in rows.keys:
                column = as_kept(results.raw_column(name, ("keep",)))
                from_table = name not in context.request.fields
                response.add_column(name, with_finite_nulls(column) if is_ranked and from_table else column)
    problems.raise_any()
    _account_for_rows(context, results)


def _account_for_rows(context: EmitContext, results: Relation) -> None:
    """Lets the build and the tools trace which of the request's rows were dropped or grouped."""
    rows = results.known_rows
    if rows.position:
        context.graph.output(PLACES, rows.position, [-1])
    if rows.weight:
        context.graph.output(KEPT_ROWS, rows.weight.sum(0, keep=True), [1])
