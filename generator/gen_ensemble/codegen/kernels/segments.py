"""Sorting and grouping rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.data.columns import FLOAT64, INT64, STRING, Scalar


def sort_order(key: Value, descending: bool = False) -> Value:
    """A stable argsort of a 1-D value without NaN."""
    return key.graph.ops("TopK", key, key.size(), dtypes=[None, INT64], largest=int(descending))[1]


def run_starts(*keys: Value) -> Value:
    """For each place of some 1-D integers: where its run begins, in which all of them stay the same."""
    places = keys[0].size().arange()
    before = places - 1
    same = functools.reduce(Value.__and__, (key.equals(key.take(before)) for key in keys))
    starts = ~same | places.equals(0)
    return places.compress(starts).take(starts.cast(INT64).op("CumSum", 0) - 1)


def _unique(values: Value) -> tuple[Value, Value]:
    _, _, index, counts = values.graph.ops("Unique", values, dtypes=[None, INT64, INT64, INT64], sorted=1)
    return index, counts


def ranks(column: Column, descending: bool = False) -> Value:
    """1-D codes, none above the number of values, in the order of the values. Nulls come last."""
    values, nulls = column.values, column.nulls
    if values.dtype.kind == "f":
        values = values.cast(FLOAT64).replace(values.is_nan(), 0)
    elif values.dtype != STRING:
        values = values.cast(INT64) + -(2**63) if values.dtype.name == "uint64" else values.cast(INT64)
    codes, size = _unique(values.reshape(-1))[0], values.size()
    if descending:
        codes = size - 1 - codes
    return codes.replace(nulls.reshape(-1), size) if nulls else codes


def sort_key(column: Column, descending: bool = False) -> Value:
    """A 1-D value whose ascending order is the wanted one. Nulls come last."""
    # An integer is its own key, which is cheaper than ranks, provided that a value is left over for the nulls.
    has_room = column.null is None or column.dtype != INT64 or column.marker == -(2**63)
    if column.dtype.kind != "i" or not has_room:
        return ranks(column, descending)
    key = column.values.cast(INT64)
    if descending:
        key = key.like(-1) - key
    elif column.null:
        key = key - 1
    return (key.replace(column.null, 2**63 - 1) if column.null else key).reshape(-1)


@dataclass(frozen=True)
class Groups:
    index: Value  # each row's group
    sizes: Value

    @classmethod
    def by(cls, keys: Sequence[Column]) -> Groups:
        """Groups in ascending order of the keys. Null is a key like any other."""
        groups = cls.of(sort_key(keys[0]))
        for key in keys[1:]:
            groups = groups.divided(key)
        return groups

    @classmethod
    def of(cls, codes: Value) -> Groups:
        return cls(*_unique(codes))

    @classmethod
    def whole(cls, rows: Value) -> Groups:
        """One group, or none if there are no rows."""
        return cls(rows.like([0]).op("Expand", rows), rows.slice(0, rows))

    def divided(self, key: Column) -> Groups:
        return Groups.of(self.index * (self.index.size() + 1) + ranks(key))

    @property
    def count(self) -> Value:
        return self.sizes.size()

    @property
    def offsets(self) -> Value:
        return ragged.offsets_of(self.sizes)

    def arrange(self, order: Value | None = None) -> Value:
        """Row numbers group by group, keeping `order` within each."""
        return order.take(sort_order(self.index.take(order))) if order else sort_order(self.index)

    def reduce(self, values: Value, reduction: str, start: Scalar = 0) -> Value:
        return ragged.scatter(self.count, self.index, values, reduction, start)
