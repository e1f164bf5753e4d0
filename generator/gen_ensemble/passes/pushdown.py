"""Moves work down to the fewest rows that can do it."""

from __future__ import annotations

from dataclasses import replace

from gen_ensemble.ir.artifacts import columns_of
from gen_ensemble.ir.expressions.tree import Tree
from gen_ensemble.ir.plan import CrossJoin, Filter, Join, Plan, PlanNode, TopK, Unpivot, catalog_tables


def push_down_joins(plan: Plan) -> Plan:
    """A table that the item keys is joined to the catalog, once and at build time, rather than to each pair."""
    for join in plan.nodes(Join):
        if isinstance(join.input, CrossJoin):
            catalog = join.input.catalog
            # An item tower reads the same catalog, and so gains those columns too.
            return plan.replacing(join, join.input).replacing(catalog, Join(catalog, join.tables))
    return plan


def push_down_filters(plan: Plan) -> Plan:
    """A condition that reads only the catalog is settled at build time, and its failing items are never searched."""

    def rule(node: PlanNode) -> PlanNode:
        if not (isinstance(node, Filter) and isinstance(node.input, CrossJoin)):
            return node
        pairs = node.input
        tables = catalog_tables(pairs.catalog)
        item_columns = {tables[0].key, *columns_of(tables)}
        known = {*item_columns, *plan.column_types.names}
        known.update(column for join in plan.nodes(Join) for column in columns_of(join.tables))

        def reads_only_items(condition: Tree) -> bool:
            columns = condition.columns(known)
            return bool(columns) and item_columns.issuperset(columns)

        settled = tuple(filter(reads_only_items, node.conditions))
        remaining = tuple(condition for condition in node.conditions if not reads_only_items(condition))
        if settled:
            pairs = replace(pairs, catalog=Filter(pairs.catalog, settled, node.text))
        return Filter(pairs, remaining, node.text) if remaining else pairs

    return plan.rewritten(rule)


def push_down_limit(plan: Plan) -> Plan:
    """Without caps or noise, only a row's best-scored items can win, so the others need not become pairs."""

    def rule(node: PlanNode) -> PlanNode:
        if isinstance(node, TopK) and isinstance(node.input, Unpivot) and not (node.caps or node.explore):
            return replace(node, input=replace(node.input, limit=node.k))
        return node

    return plan.rewritten(rule)
