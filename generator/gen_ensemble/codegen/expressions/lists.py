"""Implements the functions that take one value from each row of a list column, such as an element or the sum."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import terms
from gen_ensemble.codegen.expressions.terms import Term
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.vector_lengths import note_lengths
from gen_ensemble.data.columns import FLOAT64, INT64, STRING
from gen_ensemble.ir.expressions.errors import Invalid


def list_offsets(column: Column) -> Value:
    if not column.offsets:
        raise Invalid("a list column is expected")
    return column.offsets


def as_list(term: object) -> Column:
    """Return an argument that must be a list. A model's input with several values in each row counts as one."""
    if not isinstance(term, Column) or not (term.offsets or term.inner != (1,)):
        raise Invalid("a list column is expected")
    if term.offsets:
        return term
    if -1 in term.inner:
        raise Invalid("a tensor whose rows have no fixed size cannot be read as a list")
    width = math.prod(term.inner)
    note_lengths(term, np.array([width]))
    offsets = (term.rows.count + 1).arange() * width
    return replace(term.moved(lambda values: values.reshape(-1), term.rows, offsets), inner=(1,))


def on_same_rows(left: Column, right: Column) -> None:
    if left.rows.count is not right.rows.count:
        raise Invalid("these columns do not line up")


def element(column: Column, position: int) -> Column:
    """Return each list's element at a position, which counts from the end if negative. A short list gives a null."""
    if type(position) is not int or abs(position) >= 2**31:
        raise Invalid("the place in a list must be a whole number")
    offsets = list_offsets(column)
    starts = offsets.slice(0, -1)
    ends = offsets.slice(1)
    index = (starts if position >= 0 else ends) + position
    out_of_range = (index < starts) | (index >= ends)
    # The index -1 reads the placeholder that is appended to the values.
    index = index.replace(out_of_range, -1).unsqueeze(1)
    values = column.values.append(["" if column.dtype == STRING else 0]).take(index)
    null = column.null and column.null.append([True]).take(index)
    scalar_column = replace(column, offsets=None, longest=None, padded=False, of_events=False)
    return terms.with_nulls(terms.same_kind(scalar_column, values, null), out_of_range.unsqueeze(1))


def _reduce(reduction: str, term: Term) -> Column:
    """Reduce each list to one value.

    The result is null if an element is null, and for the minimum or the maximum of an empty list.
    """
    column, dtype = terms.numbers(term)
    if dtype.name == "uint64":
        raise Invalid("cast a list of uint64 to int64 or float64 first")
    owners = ragged.owners(list_offsets(column))
    count = column.rows.count
    is_float = dtype.kind == "f"
    initial = {"add": 0, "min": math.inf if is_float else 2**63 - 1, "max": -math.inf if is_float else -(2**63)}[
        reduction
    ]
    values = ragged.scatter(count, owners, column.values.cast(FLOAT64 if is_float else INT64), reduction, initial)
    reduced = Column((values if reduction == "add" else values.cast(dtype)).unsqueeze(1), column.rows)
    if column.nulls:
        reduced = terms.with_nulls(
            reduced, ragged.scatter(count, owners, column.nulls.cast(INT64), "add").unsqueeze(1) > 0
        )
    return reduced if reduction == "add" else terms.with_nulls(reduced, lengths(column).values.equals(0))


def lengths(column: Column) -> Column:
    return Column(ragged.lengths(list_offsets(column)).unsqueeze(1), column.rows)


def _mean(term: Term) -> Column:
    column = terms.cast(terms.numbers(term)[0], FLOAT64)
    return terms.real(Value.__truediv__, _reduce("add", column), lengths(column))


LIST_FUNCTIONS: dict[str, Callable[..., object]] = {
    "list_sum": functools.partial(_reduce, "add"),
    "list_mean": _mean,
    "list_min": functools.partial(_reduce, "min"),
    "list_max": functools.partial(_reduce, "max"),
}
