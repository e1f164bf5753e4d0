"""A feature store cannot be asked about every item, so an item's live columns are read only for the candidates."""

from __future__ import annotations

from dataclasses import replace

from gen_ensemble.ir.artifacts import columns_of, keyed_by
from gen_ensemble.ir.expressions.tree import Tree
from gen_ensemble.ir.plan import CrossJoin, Filter, Join, Plan, PlanNode, Union, catalog_tables


def defer_live_tables(plan: Plan) -> Plan:
    """Moves the joins that need a store, and the conditions that read them, from below the sources to above them."""
    for join in plan.nodes(Join):
        if isinstance(join.input, CrossJoin):
            return _deferred(plan, join, join.input)
    return plan


def _deferred(plan: Plan, join: Join, pairs: CrossJoin) -> Plan:
    catalog = catalog_tables(pairs.catalog)
    packaged = keyed_by([catalog[0].key, *columns_of(catalog)], [table for table in join.tables if not table.store])
    late = tuple(table for table in join.tables if table not in packaged)
    if not late:
        return plan
    late_columns = set(columns_of(late))
    filters = [node for node in plan.nodes(Filter) if node.input is join]

    def is_late(condition: Tree) -> bool:
        return bool(late_columns.intersection(condition.columns(late_columns)))

    def rule(node: PlanNode) -> PlanNode:
        if node is join:
            return replace(join, tables=tuple(packaged)) if packaged else pairs
        if isinstance(node, Filter):
            early = tuple(condition for condition in node.conditions if not is_late(condition))
            return replace(node, conditions=early) if early else node.input
        if not isinstance(node, Union):
            return node
        node = Join(node, late)
        for original in filters:
            if conditions := tuple(filter(is_late, original.conditions)):
                node = Filter(node, conditions, original.text)
        return node

    return plan.rewritten(rule)
