"""Times and durations, by NumPy's and Arrow's calendars, and casts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import FLOAT64, INT64, Array
from gen_ensemble.tools.verify.formulas.cells import Cells

_TIME = "M8[ns]"
_TYPES = "bool int int8 int16 int32 int64 uint8 uint16 uint32 float float32 float64 str"
TYPE_NAMES = tuple(_TYPES.split())
_ARROW_PARTS = {
    **{name: name for name in ("year", "quarter", "month", "day", "hour", "minute", "second")},
    "dayofyear": "day_of_year",
    "weekday": "day_of_week",
    "dayofweek": "day_of_week",
    "week": "iso_week",
}


def _nanoseconds_in(unit: str) -> int:
    return int(np.array(1, f"m8[{unit}]").astype("m8[ns]").astype(INT64))


def _to_datetime(column: Cells, unit: str = "ns") -> Cells:
    if column.kind == "M":
        return column
    if column.kind == "O":
        return column.apply(
            lambda text: np.datetime64(text.removesuffix(" UTC").removesuffix("Z"), "ns"), np.dtype(_TIME)
        )
    whole = _astype(column, "int64")
    nanoseconds = whole.values * _nanoseconds_in(unit)
    if column.kind == "f":
        fraction = np.where(whole.null, 0, column.values.astype(FLOAT64) - whole.values)
        nanoseconds += np.rint(fraction * _nanoseconds_in(unit)).astype(INT64)
    return whole.like(nanoseconds.astype(_TIME))


def _astype(column: Cells, name: str) -> Cells:
    name = {"string": "str", "object": "str", "boolean": "bool"}.get(name.lower(), name)
    if name == "str":
        return column.apply(str)
    if name.startswith("datetime64["):
        return replace(_to_datetime(column, name.removeprefix("datetime64[")[:-1]), zone=None)
    dtype = np.dtype(name.lower())
    if column.kind == "O":
        return column.apply(float if dtype.kind == "f" else int, dtype)
    if dtype.kind == "b":  # NaN is true
        return column.condition(column.cast(FLOAT64).values != 0)
    if column.kind == "f" and dtype.kind != "f":
        is_finite = np.isfinite(column.values)
        column = Cells.of(np.where(is_finite, column.values, 0).astype(INT64), ~is_finite, column.offsets)
    return column.cast(dtype)


def _local(times: Cells) -> Array:
    """Returns the times as their zone's clocks show them. A null is at the start of 1970."""
    values = np.where(times.null, np.zeros(1, _TIME), times.values)
    if times.zone in (None, "UTC"):
        return values
    return np.asarray(pc.local_timestamp(pa.array(values, pa.timestamp("ns", times.zone))))


def _part(name: str, times: Cells) -> Cells:
    return times.like(np.asarray(getattr(pc, name)(pa.array(_local(times))), INT64))


def _days_in_month(times: Cells) -> Cells:
    month = _local(times).astype("M8[M]")
    return times.like(((month + 1).astype("M8[D]") - month.astype("M8[D]")).astype(INT64))


def _is_day(times: Cells, day: Array | int) -> Cells:
    return times.condition((_part("day", times).values == day) & ~times.null)


def _whole(column: Cells, unit: str) -> Cells:
    return column.like(column.values.astype(INT64) // _nanoseconds_in(unit))


TIME_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "astype": _astype,
    **{name: functools.partial(_astype, name=name) for name in TYPE_NAMES},
    "to_datetime": _to_datetime,
    **{name: functools.partial(_part, arrow_name) for name, arrow_name in _ARROW_PARTS.items()},
    "days_in_month": _days_in_month,
    "is_month_start": lambda times: _is_day(times, 1),
    "is_month_end": lambda times: _is_day(times, _days_in_month(times).values),
    "epoch": _whole,
    "normalize": lambda times: replace(times.like(_local(times).astype("M8[D]").astype(_TIME)), zone=times.zone),
    "tz_convert": lambda times, tz: replace(times, zone=tz),
    "tz_localize": lambda times, tz: replace(times, zone=tz) if tz else times.like(_local(times)),
    "timestamp": lambda text: Cells.of(np.array([text], _TIME)),
    "timedelta": lambda nanoseconds: Cells.of(np.array([nanoseconds], "m8[ns]")),
    "days": lambda span: _whole(span, "D"),
    "seconds": lambda span: span.like(_whole(span, "s").values % 86_400),
    "total_seconds": lambda span: span.like(span.values / np.timedelta64(1, "s")),
}
