"""Chooses the emitter of each kind of plan node, and holds those that need only a few lines."""

from __future__ import annotations

from dataclasses import replace

from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.model import emit_model, emit_tower
from gen_ensemble.codegen.emit.relation import Relation, Retrieval
from gen_ensemble.codegen.emit.top_k import rank, winners
from gen_ensemble.codegen.emit.union import emit_union
from gen_ensemble.codegen.emit.unpivot import emit_unpivot
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.codegen.tables.lookups import JoinedTables
from gen_ensemble.ir import plan
from gen_ensemble.ir.plan import PlanNode, catalog_tables
from gen_ensemble.runtime.ensemble import Tensors

# An item model is run on this many of the catalog's rows at a time.
_ITEMS_AT_A_TIME = 4096


def emit(context: EmitContext, node: PlanNode) -> Relation:
    match node:
        case plan.Input():
            return _request(context, JoinedTables(context.request))
        case plan.Join(plan.Input()):
            tables = JoinedTables(context.request, node.tables, context.table_setup(), node.precomputed)
            context.tables.append(tables)
            return _request(context, tables)
        case plan.Scan() | plan.Join(plan.Scan()):
            return _catalog(context, node)
        case plan.Join():
            return _join_to_candidates(context, node)
        case plan.Project():
            rows = context.relation(node.input)
            return replace(rows, features=context.bind(node.encoder, rows.request_tables), features_label=node.label)
        case plan.Filter():
            rows = context.relation(node.input)
            return replace(rows, conditions=(*rows.conditions, *node.conditions))
        case plan.Predict():
            return emit_model(context, node)
        case plan.Tower():
            return emit_tower(context, node)
        case plan.Union():
            return emit_union(context, node)
        case plan.Unpivot():
            return emit_unpivot(context, node)
        case plan.TopK():
            return winners(rank(context, node))
    raise ValueError(f"a {type(node).__name__} cannot stand here")


def _request(context: EmitContext, tables: JoinedTables) -> Relation:
    request = context.request
    return Relation(tables, request, tables, tables.suppliers, context.samples.one_request, request.max_rows)


def _catalog(context: EmitContext, node: PlanNode) -> Relation:
    """Emits the items. Their rows exist only at build time."""
    own, *joined = catalog_tables(node)
    precomputed = isinstance(node, plan.Join) and node.precomputed
    catalog = Catalog(own, joined, context.table_setup(), context.graph, precomputed)
    context.tables += [catalog, catalog.lookups]

    def sample(generated: bool = False) -> Tensors:
        context.check_features()
        return next(catalog.batches(list(catalog.fields.values()), 64))

    request_tables = context.relation(_request_node(context)).request_tables
    return Relation(
        catalog.lookups, context.request, request_tables, catalog.columns, sample, _ITEMS_AT_A_TIME, catalog.rows
    )


def _request_node(context: EmitContext) -> PlanNode:
    joins = [join for join in context.plan.nodes(plan.Join) if isinstance(join.input, plan.Input)]
    return joins[0] if joins else context.plan.nodes(plan.Input)[0]


def _join_to_candidates(context: EmitContext, node: plan.Join) -> Relation:
    rows = context.relation(node.input)
    pairs = rows.pairs
    assert pairs and isinstance(pairs.origin, Retrieval)
    candidates = pairs.origin.candidates.joined_with(node.tables, context.table_setup())
    context.tables.append(candidates.late)
    retrieval = replace(pairs.origin, candidates=candidates)
    return replace(rows, raw=candidates, pairs=replace(pairs, candidates=candidates, origin=retrieval))
