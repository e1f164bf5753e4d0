"""Resolves a raw column for pairs of a user and an item: to the catalog if the item decides it, or else to the user."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.probes import expose
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.codegen.tables.lookups import JoinedTables
from gen_ensemble.data.columns import Array, Field, TypeHint
from gen_ensemble.repository.stages import CATALOG_STAGE


class UserItemResolver:
    """Gives each column in the smallest row space that holds it."""

    def __init__(self, users: JoinedTables, catalog: Catalog) -> None:
        self.graph = users.graph
        self.users = users
        self.catalog = catalog

    def of(self, name: str | None) -> JoinedTables:
        if name is not None:
            self.users.supplier(name)  # This refuses a name that both sides have.
        return self.catalog.lookups if name in self.catalog.columns else self.users

    def is_item(self, column: Column) -> bool:
        item_tables = (self.catalog, *self.catalog.lookups.tables.values())
        return any(column.rows.root is table.rows for table in item_tables)

    def column(self, name: str, wanted: TypeHint) -> Column:
        return self.of(name).column(name, wanted)

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        if source not in self.catalog.columns:
            self.users.suggest(source, values, longest)

    def check_keys(self, source: str | None, keys: Array) -> None:
        if source not in self.catalog.columns:
            self.users.check_keys(source, keys)


class Candidates(UserItemResolver):
    """What the user alone decides is computed once for each user, and what the item decides once in the build."""

    def __init__(
        self, sides: UserItemResolver, items: Column, precomputed: bool, late: JoinedTables | None = None
    ) -> None:
        """`items` holds each candidate's row of the catalog. The tables in `late` are joined to these rows."""
        super().__init__(sides.users, sides.catalog)
        self.sides = sides
        self.items = items
        self.rows = items.rows
        self.precomputed = precomputed
        self.late = late or JoinedTables(CandidateRows(sides.graph, self.as_sent))
        self.late_columns = list(self.late.suppliers)

    def joined_with(self, late: JoinedTables) -> Candidates:
        return Candidates(self.sides, self.items, self.precomputed, late)

    def within(self, rows: RowSpace) -> Candidates:
        """Returns only some of the candidates, so that nothing more is computed for the others."""
        return Candidates(self.sides, self.items.within(rows), self.precomputed, self.late)

    def of(self, name: str | None) -> JoinedTables:
        found = super().of(name)
        return self.late if name in self.late_columns else found

    def aligned(self, columns: Sequence[Column], at_build: bool) -> list[Column]:
        if at_build and (self.users.precomputes(columns) or self.catalog.lookups.precomputes(columns)):
            return list(columns)
        of_item = at_build and self.precomputed and all(map(self.is_item, columns))
        if of_item or all(map(self._is_user, columns)):
            return [column.joined() for column in columns]
        return [self.broadcast(column) for column in columns]

    def _is_user(self, column: Column) -> bool:
        """Candidates have no order, and neither have any rows that are taken from them."""
        return not self.is_item(column) and column.joined().rows.is_sequence

    def broadcast(self, column: Column) -> Column:
        if not self.is_item(column):
            return column if _lies_below(column.rows, self.rows) else column.within(self.rows)
        found = self.catalog.at(column.joined(), self.items)
        # The stage has a row for every candidate, so a shortlist's columns are no part of it.
        has_all = self.rows.parent is not None and self.rows.parent.is_sequence
        if has_all and any(table.is_raw(column) for table in (self.catalog, *self.catalog.lookups.tables.values())):
            expose(CATALOG_STAGE, str(column.source), found)
        return found

    def as_sent(self, name: str, wanted: TypeHint) -> Column:
        return self.broadcast(self.of(name).as_sent(name, wanted))


@dataclass
class CandidateRows:
    """The candidates, as the rows that tables are joined to."""

    graph: Graph
    read: Callable[[str, TypeHint], Column]
    fields: dict[str, Field] = field(default_factory=dict)

    def as_sent(self, name: str, wanted: TypeHint) -> Column:
        return self.read(name, wanted)


def _lies_below(rows: RowSpace | None, other: RowSpace) -> bool:
    return rows is not None and (rows is other or _lies_below(rows.parent, other))
