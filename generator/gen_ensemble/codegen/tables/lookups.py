"""Resolves a raw column to the table that supplies it, or else to the request."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.request import converted
from gen_ensemble.codegen.resolver import Space
from gen_ensemble.codegen.tables.joined import JoinedTable, Key
from gen_ensemble.codegen.tables.live import LiveTable, Store
from gen_ensemble.data.columns import INT32, Array, Field, TypeHint
from gen_ensemble.errors import Problems, SpecError, listing, suggest
from gen_ensemble.repository.stages import TABLE

# Keys to put into generated rows.
_EXAMPLES = 256


@dataclass(frozen=True)
class TableSource:
    """A table as the spec names it, with the types that its file shows."""

    location: str
    key: str
    columns: Sequence[str] | None
    refuses: bool
    shown: Mapping[str, TypeHint]
    # Of a live table.
    store: Store | None = None

    def key_type(self, taken: str) -> str:
        """The type to read its keys in, where whatever uses them takes the type `taken`."""
        shown = self.shown[self.key]
        if shown.type is None or shown.type == "string":
            return taken
        # A guess may give way to any type but one that would round the keys.
        would_round = shown.type == "int64" and taken.startswith("float")
        return taken if shown.guessed and not would_round else shown.type


class Origin(Protocol):
    """The rows that tables are joined to."""

    graph: Graph
    fields: dict[str, Field]

    def as_sent(self, name: str, wanted: TypeHint) -> Column: ...
    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None: ...
    def prefer(self, source: str, values: Sequence[Any]) -> None: ...
    def check_keys(self, source: str | None, keys: Array) -> None: ...


class JoinedTables:
    """A table is a left join, so a reader gets what it would if the request had carried the joined rows."""

    def __init__(
        self,
        request: Origin,
        offers: Mapping[str, TableSource],
        describe: Callable[[str, TypeHint, TypeHint], Field],
        scratch: Path,
        precompute: bool,
        place: str = "",
    ) -> None:
        """`describe` takes a table's column, what its reader wants, and what its file shows.

        `place` names the rows that the tables are joined to, unless those are the request's.
        """
        self.graph, self.request, self._offers, self._describe = request.graph, request, offers, describe
        self.tables: dict[str, JoinedTable] = {}
        self.live: dict[str, LiveTable] = {}
        kind = f"{TABLE} for the {place}:" if place else TABLE
        for number, (name, one) in enumerate(offers.items()):
            key, own = functools.partial(self._key, name), scratch / str(number)
            if one.store:
                find = functools.partial(self._key_column, name)
                self.live[name] = LiveTable(name, one.store, one.refuses, (one.key, find), self.graph, place)
                continue
            self.tables[name] = JoinedTable(name, f"{kind} {name}", one.location, one.refuses, key, self.graph, own)
        self.precomputes = precompute
        self.spaces: Sequence[Space] = [_space_of(table) for table in self.tables.values()] if precompute else []
        # By column: the tables that have it.
        self.suppliers: dict[str, list[str]] = {}
        # By key column: the type that its table shows.
        self.keys = {
            one.key: one.shown.get(one.key, TypeHint()).type
            for one in sorted(offers.values(), key=lambda one: not one.store)
        }
        self._resolving: list[str] = []
        problems = Problems()
        for name, offer in offers.items():
            with problems.gather():
                for column in supplied(name, offer):
                    self.suppliers.setdefault(column, []).append(name)
        problems.raise_any()

    def supplier(self, column: str) -> str | None:
        having = self.suppliers.get(column, [])
        if len(having) > 1:
            raise SpecError(
                f"{column} is needed, and the tables {listing(having)} all have it",
                "List `columns` for all but one of them, without it.",
                key=("tables", having[1]),
            )
        return having[0] if having else None

    @property
    def fields(self) -> dict[str, Field]:
        """The columns that have been read, wherever they come from."""
        tables: list[JoinedTable | LiveTable] = [*self.tables.values(), *self.live.values()]
        return self.request.fields | {name: one for table in tables for name, one in table.fields.items()}

    def used(self) -> dict[str, JoinedTable]:
        return {name: table for name, table in self.tables.items() if table.is_used}

    def smallest(self, name: str, wanted: TypeHint) -> Column:
        """As it arrives, over the rows of whatever supplies it."""
        wanted = replace(wanted, fallback=wanted.fallback or self.keys.get(name))
        if (supplier := self.supplier(name)) is None:
            return self.request.as_sent(name, wanted)
        table, shown = self.live.get(supplier) or self.tables[supplier], self._offers[supplier].shown[name]
        if supplier in self.live:  # the store's values come in its type, whatever their reader wants
            wanted = replace(wanted, type=shown.type or wanted.type, is_list=wanted.is_list or shown.is_list)
        return table.own(table.fields.get(name) or self._describe(name, wanted, shown))

    def as_sent(self, name: str, wanted: TypeHint) -> Column:
        return self.smallest(name, wanted).joined()

    def column(self, name: str, wanted: TypeHint) -> Column:
        return converted(self.smallest(name, wanted), name, wanted.type)

    def broadcast(self, column: Column) -> Column:
        return column.joined()

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        if source not in self.suppliers or self.supplier(source) in self.live:
            self.request.suggest(source, values, longest)

    def check_keys(self, source: str | None, keys: Array) -> None:
        if source not in self.suppliers:
            self.request.check_keys(source, keys)

    def tensors(self, name: str) -> tuple[Field, list[Value]]:
        """A column that has been read, as a request would carry it."""
        if name not in self.suppliers:
            field = self.request.fields[name]
            return field, [self.graph.value(tensor) for tensor in field.tensors()]
        column = self.as_sent(name, TypeHint())
        field, values = column.for_wire(name)
        return field, [values.shaped(-1), column.offsets.cast(INT32).shaped(-1)] if column.offsets else [
            values.shaped(-1, 1)
        ]

    def _key_column(self, name: str) -> Column:
        offer = self._offers[name]
        if name in self._resolving:
            cause = f"the tables {listing(self._resolving)} each get their key from another of them"
            raise SpecError(cause, "Leave one key out of its supplier's `columns`.", key=("tables", name, "key"))
        self._resolving.append(name)
        try:
            if supplier := self.supplier(offer.key):
                self._key_column(supplier)  # finds a circle before anything is read
            return self.smallest(offer.key, TypeHint(fallback=offer.shown[offer.key].type))
        finally:
            self._resolving.pop()

    def _key(self, name: str) -> Key:
        offer, column = self._offers[name], self._key_column(name)
        field = Field(offer.key, offer.key_type(column.type))
        return Key(column, field, functools.partial(self._know_keys, offer.key))

    def _know_keys(self, name: str, keys: Array) -> None:
        self.check_keys(name, keys)
        if name not in self.suppliers:  # they reach more of the pipeline than a vocabulary's do
            self.request.prefer(name, keys[:_EXAMPLES].tolist())


def _space_of(table: JoinedTable) -> Space:
    return Space(lambda column: column if column.rows is table.rows else None, precomputed=True)


def keyed_by(columns: Collection[str], offers: Mapping[str, TableSource]) -> tuple[dict[str, TableSource], list[str]]:
    """The tables whose key is one of these columns or of such a table, and the columns that they supply."""
    keyed, gained = dict[str, TableSource](), list[str]()
    while more := {name: one for name, one in offers.items() if name not in keyed and one.key in (*columns, *gained)}:
        keyed |= more
        gained += [column for name, one in more.items() for column in supplied(name, one)]
    return keyed, gained


def supplied(name: str, offer: TableSource) -> list[str]:
    problems = Problems()
    for key, columns in (("key", [offer.key]), ("columns", offer.columns or ())):
        for column in columns:
            if column not in offer.shown:
                cause = f"{offer.location} has no column {column}"
                problems.add(SpecError(cause, suggest(column, offer.shown), key=("tables", name, key)))
    problems.raise_any()
    return [column for column in (offer.shown if offer.columns is None else offer.columns) if column != offer.key]
