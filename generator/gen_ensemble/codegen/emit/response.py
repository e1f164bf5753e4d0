"""Collects the ensemble's outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import BOOL, INT32, OUT, Field, Scalar, blank, default_marker, is_nan
from gen_ensemble.data.contract import ROW_INDEX, Output
from gen_ensemble.errors import SpecError
from gen_ensemble.repository.steps import Content, Tensor


def as_kept(column: Column) -> Column:
    """A raw column for the response. A table's booleans can be null, for which only a wider type has a marker."""
    return column.computed(column.values.cast(INT32), column.null) if column.null and column.dtype == BOOL else column


def with_finite_nulls(column: Column) -> Column:
    """Gives floats a null marker that JSON can spell, unless they have the client's own. Nothing may compute on it."""
    if column.dtype.kind != "f" or column.marker is not None:
        return column
    marker = float(np.finfo(column.dtype).min)
    return replace(column, values=column.values.replace(column.values.is_nan(), marker), marker=marker)


def without_infinity(scores: Value) -> Value:
    """JSON cannot spell the score of `clicks / 0`, so it is sent as the highest finite float."""
    return scores.at_most(float(np.finfo(scores.dtype).max))


def filler_of(field: Field) -> Scalar:
    """The value of a ranked output's entries past `count`."""
    marker = default_marker(field.dtype) if field.null is None else field.null
    if is_nan(marker):
        return float(np.finfo(field.dtype).min)
    return blank(field.dtype) if marker is None else marker


class Response:
    def __init__(self) -> None:
        self.outputs: dict[str, Output] = {}
        self.tensors: list[Tensor] = []
        self.files: dict[str, Content] = {}
        self.monitored: list[Output] = []
        self.has_large_ids: bool | None = None

    def add(self, field: Field, values: Value, shape: Sequence[int], suffix: str = "", ranked: bool = False) -> None:
        if field.name in self.outputs:
            raise SpecError(
                f"the response would have two outputs named {field.name}",
                "Take the column out of `keep`, or rename it.",
                key=("keep",),
            )
        scalar = not ranked and not field.is_list and all(size == 1 for size in shape[1:])
        self.outputs[field.name] = Output(
            field.name, field.type, field.is_list, field.null, None, suffix, ranked, scalar
        )
        self.add_tensor(field.tensors(suffix)[0], values, shape)

    def add_tensor(self, name: str, values: Value, shape: Sequence[int]) -> None:
        self.tensors.append(values.graph.output(name, values, shape))

    def add_lists(self, field: Field, values: Value, offsets: Value, suffix: str, ranked: bool = False) -> None:
        self.add(field, values, [-1], suffix, ranked)
        self.add_tensor(field.tensors(suffix)[1], offsets.cast(INT32), [-1])

    def add_column(self, name: str, column: Column) -> None:
        field, values = column.for_wire(name)
        if column.offsets:
            self.add_lists(field, values, column.offsets, OUT)
        else:
            self.add(field, values, [-1, *column.inner], OUT)

    def add_identity(self, rows: RowSpace) -> None:
        """Say which rows of the request each result is about, unless it is simply the same row."""
        for name, key in rows.keys.items():
            if name not in self.outputs:
                self.add_column(name, key)
        if rows.position and not rows.keys:
            self.add(Field(ROW_INDEX, "int64"), rows.position.unsqueeze(1), [-1, 1])
