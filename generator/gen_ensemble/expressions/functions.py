"""The functions that an expression can call, by NumPy's and pandas' names."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gen_ensemble.columns import BOOL, INT64, storage
from gen_ensemble.expressions import terms, zones
from gen_ensemble.expressions.errors import Invalid
from gen_ensemble.expressions.terms import Term, compare, is_null, real, where
from gen_ensemble.expressions.texts import TEXT_FUNCTIONS
from gen_ensemble.expressions.times import TIME_FUNCTIONS, to_datetime
from gen_ensemble.expressions.typenames import TYPES, column_type
from gen_ensemble.graph import ragged
from gen_ensemble.graph.builder import Value
from gen_ensemble.graph.column import Column


def _cos(x: Value) -> Value:
    # Up to 1.27, ONNX Runtime has no float64 cosine.
    half = (x / 2).op("Sin")
    return x.like(1) - half * half * 2


def _log1p(x: Value) -> Value:
    # Dividing by what was really added makes up for the rounding of 1 + x.
    sum_ = x + 1
    return (sum_.op("Log") * (x / (sum_ - 1))).replace(sum_.equals(1) | x.equals(math.inf), x)


def _expm1(x: Value) -> Value:
    power = x.op("Exp")
    small = ((power - 1) * x / power.op("Log")).replace(power.equals(1), x)
    return (power - 1).replace(x.op("Abs") < 1, small)


def _tanh(x: Value) -> Value:
    grown = _expm1(x.at_most(20).at_least(-20) * 2)
    return grown / (grown + 2)


def _sinc(x: Value) -> Value:
    return ((x * math.pi).op("Sin") / (x * math.pi)).replace(x.equals(0), 1)


_REAL: dict[str, Callable[[Value], Value]] = {
    "sqrt": lambda x: x.op("Sqrt"),
    "exp": lambda x: x.op("Exp"),
    "expm1": _expm1,
    "log": lambda x: x.op("Log"),
    "log1p": _log1p,
    "log2": lambda x: x.op("Log") / math.log(2),
    "log10": lambda x: x.op("Log") / math.log(10),
    "sin": lambda x: x.op("Sin"),
    "cos": _cos,
    "tan": lambda x: x.op("Sin") / _cos(x),
    "tanh": _tanh,
    "floor": lambda x: x.op("Floor"),
    "ceil": lambda x: x.op("Ceil"),
    "trunc": lambda x: x.op("Floor").replace(x < 0, x.op("Ceil")),
    "rint": lambda x: x.op("Round"),
}


def astype(term: Term, name: str) -> Column:
    kind = column_type(name) if isinstance(name, str) else None
    if kind is None or (kind == "timestamp" and "[" not in name):
        raise Invalid(f"the type must be one of {', '.join(TYPES)}, or such as 'datetime64[s]'")
    if kind != "timestamp":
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
    """Null on either side gives null."""
    chosen = compare(test, left, right)
    return where(
        chosen.computed(chosen.values | is_null(left).values) if isinstance(left, Column) else chosen, left, right
    )


def _clip(term: Term, lower: Term | None = None, upper: Term | None = None) -> Term:
    least, most = _range(term)
    # A bound that no value can pass leaves the type alone.
    if lower is not None and not (isinstance(lower, int) and lower <= least):
        term = _extreme(Value.__gt__, term, lower)
    if upper is not None and not (isinstance(upper, int) and upper >= most):
        term = _extreme(Value.__lt__, term, upper)
    return term


def _range(term: Term) -> tuple[float, float]:
    dtype = terms.common_type(term)
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype == BOOL else (-math.inf, math.inf)


def _round(term: Term, decimals: int = 0) -> Term:
    if type(decimals) is not int or not 0 <= decimals <= 15:
        raise Invalid("the decimals must be a whole number from 0 to 15")
    if terms.numbers(term)[1] == BOOL:
        return terms.cast(term, terms.FLOAT16)
    if terms.numbers(term)[1].kind != "f":
        return term
    return real(lambda x: x.op("Round") / 10**decimals, terms.arithmetic("Mul", term, 10**decimals))


def _fillna(term: Term, value: Term) -> Column:
    filled = where(is_null(term), value, term)
    if isinstance(term, Column) and term.nulls is None:
        return term
    return filled if isinstance(value, Column) else replace(filled, null=None)


def _sign(term: Term) -> Column:
    if terms.numbers(term)[1].kind in "bu":
        return where(compare(Value.__gt__, term, 0), 1, term)
    return where(compare(Value.__gt__, term, 0), 1, where(compare(Value.__lt__, term, 0), -1, term))


def _in_own_list(term: Term, lists: Column, offsets: Value) -> Column:
    owners = ragged.owners(offsets)
    if isinstance(term, Column) and not term.offsets:
        term = term.moved(lambda values: values.reshape(-1).take(owners), lists.rows, offsets)
    hits = compare(Value.equals, term, lists).values.cast(INT64)
    return Column((ragged.scatter(lists.rows.count, owners, hits, "add") > 0).unsqueeze(1), lists.rows)


def isin(term: Term, choices: list[Term] | Column) -> Column:
    if isinstance(choices, Column) and choices.offsets:
        return _in_own_list(term, choices, choices.offsets)
    if not isinstance(choices, list) or not choices:
        raise Invalid("a list of values is expected, as in x in [1, 2]")
    tests = [compare(Value.equals, term, choice) for choice in choices]
    return tests[0].computed(functools.reduce(Value.__or__, (test.values for test in tests)))


FUNCTIONS: dict[str, Callable[..., object]] = {
    **{name: functools.partial(terms.ufunc, compute) for name, compute in _REAL.items()},
    "sinc": functools.partial(real, _sinc),
    **dict.fromkeys(("abs", "absolute"), _absolute),
    "negative": negative,
    "sign": _sign,
    "square": lambda term: terms.power(term, 2),
    "power": terms.power,
    "round": _round,
    "minimum": functools.partial(_extreme, Value.__lt__),
    "maximum": functools.partial(_extreme, Value.__gt__),
    "clip": _clip,
    "where": where,
    **dict.fromkeys(("isna", "isnull", "isnan"), is_null),
    **dict.fromkeys(("notna", "notnull"), lambda term: is_null(term).computed(~is_null(term).values)),
    "fillna": _fillna,
    "isin": isin,
    "astype": astype,
    **{name: functools.partial(astype, name=name) for name in TYPES},
    **TIME_FUNCTIONS,
    "tz_convert": zones.tz_convert,
    "tz_localize": zones.tz_localize,
    **TEXT_FUNCTIONS,
}
