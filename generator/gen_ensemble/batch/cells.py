"""Text cells to the declared types. A cell that could mean two things is an error."""

from __future__ import annotations

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase

import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.columns import Field
from gen_ensemble.runtime.rows import arrow_type

_NULLS = pa.array(["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "\\n"])
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"
_DATES = [
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%d %B %Y",
    "%b %d, %Y",
    "%B %d, %Y",
]
_TIMES = ["", " %H:%M:%S", " %H:%M", " %H:%M:%S.%n", " %I:%M:%S %p", " %I:%M %p"]


@dataclass(frozen=True)
class Dialect:
    """What a text file cannot say about itself."""

    # The columns of a file that has no header.
    names: tuple[str, ...] = ()
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    # Globs of the columns whose integers are hexadecimal.
    hexadecimal: tuple[str, ...] = ()


def parse_cells(cells: pa.Array, field: Field, dialect: Dialect, delimiter: str) -> object:
    """Raises ValueError. What is left as text, `conform` then casts."""
    if field.type == "string" and not field.is_list and field.inner == (1,):
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), _NULLS), None, cells)
    if field.is_list or field.inner != (1,):
        try:
            return [None if cell is None else json.loads(cell) for cell in cells.to_pylist()]
        except ValueError as error:
            raise ValueError("write a list as JSON, such as [1, 2]") from error
    if any(fnmatchcase(field.name, pattern) for pattern in dialect.hexadecimal):
        # NVTabular reads these as int32, wrapping around.
        return pc.binary_join_element_wise("0x", cells, "").cast(
            field.type if "64" in field.type and "int" in field.type else "int32"
        )
    if field.type == "timestamp":
        return parse_times(cells, dialect.date_format)
    if field.type == "bool":
        return pc.replace_substring_regex(pc.replace_substring_regex(cells, "(?i)^yes$", "1"), "(?i)^no$", "0")
    cells = _plain_numbers(cells, dialect.decimal, delimiter)
    # pandas writes an integer column that has nulls as 3.0.
    return cells if field.dtype.kind == "f" else pc.replace_substring_regex(cells, r"^\+?(-?\d+)(\.0*)?$", r"\1")


def _any(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _plain_numbers(cells: pa.Array, decimal: str | None, delimiter: str) -> pa.Array:
    if decimal is None and not pc.any(pc.match_substring(cells, ",")).as_py():
        # Semicolons suggest a decimal comma, and there 1.000 is a thousand.
        if (
            delimiter == ";"
            and pc.all(pc.match_substring_regex(cells.filter(pc.match_substring(cells, ".")), _THOUSANDS)).as_py()
        ):
            raise ValueError("a point could mark decimals or thousands; say which with --decimal . or --decimal ,")
        return cells
    if decimal is None:
        commas = _any(cells, r"^[+-]?(\d*,(\d{1,2}|\d{4,})([eE].*)?|0,\d+|\d{4,},\d+)$")
        if commas == _any(cells, r",\d{3}\.|,\d{3},") or (commas and _any(cells, r"^[^,]*\.")):
            raise ValueError("a comma could mark decimals or thousands; say which with --decimal , or --decimal .")
        decimal = "," if commas else "."
    thousands = r"\." if decimal == "," else ","
    grouped = pc.match_substring_regex(cells, rf"^[+-]?\d{{1,3}}({thousands}\d{{3}})+(\{decimal}\d*)?$")
    cells = pc.if_else(grouped, pc.replace_substring_regex(cells, thousands, ""), cells)
    return pc.replace_substring(cells, ",", ".") if decimal == "," else cells


def parse_times(cells: pa.Array, date_format: str | None) -> pa.Array:
    target = arrow_type(Field("", "timestamp"))
    if date_format is None:
        cells = pc.replace_substring_regex(cells, r" UTC$|Z$", "")
        for kind in (target, pa.timestamp("ns", "UTC")):
            try:
                return cells.cast(kind).cast(target)
            except pa.ArrowInvalid:
                continue
    import duckdb

    readings = []
    with duckdb.connect() as database:
        database.register("cells", pa.table({"cell": cells}))
        for date in [date_format] if date_format else _DATES:
            formats = ", ".join(
                "'" + (date + time).replace("'", "''") + "'" for time in (_TIMES[:1] if date_format else _TIMES)
            )
            try:
                read = (
                    pa.table(database.sql(f"SELECT try_strptime(cell, [{formats}]) FROM cells"))[0]
                    .combine_chunks()
                    .cast(target)
                )
            except (duckdb.Error, pa.ArrowInvalid):
                continue
            if read.null_count == cells.null_count and read not in readings:
                readings.append(read)
    if len(readings) != 1:
        cause = (
            "the day and the month could be either way round" if readings else "this is no known way to write a time"
        )
        raise ValueError(f"{cause}; give --date-format, such as '%d/%m/%Y %H:%M'")
    return readings[0]
