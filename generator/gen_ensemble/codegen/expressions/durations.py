"""Implements constant times and durations, and their arithmetic with columns."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import terms
from gen_ensemble.codegen.expressions.terms import Duration, Zoned, column_of, either_null, is_time
from gen_ensemble.codegen.expressions.times import UNITS, floor_div
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT64
from gen_ensemble.ir.expressions.errors import Invalid


@dataclass(frozen=True)
class Moment:
    """A constant time, without a zone."""

    nanoseconds: int


@dataclass(frozen=True)
class TimeSpan:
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
    since_epoch = datetime(year, month, day, hour, minute, second) - datetime(1970, 1, 1)
    fraction = int((parts[7] or "").ljust(9, "0"))
    return Moment(_in_range(since_epoch.days * UNITS["D"] + since_epoch.seconds * UNITS["s"] + fraction))


def _timedelta(nanoseconds: int) -> TimeSpan:
    if type(nanoseconds) is not int:
        raise Invalid("timedelta takes a whole number of nanoseconds")
    return TimeSpan(_in_range(nanoseconds))


def is_time_arithmetic(*values: object) -> bool:
    """Return whether an operator on these values belongs to this module rather than to plain arithmetic."""
    return any(isinstance(value, Moment | TimeSpan | Duration) for value in values) or all(map(is_time, values))


def broadcast_constant(value: Any, column: Column) -> Any:
    """Repeat a constant time or duration in each of a column's cells. Any other value is returned as it is."""
    if isinstance(value, Moment):
        return replace(terms.broadcast(value.nanoseconds, column), timestamp=True)
    return Duration(terms.broadcast(value.nanoseconds, column)) if isinstance(value, TimeSpan) else value


def _as_columns(left: Any, right: Any) -> tuple[Any, Any]:
    """Return both operands, with a constant time or duration repeated to match the other operand."""
    sides = [side.nanoseconds if isinstance(side, Duration) else side for side in (left, right)]
    column = column_of(*(side for side in sides if not isinstance(side, Moment | TimeSpan)))
    if isinstance(column, Zoned) and any(isinstance(side, Moment) for side in sides):
        raise Invalid("this time may have a zone, and the constant has none; drop it, as in x.dt.tz_localize(None)")
    return broadcast_constant(left, column), broadcast_constant(right, column)


def nanoseconds_of(duration: object) -> Column:
    if not isinstance(duration, Duration):
        raise Invalid("the difference of two times is expected")
    return duration.nanoseconds


def _sum(left: Column, right: Column, sign: int) -> Column:
    """Add `sign * right` to `left`, keeping the left side's kind.

    Where pandas raises for an overflow, the request fails.
    """
    step = right.values * sign
    null = either_null(left, right)
    total = left.values + step
    wrapped = left.computed((total < left.values) ^ (step < 0), null)
    return terms.same_kind(left, total.unless(terms.truth(wrapped), "a time or a duration is out of range"), null)


def add(left: Any, right: Any, sign: int = 1) -> object:
    if isinstance(left, Moment | TimeSpan) and isinstance(right, TimeSpan):
        return type(left)(_in_range(left.nanoseconds + sign * right.nanoseconds))
    left, right = _as_columns(left, right)
    if sign > 0 and is_time(right):
        left, right = right, left
    if not isinstance(right, Duration) or not (is_time(left) or isinstance(left, Duration)):
        raise Invalid("a duration can be added to, or taken from, a time or another duration")
    return (
        _sum(left, nanoseconds_of(right), sign)
        if is_time(left)
        else Duration(_sum(nanoseconds_of(left), nanoseconds_of(right), sign))
    )


def subtract(left: Any, right: Any) -> object:
    if is_time(left) and is_time(right):
        return Duration(column_of(left, right).computed(left.values - right.values, either_null(left, right)))
    if not (is_time(right) or isinstance(right, Moment)):
        return add(left, right, -1)
    left, right = _as_columns(left, right)
    if not is_time(left):
        raise Invalid("a time can be taken only from a time")
    return Duration(_sum(left.computed(left.values, left.null), right, -1))


def divide(left: Any, right: Any) -> Column:
    return terms.real(
        Value.__truediv__, *(terms.cast(nanoseconds_of(side), FLOAT64) for side in _as_columns(left, right))
    )


def floor_divide(left: Any, right: Any) -> Column:
    if not isinstance(right, TimeSpan) or right.nanoseconds <= 0:
        raise Invalid("// takes a duration and a positive timedelta")
    return _whole_units(left, right.nanoseconds)


def _whole_units(duration: object, step: int) -> Column:
    """Return how many whole units of `step` nanoseconds a duration has, rounding down."""
    values = nanoseconds_of(duration).values
    # Div truncates toward zero, so the result is corrected. Taking the remainder off first could overflow.
    floor = values.op("Div", step) - ((values < 0) & (values % step > 0)).cast(values.dtype)
    return nanoseconds_of(duration).computed(floor, nanoseconds_of(duration).null)


def compare(test: Callable[[Value, Value], Value], left: Any, right: Any) -> Column:
    """Compare any two values. As in pandas, text that is compared with a time is read as a time."""
    if is_time(left) or is_time(right):
        left, right = (_timestamp(side) if isinstance(side, str) else side for side in (left, right))
    if is_time_arithmetic(left, right):
        left, right = _as_columns(left, right)
    if isinstance(left, Duration) != isinstance(right, Duration):
        raise Invalid("a duration compares only with a duration, such as timedelta(0)")
    return terms.compare(
        test, *(nanoseconds_of(side) if isinstance(side, Duration) else side for side in (left, right))
    )


def _seconds(duration: object) -> Column:
    return nanoseconds_of(duration).computed(
        floor_div(nanoseconds_of(duration).values % UNITS["D"], UNITS["s"]), nanoseconds_of(duration).null
    )


DURATION_FUNCTIONS: dict[str, Callable[..., object]] = {
    "timestamp": _timestamp,
    "timedelta": _timedelta,
    "days": lambda span: _whole_units(span, UNITS["D"]),
    "seconds": _seconds,
    "total_seconds": lambda span: nanoseconds_of(span).computed(nanoseconds_of(span).as_float() / 1e9),
}
