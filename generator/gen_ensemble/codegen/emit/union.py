"""Emits `Union`: each user's candidates, as a row space below the users'."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from gen_ensemble.codegen import facts
from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.model import note_item_in_query
from gen_ensemble.codegen.emit.relation import Relation, Retrieval, UserItemPairs
from gen_ensemble.codegen.emit.search import emit_search
from gen_ensemble.codegen.emit.source_filters import SourceFilters
from gen_ensemble.codegen.emit.sources import (
    EligiblePairs,
    Proposals,
    SourceTrace,
    emit_neighbors,
    emit_sort,
    emit_unnest,
)
from gen_ensemble.codegen.evaluate import evaluate
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.pairs import Pairs, union
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.probes import expose
from gen_ensemble.codegen.tables.candidates import Candidates, UserItemResolver
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.codegen.tables.lookups import JoinedTables
from gen_ensemble.data.columns import INT64, Array
from gen_ensemble.data.contract import SPLIT_IT
from gen_ensemble.ir import plan
from gen_ensemble.ir.plan import cross_join_under
from gen_ensemble.repository.stages import CANDIDATES, SOURCE, UNFILTERED
from gen_ensemble.runtime.ensemble import Tensors

_SAMPLE_PAIRS = 16
_LIMITED_BY = "retrieve.max_candidates"


def emit_union(context: EmitContext, node: plan.Union) -> Relation:
    assert node.max_users and node.max_candidates, "bound_request_size must have run"
    cross_join = cross_join_under(node.sources[0])
    catalog = _catalog(context, cross_join)
    users = context.relation(cross_join.users)
    for name, tower in users.towers.items():
        note_item_in_query(context, name, tower, catalog.item)
    resolver = UserItemResolver(users.request_tables, catalog)
    filters = SourceFilters(context, node, users, resolver)

    proposals = {source.name: _proposals(context, source, users, filters.of(source)) for source in node.sources}
    pairs, positions = union([proposed.pairs for proposed, _ in proposals.values()])
    _expose(CANDIDATES, pairs)
    rows = _candidate_rows(node, pairs, filters.users)
    found = {}
    for (_, columns), own_positions in zip(proposals.values(), positions, strict=True):
        for name, values in columns.items():
            found[name] = spread(values, own_positions, rows)

    candidates = Candidates(resolver, Column(pairs.items.unsqueeze(1), rows), _precomputes(context))
    sources = {name: proposed for name, (proposed, _) in proposals.items()}
    retrieval = Retrieval(
        filters.users,
        pairs,
        candidates,
        context.request,
        users.request_tables,
        {name: tower.model for name, tower in users.towers.items()},
        {name: proposed.original_vectors for name, proposed in sources.items() if proposed.original_vectors},
        {name: proposed.searched_items for name, proposed in sources.items() if proposed.is_cut_short},
        {source.name: source.columns for source in node.sources},
        found,
    )
    owners = Column(pairs.users, rows)
    eligible_mask = np.any([filters.of(source).eligibility.eligible_mask for source in node.sources], axis=0)
    return Relation(
        candidates,
        context.request,
        users.request_tables,
        [*catalog.columns, *users.table_columns],
        functools.partial(_sample, context, node, retrieval, eligible_mask),
        node.max_candidates,
        rows,
        computed=found,
        pairs=UserItemPairs(
            filters.users, owners, candidates.items, candidates, (node.max_users, _LIMITED_BY), retrieval
        ),
        conditions=filters.awaiting_a_model,
        described=users.described,
    )


def spread(values: Value, positions: Value, rows: RowSpace) -> Column:
    """Returns a column with these similarities or ranks at some positions, and null at all others."""
    is_rank = values.dtype == INT64
    cells = ragged.scatter(rows.count, positions, values, "none", 0 if is_rank else math.nan).unsqueeze(1).shaped(-1, 1)
    return Column(cells, rows, null=cells.equals(0) if is_rank else None)


def _proposals(
    context: EmitContext, source: plan.CandidateSource, users: Relation, eligible: EligiblePairs
) -> tuple[Proposals, dict[str, Value]]:
    """Returns what a source proposes, and its columns for just those pairs."""
    match source:
        case plan.Unnest():
            proposed = emit_unnest(context, source, eligible)
        case plan.Neighbors():
            proposed = emit_neighbors(context, source, eligible)
        case plan.Sort():
            proposed = emit_sort(context, source, eligible)
        case plan.Search():
            outputs = (tower.output for tower in context.plan.nodes(plan.Tower) if tower.source == source.name)
            proposed = emit_search(context, source, users, next(outputs, None), eligible)
    pairs = proposed.pairs
    columns = dict(zip(source.columns, filter(None, [pairs.ranks, proposed.similarity]), strict=True))

    served = eligible.eligibility.users_served
    kept = served.take(pairs.users) if served else None
    verdicts = {}
    if source.kept_if:
        _expose(f"{UNFILTERED} {source.name}", pairs, proposed.similarity)
        rows = RowSpace(pairs.users.size())
        own = {name: Column(values.unsqueeze(1), rows) for name, values in columns.items()}
        for condition in source.kept_if:
            holds = eligible.eligibility.holds_after([condition], pairs, own, (*source.key, "where"))
            verdicts[str(condition)] = holds
            kept = kept & holds if kept else holds
    context.graph.annotate(SourceTrace(source, eligible, proposed, verdicts))
    if kept:
        pairs = pairs.where(kept)
        columns = {name: values.compress(kept).shaped(-1) for name, values in columns.items()}
    stage = f"{SOURCE} {source.name}"
    _expose(stage, pairs, columns.get(f"{source.name}_similarity"))
    expose(stage, "rank", columns[f"{source.name}_rank"])
    return replace(proposed, pairs=pairs), columns


def _catalog(context: EmitContext, cross_join: plan.CrossJoin) -> Catalog:
    items = context.relation(cross_join.catalog).raw
    assert isinstance(items, JoinedTables) and isinstance(items.origin, Catalog)
    cross_join.check_ids(items.origin.keys)
    return items.origin


def _precomputes(context: EmitContext) -> bool:
    return any(scan.precomputed for scan in context.plan.nodes(plan.Scan))


def _expose(stage: str, pairs: Pairs, similarity: Value | None = None) -> None:
    expose(stage, "user", pairs.users)
    expose(stage, "item", pairs.items)
    if similarity:
        expose(stage, "similarity", similarity)


def _candidate_rows(node: plan.Union, pairs: Pairs, users: RowSpace) -> RowSpace:
    assert node.max_candidates
    count = pairs.users.size()
    if not all(source.k for source in node.sources):
        message = f"a request has at most {node.max_candidates} candidates ({_LIMITED_BY}){SPLIT_IT}"
        count = count.unless(count > node.max_candidates, message)
    return RowSpace(count, node.max_candidates, users, pairs.users, is_sequence=False)


def _sample(
    context: EmitContext, node: plan.Union, retrieval: Retrieval, eligible_mask: Array, generated: bool = False
) -> Tensors:
    """Returns a request with made-up candidates, since the filters may leave a sample none."""
    max_users = 1 if facts.one_at_a_time(context.graph.facts()) else node.max_users
    request = context.samples.one_request(generated, max_users)
    user_count = int(evaluate([retrieval.users.count], request)[0][0])
    pair_count = min(_SAMPLE_PAIRS, node.max_candidates or 0) if user_count else 0
    eligible_rows = np.flatnonzero(eligible_mask)
    return request | retrieval.stand_ins(
        np.arange(pair_count) * min(user_count, pair_count) // max(pair_count, 1),
        eligible_rows[np.linspace(0, len(eligible_rows) - 1, pair_count).astype(INT64)],
        {name: np.arange(pair_count) % 3 + 1 for name in retrieval.found},
    )
