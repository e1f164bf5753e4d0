"""Implements times with a time zone. They are sent in UTC, and pandas reads their calendar from the local clock."""

from __future__ import annotations

import bisect
import functools
import re
import zoneinfo
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone, tzinfo

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions.terms import Term, Zoned, column_of
from gen_ensemble.data.columns import INT32, INT64, Array
from gen_ensemble.ir.expressions.errors import Invalid

_DAY = 86_400
# pandas knows the clock changes from 1902 to 2037, and keeps the nearest offset beyond them.
_DAYS = range(-(2**31), 2**31 - _DAY, _DAY)
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


@dataclass(frozen=True)
class _Clock:
    """The history of a zone's offset from UTC."""

    # These are the times at which the offset changes, in nanoseconds since 1970.
    changes: Array
    # These are the offsets before the first change and after each change, in nanoseconds.
    offsets: Array


def named_zone(name: str) -> tzinfo | None:
    if re.fullmatch(r"[+-]\d\d:\d\d", name):
        return datetime.strptime(name, "%z").tzinfo
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, OSError, ValueError) as error:
        raise Invalid(f"{name!r} is not a time zone that this machine knows, such as 'Asia/Tokyo'") from error


@functools.cache
def _clock(name: str) -> _Clock:
    """Find a zone's clock changes by checking each day, and then searching a changed day for the exact second."""
    zone = named_zone(name)

    def offset(second: int) -> int:
        utc_offset = (_EPOCH + timedelta(seconds=second)).astimezone(zone).utcoffset() or timedelta()
        # pandas drops the seconds from the offsets of old local times.
        return round(utc_offset.total_seconds() / 60) * 60

    changes = []
    offsets = [offset(_DAYS[0])]
    for day in _DAYS:
        if offset(day + _DAY) != offsets[-1]:
            seconds = range(day, day + _DAY)
            changes.append(day + bisect.bisect(seconds, False, key=lambda second: offset(second) != offsets[-1]))
            offsets.append(offset(day + _DAY))
    return _Clock(np.array(changes, INT64) * 10**9, np.array(offsets, INT64) * 10**9)


def wall_clock(column: Column) -> Column:
    """Convert a time to what the clocks of its own zone show."""
    if not isinstance(column, Zoned):
        return column
    if column.zone is None:
        raise Invalid(
            "this time had a time zone, and the workflow does not record which; "
            "state it as `timezone` under `inputs`, give a Parquet `sample` that has it, "
            "or name it here, as in x.dt.tz_convert('UTC').dt.hour"
        )
    clock = _clock(column.zone)
    times = column.values
    offset = times.like(clock.offsets[0])
    if len(clock.changes):
        changes_passed = (times.unsqueeze(-1) >= clock.changes).cast(INT32).sum(1 if column.offsets else 2)
        offset = times.graph.constant(clock.offsets).take(changes_passed)
    return replace(column.computed(times + offset, column.null), timestamp=True)


def _time(term: Term) -> Column:
    column = column_of(term)
    if not column.timestamp:
        raise Invalid("a time is expected; convert it first, as in to_datetime(x, unit='s')")
    return column


def tz_convert(term: Term, tz: str | None) -> Column:
    return Zoned.of(_time(term), tz) if tz else wall_clock(Zoned.of(_time(term), "+00:00"))


def tz_localize(term: Term, tz: str | None) -> Column:
    if tz not in (None, "UTC"):
        raise Invalid("only 'UTC' and None can be compiled, since a local time may be ambiguous")
    return Zoned.of(_time(term), tz) if tz else wall_clock(_time(term))
