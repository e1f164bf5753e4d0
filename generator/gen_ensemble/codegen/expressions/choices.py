"""Implements the functions that choose a value by conditions or by ranges, such as `where`, `select` and `cut`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import durations, terms
from gen_ensemble.codegen.expressions.tables import constants, take_constants
from gen_ensemble.codegen.expressions.terms import Duration, Term, column_of, is_missing, truth
from gen_ensemble.codegen.expressions.tokens import SplitText
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT64, INT32, INT64, STRING
from gen_ensemble.ir.expressions.errors import Invalid


def _where(condition: Term, then: Any, otherwise: Any) -> Column | Duration:
    sides = [durations.broadcast_constant(side, column_of(condition)) for side in (then, otherwise)]
    if not any(isinstance(side, Duration) for side in sides):
        return terms.where(condition, *sides)
    lengths = [None if is_missing(side) else durations.nanoseconds_of(side) for side in sides]
    return Duration(terms.where(condition, *lengths))


def _mask(term: Term, condition: Term, other: Any = math.nan) -> Column | Duration:
    return _where(condition, other, term)


def _full(term: Term, value: Any) -> object:
    """Return a constant for each row of `term`, even if that is a list column."""
    rows = column_of(term).rows
    cells = Column(rows.count.arange().unsqueeze(1), rows) if column_of(term).offsets else column_of(term)
    if isinstance(value, durations.Moment | durations.TimeSpan):
        return durations.broadcast_constant(value, cells)
    if not isinstance(value, int | float | str | None):
        raise Invalid("full takes a constant, as in full(x, 0)")
    return terms.broadcast(math.nan if value is None else value, cells)


def _require(value: Any, condition: Term, message: str) -> object:
    """Return the value, with a check that fails the request wherever the condition does not hold."""
    if not isinstance(message, str) or not message:
        raise Invalid("the message must be quoted text")
    if isinstance(value, Duration):
        return Duration(_with_check(value.nanoseconds, condition, message))
    if isinstance(value, SplitText):
        return replace(value, text=_with_check(value.text, condition, message))
    if not isinstance(value, Column):
        return _require(_full(condition, value), condition, message)
    return _with_check(value, condition, message)


def _with_check(column: Column, condition: Term, message: str) -> Column:
    violated = ~truth(terms.broadcast(condition, column) if isinstance(condition, bool) else condition)

    def checked(values: Value) -> Value:
        # The check is tied to the values through their shape, since adding a zero would change -0.0.
        return values.op("Reshape", values.op("Shape", dtype=INT64).unless(violated, message), allowzero=1)

    return terms.same_kind(column, checked(column.values), column.null and checked(column.null))


def _xor(left: Term, right: Term) -> Column:
    column = column_of(left, right)
    left_truth, right_truth = (
        truth(terms.broadcast(side, column) if isinstance(side, bool) else side) for side in (left, right)
    )
    return column.computed(left_truth ^ right_truth)


def _between(term: Term, low: Term, high: Term, inclusive: str = "both") -> Column:
    if inclusive not in ("both", "neither", "left", "right"):
        raise Invalid("inclusive must be 'both', 'neither', 'left' or 'right'")
    above = durations.compare(Value.__ge__ if inclusive in ("both", "left") else Value.__gt__, term, low)
    below = durations.compare(Value.__le__ if inclusive in ("both", "right") else Value.__lt__, term, high)
    return column_of(above, below).computed(above.values & below.values)


def _select(conditions: list[Term], choices: list[Any], default: Any = 0) -> Column:
    """Return the choice of the first condition that holds, as `np.select` does."""
    if not (isinstance(conditions, list) and isinstance(choices, list) and 0 < len(conditions) == len(choices)):
        raise Invalid("select takes a list of conditions, and a list of as many choices")
    options = [*choices, default]
    if any(isinstance(option, str) for option in options) and all(
        isinstance(option, int | float | str) for option in options
    ):
        # NumPy makes text of all the options, so the usual default becomes "0".
        options = [str(option) for option in options]
    column = column_of(*conditions, *(option for option in options if option is not None))
    non_null = [option for option in options if not is_missing(option)]
    if any(map(terms.is_time, options)) and not all(map(terms.is_time, non_null)):
        raise Invalid("if one choice is a time, the others and the default must be times or None")
    if any(terms.is_text(option) or terms.is_time(option) for option in non_null):
        options = [None if is_missing(option) else option for option in options]
    dtype = terms.common_type(*(option for option in options if option is not None))
    columns = [
        option if isinstance(option, Column | None) else terms.broadcast(option, column, dtype) for option in options
    ]
    if dtype != STRING and not any(map(terms.is_time, non_null)):
        columns = [option and (option if option.dtype == dtype else terms.cast(option, dtype)) for option in columns]
    *options, chosen = columns
    for condition, choice in reversed(list(zip(conditions, options, strict=True))):
        chosen = chosen if choice is None and chosen is None else terms.where(condition, choice, chosen)
    return chosen or terms.broadcast(math.nan, column)


def _edges(edges: object) -> list[float]:
    if isinstance(edges, int):
        raise Invalid("a count of bins takes its edges from the other rows; list the edges, as in [0, 10, 100]")
    values = constants(edges, "the edges")
    if not values or any(is_missing(value) or isinstance(value, str) for value in values):
        raise Invalid("the edges must be numbers")
    return values


def _count_edges_below(column: Column, edges: list[float], strictly: bool) -> Value:
    """Count the edges that are below each value, or at or below it unless `strictly` is set."""
    dtype = np.result_type(column.dtype, terms.common_type(0, *edges))
    values = terms.as_value(column, INT64 if dtype == INT64 else FLOAT64, column).unsqueeze(-1)
    return (values > edges if strictly else values >= edges).cast(INT32).sum(1 if column.offsets else 2).cast(INT64)


def _cut(term: Term, bins: object, labels: object = False, right: bool = True, include_lowest: bool = False) -> Column:
    column = terms.numbers(term)[0]
    edges = _edges(bins)
    if len(edges) < 2 or any(low >= high for low, high in itertools.pairwise(edges)):
        raise Invalid("there must be two or more edges, each above the one before")
    passed = _count_edges_below(column, edges, strictly=bool(right))
    if include_lowest:
        passed = passed.replace(passed.equals(0) & (_count_edges_below(column, edges, strictly=False) > 0), 1)
    outside = passed.equals(0) | passed.equals(len(edges)) | terms.is_null(column).values
    bin_index = (passed - 1).replace(outside, 0)
    if labels is False:
        return column.computed(bin_index, outside)
    if not isinstance(labels, list) or len(labels) != len(edges) - 1:
        raise Invalid(f"labels must be False, or a list of {len(edges) - 1}: one for each bin")
    return terms.with_nulls(take_constants(constants(labels, "the labels"), bin_index, column), outside)


def _digitize(term: Term, bins: object, right: bool = False) -> Column:
    column = terms.numbers(term)[0]
    edges = _edges(bins)
    if edges not in (sorted(edges), sorted(edges, reverse=True)):
        raise Invalid("the edges must be in order")
    # NumPy sorts NaN above every number.
    passed = _count_edges_below(column, edges, strictly=bool(right)).replace(terms.is_null(column).values, len(edges))
    return column.computed(passed if edges == sorted(edges) else passed.like(len(edges)) - passed)


CHOICE_FUNCTIONS: dict[str, Callable[..., object]] = {
    "where": _where,
    "mask": _mask,
    "select": _select,
    "full": _full,
    "require": _require,
    "xor": _xor,
    "between": _between,
    "cut": _cut,
    "digitize": _digitize,
}
