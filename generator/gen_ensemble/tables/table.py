"""A table as a row space. Its columns are computed on at build time, and reach the request's rows by one gather."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.columns import BOOL, INT64, STRING, Array, Field, type_name
from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.graph.builder import Graph, Value
from gen_ensemble.graph.column import Column, Rows
from gen_ensemble.graph.lookup import find_keys
from gen_ensemble.pipeline.evaluate import Evaluator
from gen_ensemble.plan import lineage
from gen_ensemble.plan.stages import TABLE
from gen_ensemble.tables.reading import chunks, parts_of, row_of_nulls
from gen_ensemble.tables.storing import Gathered, Stored, pack


@dataclass(frozen=True)
class Key:
    """The column whose values are looked up, and the table's own in the type that they are read in."""

    column: Column
    field: Field
    # Is told the table's keys.
    know: Callable[[Array], None]


class Table:
    def __init__(
        self, name: str, location: str, refuses: bool, key: Callable[[], Key], graph: Graph, scratch: Path
    ) -> None:
        self.name, self.location, self._refuses, self._key, self._graph = name, location, refuses, key, graph
        self._scratch = (scratch / str(number) for number in itertools.count())
        self.rows = Rows(graph.input(f"table:{name}", INT64, [1]), join=self._join)
        # The columns that have been asked for.
        self.fields: dict[str, Field] = {}
        self._columns: dict[str, Column] = {}
        self._joined: dict[tuple[Value | None, ...], Column] = {}
        self._gathered: list[Gathered] = []

    @property
    def is_used(self) -> bool:
        return bool(self._joined)

    def _tensor(self, column: str, part: str) -> str:
        return f"table:{self.name}:{column}:{part}"

    def column(self, field: Field) -> Column:
        """Over the table's own rows."""
        if field.name not in self._columns:
            graph, shape = self._graph, [-1] if field.is_list else [-1, 1]
            self.fields[field.name] = field
            self._columns[field.name] = Column(
                graph.input(self._tensor(field.name, "values"), field.dtype, shape),
                self.rows,
                graph.input(self._tensor(field.name, "offsets"), INT64, [-1]) if field.is_list else None,
                graph.input(self._tensor(field.name, "null"), BOOL, shape) if field.dtype.kind != "f" else None,
                timestamp=field.type == "timestamp",
                source=field.name,
            )
        return self._columns[field.name]

    @functools.cached_property
    def key(self) -> Key:
        return self._key()

    @functools.cached_property
    def keys(self) -> Array:
        field = self.key.field
        keys = pa.chunked_array(
            [chunk[field.name] for chunk in chunks(self.location, [field])], row_of_nulls([field])[field.name].type
        )
        if not len(keys):
            raise Error("this table has no rows", "Check that this is the right file.", where=self.location)
        if (row := pc.index(pc.is_null(keys, nan_is_null=True), True).as_py()) >= 0:
            raise Error(f"the key {field.name} is null", "Drop that row.", where=f"{self.location}, row {row + 1}")
        order = pc.sort_indices(keys)
        ordered = keys.take(order)
        if (at := pc.index(pc.equal(ordered[1:], ordered[:-1]), True).as_py()) >= 0:
            rows = listing(order[at : at + 2].to_numpy() + 1)
            cause = f"the key {field.name} {ordered[at].as_py()!r} is repeated, in rows {rows}"
            raise Error(cause, "Keep one row for each key.", where=self.location)
        return np.asarray((keys.cast(pa.int64()) if field.type == "timestamp" else keys).to_numpy(), field.dtype)

    @functools.cached_property
    def _index(self) -> Column:
        """For each of the request's rows, the table's. An unknown key gets the one after the last."""
        column, name, unknown = self.key.column, self.key.field.name, len(self.keys)
        if column.offsets or column.inner != (1,):
            cause = f"{name} is a list, and a table is looked up by one value for each row"
            raise SpecError(cause, "Send one row for each element.", key=("tables", self.name, "key"))
        if (column.dtype == STRING) != (self.keys.dtype == STRING):
            raise SpecError(
                f"{name} is {column.type}, but the table's keys are {type_name(self.keys.dtype)}, so none would match",
                "Save the table with keys of the same type.",
                key=("tables", self.name, "key"),
            )
        self.key.know(self.keys)
        # Where the key comes from another table, this is looked up at build time too.
        index = column.computed(find_keys(column, self.keys, 0, unknown, unknown)).joined()
        if not self._refuses:
            return index
        message = f"{name} must be a key of the table {self.name}"
        return index.computed(index.values.unless(index.values.equals(unknown), message))

    def _join(self, column: Column) -> Column:
        parts = {"values": column.values, "null": column.null, "offsets": column.offsets}
        if tuple(parts.values()) not in self._joined:
            index, stored = self._index, Stored(column, next(self._scratch))
            read = self._compute({part: value for part, value in parts.items() if value}, stored)
            self._joined[tuple(parts.values())] = found = stored.at(index.values, index.rows)
            computed, key = column.values.name not in self._graph.declared, self.key.field.name
            told = lineage.Stored(f"{TABLE} {self.name}", read, computed, key, index.values.name)
            self._graph.stored |= dict.fromkeys(found.parts().values(), told)
            self._gathered += stored.gathered
        found = self._joined[tuple(parts.values())]
        if column.source and column.values is self._columns.get(column.source, found).values:
            self._watch(column.source, found)
        return replace(column, values=found.values, null=found.null, offsets=found.offsets, rows=found.rows)

    def _watch(self, name: str, column: Column) -> None:
        watched = self._graph.watched[f"{TABLE} {self.name}"]
        watched[name] = column.parts()
        if self.key.field.name not in watched:
            watched[self.key.field.name] = self.key.column.joined().parts()

    def _compute(self, parts: dict[str, Value], stored: Stored) -> tuple[str, ...]:
        """Streams the table through the nodes that make these values. Returns the columns that they need."""
        evaluator = Evaluator(list(parts.values()))
        read = [
            field
            for field in self.fields.values()
            if any(self._tensor(field.name, part) in evaluator.inputs for part in ("values", "null", "offsets"))
        ] or [self.key.field]
        rows = 0
        for chunk in itertools.chain(chunks(self.location, read), [row_of_nulls(read)]):
            count = len(chunk[read[0].name])
            tensors = {
                self._tensor(field.name, part): array
                for field in read
                for part, array in parts_of(chunk[field.name], field).items()
            }
            results = evaluator(tensors | {self.rows.count.name: np.array([count])})
            stored.add(**dict(zip(parts, results, strict=True)))
            rows += count
        if rows != len(self.keys) + 1:
            raise Error("this table changed while it was read", "Build again.", where=self.location)
        return tuple(field.name for field in read)

    def pack(self) -> None:
        """Call once the graph has all its outputs."""
        live = {name for node in self._graph.live_nodes() for name in node.output}
        if gathered := [one for one in self._gathered if one.value.name in live]:
            pack(gathered, self._index.values)
