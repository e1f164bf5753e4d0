"""A column inside a graph: values, nulls, and which rows they belong to."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.data.columns import FLOAT64, VALUES, Array, DType, Field, Scalar, default_marker, is_nan, type_name
from gen_ensemble.errors import Error
from gen_ensemble.repository.lookups import Lookup


@dataclass(frozen=True, eq=False)
class RowSpace:
    """A row space. Spaces form a tree under the request's rows: those that pass a filter, groups, and so on."""

    count: Value
    # The most rows that there can be.
    bound: int | None = None
    parent: RowSpace | None = None
    # For each row, the parent's row that it stands for.
    index: Value | None = None
    # What identifies a row once rows are groups.
    keys: dict[str, Column] = field(default_factory=dict)
    # How many of the request's rows each one holds, once they may have been dropped.
    weight: Value | None = None
    # Of a table's rows: moves one of their columns to the request's.
    join: Callable[[Column], Column] | None = None
    # Whether a row's neighbours mean anything.
    is_sequence: bool = True

    @property
    def position(self) -> Value | None:
        """For each row, the request row that it stands for. None for the request's own."""
        above = self.parent.position if self.parent else None
        return above.take(self.index) if above and self.index else self.index

    @property
    def root(self) -> RowSpace:
        return self.parent.root if self.parent else self

    def is_at_or_above(self, below: RowSpace | None) -> bool:
        return below is not None and (self.count is below.count or self.is_at_or_above(below.parent))

    def select(self, index: Value) -> RowSpace:
        weight = self.weight.take(index) if self.weight else index * 0 + 1
        return RowSpace(
            index.size(), self.bound, self, index, weight=weight, is_sequence=self.is_sequence
        ).identified_by(self.keys, index)

    def identified_by(self, keys: Mapping[str, Column], index: Value) -> RowSpace:
        self.keys.update({name: key.take(index, self) for name, key in keys.items()})
        return self

    def where(self, mask: Value) -> RowSpace:
        return self.select(self.count.arange().compress(mask.reshape(-1)))

    def request_rows(self) -> Value:
        return self.position or self.count.arange()


@dataclass(frozen=True, eq=False)
class Encoding:
    """How a column's ids were made: `keys[i]` has the id `first + i`."""

    source: str | None
    keys: Array
    first: int
    # The ids of a column, below `first` for what is not a key.
    encode: Callable[[Column], Value]
    # The id of the value that nulls were filled with, which is no real key.
    filler: int | None = None
    # The workflow outputs that hold these ids, where that has been worked out.
    outputs: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Codes:
    """Where a column's values come from: an encoder's codes, from 0 to `count - 1`, and what was done to them since."""

    count: int
    encoding: Encoding | None
    # The values before and after each operator that changed them.
    changes: tuple[tuple[Value, Value], ...] = ()
    # The code that the spec gives to unknown values, if it is below zero.
    negative_unknown: int | None = None

    @property
    def source(self) -> str | None:
        return self.encoding.source if self.encoding else None


@dataclass(frozen=True, eq=False)
class Column:
    # `[rows, 1]`, the shape on the wire, so that most columns are never reshaped. For lists, `[elements]`.
    values: Value
    rows: RowSpace
    offsets: Value | None = None
    # Which values are null. Floats have NaN instead.
    null: Value | None = None
    # Set while the null cells, and only they, hold this value.
    marker: Scalar | None = None
    timestamp: bool = False
    # The request column whose values these still are.
    source: str | None = None
    encoding: Encoding | None = None
    codes: Codes | None = None
    # The most elements that a list can have, and whether all have just so many.
    longest: int | None = None
    padded: bool = False
    # Whether a list was made of a group's rows.
    of_events: bool = False
    # The shape of a row, for a model's own tensor.
    inner: tuple[int, ...] = (1,)
    # The request column that these values are but for its nulls, and what filled those.
    filled: tuple[str, Scalar] | None = None

    @property
    def negative_unknown(self) -> int | None:
        return self.codes.negative_unknown if self.codes else None

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def type(self) -> str:
        return "timestamp" if self.timestamp else type_name(self.dtype)

    @property
    def nulls(self) -> Value | None:
        """Which values are null or NaN, unless none can be."""
        return self.values.is_nan() if self.dtype.kind == "f" else self.null

    @property
    def may_lack_a_code(self) -> bool:
        """Whether it holds a vocabulary's codes, and is null for a value that has none."""
        return bool(self.codes and not self.codes.changes and self.null)

    def parts(self) -> dict[str, str]:
        """Returns the names that its values, nulls and offsets have in the graph."""
        parts = {"values": self.values, "null": self.null, "offsets": self.offsets}
        return {part: value.name for part, value in parts.items() if value}

    def note_lookup(self, name: str, within: str, ids: Value, known: range, null_id: int | None = None) -> None:
        """Record that `ids`, cell for cell, are the results of looking this column up."""
        if not self.offsets:
            ids.graph.annotate(KeyLookup(self.source or name, within, self.computed(ids), known))
        # Only the request's own tensor can be held against its marker.
        sent = (self.source or "") + (VALUES if self.offsets else "")
        is_sent = self.rows.parent is None and self.source and sent in ids.graph.declared
        null, values = (self.null.name, None) if self.null else (None, self.values.name)
        values = sent if is_sent else values
        ids.graph.annotate(Lookup(name, within, ids.name, known.start, known.stop, null_id, null, values))

    def computed(self, values: Value, null: Value | None = None) -> Column:
        """New values in this column's cells."""
        return Column(
            values, self.rows, self.offsets, null, longest=self.longest, padded=self.padded, of_events=self.of_events
        )

    def as_float(self, dtype: DType = FLOAT64) -> Value:
        values = self.values.cast(dtype)
        return values.replace(self.null, math.nan) if self.null else values

    def moved(self, move: Callable[[Value], Value], rows: RowSpace, offsets: Value | None = None) -> Column:
        """The same values in other cells."""
        null = self.null and move(self.null)
        return replace(self, values=move(self.values), null=null, rows=rows, offsets=offsets)

    def take(self, index: Value, rows: RowSpace) -> Column:
        if self.offsets is None:
            return self.moved(lambda values: values.take(index), rows)
        starts, lengths = self.offsets.take(index), ragged.lengths(self.offsets).take(index)
        elements, offsets = ragged.spans(starts, lengths)
        return self.moved(lambda values: values.take(elements), rows, offsets)

    def joined(self) -> Column:
        """For each of the request's rows, if it is for a table's."""
        return self.rows.join(self) if self.rows.join else self

    def within(self, rows: RowSpace | None) -> Column:
        """Moved to a space below its own, by one gather. None leaves it where it is."""
        if rows is None:
            return self
        if self.rows.join and rows.root is not self.rows:
            return self.joined().within(rows)
        index, space = None, rows
        while space.count is not self.rows.count:
            if space.parent is None or space.index is None:
                raise Error("columns whose branches drop or group rows differently cannot be used together")
            index, space = space.index.take(index) if index else space.index, space.parent
        return self.take(index, rows) if index else self

    def for_wire(self, name: str, marker: Scalar | None = None) -> tuple[Field, Value]:
        """The values with a marker in each null cell, and their description."""
        marker = next((m for m in (marker, self.marker) if m is not None), default_marker(self.dtype))
        nulls, values = self.nulls, self.values
        if nulls is None:
            marker = None
        elif marker is None:
            values = values.unless(nulls, f"{name} would be null, which its type, {self.type}, cannot express")
        elif not is_nan(marker) and marker != self.marker:
            values = values.replace(nulls, marker)
        return Field(name, self.type, self.offsets is not None, marker), values


@dataclass(frozen=True)
class KeyLookup:
    """Lets `explain` say that a table or a vocabulary lacks a key. The ids of keys that were found are in `known`."""

    name: str
    within: str
    ids: Column
    known: range

    def is_unknown(self, ids: Value) -> Value:
        return (ids < self.known.start) | (ids >= self.known.stop)


def common_rows(columns: Mapping[str, Column]) -> RowSpace:
    (first, column), *others = columns.items()
    for name, other in others:
        if other.rows.count is not column.rows.count:
            raise Error(
                f"{first} and {name} do not line up: their branches drop or group rows differently",
                "Join the branches before the Filter, Dropna or Groupby, or serve only one of them.",
            )
    return column.rows
