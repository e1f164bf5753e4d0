"""Emits the nodes between the sources and their CrossJoin: who the users are, and which items each may get."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gen_ensemble.codegen.column import RowSpace
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.eligibility import Eligibility
from gen_ensemble.codegen.emit.id_lists import IdLists
from gen_ensemble.codegen.emit.late_filter import awaits_a_model
from gen_ensemble.codegen.emit.relation import Relation
from gen_ensemble.codegen.emit.sources import EligiblePairs
from gen_ensemble.codegen.emit.vectors import read_vector_column
from gen_ensemble.codegen.indexes.pairs import Pairs, union
from gen_ensemble.codegen.tables.candidates import UserItemResolver
from gen_ensemble.data.columns import TypeHint
from gen_ensemble.errors import Key, SpecError
from gen_ensemble.ir import plan
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.tree import Tree


class SourceFilters:
    def __init__(self, context: EmitContext, node: plan.Union, users: Relation, resolver: UserItemResolver) -> None:
        self._context = context
        self._node = node
        self._relation = users
        self._resolver = resolver
        self._lists = IdLists(context, users, resolver.catalog)
        for name, key in self._id_columns():
            self._lists.read(name, key)
        self.users = users.rows or self._rows_without_a_tower()
        # The parts of `retrieve.where` that can only mean a model's output, and so wait for it.
        self.awaiting_a_model: tuple[Tree, ...] = ()
        self._eligible: dict[plan.PlanNode, EligiblePairs] = {}

    def of(self, source: plan.CandidateSource) -> EligiblePairs:
        """Sources that have no conditions of their own share one result."""
        if source.input not in self._eligible:
            assert self._node.max_users
            catalog = self._resolver.catalog
            below = list(source.input.walk())
            filters = [self._before_any_model(step) for step in reversed(below) if isinstance(step, plan.Filter)]
            known = [*catalog.columns, *self._relation.known_columns]
            known = [name for name in known if name not in source.columns]
            eligibility = Eligibility(filters, self._resolver, self.users, known)
            excluded = self._excluded(
                [name for step in below if isinstance(step, plan.Exclude) for name in step.columns]
            )
            lists = list(excluded.values())
            all_excluded = union(lists)[0] if len(lists) > 1 else next(iter(lists), None)
            self._eligible[source.input] = EligiblePairs(
                self.users, self._node.max_users, catalog, self._lists, eligibility, all_excluded, excluded
            )
        return self._eligible[source.input]

    def _before_any_model(self, node: plan.Filter) -> plan.Filter:
        root = self._context.plan.root
        has_model = self._context.plan.nodes(plan.Predict) or (
            isinstance(root, plan.SelectCandidates) and root.has_ranker
        )
        if node.key != plan.Filter.key or not has_model:
            return node
        catalog = self._resolver.catalog
        with_items = replace(self._relation, described=[*self._relation.described, *catalog.columns])
        waiting = [condition for condition in node.conditions if awaits_a_model(condition, with_items)]
        self.awaiting_a_model = tuple(dict.fromkeys([*self.awaiting_a_model, *waiting]))
        return replace(node, conditions=tuple(condition for condition in node.conditions if condition not in waiting))

    def _excluded(self, names: list[str]) -> dict[str, Pairs]:
        columns = {name: self._lists.read(name, ("retrieve", "exclude", index)) for index, name in enumerate(names)}
        return {name: self._lists.pairs(column, self.users) for name, column in columns.items()}

    def _id_columns(self) -> Iterator[tuple[str, Key]]:
        for source in self._node.sources:
            if isinstance(source, plan.Unnest):
                yield source.column, (*source.key, "column")
            elif isinstance(source, plan.Search | plan.Neighbors) and source.like:
                yield source.like, (*source.key, "like")
        for exclude in self._context.plan.nodes(plan.Exclude):
            yield from ((name, ("retrieve", "exclude", index)) for index, name in enumerate(exclude.columns))

    def _rows_without_a_tower(self) -> RowSpace:
        """A user is then one of the encoder's groups, or else a row of the request."""
        users = self._relation
        if users.features and users.features.groups_rows:
            for name in users.features.outputs:
                rows = users.model_input(name, TypeHint(), ("workflow",)).rows
                if rows.keys:
                    return rows
        for source in self._node.sources:
            if isinstance(source, plan.Search) and source.query:
                read_vector_column(source.query, users, (*source.key, "query")).joined()
        return users.request.rows or users.request_tables.as_sent(self._any_user_column(), TypeHint()).rows

    def _any_user_column(self) -> str:
        """A request needs some column to tell how many users it holds. One that is read anyway is best."""
        tables = self._relation.request_tables
        conditions = (condition for node in self._context.plan.nodes(plan.Filter) for condition in node.conditions)
        filtered_by = [name for condition in conditions for name in condition.columns()]
        known = self._relation.known_columns
        of_items = {
            *self._resolver.catalog.columns,
            *(name for source in self._node.sources for name in source.columns),
        }
        looked_up_by = [name for source in tables.sources.values() for name in source.reads]
        scored_by = [name for node in self._context.plan.nodes(plan.TopK) for name in _score_columns(node)]
        for name in (*filtered_by, *scored_by, *looked_up_by, *self._context.plan.root.keep, *self._relation.described):
            if name in known and name not in of_items and name not in tables.suppliers and not set("*?[") & set(name):
                return name
        raise SpecError(
            "nothing reads a column of the user, so a request could not say how many users it holds",
            "Name the one that clients will send, as in `inputs: {user_id: {dtype: int64}}`.",
            key=("retrieve",),
        )


def _score_columns(node: plan.TopK) -> list[str]:
    try:
        return parse(node.score).columns() if node.score else []
    except Invalid:  # It may be just an output's name. Compiling it reports a true fault.
        return []
