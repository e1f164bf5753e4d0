"""The entrance of the graph: request tensors to validated columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.facts import Length, cohesion
from gen_ensemble.codegen.graph import REFUSAL, Graph, Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.limits import Lengths, check_lengths, check_rows
from gen_ensemble.codegen.stacking import stack_columns
from gen_ensemble.codegen.subgraph import reads
from gen_ensemble.data.columns import INT32, INT64, STRING, Array, DType, Field, Scalar, TypeHint, is_nan, storage
from gen_ensemble.data.contract import BatchingConstraints
from gen_ensemble.errors import SpecError


class Request:
    """Declares each column when it is first read, so that unread ones never become inputs."""

    def __init__(
        self,
        graph: Graph,
        describe: Callable[[str, TypeHint], Field],
        max_rows: int,
        limited_by: str = "serving.max_rows",
    ) -> None:
        self.graph = graph
        self.max_rows = max_rows
        self._limited_by = limited_by
        self.fields: dict[str, Field] = {}
        # Realistic values for each column, from which the sample request is made.
        self.examples: dict[str, list[Any]] = {}
        self.longest: dict[str, int] = {}
        # The length to generate for a list that may be a vector.
        self.lengths: dict[str, int] = {}
        self.describe = describe
        self._columns: dict[str, Column] = {}
        self._scalars: list[Value] = []
        self._rows: RowSpace | None = None
        self._counted_by = ""
        self._sent_rows: Value | None = None
        # By list column: its offsets, once they are known to be in order.
        self._offsets: dict[str, Value] = {}

    @property
    def rows(self) -> RowSpace | None:
        """They are known once a column has been read."""
        return self._rows

    @property
    def cohesion(self) -> BatchingConstraints:
        """Of everything that has been read so far, whether or not it will be served."""
        return cohesion(self.graph.facts(), self.fields)

    def as_sent(self, name: str, wanted: TypeHint) -> Column:
        if name not in self._columns:
            self.fields[name] = field = self.describe(name, wanted)
            self._columns[name] = self._receive(field)
        return self._columns[name]

    def column(self, name: str, wanted: TypeHint) -> Column:
        """The column in the wanted type, whichever one it travels in."""
        return converted(self.as_sent(name, wanted), name, wanted.type)

    def origins(self, column: Column) -> list[str]:
        """The request's columns that this one is computed from."""
        parts = [part.name for part in (column.values, column.offsets) if part]
        nodes = self.graph.live_nodes(parts, given=[column.rows.root.count.name])
        read = {name for node in nodes for name in reads(node)}
        return [name for name, field in self.fields.items() if read.intersection(field.tensors())]

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        if source is not None and longest is not None:
            self.longest[source] = longest
        if source is not None and len(values):
            self.examples.setdefault(source, list(values))

    def prefer(self, source: str, values: Sequence[Any]) -> None:
        """In place of those suggested so far."""
        self.examples[source] = list(values)

    def limit_length(self, name: str, column: Column, length: int, exact: bool) -> None:
        """Record how many elements a list may have, if it still has those that were sent."""
        senders = [key for key, sent in self._columns.items() if sent.offsets and sent.offsets is column.offsets]
        for key in senders:
            self.longest[key] = min(length, self.longest.get(key, length))
            if exact:
                self.graph.note(column.values, Length(key, length))
        if exact and not senders:
            # A workflow has cut or moved it, so other lengths may be valid too.
            self.lengths[column.source or name] = length

    def finish(self, max_lengths: Lengths) -> None:
        """Call once the graph has all its outputs, and so knows which columns it reads."""
        if self._rows and self._sent_rows:
            stack_columns(self.graph, self._scalars, self._rows.count)
            self._check_lengths(self._sent_rows, max_lengths)

    def _check_lengths(self, sent_rows: Value, max_lengths: Lengths) -> None:
        """Every column waits for the check of the rows, so that check is made to wait for this one."""
        read = {name for node in self.graph.live_nodes() for name in reads(node)}
        fields = {name: field for name, field in self.fields.items() if read.intersection(field.tensors())}
        texts = {name: self.graph.value(field.tensors()[0]) for name, field in fields.items() if field.dtype == STRING}
        offsets = {name: column for name, column in self._offsets.items() if name in fields}
        if passed := check_lengths(texts, offsets, max_lengths):
            rows_alone = check_rows(sent_rows, self.max_rows, self._limited_by)
            self.graph.substitute({rows_alone.name: check_rows(sent_rows, self.max_rows, self._limited_by, passed)})

    def count_rows(self, name: str, count: Value) -> RowSpace:
        """The request's rows. The first tensor to ask decides how many there are."""
        if self._rows is None:
            self._rows = RowSpace(count + check_rows(count, self.max_rows, self._limited_by), self.max_rows)
            self._counted_by = name
            self._sent_rows = count
        return self._rows

    def with_rows(self, name: str, values: Value, shape: Value) -> Value:
        """`values`, checked to fill `shape`. One node, which copies nothing."""
        message = f"{name} must have as many rows as {self._counted_by}"
        return values.op("Reshape", shape, allowzero=1, label=REFUSAL + message)

    def shared(self, field: Field) -> Value:
        """A tensor that serves all the rows."""
        self.fields[field.name] = field
        return self.graph.input(field.name, field.dtype, field.shape or [1])

    def check_keys(self, source: str | None, keys: Array) -> None:
        """Refuse a way of sending `source` under which some known key would be misread."""
        if source is None:
            return
        field = self.fields[source]
        self.suggest(source, keys[:64].tolist())
        marker: Scalar | None = field.null
        if marker is not None and not is_nan(marker) and np.any(keys == marker):
            raise SpecError(
                f"the null marker of {source}, {marker!r}, is also a known key",
                f"Choose another with `inputs: {{{source!r}: {{null_value: ...}}}}`, or `none` for no nulls.",
                key=("inputs", source, "null_value"),
            )
        if field.dtype.kind == "f" and np.any(keys.astype(field.dtype).astype(keys.dtype) != keys):
            raise SpecError(
                f"{source} is sent as {field.type}, which cannot hold its known keys exactly",
                f"Send it as {keys.dtype.name}.",
                key=("inputs", source, "dtype"),
            )

    def _receive(self, field: Field) -> Column:
        offsets = None
        if field.is_list:
            values, offsets, rows = self._receive_list(field)
        else:
            values = self.graph.input(field.name, field.dtype, field.shape or [-1, 1])
            rows = self.count_rows(field.name, values.size())
            inner = values.op("Shape", dtype=INT64, start=1) if -1 in field.inner else list(field.inner)
            values = self.with_rows(field.name, values, rows.count.append(inner))
            if field.inner == (1,):
                self._scalars.append(values)
        column = Column(
            values, rows, offsets, timestamp=field.type == "timestamp", source=field.name, inner=field.inner
        )
        if field.null is None or is_nan(field.null):
            return column
        if field.dtype.kind == "f":
            return replace(column, values=values.replace(values.equals(field.null), math.nan))
        return replace(column, null=values.equals(field.null), marker=field.null)

    def _receive_list(self, field: Field) -> tuple[Value, Value, RowSpace]:
        values_name, offsets_name = field.tensors()
        values = self.graph.input(values_name, field.dtype, [-1])
        offsets = self.graph.input(offsets_name, INT32, [-1]).cast(INT64)
        gaps = ragged.lengths(offsets.like([0]).append(offsets, values.size()))
        loose_ends = ~gaps.slice(0, 1).append(gaps.slice(-1)).equals(0)
        offsets = offsets.unless(
            (gaps < 0).append(loose_ends, offsets.size() < 1),
            f"{offsets_name} must start at 0, never decrease, and end at the length of {values_name}",
        )
        self._offsets[field.name] = offsets
        rows = self.count_rows(offsets_name, offsets.size() - 1)
        offsets = self.with_rows(offsets_name, offsets, rows.count + 1)
        # Tied to the offsets, so that the checks run even where only the values are used.
        return values.slice(0, offsets.slice(-1)), offsets, rows


def converted(column: Column, name: str, target: str | None) -> Column:
    if target is None or target == column.type:
        return column
    dtype, values = storage(target), column.values
    if "string" in (column.type, target) or ("timestamp" in (column.type, target) and dtype != values.dtype):
        raise SpecError(
            f"{name} is sent as {column.type}, which cannot become the {target} that is needed",
            f"Set `inputs: {{{name!r}: {{dtype: {target}}}}}`, after any glob that matches it.",
            key=("inputs",),
        )
    retyped = replace(column, timestamp=target == "timestamp")
    if dtype.kind == "f":
        return replace(retyped, values=column.as_float(dtype), null=None, marker=None)
    if np.can_cast(values.dtype, dtype):
        return replace(retyped, values=values.cast(dtype))
    nulls = column.nulls
    present = values.replace(nulls, 0) if nulls else values
    message = f"{name} must hold whole numbers that fit {target}"
    narrow = present.cast(dtype).unless(changed_by_cast(present, dtype), message)
    return replace(retyped, values=narrow, null=nulls, marker=None)


def changed_by_cast(values: Value, dtype: DType) -> Value:
    """Which values an integer type cannot hold."""
    narrow = values.cast(dtype)
    changed = ~narrow.cast(values.dtype).equals(values)
    if "u" in (dtype.kind, values.dtype.kind) and dtype.kind != values.dtype.kind:
        changed |= (narrow if dtype.kind == "i" else values) < 0
    return changed
