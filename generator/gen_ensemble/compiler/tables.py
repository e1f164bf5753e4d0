"""The spec's `tables`, as offers of columns."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.compiler.sample import sample_types
from gen_ensemble.data.cells import NULLS, parse_list
from gen_ensemble.data.files import find_files
from gen_ensemble.data.source import survey
from gen_ensemble.deploy import storage
from gen_ensemble.errors import Error, SpecError, suggest
from gen_ensemble.graph.resolver import Wanted
from gen_ensemble.runtime.rows import is_list
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import TableSpec
from gen_ensemble.tables.lookups import Offer

# pandas' names for an index that has none.
UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__|__null_dask_index__")
_HEAD = 1000
# No leading zeros, which would show that the digits are a code.
_DIGITS = r"(0|[1-9]\d*)"
# A float would round a whole number of more than 15 digits.
_MANTISSA = rf"(0|[1-9]\d{{0,14}}|{_DIGITS}?[.,]\d+|[1-9]\d{{0,2}}([.,]\d{{3}})+([.,]\d+)?)"
_LOOKS = {
    "bool": "true|false",
    "int64": rf"[+-]?{_DIGITS}",
    "float64": rf"[+-]?({_MANTISSA}(e[+-]?\d+)?|inf)",
    # Not with an offset, whose local clock would be lost.
    "timestamp": r"(1[7-9]|2[01])\d\d-\d\d-\d\d([t ]\d\d:\d\d(:\d\d(\.\d+)?)?(z| utc|\+00:00)?)?",
}
# An unknown key gives a null, for which the narrow integers have no marker.
_WIDER = {"int8": "int32", "int16": "int32", "uint8": "int32", "uint16": "int32", "uint32": "int64"}
_TEXT = Wanted("string", False, guessed=True)


def located(folder: Path, path: str) -> str:
    return path if storage.is_url(path) else str(resolve(folder, path))


def open_table(name: str, spec: TableSpec, folder: Path) -> tuple[Offer, pa.Table]:
    """Also returns its first rows."""
    assert spec.path
    location = located(folder, spec.path)
    if not find_files(location):
        raise SpecError(f"{location} holds or matches no file", "Check the path.", key=("tables", name, "path"))
    shown, head = look_at(location, spec.key, spec.columns)
    if spec.key not in shown and any(map(UNNAMED.fullmatch, shown)):
        raise SpecError(
            f"{location} has no column {spec.key}, and an index without a name",
            f"If that is the key, save the table with `rename_axis({spec.key!r})`. "
            + suggest(spec.key, [one for one in shown if not UNNAMED.fullmatch(one)]),
            key=("tables", name, "key"),
        )
    return Offer(location, spec.key, spec.columns, spec.missing == "refuse", shown), head


def look_at(
    location: str, key: str | None = None, only: Collection[str] | None = None
) -> tuple[dict[str, Wanted], pa.Table]:
    """The type that holds every cell of each column, and the first rows. With `only`, the rest are passed over."""
    shown: dict[str, Wanted] = {}
    head = None
    for file in find_files(location):
        for piece, as_text in survey(file, key):
            columns = {name.strip() if as_text else name: cells for name, cells in piece.items()}
            typed = {name: cells[:_HEAD] for name, cells in columns.items() if isinstance(cells, pa.Array)}
            head = pa.table(typed) if head is None else head
            for name, cells in columns.items():
                before = shown.setdefault(name, Wanted())
                if before != _TEXT and (only is None or name in only or name == key):
                    shown[name] = _both(before, _written(cells) if as_text else stored_type(cells))
            if typed and not as_text:  # a Parquet file has one schema
                break
    if head is None:
        raise Error("this table has no rows", "Check that this is the right file.", where=location)
    # As pandas reads a column of nothing but nulls.
    return {name: replace(one, type=one.type or "float64") for name, one in shown.items()}, head


def _both(one: Wanted, other: Wanted) -> Wanted:
    """What holds the cells of two pieces. Where nothing does, reading them names the row."""
    kinds, guessed = {one.type, other.type} - {None}, one.guessed or other.guessed
    if guessed and {one.is_list, other.is_list} == {True, False}:
        return _TEXT
    kind = one.type or other.type
    if len(kinds) > 1 and not kinds & {"string", "timestamp", "bool"}:
        kind = np.result_type(*map(str, kinds)).name
    elif len(kinds) > 1 and guessed:
        kind = "string"
    return Wanted(kind, other.is_list if one.is_list is None else one.is_list, guessed=guessed)


def stored_type(cells: pa.Array | list[Any]) -> Wanted:
    """Of Parquet's cells, or of Python's values."""
    try:
        array = pa.array(cells) if isinstance(cells, list) else cells
    except (pa.ArrowException, OverflowError):  # reading them names the row
        return Wanted("string")
    inner = array.type.value_type if is_list(array.type) else array.type
    if pa.types.is_null(inner):
        return Wanted(None, is_list(array.type) or None)
    found = sample_types(pa.table({"": array[:0]}))[""]
    kind = "float64" if pa.types.is_decimal(inner) else found.type or "string"
    return Wanted(_WIDER.get(kind, kind), found.is_list)


def _written(cells: pa.Array) -> Wanted:
    """What a text file's cells look like."""
    cells = pc.utf8_trim_whitespace(pc.unique(cells.drop_null()))
    cells = cells.filter(pc.invert(pc.is_in(pc.utf8_lower(cells), NULLS)))
    if not len(cells):
        return Wanted(guessed=True)
    if pc.all(pc.starts_with(cells, "[")).as_py():
        with contextlib.suppress(ValueError):
            return replace(stored_type(list(map(parse_list, cells.to_pylist()))), is_list=True, guessed=True)
    for kind, pattern in _LOOKS.items():
        if all(_all_match(some, pattern) for some in (cells[:1], cells)) and (kind != "int64" or _fit_int64(cells)):
            return Wanted(kind, False, guessed=True)
    return _TEXT


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, f"^({pattern})$", ignore_case=True)).as_py())


def _fit_int64(cells: pa.Array) -> bool:
    try:
        pc.utf8_ltrim(cells, "+").cast(pa.int64())
    except pa.ArrowInvalid:
        return False
    return True
