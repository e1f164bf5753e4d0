"""Resolves a raw column for candidates: to the catalogue if the item decides it, and else to the user's side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gen_ensemble.columns import Array, Field
from gen_ensemble.graph.column import Column, Rows
from gen_ensemble.graph.resolver import Space, Wanted
from gen_ensemble.plan.stages import CATALOGUE
from gen_ensemble.tables.catalogue import Catalogue
from gen_ensemble.tables.lookups import Lookups


class Sides:
    """Gives each column in the smallest space that holds it."""

    def __init__(self, users: Lookups, catalogue: Catalogue) -> None:
        self.graph, self.users, self.catalogue = users.graph, users, catalogue

    def of(self, name: str | None) -> Lookups:
        if name is not None:
            self.users.supplier(name)  # refuses a name that both sides have
        return self.catalogue.lookups if name in self.catalogue.columns else self.users

    def is_item(self, column: Column) -> bool:
        spaces = (self.catalogue, *self.catalogue.lookups.tables.values())
        return any(column.rows.root is one.rows for one in spaces)

    def column(self, name: str, wanted: Wanted) -> Column:
        return self.of(name).column(name, wanted)

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        self.of(source).suggest(source, values, longest)

    def check_keys(self, source: str | None, keys: Array) -> None:
        self.of(source).check_keys(source, keys)


class Candidates(Sides):
    """So what depends on the user alone is computed once for each, and what depends on the item once in the build."""

    def __init__(self, sides: Sides, items: Column) -> None:
        """`items` holds each candidate's row of the catalogue."""
        super().__init__(sides.users, sides.catalogue)
        self.items, self.rows = items, items.rows
        self.late = self.catalogue.late_lookups(_Rows(sides, self.spread))
        stored = [*self.users.spaces, *self.catalogue.lookups.spaces]
        if self.users.precomputes:
            stored.append(Space(self._of_item, ahead=True))
        self.spaces: Sequence[Space] = [*stored, Space(self._of_user, ahead=False)]

    def of(self, name: str | None) -> Lookups:
        found = super().of(name)
        return self.late if name in self.catalogue.late_columns else found

    def _of_item(self, column: Column) -> Column | None:
        return column.joined() if self.is_item(column) and column.rows.parent is None else None

    def _of_user(self, column: Column) -> Column | None:
        return None if self.is_item(column) or _below(column.joined().rows, self.rows) else column.joined()

    def spread(self, column: Column) -> Column:
        if self.is_item(column):
            found = self.catalogue.at(column.joined(), self.items)
            if any(one.is_raw(column) for one in (self.catalogue, *self.catalogue.lookups.tables.values())):
                self.graph.watched[CATALOGUE][str(column.source)] = found.parts()
            return found
        return column if _below(column.rows, self.rows) else column.within(self.rows)

    def as_sent(self, name: str, wanted: Wanted) -> Column:
        return self.spread(self.of(name).as_sent(name, wanted))


class _Rows:
    """The candidates, to the tables that are joined to them."""

    def __init__(self, sides: Sides, spread: Callable[[Column], Column]) -> None:
        self.graph, self.fields, self._sides, self._spread = sides.graph, dict[str, Field](), sides, spread

    def as_sent(self, name: str, wanted: Wanted) -> Column:
        return self._spread(self._sides.of(name).as_sent(name, wanted))

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        self._sides.suggest(source, values, longest)

    def prefer(self, source: str, values: Sequence[Any]) -> None:
        """No candidates are generated."""

    def check_keys(self, source: str | None, keys: Array) -> None:
        """The catalogue has no null markers."""


def _below(rows: Rows | None, other: Rows) -> bool:
    return rows is not None and (rows is other or _below(rows.parent, other))
