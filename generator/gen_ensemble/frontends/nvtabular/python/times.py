"""Models the functions of pandas, NumPy and `datetime` that make times and durations."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from gen_ensemble.codegen.expressions.times import UNITS
from gen_ensemble.frontends.nvtabular.python.objects import Symbol, TranslationError
from gen_ensemble.frontends.nvtabular.python.tracing import Trace

_ISO_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S")
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?)?")
_SPELLINGS = {
    "D": "D d day days",
    "h": "h H hour hours",
    "m": "m min minute minutes",
    "s": "s S sec second seconds",
    "ms": "ms milliseconds",
    "us": "us microseconds",
    "ns": "ns",
}
_NANOSECONDS = {spelling: UNITS[unit] for unit, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_NANOSECONDS |= dict.fromkeys(("W", "weeks"), 7 * UNITS["D"])


def _to_datetime(
    trace: Trace,
    arg: Any,
    *,
    unit: str | None = None,
    utc: bool | None = None,
    format: str | None = None,
    errors: str = "raise",
) -> Any:
    if errors != "raise" and (unit is None or trace.kind(arg) not in ("int", "float")):
        raise TranslationError(f"reads text as times with errors={errors!r}, which is not translated", harmless=True)
    if format not in (None, *_ISO_FORMATS):
        raise TranslationError(f"reads times as {format!r}, and only ISO 8601 is translated", harmless=True)
    if not isinstance(arg, Symbol):
        if utc or not isinstance(arg, str) or not _ISO_TIME.fullmatch(arg):
            raise TranslationError(
                f"has the time {arg!r}, and only ISO 8601 without a zone is translated", harmless=True
            )
        return np.datetime64(arg.replace(" ", "T"), "ns")
    time = arg.derive("to_datetime", arg, *([unit] if unit else []))  # type: ignore[attr-defined]
    return time.derive("tz_localize", time, "UTC") if utc else time


def _datetime(trace: Trace, *parts: int, **named: int) -> Any:
    if len(parts) > 7 or "tzinfo" in named:
        raise TranslationError("has a time with a zone, which is not translated", harmless=True)
    return np.datetime64(datetime.datetime(*parts, **named), "ns")  # type: ignore[arg-type]


def _timestamp(trace: Trace, *arguments: Any, **keywords: Any) -> Any:
    return (_to_datetime if len(arguments) == 1 else _datetime)(trace, *arguments, **keywords)


def _timedelta(trace: Trace, value: Any = 0, unit: str = "ns", **parts: float) -> Any:
    if isinstance(value, str):
        if not (match := re.fullmatch(r"([\d.]+) ?([a-zA-Z]+)", value)):
            raise TranslationError(
                f"has the duration {value!r}, and only a number with one unit is translated", harmless=True
            )
        value = float(match[1])
        unit = match[2]
    total: float = 0
    for name, count in ((unit, value), *parts.items()):
        if isinstance(count, Symbol):
            count.refuse()
        if name not in _NANOSECONDS:
            raise TranslationError(f"has a duration in `{name}`, which is not translated", harmless=True)
        total += count * _NANOSECONDS[name]
    return np.timedelta64(round(total), "ns")


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "numpy.datetime64": _to_datetime,
    "numpy.timedelta64": _timedelta,
    "pandas.Timedelta": _timedelta,
    "pandas.to_timedelta": _timedelta,
    "pandas.to_datetime": _to_datetime,
    "pandas.Timestamp": _timestamp,
    "datetime.datetime": _datetime,
    "datetime.timedelta": lambda trace, days=0, seconds=0, **parts: _timedelta(trace, days, "D", s=seconds, **parts),
}
