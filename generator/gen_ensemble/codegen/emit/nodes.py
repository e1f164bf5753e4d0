"""Chooses the emitter of each kind of plan node, and holds those that need only a few lines."""

from __future__ import annotations

from dataclasses import replace

from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.model import emit_model, emit_tower
from gen_ensemble.codegen.emit.relation import Relation, Retrieval
from gen_ensemble.codegen.emit.shortlist import emit_shortlist
from gen_ensemble.codegen.emit.top_k import rank, winners
from gen_ensemble.codegen.emit.union import emit_union
from gen_ensemble.codegen.emit.unpivot import emit_unpivot
from gen_ensemble.codegen.tables.candidates import CandidateRows
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.codegen.tables.lookups import JoinedTables
from gen_ensemble.ir import plan
from gen_ensemble.ir.plan import PlanNode, catalog_parts
from gen_ensemble.ir.suppliers import Feature, features_among
from gen_ensemble.repository.stages import CANDIDATES
from gen_ensemble.runtime.ensemble import Tensors

# An item model is run on this many of the catalog's rows at a time.
_ITEMS_AT_A_TIME = 4096


def emit(context: EmitContext, node: PlanNode) -> Relation:
    match node:
        case plan.Input():
            return _request(context, JoinedTables(context.request))
        case plan.Join(plan.Input()):
            tables = JoinedTables(context.request, node.suppliers, context.table_setup(), node.precomputed)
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
            return emit_shortlist(context, node) if node.is_shortlist else winners(rank(context, node))
    raise ValueError(f"a {type(node).__name__} cannot stand here")


def _request(context: EmitContext, tables: JoinedTables) -> Relation:
    request = context.request
    return Relation(
        tables,
        request,
        tables,
        tables.suppliers,
        context.samples.one_request,
        request.max_rows,
        described=context.column_types.names,
    )


def _catalog(context: EmitContext, node: PlanNode) -> Relation:
    """Emits the items. Their rows exist only at build time."""
    own, joined = catalog_parts(node)
    precomputed = isinstance(node, plan.Join) and node.precomputed
    catalog = Catalog(own, joined, context.table_setup(), context.graph, precomputed)
    context.tables += [catalog, catalog.lookups]

    def sample(generated: bool = False) -> Tensors:
        context.check_features()
        return next(catalog.batches(list(catalog.fields.values()), 64))

    request_tables = context.relation(_request_node(context)).request_tables
    return Relation(
        catalog.lookups,
        context.request,
        request_tables,
        catalog.columns,
        sample,
        _ITEMS_AT_A_TIME,
        catalog.rows,
        described=context.column_types.names,
    )


def _request_node(context: EmitContext) -> PlanNode:
    joins = [join for join in context.plan.nodes(plan.Join) if isinstance(join.input, plan.Input)]
    return joins[0] if joins else context.plan.nodes(plan.Input)[0]


def _join_to_candidates(context: EmitContext, node: plan.Join) -> Relation:
    rows = context.relation(node.input)
    pairs = rows.pairs
    assert pairs and isinstance(pairs.origin, Retrieval)
    tables = [supplier for supplier in node.suppliers if not isinstance(supplier, Feature)]
    # A table's key may be a feature, which may read another table. So keys are read from the finished relation.
    origin = CandidateRows(context.graph, lambda name, wanted: joined.resolver.as_sent(name, wanted))
    precomputed = pairs.origin.candidates.precomputed
    late = JoinedTables(origin, tables, context.table_setup(), precomputed, CANDIDATES, lambda: joined.resolver)
    context.tables.append(late)
    candidates = pairs.origin.candidates.joined_with(late)
    pairs = replace(pairs, candidates=candidates, origin=replace(pairs.origin, candidates=candidates))
    joined: Relation = replace(rows, raw=candidates, pairs=pairs, pair_features=features_among(node.suppliers))
    return joined
