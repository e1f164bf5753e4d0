"""A file as a row space. Its columns are computed on at build time, and reach other rows by one gather."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.evaluate import Computation, RefusedAtBuild
from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.tables.reading import parts_of, row_of_nulls, table_chunks
from gen_ensemble.codegen.tables.storing import Gathered, Stored, pack
from gen_ensemble.data.columns import BOOL, INT64, Array, Field
from gen_ensemble.errors import Error, listing
from gen_ensemble.ir.artifacts import TableSource
from gen_ensemble.repository import lineage
from gen_ensemble.repository.lookups import Lookup
from gen_ensemble.runtime.ensemble import Tensors

_PARTS = ("values", "null", "offsets")


@dataclass(frozen=True)
class _TableRead:
    values: tuple[str, ...]
    origin: lineage.LookupOrigin


def stored_values(graph: Graph) -> dict[str, lineage.LookupOrigin]:
    """Returns the values that are read from a table, by the names that they had before any substitution."""
    return {name: read.origin for read in graph.annotations(_TableRead) for name in read.values}


class MaterializedTable(ABC):
    # Whether there is one more row, all null, for unknown keys.
    has_null_row = True

    def __init__(self, source: TableSource, stage: str, graph: Graph, scratch: Path) -> None:
        """`stage` names it in the manifest."""
        self.source = source
        self.name = source.name
        self.location = source.location
        self.stage = stage
        self.graph = graph
        self._scratch = (scratch / str(number) for number in itertools.count())
        self.rows = RowSpace(graph.input(f"{stage}:rows", INT64, [1]))
        self.is_used = False
        # The columns that have been asked for.
        self.fields: dict[str, Field] = {}
        self._columns: dict[str, Column] = {}
        # By a column's parts: its values, and the raw columns that they were made of.
        self._stored: dict[tuple[str, ...], tuple[Stored, tuple[str, ...]]] = {}
        self._gathered: dict[Value, list[Gathered]] = defaultdict(list)

    @property
    @abstractmethod
    def key_fields(self) -> Sequence[Field]:
        """Its own keys, in the types that they are read in."""

    @property
    def key_name(self) -> str:
        """What it is looked up by, in words."""
        return " and ".join(self.source.reads)

    def _tensor(self, column: str, part: str) -> str:
        return f"{self.stage}:{column}:{part}"

    def own(self, field: Field) -> Column:
        """A raw column, over its own rows."""
        if field.name not in self._columns:
            graph, shape = self.graph, [-1] if field.is_list else [-1, 1]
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

    def is_raw(self, column: Column) -> bool:
        return column.source in self._columns and column.values is self._columns[column.source].values

    @functools.cached_property
    def key_columns(self) -> list[Array]:
        fields = self.key_fields
        chunks = [pa.table(chunk) for chunk in table_chunks(self.source, fields)]
        if not sum(map(len, chunks)):
            raise Error("this table has no rows", "Check that this is the right file.", where=self.location)
        keys = pa.concat_tables(chunks)
        for field in fields:
            if (row := pc.index(pc.is_null(keys[field.name], nan_is_null=True), True).as_py()) >= 0:
                raise Error(f"the key {field.name} is null", "Drop that row.", where=f"{self.location}, row {row + 1}")
        self._refuse_repeats(keys)
        return [
            np.asarray((cells.cast(pa.int64()) if field.type == "timestamp" else cells).to_numpy(), field.dtype)
            for field, cells in zip(fields, keys.columns, strict=True)
        ]

    def _refuse_repeats(self, keys: pa.Table) -> None:
        # Arrow would read a dot in a column's name as a path.
        numbered = keys.rename_columns([f"key{number}" for number in range(keys.num_columns)])
        order = pc.sort_indices(numbered, [(name, "ascending") for name in numbered.column_names])
        ordered = keys.take(order)
        repeated = functools.reduce(pc.and_, (pc.equal(cells[1:], cells[:-1]) for cells in ordered.columns))
        if (at := pc.index(repeated, True).as_py()) >= 0:
            key = " and ".join(f"{name} {ordered[name][at].as_py()!r}" for name in keys.column_names)
            cause = f"the key {key} is repeated, in rows {listing(order[at : at + 2].to_numpy() + 1)}"
            raise Error(cause, "Keep one row for each key.", where=self.location)

    @property
    def keys(self) -> Array:
        """The keys of a table that has one key column."""
        (keys,) = self.key_columns
        return keys

    @property
    def row_count(self) -> int:
        return len(self.key_columns[0])

    def at(self, column: Column, index: Column) -> Column:
        """A column over its own rows, at the row numbers that `index` holds."""
        parts = column.parts()
        self.is_used = True
        if tuple(parts.values()) not in self._stored:
            stored, computation = (
                Stored(column, next(self._scratch)),
                Computation(map(self.graph.value, parts.values())),
            )
            for results in self.stream(computation):
                stored.add(**dict(zip(parts, results, strict=True)))
            self._stored[tuple(parts.values())] = stored, tuple(field.name for field in self._needed(computation))
        stored, read = self._stored[tuple(parts.values())]
        found, gathered = stored.at(index.values, index.rows)
        self._gathered[index.values] += [value for value in gathered if value not in self._gathered[index.values]]
        self.graph.annotate(_TableRead(tuple(found.parts().values()), self._lineage(column, read, index)))
        for lookup in self.graph.annotations(Lookup):
            if lookup.ids == column.values.name:
                self.graph.annotate(replace(lookup, ids=found.values.name, null=None, values=None, supplier=self.stage))
        return replace(column, values=found.values, null=found.null, offsets=found.offsets, rows=found.rows)

    def note_reading(self, column: Column, found: Value, index: Column) -> None:
        """Record that `found` comes from a copy of this column that was stored in some other way than by `at`."""
        read = tuple(field.name for field in self._needed(Computation([column.values])))
        self.graph.annotate(_TableRead((found.name,), self._lineage(column, read, index)))

    def _lineage(self, column: Column, read: tuple[str, ...], index: Column) -> lineage.LookupOrigin:
        computed = column.values.name not in self.graph.declared
        if column.source and column.source not in self.fields:  # a raw column of a table that it keys
            read, computed = (column.source,), False
        return lineage.LookupOrigin(self.stage, read, computed, self.key_name, index.values.name)

    def _needed(self, computation: Computation) -> list[Field]:
        inputs = computation.inputs
        read = [
            field for field in self.fields.values() if any(self._tensor(field.name, part) in inputs for part in _PARTS)
        ]
        return read or [self.key_fields[0]]

    def batches(self, fields: Sequence[Field], most: int | None = None) -> Iterator[Tensors]:
        """Its rows, as the graph's tensors."""
        for chunk in itertools.chain(
            table_chunks(self.source, fields), [row_of_nulls(fields)] if self.has_null_row else []
        ):
            rows = len(chunk[fields[0].name])
            for start in range(0, rows, most or max(rows, 1)):
                count = min(most or rows, rows - start)
                yield {self.rows.count.name: np.array([count])} | {
                    self._tensor(field.name, part): array
                    for field in fields
                    for part, array in parts_of(chunk[field.name].slice(start, count), field).items()
                }

    def stream(self, computation: Computation, most: int | None = None) -> Iterator[list[Array]]:
        """Its results for all the rows, up to `most` at a time. Only the columns that it needs are read."""
        rows = 0
        for tensors in self.batches(self._needed(computation), most):
            try:
                yield computation(tensors)
            except RefusedAtBuild as error:
                raise Error(error.reason, "Mend or drop the rows at fault.", where=self.location) from error
            rows += int(tensors[self.rows.count.name][0])
        if rows != self.row_count + self.has_null_row:
            raise Error("this table changed while it was read", "Build again.", where=self.location)

    def arrays(self, values: Sequence[Value]) -> list[Array]:
        """For all the rows at once."""
        return [np.concatenate(parts) for parts in zip(*self.stream(Computation(values)), strict=True)]

    def pack(self) -> None:
        """Call once the graph has all its outputs."""
        live = {name for node in self.graph.live_nodes() for name in node.output}
        for index, gathered in self._gathered.items():
            pack([value for value in gathered if value.value.name in live], index)
