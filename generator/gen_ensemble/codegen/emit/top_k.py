"""Emits `TopK`. There is one ranking, whether its rows are the request's, candidates or a model's items."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from gen_ensemble.codegen import facts
from gen_ensemble.codegen.column import Column, Encoding
from gen_ensemble.codegen.emit.capped_columns import capped_column
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.late_filter import awaits_a_model, late_verdicts
from gen_ensemble.codegen.emit.placement import Places, places_of, with_pins_in_place
from gen_ensemble.codegen.emit.relation import Relation, ScoredItems, UserItemPairs, gather_output
from gen_ensemble.codegen.emit.response import as_kept
from gen_ensemble.codegen.emit.scores import FormulaScope
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.caps import Cap
from gen_ensemble.codegen.kernels.noise import gumbel
from gen_ensemble.codegen.kernels.segments import Groups
from gen_ensemble.codegen.kernels.topk import Best, Order
from gen_ensemble.codegen.probes import expose
from gen_ensemble.data.columns import FLOAT64, OUT
from gen_ensemble.data.contract import CAPPED, PRIORITY, SCORES, SPLIT_IT
from gen_ensemble.errors import Problems
from gen_ensemble.ir import plan
from gen_ensemble.ir.expressions.tree import Tree


@dataclass(frozen=True)
class Ranking:
    """What is ranked by, so that `verify` can do it again."""

    # A model output, and the position in it where it holds several labels' scores. It is None for an expression.
    output: str | None = None
    place: int | None = None
    # The output that holds each score's id, where a position is not that.
    ids: str | None = None
    encoding: Encoding | None = None
    # Whether a formula, caps or noise apply to the items that a model scores.
    has_item_rules: bool = False


@dataclass(frozen=True)
class RankedRows:
    node: plan.TopK
    source: Relation
    groups: Groups | None
    # The column of `node.group`.
    group_key: Column | None
    # What the rows are ranked by, also where that is just a model's output.
    formula: Tree
    # Both are 1-D. The priority is the score with any noise.
    scores: Value
    priority: Value
    caps: Mapping[str, Cap]
    order: Order
    best: Best
    ranked_by: Ranking
    places: Places | None
    # Whether each row meets the late conditions, as a 1-D mask, and the conditions that a later ranking must apply.
    allowed: Value | None
    waiting: tuple[Tree, ...]
    # The mask of each late condition, by its text.
    verdicts: Mapping[str, Value]


def rank(context: EmitContext, node: plan.TopK) -> RankedRows:
    source = context.relation(node.input)
    scope = FormulaScope(source, (*node.key, "score"))
    waiting = tuple(part for part in source.conditions if node.is_shortlist and awaits_a_model(part, source))
    verdicts = late_verdicts(scope, [part for part in source.conditions if part not in waiting], node.score)
    masks = [*filter(None, [source.allowed]), *verdicts.values()]
    allowed = functools.reduce(Value.__and__, masks) if masks else None

    problems = Problems()
    group_key = None
    groups = _users_as_groups(context, source, source.pairs) if source.pairs else None
    with problems.gather():
        if node.group:
            group_key = as_kept(source.scalar_column(node.group, ("top_k", "group")))
            groups = Groups.by([group_key])
    with problems.gather():
        scores = scope.scores(node.score)
        if allowed:
            scores = scores.replace(~allowed, math.nan)
        priority = _with_noise(node, source, scores)
    caps = {}
    for name, most in node.caps.items():
        with problems.gather():
            caps[name] = Cap(capped_column(source, name), most)
    problems.raise_any()

    places = places_of(node, source, allowed)
    if places and node.is_shortlist:
        # The pins and the fallbacks go on in any case. In the best `k` they would crowd out the items that can rank.
        priority = priority.replace(~places.competes | (places.pinned_at > 0), math.nan)
    tiers = places.tiers(priority, node.k) if places and not node.is_shortlist else None
    order = Order(priority, groups, list(caps.values()), node.k, source.pairs.width if source.pairs else None, tiers)
    best = order.best(scores)
    if places and tiers and node.pins:
        best = with_pins_in_place(best, places, node.k)
    ranked_by = _ranked_by(node, source, scope, has_mask=allowed is not None)
    ranked = RankedRows(
        node,
        source,
        groups,
        group_key,
        scope.formula(node.score),
        scores,
        priority,
        caps,
        order,
        best,
        ranked_by,
        places,
        allowed,
        waiting,
        verdicts,
    )
    _expose(ranked)
    context.graph.annotate(ranked)
    return ranked


def winners(ranked: RankedRows) -> Relation:
    """Returns the best rows as a relation of their own, for a node that goes on with them."""
    source = ranked.source
    source_rows = source.known_rows
    is_real = (ranked.best.positions >= 0).reshape(-1)
    index = ranked.best.positions.reshape(-1).compress(is_real)
    rows = replace(source_rows.select(index), is_sequence=False)
    if source.pairs is None:
        # The winners of a part of the rows are not those of all, so answers to separate requests cannot be merged.
        index.graph.note(index, facts.Shared((None,)))
    ranks = (is_real.size().arange() % ranked.node.k + 1).compress(is_real)
    computed = {name: column.within(rows) for name, column in source.computed.items()}
    computed[f"{ranked.node.name}_score"] = Column(ranked.scores.take(index).unsqueeze(1), rows)
    computed[f"{ranked.node.name}_rank"] = Column(ranks.unsqueeze(1), rows)
    outputs = source.outputs
    if outputs:
        observed = outputs.as_observed()
        outputs = outputs.with_values({name: gather_output(observed[name], source_rows, index) for name in observed})
    pairs = source.pairs and replace(source.pairs, width=None)
    return replace(
        source, rows=rows, outputs=outputs, computed=computed, pairs=pairs, conditions=(), allowed=None, is_subset=True
    )


def _with_noise(node: plan.TopK, source: Relation, scores: Value) -> Value:
    if not (node.explore and node.item):
        return scores
    seed = source.scalar_column(node.explore.seed, ("top_k", "explore", "seed"))
    noise = gumbel(seed, source.scalar_column(node.item, ("top_k", "item")))
    return scores.cast(FLOAT64) / node.explore.temperature + noise


def _users_as_groups(context: EmitContext, source: Relation, pairs: UserItemPairs) -> Groups:
    """Every user is a group, also one who has no pairs. This is where a request with too many users is refused."""
    rows = source.known_rows
    owners = pairs.owners.within(rows).values
    user_count = pairs.users.count
    if pairs.max_users is None:
        return Groups(owners, ragged.scatter(user_count, owners, owners * 0 + 1, "add"))
    max_users, reason = pairs.max_users
    scored = [*(source.outputs.values.values() if source.outputs else ()), pairs.owners.values, rows.count]
    if facts.one_at_a_time(context.graph.facts(value.name for value in scored)) and not pairs.width:
        max_users, reason = 1, "a model takes one for each call"
    if max_users < context.request.max_rows:
        message = f"a request holds at most {max_users} users ({reason}){SPLIT_IT}"
        user_count = user_count.unless(user_count > max_users, message)
    sizes = ragged.scatter(user_count, owners, owners * 0 + 1, "add")
    context.graph.note(sizes, facts.Limited(max_users))
    return Groups(owners, sizes)


def _ranked_by(node: plan.TopK, source: Relation, scope: FormulaScope, has_mask: bool) -> Ranking:
    items = source.pairs.origin if source.pairs else None
    if isinstance(items, ScoredItems):
        return Ranking(items.output, 0, items.ids_output, items.encoding, has_item_rules=not items.is_limited)
    return Ranking() if has_mask else Ranking(*scope.output_named(node.score) or ())


def _expose(ranked: RankedRows) -> None:
    label = ranked.node.label
    pairs = ranked.source.pairs
    # Those few rows are not what the model scored, which is exposed already.
    if pairs and isinstance(pairs.origin, ScoredItems) and pairs.origin.is_limited:
        return
    if ranked.group_key:
        expose(label, f"{ranked.node.group}{OUT}", ranked.group_key)
    expose(label, SCORES, ranked.scores)
    expose(label, PRIORITY, ranked.priority)
    for name, cap in ranked.caps.items():
        expose(label, CAPPED + name, cap.column)
    if ranked.allowed:
        expose(label, "allowed", ranked.allowed)
    if ranked.places:
        expose(label, "pinned_at", ranked.places.pinned_at)
        expose(label, "fallback_order", ranked.places.fallback_order)
        expose(label, "competes", ranked.places.competes)
    if pairs:
        rows = ranked.source.known_rows
        expose(label, "user", pairs.owners.within(rows).values)
        expose(label, "item", pairs.items.within(rows))
