"""Lists what `explain` needs to know of a ranking, as the sections that `repository/explanation.py` names."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from gen_ensemble.codegen.column import Column, KeyLookup, RowSpace
from gen_ensemble.codegen.emit.computed import ColumnRead
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.relation import Retrieval, ScoredItems
from gen_ensemble.codegen.emit.sources import SourceTrace
from gen_ensemble.codegen.emit.top_k import RankedRows
from gen_ensemble.codegen.explanation import Sections
from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.indexes.pairs import Pairs
from gen_ensemble.data.columns import INT64
from gen_ensemble.data.contract import CAPPED
from gen_ensemble.ir import plan
from gen_ensemble.repository import explanation as names
from gen_ensemble.repository.stages import SOURCE

Section = dict[str, Column | Value]


def explain_sections(context: EmitContext, last: RankedRows, served: Collection[str]) -> Sections:
    """`served` are the names of the values that the steps compute."""
    graph = context.graph
    pairs = last.source.pairs
    users = pairs.users if pairs else last.source.known_rows
    sections: dict[str, Section] = {
        names.USERS: {"row": users.request_rows(), **{f"key {name}": key for name, key in users.keys.items()}},
        names.UNKNOWN_KEYS: dict(_unknown_keys(graph, users, served)),
    }
    origin = pairs.origin if pairs else None
    for ranked in graph.annotations(RankedRows):
        if not (isinstance(origin, ScoredItems) and origin.is_limited):
            sections |= _ranking(context, ranked, served)
    if isinstance(origin, ScoredItems):
        sections |= _scored_items(context.asked_user, origin, last)
    if isinstance(origin, Retrieval):
        items = graph.input(names.ASKED_ITEMS, INT64, [-1])
        for source in graph.annotations(SourceTrace):
            sections |= _source(source, context.asked_user, items)
        masks = [
            source.eligible.eligibility.for_every_item(context.asked_user) for source in graph.annotations(SourceTrace)
        ]
        sections[names.ELIGIBLE] = {names.ELIGIBLE: functools.reduce(Value.__or__, masks)}
    return sections


def _unknown_keys(graph: Graph, users: RowSpace, served: Collection[str]) -> Iterator[tuple[str, Value]]:
    for lookup in graph.annotations(KeyLookup):
        ids = _as_served(lookup.ids)
        if ids.values.name in served and ids.rows.is_at_or_above(users):
            values = ids.within(users).values.reshape(-1)
            yield f"{lookup.name} is not in the {lookup.within}", lookup.is_unknown(values)


def _ranking(context: EmitContext, ranked: RankedRows, served: Collection[str]) -> dict[str, Section]:
    """Returns the asked user's rows. Where the request's own rows are ranked, it returns them all."""
    source = ranked.source
    node = ranked.node
    rows = source.known_rows
    order: dict[str, Column] = {"score": _column(ranked.scores, rows), "priority": _column(ranked.priority, rows)}
    # The ranking knows the values of a catalog's list only by their codes.
    for name, cap in ranked.caps.items():
        order[CAPPED + name] = source.raw_column(name, node.key) if cap.column.offsets else cap.column
    if ranked.places:
        tiers = ranked.places.tiers(ranked.priority, node.k)
        marks = {"tier": tiers.numbers, "alive": tiers.alive, "pinned_at": ranked.places.pinned_at}
        order |= {name: _column(values, rows) for name, values in marks.items()}
    if source.pairs:
        order["item"] = source.pairs.items.within(rows)
        is_own = source.pairs.owners.within(rows).values.equals(context.asked_user)
        origin = source.pairs.origin
        own_rows = rows.where(is_own & origin.is_item if isinstance(origin, ScoredItems) and origin.is_item else is_own)
    else:
        own_rows = rows
        order |= {"group": ranked.group_key} if ranked.group_key else {}
        order |= {"id": source.scalar_column(node.item, node.key)} if node.item else {}
    if source.allowed:
        order["allowed"] = _column(source.allowed, rows)

    columns = dict(source.computed)
    for read in context.graph.annotations(ColumnRead):
        column = _as_served(read.column)
        if column.values.name in served and column.rows.is_at_or_above(rows):
            columns.setdefault(read.name, column)
    verdicts = {text: _column(verdict, rows) for text, verdict in ranked.verdicts.items()}
    limits = {f"most {name}": cap.most for name, cap in ranked.caps.items()} | {"k": node.k}
    by_section = {names.ORDER: order, names.COLUMNS: columns, names.LATE_CONDITIONS: verdicts}
    sections: dict[str, Section] = {
        f"{node.label}:{section}": {name: _as_served(column).within(own_rows) for name, column in own.items()}
        for section, own in by_section.items()
    }
    sections[f"{node.label}:{names.ORDER}"] |= {name: context.graph.constant([most]) for name, most in limits.items()}
    return sections


def _scored_items(user: Value, items: ScoredItems, ranked: RankedRows) -> dict[str, Section]:
    sections: dict[str, Section] = {}
    if items.seen:
        sections[names.EXCLUDED] = {str(ranked.node.item): _items_of(items.seen, user)}
    if items.is_limited:  # The ranking itself saw only the best few.
        catalog_rows, scores = items.scores_of(user)
        order = {"item": catalog_rows, "score": scores, "priority": scores, "k": user.graph.constant([ranked.node.k])}
        sections[f"{ranked.node.label}:{names.ORDER}"] = dict(order)
    if items.ids_output:
        sections[names.ELIGIBLE] = {"ranked by the model": user.graph.constant([True])}
    return sections


def _source(source: SourceTrace, user: Value, items: Value) -> dict[str, Section]:
    graph = user.graph
    node = source.node
    eligibility = source.eligible.eligibility
    stage = f"{SOURCE} {node.name}"
    is_own = source.proposed.pairs.users.equals(user)
    considered, values = source.proposed.preference
    order: Section = {
        "item": considered,
        "value": values,
        "eligible": eligibility.for_every_item(user),
        "proposed": source.proposed.pairs.items.compress(is_own),
        "k": graph.constant([getattr(node, "k", None) or np.iinfo(INT64).max]),
    }
    if source.proposed.liked:
        order["liked"] = _items_of(source.proposed.liked, user)
    verdicts = dict(eligibility.verdicts(user, items))
    excluded = {name: _items_of(pairs, user) for name, pairs in source.eligible.excluded_by.items()}
    return {
        names.EXCLUDED: dict(excluded),
        names.CONDITIONS: {text: verdict for (key, text), verdict in verdicts.items() if key == plan.Filter.key},
        f"{stage}:{names.ORDER}": order,
        f"{stage}:{names.CONDITIONS}": {
            text: verdict for (key, text), verdict in verdicts.items() if key != plan.Filter.key
        },
        f"{stage}:{names.LATE_CONDITIONS}": {
            text: verdict.compress(is_own) for text, verdict in source.verdicts.items()
        },
    }


def _items_of(pairs: Pairs, user: Value) -> Value:
    return pairs.items.compress(pairs.users.equals(user))


def _column(values: Value, rows: RowSpace) -> Column:
    return Column(values.reshape(-1, 1), rows)


def _as_served(column: Column) -> Column:
    """Packing and stacking may have put other values in the place of a column's own."""
    graph = column.values.graph
    parts = {part: graph.value(graph.current(name)) for part, name in column.parts().items()}
    return replace(column, values=parts["values"], null=parts.get("null"), offsets=parts.get("offsets"))
