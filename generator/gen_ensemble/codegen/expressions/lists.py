"""One value from each row of a list column."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import terms
from gen_ensemble.codegen.expressions.terms import Term
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.data.columns import FLOAT64, INT64, STRING
from gen_ensemble.ir.expressions.errors import Invalid


def _offsets(column: Column) -> Value:
    if not column.offsets:
        raise Invalid("a list column is expected")
    return column.offsets


def element(column: Column, place: int) -> Column:
    if type(place) is not int or abs(place) >= 2**31:
        raise Invalid("the place in a list must be a whole number")
    offsets = _offsets(column)
    starts = offsets.slice(0, -1)
    ends = offsets.slice(1)
    index = (starts if place >= 0 else ends) + place
    absent = (index < starts) | (index >= ends)
    index = index.replace(absent, -1).unsqueeze(1)
    values = column.values.append(["" if column.dtype == STRING else 0]).take(index)
    null = column.null and column.null.append([True]).take(index)
    cells = replace(column, offsets=None, longest=None, padded=False, of_events=False)
    return terms.nulled(terms.same_kind(cells, values, null), absent.unsqueeze(1))


def _reduce(reduction: str, term: Term) -> Column:
    """Null if an element is, or if there are none to take the least or greatest of."""
    column, dtype = terms.numbers(term)
    if dtype.name == "uint64":
        raise Invalid("cast a list of uint64 to int64 or float64 first")
    owners = ragged.owners(_offsets(column))
    count = column.rows.count
    real = dtype.kind == "f"
    start = {"add": 0, "min": math.inf if real else 2**63 - 1, "max": -math.inf if real else -(2**63)}[reduction]
    values = ragged.scatter(count, owners, column.values.cast(FLOAT64 if real else INT64), reduction, start)
    reduced = Column((values if reduction == "add" else values.cast(dtype)).unsqueeze(1), column.rows)
    if column.nulls:
        reduced = terms.nulled(reduced, ragged.scatter(count, owners, column.nulls.cast(INT64), "add").unsqueeze(1) > 0)
    return reduced if reduction == "add" else terms.nulled(reduced, lengths(column).values.equals(0))


def lengths(column: Column) -> Column:
    return Column(ragged.lengths(_offsets(column)).unsqueeze(1), column.rows)


def _mean(term: Term) -> Column:
    column = terms.cast(terms.numbers(term)[0], FLOAT64)
    return terms.real(Value.__truediv__, _reduce("add", column), lengths(column))


LIST_FUNCTIONS: dict[str, Callable[..., object]] = {
    "list_sum": functools.partial(_reduce, "add"),
    "list_mean": _mean,
    "list_min": functools.partial(_reduce, "min"),
    "list_max": functools.partial(_reduce, "max"),
}
