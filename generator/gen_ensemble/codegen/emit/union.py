"""Emits `Union`: each user's candidates, as a row space below the users'."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from gen_ensemble.codegen import facts
from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.eligibility import Eligibility
from gen_ensemble.codegen.emit.id_lists import IdLists
from gen_ensemble.codegen.emit.model import note_item_in_query
from gen_ensemble.codegen.emit.relation import Relation, Retrieval, UserItemPairs
from gen_ensemble.codegen.emit.sources import EligiblePairs, Proposals, emit_search, emit_unnest
from gen_ensemble.codegen.evaluate import evaluate
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.pairs import Pairs, union
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.probes import expose
from gen_ensemble.codegen.tables.candidates import Candidates, UserItemResolver
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.codegen.tables.lookups import JoinedTables
from gen_ensemble.data.columns import INT64, TypeHint
from gen_ensemble.data.contract import SPLIT_IT
from gen_ensemble.ir import plan
from gen_ensemble.ir.plan import cross_join_under
from gen_ensemble.repository.stages import CANDIDATES, SOURCE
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
    eligible = _eligible_pairs(context, node, users, resolver)

    towers = (tower for tower in cross_join.users.walk() if isinstance(tower, plan.Tower))
    chosen_outputs = {tower.source: tower.output for tower in towers}
    proposals: dict[str, Proposals] = {}
    for source in node.sources:
        if isinstance(source, plan.Unnest):
            proposed = emit_unnest(context, source, eligible)
        else:
            proposed = emit_search(context, source, users.towers[source.name], chosen_outputs[source.name], eligible)
        _expose(f"{SOURCE} {source.name}", proposed.pairs, proposed.similarity)
        proposals[source.name] = proposed
    pairs, positions = union([proposed.pairs for proposed in proposals.values()])
    _expose(CANDIDATES, pairs)

    rows = _candidate_rows(node, pairs, eligible.users)
    candidates = Candidates(resolver, Column(pairs.items.unsqueeze(1), rows), _precomputes(context))
    similarities = {}
    for (name, proposed), own_positions in zip(proposals.items(), positions, strict=True):
        if proposed.similarity:
            values = ragged.scatter(rows.count, own_positions, proposed.similarity, "none", math.nan)
            similarities[f"{name}_similarity"] = Column(values.unsqueeze(1), rows)
    retrieval = Retrieval(
        eligible.users,
        pairs,
        candidates,
        context.request,
        users.request_tables,
        {name: tower.model for name, tower in users.towers.items()},
        {name: proposed.original_vectors for name, proposed in proposals.items() if proposed.original_vectors},
        {name: proposed.searched_items for name, proposed in proposals.items() if proposed.is_cut_short},
        [name for name, proposed in proposals.items() if proposed.similarity is None],
    )
    owners = Column(pairs.users, rows)
    return Relation(
        candidates,
        context.request,
        users.request_tables,
        [*catalog.columns, *users.table_columns],
        functools.partial(_sample, context, eligible, pairs, list(similarities.values()), node.max_candidates),
        node.max_candidates,
        rows,
        computed=similarities,
        pairs=UserItemPairs(
            eligible.users, owners, candidates.items, candidates, (node.max_users, _LIMITED_BY), retrieval
        ),
    )


def _catalog(context: EmitContext, cross_join: plan.CrossJoin) -> Catalog:
    items = context.relation(cross_join.catalog).raw
    assert isinstance(items, JoinedTables) and isinstance(items.origin, Catalog)
    cross_join.check_ids(items.origin.keys)
    return items.origin


def _precomputes(context: EmitContext) -> bool:
    return any(scan.precomputed for scan in context.plan.nodes(plan.Scan))


def _eligible_pairs(
    context: EmitContext, node: plan.Union, users: Relation, resolver: UserItemResolver
) -> EligiblePairs:
    """Emits the nodes between the sources and their CrossJoin, which all sources share."""
    assert node.max_users
    catalog = resolver.catalog
    lists = IdLists(context, users, catalog)
    source_lists = [lists.of_source(source) for source in node.sources if isinstance(source, plan.Unnest)]
    user_rows = users.rows or _rows_without_a_tower(users, source_lists)
    below = list(node.sources[0].input.walk())
    known = [*catalog.columns, *context.known_columns(users)]
    filters = [step for step in below if isinstance(step, plan.Filter)]
    eligibility = Eligibility(filters, resolver, user_rows, known)
    names = [name for step in below if isinstance(step, plan.Exclude) for name in step.columns]
    columns = [lists.read(name, ("retrieve", "exclude", index)) for index, name in enumerate(names)]
    excluded = [lists.pairs(column, user_rows) for column in columns]
    all_excluded = union(excluded)[0] if len(excluded) > 1 else next(iter(excluded), None)
    return EligiblePairs(user_rows, node.max_users, catalog, lists, eligibility, all_excluded)


def _rows_without_a_tower(users: Relation, source_lists: Sequence[Column]) -> RowSpace:
    """A user is then one of the encoder's groups, or else a row of the request."""
    if users.features and users.features.groups_rows:
        for name in users.features.outputs:
            rows = users.model_input(name, TypeHint(), ("workflow",)).rows
            if rows.keys:
                return rows
    return source_lists[0].rows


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
    context: EmitContext,
    eligible: EligiblePairs,
    pairs: Pairs,
    similarities: Sequence[Column],
    max_candidates: int,
    generated: bool = False,
) -> Tensors:
    """Returns a request with made-up candidates, since the filters may leave a sample none."""
    max_users = 1 if facts.one_at_a_time(context.graph.facts()) else eligible.max_users
    request = context.samples.one_request(generated, max_users)
    user_count = int(evaluate([eligible.users.count], request)[0][0])
    pair_count = min(_SAMPLE_PAIRS, max_candidates) if user_count else 0
    eligible_rows = np.flatnonzero(eligible.eligibility.eligible_mask)
    return request | {
        pairs.users.name: np.arange(pair_count) * min(user_count, pair_count) // max(pair_count, 1),
        pairs.items.name: eligible_rows[np.linspace(0, len(eligible_rows) - 1, pair_count).astype(INT64)],
        **{column.values.name: np.zeros((pair_count, 1), column.dtype) for column in similarities},
    }
