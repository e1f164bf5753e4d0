"""Moves above the sources what cannot be computed for every pair of a user and an item."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from gen_ensemble.errors import SpecError, listing
from gen_ensemble.ir.expressions.steps import substituted
from gen_ensemble.ir.expressions.tree import Tree
from gen_ensemble.ir.plan import CandidateSource, CrossJoin, Filter, Join, Plan, PlanNode, Union, catalog_columns
from gen_ensemble.ir.suppliers import columns_of, decided_by, features_among, is_live


def defer_joins(plan: Plan) -> Plan:
    """What needs a feature store, the user or a source's columns is joined to the candidates alone."""
    for join in plan.nodes(Join):
        if isinstance(join.input, CrossJoin):
            return _with_join_deferred(plan, join, join.input)
    return plan


def _with_join_deferred(plan: Plan, join: Join, pairs: CrossJoin) -> Plan:
    packaged = (supplier for supplier in join.suppliers if not is_live(supplier))
    early = decided_by(catalog_columns(pairs.catalog), packaged)
    late = tuple(supplier for supplier in join.suppliers if supplier not in early)
    if not late:
        return plan

    def rule(node: PlanNode) -> PlanNode:
        if node is join:
            return replace(join, suppliers=tuple(early)) if early else pairs
        return Join(node, late) if isinstance(node, Union) else node

    return plan.rewritten(rule)


def defer_filters(plan: Plan) -> Plan:
    """A condition on what only the candidates have applies after the sources' `k`.

    A feature of the pair is written out in the condition instead, which can then still apply before `k`.
    """
    for union in plan.nodes(Union):
        top = next((join for join in plan.nodes(Join) if join.input is union), union)
        late = top.suppliers if isinstance(top, Join) else ()
        formulas = {feature.name: feature.tree for feature in features_among(late)}
        late_columns = {*columns_of(late), *(name for source in union.sources for name in source.columns)}
        return _Deferral(union, formulas, late_columns).applied_to(plan, top)
    return plan


class _Deferral:
    def __init__(self, union: Union, formulas: Mapping[str, Tree], late_columns: Collection[str]) -> None:
        self._union = union
        self._formulas = formulas
        self._late_columns = late_columns

    def applied_to(self, plan: Plan, top: PlanNode) -> Plan:
        """`top` is the union, or the join above it."""
        sources = self._union.sources
        filters = {source.name: _filters_under(source) for source in sources}
        shared = [node for node in filters[sources[0].name] if node.key == Filter.key]

        def rule(node: PlanNode) -> PlanNode:
            if isinstance(node, Filter):
                early = self._conditions(node, late=False)
                return replace(node, conditions=early) if early else node.input
            if isinstance(node, CandidateSource):
                own = [below for below in filters[node.name] if below not in shared]
                late = (self._own_condition(node, below) for below in own)
                return replace(node, kept_if=sum(late, node.kept_if))
            return node

        deferred = replace(plan, root=replace(plan.root, input=top)).rewritten(rule).root.input
        for node in shared:
            if conditions := self._conditions(node, late=True):
                deferred = replace(node, input=deferred, conditions=conditions)
        return plan.replacing(top, deferred)

    def _conditions(self, node: Filter, late: bool) -> tuple[Tree, ...]:
        written_out = map(self._written_out, node.conditions)
        return tuple(condition for condition in written_out if bool(self._late_in(condition)) == late)

    def _own_condition(self, source: CandidateSource, node: Filter) -> tuple[Tree, ...]:
        conditions = self._conditions(node, late=True)
        others = [name for condition in conditions for name in self._late_in(condition) if name not in source.columns]
        if others:
            cause = f"only the candidates have {listing(others)}, and a source's own condition applies before that"
            raise SpecError(cause, "Put that part in `retrieve.where`, or in the score.", key=node.key)
        return conditions

    def _late_in(self, condition: Tree) -> list[str]:
        return [name for name in condition.columns(self._late_columns) if name in self._late_columns]

    def _written_out(self, tree: Tree) -> Tree:
        while self._formulas.keys() & tree.columns(self._formulas):
            tree = substituted(tree, self._formulas)
        return tree


def _filters_under(source: CandidateSource) -> list[Filter]:
    return [node for node in source.input.walk() if isinstance(node, Filter)]
