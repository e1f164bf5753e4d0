"""The functions on text, by Python's own methods."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gen_ensemble.data.columns import BOOL, INT64
from gen_ensemble.tools.verify.formulas import lists
from gen_ensemble.tools.verify.formulas.cells import Cells, is_missing
from gen_ensemble.tools.verify.formulas.choices import where


@dataclass(frozen=True)
class Tokens:
    """Split text. Each of its cells is a Python list."""

    cells: Cells


def subscript(whole: Cells | Tokens, index: int | slice) -> Cells | Tokens:
    if isinstance(index, slice):
        if isinstance(whole, Tokens):
            return Tokens(whole.cells.apply(lambda tokens: tokens[index]))
        return whole.apply(lambda text: text[index])
    if isinstance(whole, Tokens):
        return whole.cells.apply(lambda tokens: tokens[index] if -len(tokens) <= index < len(tokens) else None)
    # A model's output with one score for each row may be indexed too.
    return whole if whole.offsets is None else lists.element(whole, index)


def _method(name: str, column: Cells, *arguments: Any, **keywords: Any) -> Cells:
    return column.apply(lambda text: getattr(text, name)(*arguments, *keywords.values()))


def _tested(column: Cells, test: Callable[[str], Any], na: Any = None) -> Cells:
    found = column.apply(lambda text: bool(test(text)), BOOL)
    return found if is_missing(na) else where(column.condition(column.null), bool(na), found)


def _at_end(name: str, column: Cells, part: str | list[str], na: Any = None) -> Cells:
    parts = tuple(part) if isinstance(part, list) else part
    return _tested(column, lambda text: getattr(text, name)(parts), na)


def _contains(column: Cells, pattern: str, case: bool = True, regex: bool = True, na: Any = None) -> Cells:
    if regex:
        return _tested(column, re.compile(pattern, 0 if case else re.IGNORECASE).search, na)
    return _tested(column, lambda text: pattern in text if case else pattern.upper() in text.upper(), na)


def replace_text(column: Cells, old: str, new: str, regex: bool = False) -> Cells:
    return column.apply(lambda text: re.sub(old, new, text) if regex else text.replace(old, new))


def _join(first: Any, second: Any) -> Cells:
    separator, tokens = (first, second) if isinstance(first, str) else (second, first)
    cells: Cells = tokens.cells
    return cells.apply(separator.join)


def _length(whole: Cells | Tokens) -> Cells:
    if isinstance(whole, Tokens):
        return whole.cells.apply(len, INT64)
    return whole.apply(len, INT64) if whole.offsets is None else lists.lengths(whole)


TEXT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_method, name) for name in ("lower", "upper", "strip", "lstrip", "rstrip", "zfill")},
    **{name: functools.partial(_at_end, name) for name in ("startswith", "endswith")},
    "prefix": lambda column, length: subscript(column, slice(length)),
    "substring": lambda column, start, stop=None: subscript(column, slice(start, stop)),
    "replace_text": replace_text,
    "contains": _contains,
    "isdigit": lambda column: _tested(column, str.isdigit),
    "split": lambda column, separator=None, n=-1: Tokens(column.apply(lambda text: text.split(separator, n))),
    "join": _join,
    "len": _length,
    "count": lambda column, part: column.apply(lambda text: text.count(part), INT64),
}
