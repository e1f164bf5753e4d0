"""Implements the functions on timestamps, which are int64 nanoseconds since 1970."""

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
# This is the number of days from 0000-03-01 to 1970-01-01. Counting years from March puts the leap day last.
_EPOCH_DAYS = 719_468


def floor_div(values: Value, divisor: int) -> Value:
    """Divide integers by a positive constant, rounding down."""
    return (values - values % divisor).op("Div", divisor)


def _days_before(year: Value) -> Value:
    """Return the number of days from 0000-03-01 to the first of March of a year."""
    return year * 365 + floor_div(year, 4) - floor_div(year, 100) + floor_div(year, 400)


def _days_since_epoch(year: Value, month: Value, day: Value) -> Value:
    """Return the number of days from 1970-01-01 to a date."""
    # From March on, every five months have 153 days.
    return (
        _days_before(year - (month < 3).cast(INT64))
        + floor_div(((month + 9) % 12) * 153 + 2, 5)
        + day
        - 1
        - _EPOCH_DAYS
    )


def _calendar_date(days: Value) -> tuple[Value, Value, Value]:
    """Return the year, the month and the day of a number of days since 1970-01-01."""
    days = days + _EPOCH_DAYS
    # There are 146,097 days in 400 years. This estimate is right, or one year too late.
    year = floor_div(days * 400 + 800, 146_097)
    year = year - (_days_before(year) > days).cast(INT64)
    day_of_year = days - _days_before(year)
    months_since_march = floor_div(day_of_year * 5 + 2, 153)
    calendar_year = year + (months_since_march > 9).cast(INT64)
    month = (months_since_march + 2) % 12 + 1
    day = day_of_year - floor_div(months_since_march * 153 + 2, 5) + 1
    return calendar_year, month, day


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
    counts = whole.values.replace(whole.null, 0) if whole.null else whole.values
    limit = (2**63 - 1) // step
    out_of_range = (counts > limit) | (counts < -limit)
    values = counts.unless(out_of_range, f"a time in the unit {unit} is beyond the year 2262") * step
    if column.dtype.kind == "f":
        values = values + ((column.values.cast(FLOAT64) - counts) * step).op("Round").cast(INT64)
    return replace(column.computed(values, whole.null), timestamp=True)


def _parse(column: Column) -> Value:
    """Parse ISO 8601 text as nanoseconds. A request fails if it has other text, or a date that does not exist."""
    message = f"{column.source or 'a time'} must be written like 2024-01-31 or 2024-01-31 23:59:59"
    text = column.values.replace(column.null, "1970-01-01") if column.null else column.values
    text = text.unless(~text.op("RegexFullMatch", dtype=column.values.equals("").dtype, pattern=_ISO), message)
    parts = matches(text, r"\d+", "1 1 1 1 1 1 1", "0")
    year, month, day, hour, minute, second = (parts.take(index, axis=1).cast(INT64) for index in range(6))
    days = _days_since_epoch(year, month, day)
    days = days.unless(~(_calendar_date(days)[2].equals(day) & _calendar_date(days)[1].equals(month)), message)
    fraction = (text.like("0.").op("StringConcat", parts.take(6, axis=1)).cast(FLOAT64) * 1e9).op("Round").cast(INT64)
    values = days * UNITS["D"] + (hour * 3600 + minute * 60 + second) * UNITS["s"] + fraction
    return values if column.offsets else values.unsqueeze(1)


def _day_of_year(time: Value) -> Value:
    days = floor_div(time, UNITS["D"])
    return days - _days_since_epoch(_calendar_date(days)[0], days.like(1), days.like(1)) + 1


def _week(time: Value) -> Value:
    """Return the ISO week, which belongs to the year of its Thursday."""
    days = floor_div(time, UNITS["D"])
    thursday = days - (days + 3) % 7 + 3
    return floor_div(thursday - _days_since_epoch(_calendar_date(thursday)[0], days.like(1), days.like(1)), 7) + 1


def _days_in_month(time: Value) -> Value:
    year, month, _ = _calendar_date(floor_div(time, UNITS["D"]))
    return _days_since_epoch(year + floor_div(month, 12), month % 12 + 1, time.like(1)) - _days_since_epoch(
        year, month, time.like(1)
    )


_PARTS: dict[str, Callable[[Value], Value]] = {
    "year": lambda time: _calendar_date(floor_div(time, UNITS["D"]))[0],
    "quarter": lambda time: floor_div(_calendar_date(floor_div(time, UNITS["D"]))[1] + 2, 3),
    "month": lambda time: _calendar_date(floor_div(time, UNITS["D"]))[1],
    "day": lambda time: _calendar_date(floor_div(time, UNITS["D"]))[2],
    "dayofyear": _day_of_year,
    "weekday": lambda time: (floor_div(time, UNITS["D"]) + 3) % 7,
    "dayofweek": lambda time: (floor_div(time, UNITS["D"]) + 3) % 7,
    "week": _week,
    "days_in_month": _days_in_month,
    "hour": lambda time: floor_div(time, UNITS["h"]) % 24,
    "minute": lambda time: floor_div(time, UNITS["m"]) % 60,
    "second": lambda time: floor_div(time, UNITS["s"]) % 60,
}


def _apply_to_time(name: str, term: Term, compute: Callable[[Value], Value]) -> Column:
    """Apply `compute` to a column that must be a time. `name` is the function that the error mentions."""
    column = column_of(term)
    if not column.timestamp:
        raise Invalid(f"{name} needs a time; convert it first, as in to_datetime(x, unit='s')")
    return column.computed(compute(column.values), column.null)


def _part(name: str) -> Callable[[Term], Column]:
    return lambda term: _apply_to_time(name, wall_clock(column_of(term)), _PARTS[name])


def _normalize(term: Term) -> Column:
    column = column_of(term)
    if isinstance(column, Zoned) and column.zone != "UTC":
        raise Invalid("a local midnight may be ambiguous; drop the zone first, as in x.dt.tz_localize(None)")
    midnight = _apply_to_time("normalize", column, lambda time: time - time % UNITS["D"])
    return same_kind(column, midnight.values, column.null)


def _flag(name: str, compute: Callable[[Value], Value]) -> Callable[[Term], Column]:
    """Return a function that tests the local time. It gives false for a null time, as pandas does."""
    return lambda term: column_of(term).computed(truth(_apply_to_time(name, wall_clock(column_of(term)), compute)))


# What these give depends on the time's zone.
CALENDAR_FUNCTIONS: dict[str, Callable[..., Column]] = {
    **{name: _part(name) for name in _PARTS},
    "is_month_start": _flag("is_month_start", lambda time: _PARTS["day"](time).equals(1)),
    "is_month_end": _flag("is_month_end", lambda time: _calendar_date(floor_div(time, UNITS["D"]) + 1)[2].equals(1)),
    "normalize": _normalize,
}
TIME_FUNCTIONS: dict[str, Callable[..., Column]] = {
    "to_datetime": to_datetime,
    "epoch": lambda term, unit: _apply_to_time("epoch", term, lambda time: floor_div(time, _nanoseconds_in(unit))),
    **CALENDAR_FUNCTIONS,
}
