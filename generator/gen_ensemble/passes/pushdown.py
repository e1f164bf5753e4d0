"""Moves work down to the fewest rows that can do it."""

from __future__ import annotations

from dataclasses import replace

from gen_ensemble.ir.expressions.tree import Tree
from gen_ensemble.ir.plan import (
    CrossJoin,
    Filter,
    Join,
    Plan,
    PlanNode,
    TopK,
    Unpivot,
    catalog_columns,
    cross_join_under,
)
from gen_ensemble.ir.suppliers import columns_of


def push_down_joins(plan: Plan) -> Plan:
    """What the item alone decides is joined to the catalog, once and at build time, rather than to each pair."""
    for join in plan.nodes(Join):
        if isinstance(join.input, CrossJoin):
            catalog = join.input.catalog
            # An item tower reads the same catalog, and so gains those columns too.
            return plan.replacing(join, join.input).replacing(catalog, Join(catalog, join.suppliers))
    return plan


def push_down_filters(plan: Plan) -> Plan:
    """A condition that reads only the catalog is settled at build time, and its failing items are never searched."""

    def rule(node: PlanNode) -> PlanNode:
        if not (isinstance(node, Filter) and _is_pairs(node.input)):
            return node
        item_columns = set(catalog_columns(cross_join_under(node).catalog))
        known = {*item_columns, *plan.column_types.names}
        known.update(column for join in plan.nodes(Join) for column in columns_of(join.suppliers))

        def reads_only_items(condition: Tree) -> bool:
            columns = condition.columns(known)
            return bool(columns) and item_columns.issuperset(columns)

        settled = tuple(filter(reads_only_items, node.conditions))
        remaining = tuple(condition for condition in node.conditions if not reads_only_items(condition))
        pairs = _with_catalog_filter(node.input, replace(node, conditions=settled)) if settled else node.input
        return replace(node, input=pairs, conditions=remaining) if remaining else pairs

    return plan.rewritten(rule)


def _is_pairs(node: PlanNode) -> bool:
    return isinstance(node, CrossJoin) or (isinstance(node, Filter) and _is_pairs(node.input))


def _with_catalog_filter(pairs: PlanNode, condition: Filter) -> PlanNode:
    if isinstance(pairs, CrossJoin):
        return replace(pairs, catalog=replace(condition, input=pairs.catalog))
    return pairs.with_children(lambda below: _with_catalog_filter(below, condition))


def push_down_limit(plan: Plan) -> Plan:
    """Without caps or noise, only a row's best-scored items can win, so the others need not become pairs."""

    def rule(node: PlanNode) -> PlanNode:
        if isinstance(node, TopK) and isinstance(node.input, Unpivot) and not (node.caps or node.explore):
            return replace(node, input=replace(node.input, limit=node.k))
        return node

    return plan.rewritten(rule)
