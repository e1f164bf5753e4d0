"""Resolves a raw column to the table or the feature that supplies it, or else to the request."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions.lists import lengths
from gen_ensemble.codegen.expressions.terms import is_null
from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.request import Request, converted
from gen_ensemble.codegen.resolver import Resolver
from gen_ensemble.codegen.tables.features import emit_feature, emit_known
from gen_ensemble.codegen.tables.joined import JoinedTable, Key
from gen_ensemble.codegen.tables.live import LiveTable
from gen_ensemble.codegen.tables.materialized import MaterializedTable
from gen_ensemble.data.columns import INT32, Array, Field, TypeHint
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.ir.artifacts import TableSource
from gen_ensemble.ir.suppliers import Feature, Supplier, tables_among
from gen_ensemble.repository.stages import TABLE

# Keys to put into generated rows.
_EXAMPLES = 256


@dataclass(frozen=True)
class TableSetup:
    # It takes a table's column, what its reader wants, and what its file shows.
    describe: Callable[[str, TypeHint, TypeHint], Field]
    # A folder for these tables alone.
    scratch: Path
    # Rows that stand in for a live table's during the build.
    examples: Callable[[list[Field]], pa.Table]


class Origin(Protocol):
    """The rows that tables are joined to."""

    graph: Graph
    fields: dict[str, Field]

    def as_sent(self, name: str, wanted: TypeHint) -> Column: ...


class JoinedTables:
    """A table is a left join, so a reader gets what it would if the request had carried the joined rows."""

    def __init__(
        self,
        origin: Origin,
        suppliers: Sequence[Supplier] = (),
        setup: TableSetup | None = None,
        precomputed: bool = False,
        place: str = "",
        key_resolver: Callable[[], Resolver] | None = None,
    ) -> None:
        """`place` names the rows that the tables are joined to, unless those are the request's.

        `key_resolver` gives the columns that they are looked up by, where it can do so on fewer rows than `origin`.
        """
        self._key_resolver: Callable[[], Resolver] = key_resolver or (lambda: self)
        self.origin = origin
        self.graph = origin.graph
        sources = tables_among(suppliers)
        self.features = {supplier.name: supplier for supplier in suppliers if not isinstance(supplier, TableSource)}
        self._computed: dict[str, Column] = {}
        self.sources = {source.name: source for source in sources}
        self._setup = setup
        self._precomputed = precomputed
        # Only a request has null markers to check, and rows to generate.
        self._request = origin if isinstance(origin, Request) else None
        self.tables: dict[str, JoinedTable] = {}
        self.live: dict[str, LiveTable] = {}
        for source in sources:
            self._open(source, place)
        # By column, the tables that have it. A feature has none.
        self.suppliers: dict[str, list[str]] = {name: [] for name in self.features}
        for source in sources:
            for column in source.columns:
                self.suppliers.setdefault(column, []).append(source.name)
        # By key column, the type that its table shows. A file's comes last, and so wins over a store's.
        live_first = sorted(sources, key=lambda source: not source.store)
        self.keys = {
            read: source.schema[key].type
            for source in live_first
            for read, key in zip(source.reads, source.keys, strict=True)
        }
        self._resolving: list[str] = []

    def _open(self, source: TableSource, place: str) -> None:
        assert self._setup
        name = source.name
        if source.store:
            find_keys = functools.partial(self._live_keys, name)
            self.live[name] = LiveTable(source, find_keys, self._setup.examples, self.graph, place)
            return
        stage = f"{TABLE} for the {place}: {name}" if place else f"{TABLE} {name}"
        scratch = self._setup.scratch / str(len(self.tables))
        self.tables[name] = JoinedTable(source, stage, functools.partial(self._keys, name), self.graph, scratch)

    def supplier(self, column: str) -> str | None:
        having = self.suppliers.get(column, [])
        if len(having) > 1:
            raise SpecError(
                f"{column} is needed, and the tables {listing(having)} all have it",
                "List `columns` for all but one of them, without it. Or give them a `prefix`.",
                key=("tables", having[1]),
            )
        for name, table in self.live.items() if column not in self.suppliers else ():
            if meant := table.store.ambiguous.get(column):
                cause = f"{column} is needed, and several of this table's features have that name"
                raise SpecError(cause, f"Write one of {listing(meant)}, or `rename` one.", key=("tables", name))
        return having[0] if having else None

    @property
    def fields(self) -> dict[str, Field]:
        """The columns that have been read from the tables and from the rows that they are joined to."""
        tables: list[JoinedTable | LiveTable] = [*self.tables.values(), *self.live.values()]
        return self.origin.fields | {name: field for table in tables for name, field in table.fields.items()}

    @property
    def read_features(self) -> list[str]:
        return list(self._computed)

    def used(self) -> dict[str, JoinedTable]:
        return {name: table for name, table in self.tables.items() if table.is_used}

    def smallest(self, name: str, wanted: TypeHint) -> Column:
        """As it arrives, over the rows of whatever supplies it."""
        if name in self.features:
            return self._feature(name)
        wanted = replace(wanted, fallback=wanted.fallback or self.keys.get(name))
        if (supplier := self.supplier(name)) is None:
            return self.origin.as_sent(name, wanted)
        assert self._setup
        table = self.live.get(supplier) or self.tables[supplier]
        shown = self.sources[supplier].schema[name]
        if supplier in self.live:  # the store's values come in its type, whatever their reader wants
            wanted = replace(wanted, type=shown.type or wanted.type, is_list=wanted.is_list or shown.is_list)
        gives_lists = isinstance(table, JoinedTable) and table.gives_lists
        if gives_lists:  # Its reader gets lists, whatever the file holds.
            wanted = replace(wanted, is_list=bool(shown.is_list), shape=None)
        column = table.own(table.fields.get(name) or self._setup.describe(name, wanted, shown))
        # Nothing may be computed on the table's own rows, where the column is not yet the list that it stands for.
        return column.joined() if gives_lists else column

    def _feature(self, name: str) -> Column:
        if name not in self._computed:
            feature = self.features[name]
            if isinstance(feature, Feature):
                self._computed[name] = emit_feature(feature, lambda read: self.smallest(read, TypeHint()), self)
            else:
                column = self.smallest(feature.column, TypeHint())
                self._computed[name] = emit_known(feature, column, self._found(feature.column), self)
        return self._computed[name]

    def _found(self, key: str) -> list[Column]:
        """Returns, for each table that this column keys, whether it has each row's key."""
        found = []
        for name, source in self.sources.items():
            if source.is_keyed_by(key) and name in self.tables:
                found.append(self.tables[name].found)
            elif source.is_keyed_by(key):  # A store gives nothing but nulls for a key that it lacks.
                one_name_each = {source.stored_name(column): column for column in reversed(source.columns)}
                columns = [self.smallest(column, TypeHint()) for column in reversed(one_name_each.values())]
                present = (
                    lengths(column).values > 0 if column.offsets else ~is_null(column).values for column in columns
                )
                found.append(Column(functools.reduce(Value.__or__, present), columns[0].rows))
        if isinstance(self.origin, MaterializedTable) and self.origin.source.is_keyed_by(key):
            ids = self.origin.as_sent(key, TypeHint())
            found.append(ids.computed(~is_null(ids).values))
        return found

    def as_sent(self, name: str, wanted: TypeHint) -> Column:
        return self.smallest(name, wanted).joined()

    def column(self, name: str, wanted: TypeHint) -> Column:
        return converted(self.smallest(name, wanted), name, wanted.type)

    def precomputes(self, columns: Sequence[Column]) -> bool:
        """Returns whether the columns all lie on one table whose features are computed at build time."""
        tables = self.tables.values() if self._precomputed else ()
        return any(all(column.rows is table.rows for column in columns) for table in tables)

    def aligned(self, columns: Sequence[Column], at_build: bool) -> list[Column]:
        return list(columns) if at_build and self.precomputes(columns) else [column.joined() for column in columns]

    def broadcast(self, column: Column) -> Column:
        return column.joined()

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        if self._request and (source not in self.suppliers or self.supplier(source) in self.live):
            self._request.suggest(source, values, longest)

    def check_keys(self, source: str | None, keys: Array) -> None:
        if self._request and source not in self.suppliers:
            self._request.check_keys(source, keys)

    def tensors(self, name: str) -> tuple[Field, list[Value]]:
        """A column that has been read, as a request would carry it."""
        if name not in self.suppliers:
            field = self.origin.fields[name]
            return field, [self.graph.value(tensor) for tensor in field.tensors()]
        column = self.as_sent(name, TypeHint())
        field, values = column.for_wire(name)
        return field, [values.shaped(-1), column.offsets.cast(INT32).shaped(-1)] if column.offsets else [
            values.shaped(-1, 1)
        ]

    def _key_columns(self, name: str) -> list[Column]:
        """Returns what a table is looked up by, each column on the fewest rows that hold it."""
        source = self.sources[name]
        if name in self._resolving:
            cause = f"the tables {listing(self._resolving)} each get their key from another of them"
            remedy = "Leave one key out of its supplier's `columns`, or give that table a `prefix`."
            raise SpecError(cause, remedy, key=("tables", name, "by" if source.by else "key"))
        self._resolving.append(name)
        try:
            for supplier in filter(None, map(self.supplier, source.reads)):
                self._key_columns(supplier)  # finds a circle before anything is read
            return [
                self._key_resolver().column(read, TypeHint(fallback=source.schema[key].type))
                for read, key in zip(source.reads, source.keys, strict=True)
            ]
        finally:
            self._resolving.pop()

    def _live_keys(self, name: str) -> list[Column]:
        return list(map(self._key_resolver().broadcast, self._key_columns(name)))

    def _keys(self, name: str) -> list[Key]:
        source = self.sources[name]
        broadcast = self._key_resolver().broadcast
        keys = []
        for read, own, column in zip(source.reads, source.keys, self._key_columns(name), strict=True):
            field = Field(own, source.key_type(own, column.type))
            # Without precomputing, the values themselves reach the joined rows, where `verify` can see them.
            column = column if self._precomputed else broadcast(column)
            keys.append(Key(read, column, field, functools.partial(self._know_keys, source, read), broadcast))
        return keys

    def _know_keys(self, source: TableSource, name: str, keys: Array) -> None:
        self.check_keys(name, keys)
        if not self._request or name in self.suppliers:
            return
        if len(source.keys) == 1:  # They reach more of the pipeline than a vocabulary's keys do.
            self._request.prefer(name, keys[:_EXAMPLES].tolist())
        elif source.refuses_unknown_keys:  # Columns are generated one by one, so only a single row stays whole.
            self._request.prefer(name, keys[:1].tolist())
