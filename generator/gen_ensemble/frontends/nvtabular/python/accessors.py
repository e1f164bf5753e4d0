"""Models the text and calendar methods of a column, under `.str` and `.dt`, and those of one row's value."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gen_ensemble.codegen.expressions.terms import is_missing
from gen_ensemble.frontends.nvtabular.python.objects import (
    Builtin,
    Members,
    Pattern,
    Property,
    TranslationError,
    across_rows,
    pattern_text,
)
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar, indexed
from gen_ensemble.frontends.nvtabular.python.series import Series

_TEXT_METHODS = ("lower", "upper", "strip", "lstrip", "rstrip", "isdigit", "zfill")
_TEXT_SEARCHES = ("startswith", "endswith", "count", "split")
_TIME_PARTS = {
    **{name: name for name in ("year", "quarter", "month", "day", "dayofyear", "dayofweek", "week")},
    **{name: name for name in ("hour", "minute", "second", "days", "seconds")},
    **{name: name for name in ("is_month_start", "is_month_end", "days_in_month")},
    "day_of_week": "weekday",
    "day_of_year": "dayofyear",
    "weekofyear": "week",
    "daysinmonth": "days_in_month",
}
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_MONTHS = (
    "January", "February", "March", "April", "May", "June", "July", "August", "September", "October", "November",
    "December",
)  # fmt: skip


def scalar_attribute(value: Scalar, name: str) -> Any:
    """Return an attribute or a method of one row's value."""
    if name in _TIME_PARTS:
        return value.derive(_TIME_PARTS[name], value, bound=2**20)
    if name in ("weekday", "total_seconds"):
        return Builtin(name, lambda: value.derive(name, value, bound=7))
    if name == "replace" and value.kind == "text":
        return Builtin(name, lambda old, new: value.derive("replace_text", value, old, new))
    if name in (*_TEXT_METHODS, *_TEXT_SEARCHES) and value.kind == "text":
        return Builtin(name, lambda *arguments: value.derive(name, value, *arguments, bound=2**31))
    return value.attribute(name)


def _require_plain_text(name: str, pat: Any, is_pattern: bool) -> Any:
    """Return `pat`, or refuse it if it is a regular expression that is more than plain text."""
    if is_pattern and isinstance(pat, str) and set(pat) & set("\\.^$*+?{}[]|()"):
        raise TranslationError(
            f"gives `str.{name}` the pattern {pat!r}, and only plain text is translated", harmless=True
        )
    return pat


class _TextMethods:
    """The methods under `.str` that need more than a direct call. They have the same parameters as in pandas."""

    def __init__(self, column: Series) -> None:
        self._column = column

    def _derive(self, function: str, *arguments: Any, na: Any = None, **keywords: Any) -> Series:
        result = self._column.derive(function, self._column, *arguments, **keywords)
        if is_missing(na):
            return result
        return result.derive("fillna", result, bool(na) if na in (0, 1) else na)

    def contains(self, pat: str, case: bool = True, *, na: Any = None, regex: bool = True) -> Series:
        return self._derive("contains", pattern_text(pat), case, regex, na=na)

    def match(self, pat: str, case: bool = True, *, na: Any = None) -> Series:
        return self.contains(rf"\A(?:{pattern_text(pat)})", case, na=na)

    def fullmatch(self, pat: str, case: bool = True, *, na: Any = None) -> Series:
        return self.contains(rf"\A(?:{pattern_text(pat)})\Z", case, na=na)

    def startswith(self, pat: Any, na: Any = None) -> Series:
        return self._derive("startswith", pat, na=na)

    def endswith(self, pat: Any, na: Any = None) -> Series:
        return self._derive("endswith", pat, na=na)

    def count(self, pat: str) -> Series:
        return self._derive("count", _require_plain_text("count", pat, True))

    def replace(self, pat: str, repl: str, *, regex: bool | None = None) -> Series:
        # Up to pandas 1.5 the default is a pattern, unless it is one character.
        by_default = isinstance(pat, Pattern) or (len(pat) > 1 and not self._column.trace.on_pandas_2)
        is_pattern = by_default if regex is None else bool(regex)
        return self._derive("replace_text", pattern_text(pat), repl, regex=is_pattern)

    def split(self, pat: str | None = None, n: int = -1, expand: bool = False, regex: bool | None = None) -> Any:
        pat = _require_plain_text("split", pat, len(pat or "") > 1 if regex is None else regex)
        separator = [] if pat is None else [pat]
        arguments = [pat, n] if n > 0 else separator
        parts = self._derive("split", *arguments)
        return Members("the columns of `str.split`", {}, _TextMethods(parts)._expanded_column) if expand else parts

    def _expanded_column(self, position: Any) -> Series:
        """Return one column of `str.split(expand=True)`, which is None in the rows that have too few parts."""
        if type(position) is not int or position < 0:
            raise across_rows("the number of columns that `str.split` gives")
        parts = self._column
        is_too_short = parts.derive("<=", parts.derive("len", parts), position)
        return parts.derive("where", is_too_short, None, self.get(position))

    def cat(self, others: Any = None, sep: str = "") -> Series:
        if others is None:
            raise across_rows("`str.cat` without other columns")
        result = self._column
        for other in others if isinstance(others, list) else [others]:
            result = result.derive("+", result.derive("+", result, sep) if sep else result, other)
        return result

    def slice(self, start: int | None = None, stop: int | None = None) -> Series:
        return self.get(slice(start, stop))

    def get(self, i: Any) -> Series:
        return self._column.with_tree(indexed(self._column.trace, self._column.tree, i))


def str_accessor(column: Series) -> Members:
    """Return the `.str` accessor of a column."""
    accessor = _TextMethods(column)
    methods: dict[str, Callable[..., Any]] = {
        name: getattr(accessor, name) for name in vars(_TextMethods) if name[0] != "_"
    }
    for name in (*_TEXT_METHODS, "len", "join"):
        methods[name] = functools.partial(column.derive, name, column)
    return Members("`.str`", {name: Builtin(f"str.{name}", run) for name, run in methods.items()}, accessor.get)


def dt_accessor(column: Series) -> Members:
    """Return the `.dt` accessor of a column."""

    def part(function: str) -> Callable[..., Series]:
        return functools.partial(column.derive, function, column)

    def floor(freq: str) -> Series:
        if freq not in ("D", "d", "1D"):
            raise TranslationError(f"uses `dt.floor` to {freq!r}, and only days are translated", harmless=True)
        return part("normalize")()

    members: dict[str, Any] = {name: Property(part(function)) for name, function in _TIME_PARTS.items()}
    members["weekday"] = members["dayofweek"]
    week = {"week": members["week"]}
    methods: dict[str, Callable[..., Any]] = {
        **{name: part(name) for name in ("total_seconds", "normalize")},
        "tz_convert": lambda tz: part("tz_convert")(tz),
        "tz_localize": lambda tz: part("tz_localize")(tz),
        "isocalendar": lambda: Members("`isocalendar()`", week, lambda name: week[name].compute()),
        "floor": floor,
        "day_name": lambda: column.derive("map", part("weekday")(), dict(enumerate(_DAYS))),
        "month_name": lambda: column.derive("map", part("month")(), dict(enumerate(_MONTHS, 1))),
    }
    return Members("`.dt`", members | {name: Builtin(f"dt.{name}", run) for name, run in methods.items()})
