"""Timestamps: int64 nanoseconds since 1970."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions.characters import matches
from gen_ensemble.codegen.expressions.terms import Term, Zoned, cast, column_of, same_kind, truth
from gen_ensemble.codegen.expressions.zones import wall_clock
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT64, INT64, STRING
from gen_ensemble.ir.expressions.errors import Invalid

UNITS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9, "D": 86400 * 10**9}
_ISO = r"(19|20|21)\d\d-\d\d-\d\d([ T]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,9})?)?)?( UTC|Z)?"
# Days from 0000-03-01 to 1970-01-01. Counting years from March puts the leap day last.
_EPOCH = 719_468


def over(values: Value, divisor: int) -> Value:
    return (values - values % divisor).op("Div", divisor)


def _days_before(year: Value) -> Value:
    return year * 365 + over(year, 4) - over(year, 100) + over(year, 400)


def _days(year: Value, month: Value, day: Value) -> Value:
    return _days_before(year - (month < 3).cast(INT64)) + over(((month + 9) % 12) * 153 + 2, 5) + day - 1 - _EPOCH


def _date(days: Value) -> tuple[Value, Value, Value]:
    days = days + _EPOCH
    year = over(days * 400 + 800, 146_097)
    year = year - (_days_before(year) > days).cast(INT64)
    within = days - _days_before(year)
    march = over(within * 5 + 2, 153)
    return year + (march > 9).cast(INT64), (march + 2) % 12 + 1, within - over(march * 153 + 2, 5) + 1


def _nanoseconds_in(unit: str) -> int:
    if unit not in UNITS:
        raise Invalid(f"the unit must be one of {', '.join(UNITS)}")
    return UNITS[unit]


def to_datetime(term: Term, unit: str = "ns") -> Column:
    column = column_of(term)
    step = _nanoseconds_in(unit)
    if column.timestamp:
        return column
    if column.dtype == STRING:
        return replace(column.computed(_parse(column), column.null), timestamp=True)
    whole = cast(column, INT64)
    present = whole.values.replace(whole.null, 0) if whole.null else whole.values
    limit = (2**63 - 1) // step
    values = (
        present.unless((present > limit) | (present < -limit), f"a time in the unit {unit} is beyond the year 2262")
        * step
    )
    if column.dtype.kind == "f":
        values = values + ((column.values.cast(FLOAT64) - present) * step).op("Round").cast(INT64)
    return replace(column.computed(values, whole.null), timestamp=True)


def _parse(column: Column) -> Value:
    message = f"{column.source or 'a time'} must be written like 2024-01-31 or 2024-01-31 23:59:59"
    text = column.values.replace(column.null, "1970-01-01") if column.null else column.values
    text = text.unless(~text.op("RegexFullMatch", dtype=column.values.equals("").dtype, pattern=_ISO), message)
    parts = matches(text, r"\d+", "1 1 1 1 1 1 1", "0")
    year, month, day, hour, minute, second = (parts.take(place, axis=1).cast(INT64) for place in range(6))
    days = _days(year, month, day)
    days = days.unless(~(_date(days)[2].equals(day) & _date(days)[1].equals(month)), message)
    fraction = (text.like("0.").op("StringConcat", parts.take(6, axis=1)).cast(FLOAT64) * 1e9).op("Round").cast(INT64)
    values = days * UNITS["D"] + (hour * 3600 + minute * 60 + second) * UNITS["s"] + fraction
    return values if column.offsets else values.unsqueeze(1)


def _day_of_year(time: Value) -> Value:
    days = over(time, UNITS["D"])
    return days - _days(_date(days)[0], days.like(1), days.like(1)) + 1


def _week(time: Value) -> Value:
    """An ISO week belongs to the year of its Thursday."""
    days = over(time, UNITS["D"])
    thursday = days - (days + 3) % 7 + 3
    return over(thursday - _days(_date(thursday)[0], days.like(1), days.like(1)), 7) + 1


def _days_in_month(time: Value) -> Value:
    year, month, _ = _date(over(time, UNITS["D"]))
    return _days(year + over(month, 12), month % 12 + 1, time.like(1)) - _days(year, month, time.like(1))


_PARTS: dict[str, Callable[[Value], Value]] = {
    "year": lambda time: _date(over(time, UNITS["D"]))[0],
    "quarter": lambda time: over(_date(over(time, UNITS["D"]))[1] + 2, 3),
    "month": lambda time: _date(over(time, UNITS["D"]))[1],
    "day": lambda time: _date(over(time, UNITS["D"]))[2],
    "dayofyear": _day_of_year,
    "weekday": lambda time: (over(time, UNITS["D"]) + 3) % 7,
    "dayofweek": lambda time: (over(time, UNITS["D"]) + 3) % 7,
    "week": _week,
    "days_in_month": _days_in_month,
    "hour": lambda time: over(time, UNITS["h"]) % 24,
    "minute": lambda time: over(time, UNITS["m"]) % 60,
    "second": lambda time: over(time, UNITS["s"]) % 60,
}


def _of_time(name: str, term: Term, compute: Callable[[Value], Value]) -> Column:
    column = column_of(term)
    if not column.timestamp:
        raise Invalid(f"{name} needs a time; convert it first, as in to_datetime(x, unit='s')")
    return column.computed(compute(column.values), column.null)


def _part(name: str) -> Callable[[Term], Column]:
    return lambda term: _of_time(name, wall_clock(column_of(term)), _PARTS[name])


def _normalize(term: Term) -> Column:
    column = column_of(term)
    if isinstance(column, Zoned) and column.zone != "UTC":
        raise Invalid("a local midnight may be ambiguous; drop the zone first, as in x.dt.tz_localize(None)")
    midnight = _of_time("normalize", column, lambda time: time - time % UNITS["D"])
    return same_kind(column, midnight.values, column.null)


def _flag(name: str, compute: Callable[[Value], Value]) -> Callable[[Term], Column]:
    """False for a null time, as in pandas."""
    return lambda term: column_of(term).computed(truth(_of_time(name, wall_clock(column_of(term)), compute)))


TIME_FUNCTIONS: dict[str, Callable[..., Column]] = {
    "to_datetime": to_datetime,
    **{name: _part(name) for name in _PARTS},
    "epoch": lambda term, unit: _of_time("epoch", term, lambda time: over(time, _nanoseconds_in(unit))),
    "is_month_start": _flag("is_month_start", lambda time: _PARTS["day"](time).equals(1)),
    "is_month_end": _flag("is_month_end", lambda time: _date(over(time, UNITS["D"]) + 1)[2].equals(1)),
    "normalize": _normalize,
}
