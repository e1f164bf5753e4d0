"""Choosing by conditions and by ranges."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import durations, terms
from gen_ensemble.codegen.expressions.tables import constants, picked
from gen_ensemble.codegen.expressions.terms import Duration, Term, column_of, is_missing, truth
from gen_ensemble.codegen.expressions.tokens import Split
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT64, INT32, INT64, STRING
from gen_ensemble.ir.expressions.errors import Invalid


def _where(condition: Term, then: Any, otherwise: Any) -> Column | Duration:
    sides = [durations.beside(side, column_of(condition)) for side in (then, otherwise)]
    if not any(isinstance(side, Duration) for side in sides):
        return terms.where(condition, *sides)
    return Duration(terms.where(condition, *(None if is_missing(one) else durations.length(one) for one in sides)))


def _mask(term: Term, condition: Term, other: Any = math.nan) -> Column | Duration:
    return _where(condition, other, term)


def _full(term: Term, value: Any) -> object:
    rows = column_of(term).rows
    cells = Column(rows.count.arange().unsqueeze(1), rows) if column_of(term).offsets else column_of(term)
    if isinstance(value, durations.Moment | durations.Span):
        return durations.beside(value, cells)
    if not isinstance(value, int | float | str | None):
        raise Invalid("full takes a constant, as in full(x, 0)")
    return terms.spread(math.nan if value is None else value, cells)


def _require(value: Any, condition: Term, message: str) -> object:
    if not isinstance(message, str) or not message:
        raise Invalid("the message must be quoted text")
    if isinstance(value, Duration):
        return Duration(_checked(value.nanoseconds, condition, message))
    if isinstance(value, Split):
        return replace(value, text=_checked(value.text, condition, message))
    if not isinstance(value, Column):
        return _require(_full(condition, value), condition, message)
    return _checked(value, condition, message)


def _checked(column: Column, condition: Term, message: str) -> Column:
    bad = ~truth(terms.spread(condition, column) if isinstance(condition, bool) else condition)

    def checked(values: Value) -> Value:  # by its shape, since adding a zero would change -0.0
        return values.op("Reshape", values.op("Shape", dtype=INT64).unless(bad, message), allowzero=1)

    return terms.same_kind(column, checked(column.values), column.null and checked(column.null))


def _xor(left: Term, right: Term) -> Column:
    column = column_of(left, right)
    one, other = (truth(terms.spread(side, column) if isinstance(side, bool) else side) for side in (left, right))
    return column.computed(one ^ other)


def _between(term: Term, low: Term, high: Term, inclusive: str = "both") -> Column:
    if inclusive not in ("both", "neither", "left", "right"):
        raise Invalid("inclusive must be 'both', 'neither', 'left' or 'right'")
    above = durations.compare(Value.__ge__ if inclusive in ("both", "left") else Value.__gt__, term, low)
    below = durations.compare(Value.__le__ if inclusive in ("both", "right") else Value.__lt__, term, high)
    return column_of(above, below).computed(above.values & below.values)


def _select(conditions: list[Term], choices: list[Any], default: Any = 0) -> Column:
    if not (isinstance(conditions, list) and isinstance(choices, list) and 0 < len(conditions) == len(choices)):
        raise Invalid("select takes a list of conditions, and a list of as many choices")
    sides = [*choices, default]
    if any(isinstance(one, str) for one in sides) and all(isinstance(one, int | float | str) for one in sides):
        sides = [str(one) for one in sides]  # as NumPy does, so that the usual default is "0"
    column = column_of(*conditions, *(one for one in sides if one is not None))
    present = [one for one in sides if not is_missing(one)]
    if any(map(terms.is_time, sides)) and not all(map(terms.is_time, present)):
        raise Invalid("if one choice is a time, the others and the default must be times or None")
    if any(terms.is_text(one) or terms.is_time(one) for one in present):
        sides = [None if is_missing(one) else one for one in sides]
    dtype = terms.common_type(*(one for one in sides if one is not None))
    *sides, chosen = (one if isinstance(one, Column | None) else terms.spread(one, column, dtype) for one in sides)
    if dtype != STRING and not any(map(terms.is_time, present)):
        *sides, chosen = (one and (one if one.dtype == dtype else terms.cast(one, dtype)) for one in (*sides, chosen))
    for condition, choice in reversed(list(zip(conditions, sides, strict=True))):
        chosen = chosen if choice is None and chosen is None else terms.where(condition, choice, chosen)
    return chosen or terms.spread(math.nan, column)


def _edges(edges: object) -> list[float]:
    if isinstance(edges, int):
        raise Invalid("a count of bins takes its edges from the other rows; list the edges, as in [0, 10, 100]")
    listed = constants(edges, "the edges")
    if not listed or any(is_missing(one) or isinstance(one, str) for one in listed):
        raise Invalid("the edges must be numbers")
    return listed


def _passed(column: Column, edges: list[float], strictly: bool) -> Value:
    """How many of the edges are below each value."""
    dtype = np.result_type(column.dtype, terms.common_type(0, *edges))
    values = terms.as_value(column, INT64 if dtype == INT64 else FLOAT64, column).unsqueeze(-1)
    return (values > edges if strictly else values >= edges).cast(INT32).sum(1 if column.offsets else 2).cast(INT64)


def _cut(term: Term, bins: object, labels: object = False, right: bool = True, include_lowest: bool = False) -> Column:
    column = terms.numbers(term)[0]
    edges = _edges(bins)
    if len(edges) < 2 or any(low >= high for low, high in itertools.pairwise(edges)):
        raise Invalid("there must be two or more edges, each above the one before")
    passed = _passed(column, edges, strictly=bool(right))
    if include_lowest:
        passed = passed.replace(passed.equals(0) & (_passed(column, edges, strictly=False) > 0), 1)
    outside = passed.equals(0) | passed.equals(len(edges)) | terms.is_null(column).values
    places = (passed - 1).replace(outside, 0)
    if labels is False:
        return column.computed(places, outside)
    if not isinstance(labels, list) or len(labels) != len(edges) - 1:
        raise Invalid(f"labels must be False, or a list of {len(edges) - 1}: one for each bin")
    return terms.nulled(picked(constants(labels, "the labels"), places, column), outside)


def _digitize(term: Term, bins: object, right: bool = False) -> Column:
    column = terms.numbers(term)[0]
    edges = _edges(bins)
    if edges not in (sorted(edges), sorted(edges, reverse=True)):
        raise Invalid("the edges must be in order")
    # NumPy sorts NaN above every number.
    passed = _passed(column, edges, strictly=bool(right)).replace(terms.is_null(column).values, len(edges))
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
