"""Text cells to the declared types. No cell's reading depends on another's."""

from __future__ import annotations

import ast
import contextlib
import json
import math
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import Field
from gen_ensemble.data.rows import ISO_DATE, arrow_type, iso_times, require_era

NULLS = pa.array(["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "\\n"])
_TRUTHS = pa.array(["false", "true"])
_DATES = ["%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"]
_DAY_FIRST = ["%d/%m/%Y", "%d-%m-%Y"]
_MONTH_FIRST = ["%m/%d/%Y", "%m-%d-%Y"]
_TIME = arrow_type(Field("", "timestamp"))
_TIMES = ["", " %H:%M:%S", " %H:%M", " %H:%M:%S.%n", " %I:%M:%S %p", " %I:%M %p"]
_VALUE = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w.+-]+)"""
# NumPy 2 prints a scalar with its type, so pandas writes `list(array)` as `[np.int64(1), np.int64(2)]`.
_TYPED_VALUE = r"np\.(?:str_|u?int\d+|float\d+)\(" + _VALUE + r"\)"
_ELEMENT = f"(?:{_TYPED_VALUE}|{_VALUE})"
_WORDS = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf, "np.True_": True, "np.False_": False}
_PRINTED_LIST = re.compile(rf"\[\s*{_ELEMENT}(?:(?:\s*,\s*{_ELEMENT})+|(?:\s+{_ELEMENT})*)\s*\]")


@dataclass(frozen=True)
class Dialect:
    """What a text file cannot say about itself."""

    # The columns of a file that has no header.
    names: tuple[str, ...] = ()
    delimiter: str | None = None
    quoted: bool = True
    decimal: str | None = None
    date_format: str | None = None
    # Globs of the columns whose integers are hexadecimal.
    hexadecimal: tuple[str, ...] = ()
    # Whether 01/02/2024 is in February.
    day_first: bool = False
    # Whether a line of empty cells is a row of nulls, as from pandas, or a gap, as from a spreadsheet.
    keep_empty_rows: bool = False
    # Whether the user can give the flags that set all this. A file that a spec names has none.
    has_flags: bool = True

    def advice(self, with_flags: str, without: str) -> str:
        return with_flags if self.has_flags else without

    def is_hexadecimal(self, column: str) -> bool:
        return any(fnmatchcase(column, pattern) for pattern in self.hexadecimal)


IN_SPEC = Dialect(has_flags=False)


def parse_cells(cells: pa.Array, field: Field, dialect: Dialect) -> object:
    """Raises ValueError. What is left as text, `conform` then casts."""
    if field.type == "string" and (field.separator or not field.is_list) and field.inner == (1,):
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    lower = pc.utf8_lower(cells)
    cells = pc.if_else(pc.is_in(lower, NULLS), None, cells)
    if field.separator:
        return cells
    if field.is_list or field.inner != (1,):
        return [None if cell is None else parse_list(cell) for cell in cells.to_pylist()]
    if dialect.is_hexadecimal(field.name):
        # NVTabular reads these as int32, wrapping around.
        return pc.binary_join_element_wise("0x", cells, "").cast(
            field.type if "64" in field.type and "int" in field.type else "int32"
        )
    if field.type == "timestamp":
        return parse_times(cells, dialect)
    if field.type == "bool":
        return pc.replace_substring_regex(pc.replace_substring_regex(cells, "(?i)^yes$", "1"), "(?i)^no$", "0")
    # As a boolean column of a Parquet file is read.
    if (truths := pc.index_in(lower, _TRUTHS)).null_count < len(cells):
        cells = pc.coalesce(truths.cast(pa.string()), cells)
    return _plain_numbers(cells, dialect.decimal) if dialect.decimal else cells


def parse_list(cell: str) -> Any:
    """Parses JSON, or a flat list as pandas writes one: `['a', 'b']`, or `[1 2]` for an array. Raises ValueError."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    elements = re.findall(_ELEMENT, cell) if _PRINTED_LIST.fullmatch(cell) else []
    if "..." in elements:
        raise ValueError("NumPy left out the middle of this array; write it as JSON, or save as Parquet")
    with contextlib.suppress(ValueError, SyntaxError):
        if elements:
            return [_parse_element(element) for element in elements]
    raise ValueError("write a list as JSON, such as [1, 2], or give the column a `separator` under `inputs`")


def _parse_element(element: str) -> Any:
    # Only a value that is printed with its type ends in a bracket. Text ends in a quote.
    if element.endswith(")"):
        element = element[element.index("(") + 1 : -1]
    return _WORDS[element] if element in _WORDS else ast.literal_eval(element)


def _plain_numbers(cells: pa.Array, decimal: str) -> pa.Array:
    thousands = r"\." if decimal == "," else ","
    grouped = pc.match_substring_regex(cells, rf"^[+-]?[1-9]\d{{0,2}}({thousands}\d{{3}})+(\{decimal}\d*)?$")
    cells = pc.if_else(grouped, pc.replace_substring_regex(cells, thousands, ""), cells)
    return pc.replace_substring(cells, ",", ".") if decimal == "," else cells


def parse_times(cells: pa.Array, dialect: Dialect) -> pa.Array:
    if dialect.date_format:
        return _formatted(cells, [dialect.date_format], f"this is not written as {dialect.date_format}")
    cells = pc.replace_substring_regex(cells, r" UTC$|Z$", "")
    require_era(cells)
    iso = pc.match_substring_regex(cells, ISO_DATE)
    has_zone = pc.match_substring_regex(cells, r"[T ].*[+-]\d\d(:?\d\d)?$")
    # A date that fits only the other order is not in doubt.
    dates = [*_DATES, *(_DAY_FIRST + _MONTH_FIRST if dialect.day_first else _MONTH_FIRST + _DAY_FIRST)]
    return pc.coalesce(
        iso_times(pc.if_else(iso, cells, None), has_zone),
        _formatted(
            pc.if_else(iso, None, cells),
            [date + time for date in dates for time in _TIMES],
            "this is no known way to write a time; "
            + dialect.advice("give --date-format, such as '%d/%m/%Y %H:%M'", "write it as 2024-03-15 10:30"),
        ),
    )


def _formatted(cells: pa.Array, formats: list[str], failure: str) -> pa.Array:
    """Parses each cell by the first format that fits it."""
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), _TIME)
    import duckdb

    listed = ", ".join("'" + pattern.replace("'", "''") + "'" for pattern in formats)
    try:
        with duckdb.connect() as database:
            rows = database.from_arrow(pa.table({"cell": cells})).select(f"try_strptime(cell, [{listed}])")
            times = pa.table(rows)[0].combine_chunks().cast(_TIME)
    except (duckdb.Error, pa.ArrowInvalid) as error:
        raise ValueError(failure) from error
    if times.null_count > cells.null_count:
        raise ValueError(failure)
    return times
