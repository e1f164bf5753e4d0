"""Resolves a raw column to the table that supplies it, or else to the request."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gen_ensemble.columns import INT32, Array, Field
from gen_ensemble.errors import Problems, SpecError, listing, suggest
from gen_ensemble.graph.builder import Value
from gen_ensemble.graph.column import Column, Rows
from gen_ensemble.graph.request import Request, converted
from gen_ensemble.graph.resolver import Wanted
from gen_ensemble.tables.table import Key, Table

# Keys to put into generated rows.
_EXAMPLES = 64


@dataclass(frozen=True)
class Offer:
    """A table as the spec names it, with the types that its file shows."""

    location: str
    key: str
    columns: Sequence[str] | None
    refuses: bool
    shown: Mapping[str, Wanted]


class Lookups:
    """A table is a left join, so a reader gets what it would if the request had carried the joined rows."""

    def __init__(
        self,
        request: Request,
        offers: Mapping[str, Offer],
        describe: Callable[[str, Wanted, Wanted], Field],
        scratch: Path,
        precompute: bool,
    ) -> None:
        """`describe` takes a table's column, what its reader wants, and what its file shows."""
        self.graph, self.request, self._offers, self._describe = request.graph, request, offers, describe
        self.tables = {
            name: Table(
                name, one.location, one.refuses, functools.partial(self._key, name), self.graph, scratch / str(n)
            )
            for n, (name, one) in enumerate(offers.items())
        }
        self.spaces: Sequence[Rows] = [table.rows for table in self.tables.values()] if precompute else []
        # By column: the tables that have it.
        self.suppliers: dict[str, list[str]] = {}
        # By key column: the type that its table shows.
        self.keys = {offer.key: offer.shown.get(offer.key, Wanted()).type for offer in offers.values()}
        self._resolving: list[str] = []
        problems = Problems()
        for name, offer in offers.items():
            with problems.gather():
                for column in _supplied(name, offer):
                    self.suppliers.setdefault(column, []).append(name)
        problems.raise_any()

    def _table(self, column: str) -> str | None:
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
        return self.request.fields | {name: one for table in self.tables.values() for name, one in table.fields.items()}

    def used(self) -> dict[str, Table]:
        return {name: table for name, table in self.tables.items() if table.is_used}

    def _raw(self, name: str, wanted: Wanted) -> Column:
        wanted = replace(wanted, fallback=wanted.fallback or self.keys.get(name))
        if (supplier := self._table(name)) is None:
            return self.request.as_sent(name, wanted)
        table = self.tables[supplier]
        return table.column(table.fields.get(name) or self._describe(name, wanted, self._offers[supplier].shown[name]))

    def as_sent(self, name: str, wanted: Wanted) -> Column:
        return self._raw(name, wanted).joined()

    def column(self, name: str, wanted: Wanted) -> Column:
        return converted(self._raw(name, wanted), name, wanted.type)

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        if source not in self.suppliers:
            self.request.suggest(source, values, longest)

    def check_keys(self, source: str | None, keys: Array) -> None:
        if source not in self.suppliers:
            self.request.check_keys(source, keys)

    def tensors(self, name: str) -> tuple[Field, list[Value]]:
        """A column that has been read, as a request would carry it."""
        if name not in self.suppliers:
            field = self.request.fields[name]
            return field, [self.graph.value(tensor) for tensor in field.tensors()]
        column = self.as_sent(name, Wanted())
        field, values = column.for_wire(name)
        return field, [values.shaped(-1), column.offsets.cast(INT32).shaped(-1)] if column.offsets else [
            values.shaped(-1, 1)
        ]

    def _key(self, name: str) -> Key:
        offer = self._offers[name]
        if name in self._resolving:
            cause = f"the tables {listing(self._resolving)} each get their key from another of them"
            raise SpecError(cause, "Leave one key out of its supplier's `columns`.", key=("tables", name, "key"))
        self._resolving.append(name)
        try:
            if supplier := self._table(offer.key):
                self.tables[supplier].key  # noqa: B018  (finds a circle before anything is read)
            shown = offer.shown[offer.key]
            column = self._raw(offer.key, Wanted(fallback=shown.type))
        finally:
            self._resolving.pop()
        # Text may stand for any type. Numbers keep their own, so that no key is rounded.
        kind = column.type if shown.type in (None, "string") or shown.guessed else shown.type
        return Key(column, Field(offer.key, kind or column.type), functools.partial(self._know_keys, offer.key))

    def _know_keys(self, name: str, keys: Array) -> None:
        self.check_keys(name, keys)
        if name not in self.suppliers:  # they reach more of the pipeline than a vocabulary's do
            self.request.examples[name] = keys[:_EXAMPLES].tolist()


def _supplied(name: str, offer: Offer) -> list[str]:
    problems = Problems()
    for key, columns in (("key", [offer.key]), ("columns", offer.columns or ())):
        for column in columns:
            if column not in offer.shown:
                cause = f"{offer.location} has no column {column}"
                problems.add(SpecError(cause, suggest(column, offer.shown), key=("tables", name, key)))
    problems.raise_any()
    return [column for column in (offer.shown if offer.columns is None else offer.columns) if column != offer.key]
