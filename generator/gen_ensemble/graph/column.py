"""A column inside a graph: values, nulls, and which rows they belong to."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from gen_ensemble.columns import FLOAT64, STRING, Array, DType, Field, Scalar, default_marker, type_name
from gen_ensemble.graph import ragged
from gen_ensemble.graph.builder import Value


@dataclass(frozen=True, eq=False)
class Rows:
    """The request's rows, or what is left of them after dropping and grouping."""

    count: Value
    # For each row, the request row that it stands for. None while they are the request's own.
    position: Value | None = None
    # What identifies a row once rows are groups.
    keys: Mapping[str, Column] = field(default_factory=dict)

    def same_as(self, other: Rows) -> bool:
        return self.position is other.position

    def request_rows(self) -> Value:
        return self.position or self.count.arange()


@dataclass(frozen=True, eq=False)
class Encoding:
    """How a column's ids were made: `keys[i]` has the id `first + i`."""

    source: str | None
    keys: Array
    first: int
    cardinality: int


@dataclass(frozen=True, eq=False)
class Column:
    # `[rows, 1]`, the shape on the wire, so that most columns are never reshaped. For lists, `[elements]`.
    values: Value
    rows: Rows
    offsets: Value | None = None
    # Which values are null. Floats have NaN instead.
    null: Value | None = None
    # Set while the null cells, and only they, hold this value.
    marker: Scalar | None = None
    timestamp: bool = False
    # The request column whose values these still are.
    source: str | None = None
    encoding: Encoding | None = None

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

    def computed(self, values: Value, null: Value | None = None) -> Column:
        """New values in this column's cells."""
        return Column(values, self.rows, self.offsets, null)

    def as_float(self, dtype: DType = FLOAT64) -> Value:
        values = self.values.cast(dtype)
        return values.replace(self.null, math.nan) if self.null else values

    def moved(self, move: Callable[[Value], Value], rows: Rows, offsets: Value | None = None) -> Column:
        """The same values in other cells."""
        null = self.null and move(self.null)
        return replace(self, values=move(self.values), null=null, rows=rows, offsets=offsets)

    def take(self, index: Value, rows: Rows) -> Column:
        if self.offsets is None:
            return self.moved(lambda values: values.take(index), rows)
        starts, lengths = self.offsets.take(index), ragged.lengths(self.offsets).take(index)
        elements, offsets = ragged.spans(starts, lengths)
        return self.moved(lambda values: values.take(elements), rows, offsets)

    def for_wire(self, name: str, marker: Scalar | None = None) -> tuple[Field, Value]:
        """The values with a marker in each null cell, and their description."""
        marker = next((m for m in (marker, self.marker) if m is not None), default_marker(self.dtype))
        nulls, values = self.nulls, self.values
        if nulls is None:
            marker = None
        elif marker is not None and marker == marker and marker != self.marker:
            values = values.replace(nulls, marker)
        return Field(name, self.type, self.offsets is not None, marker), values


def blank(dtype: DType) -> Scalar:
    """A value for cells that nobody reads."""
    return "" if dtype == STRING else 0
