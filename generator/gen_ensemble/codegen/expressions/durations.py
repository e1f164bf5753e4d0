"""Constant times, lengths of time, and the arithmetic between them and columns."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import terms
from gen_ensemble.codegen.expressions.terms import Duration, Zoned, column_of, either_null, is_time
from gen_ensemble.codegen.expressions.times import UNITS, over
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT64
from gen_ensemble.ir.expressions.errors import Invalid


@dataclass(frozen=True)
class Moment:
    """A constant time, without a zone."""

    nanoseconds: int


@dataclass(frozen=True)
class Span:
    """A constant duration."""

    nanoseconds: int


def _in_range(nanoseconds: int) -> int:
    if abs(nanoseconds) >= 2**63:
        raise Invalid("pandas holds only the years 1677 to 2262, and durations of up to 292 years")
    return nanoseconds


def _timestamp(text: str) -> Moment:
    form = r"(\d{4})-(\d\d)-(\d\d)(?:[ T](\d\d):(\d\d)(?::(\d\d)(?:\.(\d{1,9}))?)?)?"
    parts = re.fullmatch(form, text, re.ASCII) if isinstance(text, str) else None
    if not parts:
        raise Invalid("a constant time is written like '2024-01-31' or '2024-01-31T23:59:59', with no zone")
    year, month, day, hour, minute, second = map(int, parts.groups("0")[:6])
    since = datetime(year, month, day, hour, minute, second) - datetime(1970, 1, 1)
    return Moment(_in_range(since.days * UNITS["D"] + since.seconds * UNITS["s"] + int((parts[7] or "").ljust(9, "0"))))


def _timedelta(nanoseconds: int) -> Span:
    if type(nanoseconds) is not int:
        raise Invalid("timedelta takes a whole number of nanoseconds")
    return Span(_in_range(nanoseconds))


def involved(*values: object) -> bool:
    return any(isinstance(one, Moment | Span | Duration) for one in values) or all(map(is_time, values))


def beside(value: Any, column: Column) -> Any:
    """A constant time or duration in each of a column's cells. Anything else is left as it is."""
    if isinstance(value, Moment):
        return replace(terms.spread(value.nanoseconds, column), timestamp=True)
    return Duration(terms.spread(value.nanoseconds, column)) if isinstance(value, Span) else value


def _columns(left: Any, right: Any) -> tuple[Any, Any]:
    sides = [one.nanoseconds if isinstance(one, Duration) else one for one in (left, right)]
    column = column_of(*(one for one in sides if not isinstance(one, Moment | Span)))
    if isinstance(column, Zoned) and any(isinstance(one, Moment) for one in sides):
        raise Invalid("this time may have a zone, and the constant has none; drop it, as in x.dt.tz_localize(None)")
    return beside(left, column), beside(right, column)


def length(duration: object) -> Column:
    if not isinstance(duration, Duration):
        raise Invalid("the difference of two times is expected")
    return duration.nanoseconds


def _sum(left: Column, right: Column, sign: int) -> Column:
    """Like the left side. Where pandas raises for an overflow, the request fails."""
    step = right.values * sign
    null = either_null(left, right)
    total = left.values + step
    wrapped = left.computed((total < left.values) ^ (step < 0), null)
    return terms.same_kind(left, total.unless(terms.truth(wrapped), "a time or a duration is out of range"), null)


def add(left: Any, right: Any, sign: int = 1) -> object:
    if isinstance(left, Moment | Span) and isinstance(right, Span):
        return type(left)(_in_range(left.nanoseconds + sign * right.nanoseconds))
    left, right = _columns(left, right)
    if sign > 0 and is_time(right):
        left, right = right, left
    if not isinstance(right, Duration) or not (is_time(left) or isinstance(left, Duration)):
        raise Invalid("a duration can be added to, or taken from, a time or another duration")
    return _sum(left, length(right), sign) if is_time(left) else Duration(_sum(length(left), length(right), sign))


def subtract(left: Any, right: Any) -> object:
    if is_time(left) and is_time(right):
        return Duration(column_of(left, right).computed(left.values - right.values, either_null(left, right)))
    if not (is_time(right) or isinstance(right, Moment)):
        return add(left, right, -1)
    left, right = _columns(left, right)
    if not is_time(left):
        raise Invalid("a time can be taken only from a time")
    return Duration(_sum(left.computed(left.values, left.null), right, -1))


def divide(left: Any, right: Any) -> Column:
    return terms.real(Value.__truediv__, *(terms.cast(length(one), FLOAT64) for one in _columns(left, right)))


def floor_divide(left: Any, right: Any) -> Column:
    if not isinstance(right, Span) or right.nanoseconds <= 0:
        raise Invalid("// takes a duration and a positive timedelta")
    return _whole(left, right.nanoseconds)


def _whole(duration: object, step: int) -> Column:
    values = length(duration).values
    # Div truncates. Taking the remainder off first could overflow.
    floor = values.op("Div", step) - ((values < 0) & (values % step > 0)).cast(values.dtype)
    return length(duration).computed(floor, length(duration).null)


def compare(test: Callable[[Value, Value], Value], left: Any, right: Any) -> Column:
    """Of any two values. As in pandas, text beside a time is a time."""
    if is_time(left) or is_time(right):
        left, right = (_timestamp(one) if isinstance(one, str) else one for one in (left, right))
    if involved(left, right):
        left, right = _columns(left, right)
    if isinstance(left, Duration) != isinstance(right, Duration):
        raise Invalid("a duration compares only with a duration, such as timedelta(0)")
    return terms.compare(test, *(length(one) if isinstance(one, Duration) else one for one in (left, right)))


def _seconds(duration: object) -> Column:
    return length(duration).computed(over(length(duration).values % UNITS["D"], UNITS["s"]), length(duration).null)


DURATION_FUNCTIONS: dict[str, Callable[..., object]] = {
    "timestamp": _timestamp,
    "timedelta": _timedelta,
    "days": lambda span: _whole(span, UNITS["D"]),
    "seconds": _seconds,
    "total_seconds": lambda span: length(span).computed(length(span).as_float() / 1e9),
}
