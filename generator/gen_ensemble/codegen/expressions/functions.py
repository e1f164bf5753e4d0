"""Lists the functions that an expression can call, under NumPy's and pandas' names, and defines the simplest.

An expression may pass arguments by keyword, so the parameter names of these functions are part of the language.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import rounding, terms, zones
from gen_ensemble.codegen.expressions.choices import CHOICE_FUNCTIONS
from gen_ensemble.codegen.expressions.durations import DURATION_FUNCTIONS
from gen_ensemble.codegen.expressions.lists import LIST_FUNCTIONS
from gen_ensemble.codegen.expressions.matching import MATCHING_FUNCTIONS
from gen_ensemble.codegen.expressions.reals import REAL_FUNCTIONS
from gen_ensemble.codegen.expressions.tables import TABLE_FUNCTIONS
from gen_ensemble.codegen.expressions.terms import Term, compare, is_null, where
from gen_ensemble.codegen.expressions.texts import TEXT_FUNCTIONS, to_number
from gen_ensemble.codegen.expressions.times import TIME_FUNCTIONS, to_datetime
from gen_ensemble.codegen.expressions.tokens import TOKEN_FUNCTIONS
from gen_ensemble.codegen.expressions.vectors import VECTOR_FUNCTIONS
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import BOOL, storage
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.typenames import TYPES, column_type


def astype(term: Term, name: str) -> Column:
    kind = column_type(name) if isinstance(name, str) else None
    if kind is None or (kind == "timestamp" and "[" not in name):
        raise Invalid(f"the type must be one of {', '.join(TYPES)}, or such as 'datetime64[s]'")
    if kind != "timestamp":
        if terms.is_text(term) and storage(kind).kind in "iuf":
            return to_number(term, storage(kind))
        return terms.cast(term, storage(kind))
    time = to_datetime(term, name.partition("[")[2][:-1])
    return zones.tz_convert(time, None) if isinstance(time, terms.Zoned) else time


def negative(term: Term) -> Column:
    column, dtype = terms.numbers(term)
    if dtype == BOOL:
        return column.computed(~column.values, column.null)
    return terms.arithmetic("Sub", 0, term) if dtype.kind == "u" else terms.arithmetic("Mul", term, -1)


def _absolute(term: Term) -> Column:
    return where(compare(Value.__lt__, term, 0), negative(term), term)


def _extreme(test: Callable[[Value, Value], Value], left: Term, right: Term) -> Column:
    """Return the minimum or the maximum, as `test` says. A null on either side gives a null."""
    takes_left = compare(test, left, right)
    if isinstance(left, Column):
        takes_left = takes_left.computed(takes_left.values | is_null(left).values)
    return where(takes_left, left, right)


def _clip(term: Term, lower: Term | None = None, upper: Term | None = None) -> Term:
    least, most = _type_range(term)
    # A bound that no value can pass leaves the type alone.
    if lower is not None and not (isinstance(lower, int) and lower <= least):
        term = _extreme(Value.__gt__, term, lower)
    if upper is not None and not (isinstance(upper, int) and upper >= most):
        term = _extreme(Value.__lt__, term, upper)
    return term


def _type_range(term: Term) -> tuple[float, float]:
    dtype = terms.common_type(term)
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype == BOOL else (-math.inf, math.inf)


def _fillna(term: Term, value: Term) -> Column:
    filled = where(is_null(term), value, term)
    if isinstance(term, Column) and (term.nulls is None or terms.is_missing(value)):
        return term
    return filled if isinstance(value, Column) else replace(filled, null=None)


def _sign(term: Term) -> Column:
    if terms.numbers(term)[1].kind in "bu":
        return where(compare(Value.__gt__, term, 0), 1, term)
    return where(compare(Value.__gt__, term, 0), 1, where(compare(Value.__lt__, term, 0), -1, term))


def _extreme_skipping_null(test: Callable[[Value, Value], Value], left: Term, right: Term) -> Column:
    """Return the minimum or the maximum, as `test` says. A null on one side gives the other side."""
    if terms.is_missing(left):
        left, right = right, left
    takes_left = compare(test, left, right)
    right_is_null = is_null(right if isinstance(right, Column) else terms.broadcast(right, takes_left))
    return where(takes_left.computed(takes_left.values | right_is_null.values), left, right)


def _is_infinite(term: Term) -> Column:
    column = terms.numbers(term)[0]
    return column.computed(column.as_float().op("Abs").equals(math.inf))


def _is_finite(term: Term) -> Column:
    column = terms.numbers(term)[0]
    return column.computed(column.as_float().op("Abs") < math.inf)


FUNCTIONS: dict[str, Callable[..., object]] = {
    **REAL_FUNCTIONS,
    **dict.fromkeys(("abs", "absolute"), _absolute),
    "negative": negative,
    "sign": _sign,
    "square": lambda term: terms.power(term, 2),
    "power": terms.power,
    "round": rounding.round_like_numpy,
    "decimal_round": rounding.round_like_python,
    "minimum": functools.partial(_extreme, Value.__lt__),
    "maximum": functools.partial(_extreme, Value.__gt__),
    "clip": _clip,
    "fmin": functools.partial(_extreme_skipping_null, Value.__lt__),
    "fmax": functools.partial(_extreme_skipping_null, Value.__gt__),
    **CHOICE_FUNCTIONS,
    "isinf": _is_infinite,
    "isfinite": _is_finite,
    **dict.fromkeys(("isna", "isnull", "isnan"), is_null),
    **dict.fromkeys(("notna", "notnull"), lambda term: is_null(term).computed(~is_null(term).values)),
    "fillna": _fillna,
    **TABLE_FUNCTIONS,
    "astype": astype,
    **{name: functools.partial(astype, name=name) for name in TYPES},
    **TIME_FUNCTIONS,
    "tz_convert": zones.tz_convert,
    "tz_localize": zones.tz_localize,
    **DURATION_FUNCTIONS,
    **TEXT_FUNCTIONS,
    **TOKEN_FUNCTIONS,
    **LIST_FUNCTIONS,
    **MATCHING_FUNCTIONS,
    **VECTOR_FUNCTIONS,
}
