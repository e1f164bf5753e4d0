"""Writes CSV and TSV whose text a spreadsheet does not run as a formula."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

log = logging.getLogger(__name__)
DELIMITERS = {".csv": ",", ".tsv": "\t"}
# Some programs skip spaces first, and some take the full-width signs for the plain ones.
_FORMULA = r"^([\t\r]|\s*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"
_NEGATIVE_NUMBER = r"^-(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def write_delimited(tables: Iterable[pa.Table], file: BinaryIO, suffix: str, raw_text: bool) -> None:
    escaped = 0
    for number, table in enumerate(tables):
        if not raw_text:
            table, count = _escaped_table(table)
            escaped += count
        options = pyarrow.csv.WriteOptions(include_header=not number, delimiter=DELIMITERS[suffix])
        pyarrow.csv.write_csv(table, file, options)
    if escaped:
        log.warning("Text that a spreadsheet would run as a formula has a ' before it. --raw-text leaves that out.")


def _escaped_table(table: pa.Table) -> tuple[pa.Table, int]:
    """Returns the escaped table, and how many cells were changed."""
    names, count = _escaped(pa.array(table.column_names, pa.string()))
    columns = []
    for column in table.columns:
        if pa.types.is_string(column.type):
            column, changed = _escaped(column)
            count += changed
        columns.append(column)
    return pa.table(columns, names.to_pylist()), count


def _escaped(texts: pa.Array | pa.ChunkedArray) -> tuple[pa.Array | pa.ChunkedArray, int]:
    is_formula = pc.and_not(
        pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NEGATIVE_NUMBER)
    )
    count = pc.sum(is_formula).as_py() or 0
    if count:
        texts = pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)
    return texts, count
