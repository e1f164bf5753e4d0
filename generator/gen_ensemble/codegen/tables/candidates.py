"""Resolves a raw column for candidates: to the catalogue if the item decides it, and else to the user's side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.resolver import Space
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.codegen.tables.lookups import JoinedTables
from gen_ensemble.data.columns import Array, Field, TypeHint
from gen_ensemble.repository.stages import CATALOG_STAGE


class UserItemResolver:
    """Gives each column in the smallest space that holds it."""

    def __init__(self, users: JoinedTables, catalog: Catalog) -> None:
        self.graph, self.users, self.catalog = users.graph, users, catalog

    def of(self, name: str | None) -> JoinedTables:
        if name is not None:
            self.users.supplier(name)  # refuses a name that both sides have
        return self.catalog.lookups if name in self.catalog.columns else self.users

    def is_item(self, column: Column) -> bool:
        spaces = (self.catalog, *self.catalog.lookups.tables.values())
        return any(column.rows.root is one.rows for one in spaces)

    def column(self, name: str, wanted: TypeHint) -> Column:
        return self.of(name).column(name, wanted)

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        self.of(source).suggest(source, values, longest)

    def check_keys(self, source: str | None, keys: Array) -> None:
        self.of(source).check_keys(source, keys)


class Candidates(UserItemResolver):
    """So what depends on the user alone is computed once for each, and what depends on the item once in the build."""

    def __init__(self, sides: UserItemResolver, items: Column) -> None:
        """`items` holds each candidate's row of the catalogue."""
        super().__init__(sides.users, sides.catalog)
        self.items, self.rows = items, items.rows
        self.late = self.catalog.late_lookups(_Rows(sides, self.broadcast))
        stored = [*self.users.spaces, *self.catalog.lookups.spaces]
        if self.users.precomputes:
            stored.append(Space(self._of_item, precomputed=True))
        self.spaces: Sequence[Space] = [*stored, Space(self._of_user, precomputed=False)]

    def of(self, name: str | None) -> JoinedTables:
        found = super().of(name)
        return self.late if name in self.catalog.late_columns else found

    def _of_item(self, column: Column) -> Column | None:
        return column.joined() if self.is_item(column) and column.rows.parent is None else None

    def _of_user(self, column: Column) -> Column | None:
        return None if self.is_item(column) or _below(column.joined().rows, self.rows) else column.joined()

    def broadcast(self, column: Column) -> Column:
        if self.is_item(column):
            found = self.catalog.at(column.joined(), self.items)
            if any(one.is_raw(column) for one in (self.catalog, *self.catalog.lookups.tables.values())):
                self.graph.watched[CATALOG_STAGE][str(column.source)] = found.parts()
            return found
        return column if _below(column.rows, self.rows) else column.within(self.rows)

    def as_sent(self, name: str, wanted: TypeHint) -> Column:
        return self.broadcast(self.of(name).as_sent(name, wanted))


class _Rows:
    """The candidates, to the tables that are joined to them."""

    def __init__(self, sides: UserItemResolver, broadcast: Callable[[Column], Column]) -> None:
        self.graph, self.fields, self._sides, self._broadcast = sides.graph, dict[str, Field](), sides, broadcast

    def as_sent(self, name: str, wanted: TypeHint) -> Column:
        return self._broadcast(self._sides.of(name).as_sent(name, wanted))

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        self._sides.suggest(source, values, longest)

    def prefer(self, source: str, values: Sequence[Any]) -> None:
        """No candidates are generated."""

    def check_keys(self, source: str | None, keys: Array) -> None:
        """The catalogue has no null markers."""


def _below(rows: RowSpace | None, other: RowSpace) -> bool:
    return rows is not None and (rows is other or _below(rows.parent, other))
