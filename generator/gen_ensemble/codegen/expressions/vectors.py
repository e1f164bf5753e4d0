"""Implements the functions that take two lists of numbers as vectors. They compute in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.expressions import terms
from gen_ensemble.codegen.expressions.lists import as_list, list_offsets, on_same_rows
from gen_ensemble.codegen.expressions.terms import Term
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.vector_lengths import note_multiplied
from gen_ensemble.data.columns import FLOAT32, FLOAT64


@dataclass(frozen=True)
class RowVectors:
    """A vector for each row, as a run of `values`. Rows may share one."""

    # Floats, with NaN for null.
    values: Value
    starts: Value
    lengths: Value

    @classmethod
    def of(cls, column: Column) -> RowVectors:
        terms.numbers(column)
        offsets = list_offsets(column)
        values = column.values if column.dtype == FLOAT32 else column.as_float()
        return cls(values, offsets.slice(0, -1), ragged.lengths(offsets))

    def take(self, rows: Value) -> RowVectors:
        return RowVectors(self.values, self.starts.take(rows), self.lengths.take(rows))


def common_lengths(left: Value, right: Value) -> Value:
    """Return each row's length, or 0 if either vector is empty. The request fails if they differ otherwise."""
    is_empty = (left * right).equals(0)
    message = "dot and cosine take two lists of the same length, unless one is empty"
    return left.replace(is_empty, 0).unless(~(is_empty | left.equals(right)), message)


def dot_products(left: RowVectors, right: RowVectors) -> Value:
    """Return a 1-D value. Each row's products are added one by one, so no other row affects their rounding."""
    lengths = common_lengths(left.lengths, right.lengths)

    def add_up(cut: Callable[[Value], Value]) -> Value:
        offsets = ragged.offsets_of(cut(lengths))
        owners = ragged.owners(offsets)
        steps = owners.size().arange() - offsets.take(owners)
        first, second = (
            side.values.op("GatherElements", cut(side.starts).take(owners) + steps).cast(FLOAT64)
            for side in (left, right)
        )
        return ragged.scatter(offsets.size() - 1, owners, first * second, "add")

    return ragged.in_slices(lengths, add_up).replace(lengths.equals(0), math.nan)


def norms(column: Column) -> Column:
    values = column.as_float()
    squares = ragged.scatter(column.rows.count, ragged.owners(list_offsets(column)), values * values, "add")
    return Column(squares.op("Sqrt").unsqueeze(1), column.rows)


def cosines(products: Column, left_norms: Column, right_norms: Column, rows: RowSpace) -> Column:
    """A vector of zeros has the cosine 0 with any other, as it does in a search."""
    divisor = left_norms.values * right_norms.values
    return Column(products.values / divisor.replace(divisor.equals(0), 1), rows)


def _dot(left: Term, right: Term) -> Column:
    first, second = as_list(left), as_list(right)
    on_same_rows(first, second)
    note_multiplied(first, second)
    return Column(dot_products(RowVectors.of(first), RowVectors.of(second)).unsqueeze(1), first.rows)


def _cosine(left: Term, right: Term) -> Column:
    products = _dot(left, right)
    return cosines(products, norms(as_list(left)), norms(as_list(right)), products.rows)


VECTOR_FUNCTIONS: dict[str, Callable[..., object]] = {"dot": _dot, "cosine": _cosine}
