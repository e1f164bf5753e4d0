"""Sorts text cells by how they are written, and tells which type such cells suggest."""

from __future__ import annotations

import enum
import re
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.cells import IN_SPEC, NULLS, parse_list, parse_times

# No leading zeros, which would show that the digits are a code.
_DIGITS = r"(0|[1-9]\d*)"
_EXPONENT = r"(e[+-]?\d+)?"
_ISO_TIME = r"\d{4}-\d\d-\d\d([t ]\d\d:\d\d(:\d\d(\.\d+)?)?"
_OTHER_DATE = r"\d{4}/\d\d?/\d\d?|\d\d?[-./ ](\d\d?|[a-z]{3,9})[-./ ]\d{4}|[a-z]{3,9} \d\d?, \d{4}"


class Spelling(enum.Enum):
    """Each value is a pattern. A cell has the first that matches it."""

    BOOLEAN = "true|false"
    INTEGER = rf"-?{_DIGITS}"
    # As pandas writes the integers of a column that has nulls.
    WHOLE = rf"-?{_DIGITS}\.0"
    # Such as a telephone number.
    PLUS = rf"\+{_DIGITS}"
    TRAILING_ZERO = rf"[+-]?{_DIGITS}?\.\d*0"
    # Such as 12e3, which could be a hexadecimal code.
    BARE_EXPONENT = rf"-?{_DIGITS}e\d+"
    FLOAT = rf"[+-]?(({_DIGITS}?\.\d+|{_DIGITS}){_EXPONENT}|inf)"
    GROUPED = r"[+-]?[1-9]\d{0,2}((,\d{3})+\.\d+|(\.\d{3})+,\d+)"
    # Such as 8,10 or 101,102,103, which could be lists.
    COMMAS = rf"[+-]?({_DIGITS},\d+{_EXPONENT}|[1-9]\d{{0,2}}(,\d{{3}})+)"
    # Such as 1.200.300, which could be a version.
    POINTS = r"[+-]?[1-9]\d{0,2}(\.\d{3})+"
    ISO_TIME = rf"{_ISO_TIME}(z| utc|\+00:00)?)?"
    # A timestamp would lose its local clock.
    LOCAL_TIME = rf"{_ISO_TIME}[+-]\d\d(:?\d\d)?)"
    OTHER_TIME = rf"({_OTHER_DATE})( [\d:.]+( [ap]m)?)?"
    NULL = "|".join(word.replace("\\", r"\\") for word in NULLS.to_pylist())
    TEXT = "(?s).*"


TIMES = {Spelling.ISO_TIME, Spelling.LOCAL_TIME, Spelling.OTHER_TIME}
# A response writes these as the file does.
PLAIN = {Spelling.BOOLEAN, Spelling.INTEGER, Spelling.WHOLE, Spelling.FLOAT, Spelling.ISO_TIME, Spelling.NULL}
_INTEGERS = {Spelling.INTEGER, Spelling.PLUS}
# A float64 holds every integer up to here.
_EXACT = 2**53


@dataclass
class Found:
    examples: dict[Spelling, str] = field(default_factory=dict)
    # How many digits follow the decimal point.
    decimal_places: set[int] = field(default_factory=set)
    # The greatest magnitude among the integers.
    largest: int = 0


def spellings_of(cells: pa.Array) -> Found:
    found = Found()
    cells = pc.utf8_trim_whitespace(pc.unique(cells.drop_null()))
    # One cell of plain text settles the column, and it is usually the first.
    if len(cells) > 1 and Spelling.TEXT in (first := spellings_of(cells[:1])).examples:
        return first
    for spelling in Spelling:
        if not len(cells):
            break
        matches = pc.match_substring_regex(cells, f"^({spelling.value})$", ignore_case=True)
        alike = cells.filter(matches)
        cells = cells.filter(pc.invert(matches))
        if len(alike):
            found.examples.setdefault(spelling if _is_readable(alike, spelling) else Spelling.TEXT, alike[0].as_py())
            _measure(alike, spelling, found)
    return found


def _is_readable(cells: pa.Array, spelling: Spelling) -> bool:
    """A cell may look like a time and be none, as 31/31/2024 and 9999-12-31 do."""
    try:
        if spelling in TIMES:
            parse_times(cells, IN_SPEC)
    except ValueError:
        return False
    return True


def _measure(cells: pa.Array, spelling: Spelling, found: Found) -> None:
    if spelling in (*_INTEGERS, Spelling.WHOLE):
        digits = pc.utf8_ltrim(cells, "+-")
        lengths = pc.utf8_length(digits)
        greatest = pc.max(digits.filter(pc.equal(lengths, pc.max(lengths)))).as_py()
        found.largest = max(found.largest, int(greatest.removesuffix(".0")[:30]))
    if spelling in (Spelling.WHOLE, Spelling.TRAILING_ZERO, Spelling.FLOAT):
        decimal_places = pc.subtract(pc.utf8_length(cells), pc.add(pc.find_substring(cells, "."), 1))
        found.decimal_places |= set(pc.unique(decimal_places).to_pylist())


def type_of(spellings: Set[Spelling], largest: int) -> str | None:
    spellings = spellings - {Spelling.NULL}
    if not spellings:
        return None
    if spellings == {Spelling.BOOLEAN}:
        return "bool"
    if spellings <= TIMES:
        return "timestamp"
    if spellings & {Spelling.TEXT, Spelling.BOOLEAN, *TIMES} or largest >= 2**63:
        return "string"
    if spellings <= _INTEGERS or (largest >= _EXACT and spellings <= {*_INTEGERS, Spelling.WHOLE}):
        return "int64"
    return "string" if largest >= _EXACT else "float64"


def doubts_about(spellings: Set[Spelling], decimal_places: Set[int], semicolons: bool) -> set[Spelling]:
    """Returns the spellings that suggest that the column is text after all."""
    doubts = {Spelling.PLUS, Spelling.LOCAL_TIME}
    # Prices all have two places, while the versions 1.9 and 1.10 differ.
    if len(decimal_places) > 1:
        doubts.add(Spelling.TRAILING_ZERO)
    if Spelling.FLOAT not in spellings:
        doubts.add(Spelling.BARE_EXPONENT)
    # A spreadsheet writes semicolons where the comma marks decimals.
    if not semicolons and Spelling.GROUPED not in spellings:
        doubts |= {Spelling.COMMAS, Spelling.POINTS}
    return doubts & spellings


def offset_in(time: str) -> str | None:
    """Returns the offset from UTC that ends a time, written as +09:00."""
    match = re.search(r"([+-]\d\d):?(\d\d)?$", time)
    return f"{match[1]}:{match[2] or '00'}" if match else None


def parse_lists(cells: pa.Array) -> list[Any] | None:
    """Returns None unless every cell is a null or a list in brackets, and some are lists."""
    cells = pc.utf8_trim_whitespace(cells)
    cells = cells.filter(pc.invert(pc.is_in(pc.utf8_lower(cells), NULLS)))
    if not pc.all(pc.starts_with(cells, "[")).as_py():
        return None
    try:
        return list(map(parse_list, cells.to_pylist()))
    except ValueError:
        return None
