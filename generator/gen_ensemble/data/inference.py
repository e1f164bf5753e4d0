"""The one type inference: what a file's columns hold, for where no workflow, model or spec says so."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.cells import IN_SPEC, Dialect
from gen_ensemble.data.columns import Field, TypeHint
from gen_ensemble.data.files import find_files, partitions
from gen_ensemble.data.formats import fold
from gen_ensemble.data.pieces import DataFile, Piece, ignore_row
from gen_ensemble.data.rows import is_list, split_cells, whole_decimals
from gen_ensemble.data.spellings import (
    PLAIN,
    TIMES,
    Spelling,
    doubts_about,
    offset_in,
    parse_lists,
    spellings_of,
    type_of,
)
from gen_ensemble.errors import Error

# The names that pandas and Dask give to an index that has none.
UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__|__null_dask_index__")
_HEAD_ROWS = 1000
# The rows that decide the types of a file that may be far too large to read twice.
FIRST_ROWS = 100_000


@dataclass(frozen=True)
class Inferred(TypeHint):
    """The type that holds every cell of a column."""

    # The greatest magnitude among its integers.
    largest: int = 0
    # A cell that its guessed type would write in another way, such as 9.90.
    respelled: str | None = None
    # Whether the cells could as well be text, as 8,10 could.
    doubtful: bool = False
    # Whether the column only labels the rows: a pandas index, or the folder names of a partitioned table.
    is_label: bool = False
    # The zone of its times, or in a text file one of their offsets from UTC.
    zone: str | None = None


@dataclass(frozen=True)
class Contents:
    types: dict[str, Inferred]
    # The first rows of the columns that a Parquet file stores, with their zones and categories.
    head: pa.Table


def infer_types(
    location: str,
    names: Collection[str] = (),
    only: Collection[str] | None = None,
    separator: Callable[[str], str | None] = lambda name: None,
    most_rows: float = math.inf,
    dialect: Dialect = IN_SPEC,
) -> Contents:
    """Reads the files at `location`, until it has seen `most_rows`.

    A column that differs from one of `names` only by case or padding gets that name. With `only`, the types of other
    columns are left open. `separator` tells which columns are lists in a text cell.
    """
    evidence: dict[str, _Evidence] = {}
    head = None
    rows = 0
    for piece in _pieces(location, names, dialect):
        renamed = spelled_as(piece.columns, names)
        for stored_name, cells in piece.columns.items():
            name = renamed[stored_name]
            column = evidence.setdefault(name, _Evidence())
            column.is_label |= stored_name in piece.labels
            if only is None or name in only:
                column.add(cells, piece.conventions.is_text(stored_name), separator(name))
                column.semicolons |= piece.conventions.delimiter == ";"
        if head is None:
            head = pa.table(
                {
                    renamed[name]: cells[:_HEAD_ROWS]
                    for name, cells in piece.columns.items()
                    if isinstance(cells, pa.Array)
                }
            )
        rows += len(next(iter(piece.columns.values()), ()))
        if rows >= most_rows:
            break
    if not rows or head is None:
        raise Error("it has no rows", "Check that this is the right file.", where=location)
    return Contents({name: column.inferred() for name, column in evidence.items()}, head)


def input_types(
    location: str, names: Collection[str], dialect: Dialect, typed: Collection[str] = ()
) -> dict[str, Inferred]:
    """Returns the columns of a command's input, by its first rows. Only those in `typed` get a type."""
    try:
        return infer_types(location, names, typed, most_rows=FIRST_ROWS if typed else 1, dialect=dialect).types
    except Error:  # reading the rows reports it
        return {}


def spelled_as(present: Collection[str], names: Iterable[str]) -> dict[str, str]:
    """Maps a file's names to those of `names` that differ only by case or padding, where that is not ambiguous."""
    spellings: dict[str, set[str]] = {}
    for name in names:
        spellings.setdefault(fold(name), set()).add(name)
    folded = list(map(fold, present))
    renamed = {}
    for name in present:
        choices = spellings.get(fold(name), set())
        if folded.count(fold(name)) > 1 or name in choices:
            renamed[name] = name
        else:
            renamed[name] = next(iter(choices)) if len(choices) == 1 else name.strip()
    return renamed


def text_cells(location: str, name: str) -> Iterator[pa.Array]:
    """Gives the text in one column as it was written, also that within lists."""
    for file in _files(location, [name]):
        for piece in file.pieces([Field(name, "string")], ignore_row):
            cells = piece.columns[name]
            if isinstance(cells, list):
                flat = (element for cell in cells for element in (cell if isinstance(cell, list) else [cell]))
                cells = pa.array([cell for cell in flat if isinstance(cell, str)], pa.string())
            if stored_type(cells.type) != "string":
                break
            yield _elements(cells).drop_null().cast(pa.string())


def _elements(cells: pa.Array) -> pa.Array:
    while is_list(cells.type) or pa.types.is_dictionary(cells.type):
        cells = cells.flatten() if is_list(cells.type) else cells.dictionary_decode()
    return cells


def _files(location: str, hints: Collection[str], dialect: Dialect = IN_SPEC) -> Iterator[DataFile]:
    files = find_files(location)
    if not files:
        raise Error("there is no such file, or it matches none", "Check the path.", where=location)
    with ThreadPoolExecutor(1) as decoder:
        for name in files:
            yield DataFile(name, dialect, decoder, partitions(location, name), hints)


def _pieces(location: str, hints: Collection[str], dialect: Dialect) -> Iterator[Piece]:
    """Gives the pieces that can tell something new."""
    for file in _files(location, hints, dialect):
        # A command may be about to set bad rows aside.
        refuse = ignore_row if dialect.has_flags else functools.partial(_refuse, file.name)
        for piece in file.pieces(None, refuse):
            yield piece
            if piece.kind == "parquet":
                # A Parquet file has one schema, so only the values of some columns still matter.
                fields = [Field(name, "string") for name, cells in piece.columns.items() if _values_matter(cells.type)]
                yield from file.pieces(fields, refuse) if fields else ()
                break


def _refuse(file: str, row: int, cause: str) -> None:
    raise Error(cause, "Mend or drop that row.", where=f"{file}, row {row + 1}")


def _values_matter(kind: pa.DataType) -> bool:
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    return bool(pa.types.is_integer(kind) or pa.types.is_decimal(kind))


def stored_type(kind: pa.DataType) -> str | None:
    """Returns our name for the type of an Arrow column, or of its lists' elements. None for a column of nulls."""
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    if pa.types.is_null(kind):
        return None
    if pa.types.is_duration(kind):
        return "int64"
    if pa.types.is_temporal(kind):
        return "timestamp"
    if pa.types.is_decimal(kind):
        return "float64"
    if pa.types.is_boolean(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return np.dtype(kind.to_pandas_dtype()).name
    return "string"


class _Evidence:
    """What the pieces of one column have shown so far."""

    def __init__(self) -> None:
        # The types that Parquet or JSON gives, in the order in which they were met.
        self.stored: list[str] = []
        # How text cells are written, with an example of each way.
        self.spellings: dict[Spelling, str] = {}
        # How many digits follow the decimal point.
        self.decimal_places: set[int] = set()
        # Whether some cells are lists, and whether some are not.
        self.shapes: dict[bool, None] = {}
        self.largest = 0
        self.stored_zone: str | None = None
        self.guessed = self.is_label = self.semicolons = False

    def add(self, cells: pa.Array | list[Any], is_text: bool, separator: str | None) -> None:
        if separator and (lists := split_cells(cells, separator)) is not None:
            self.shapes[True] = None
            self._add_text(lists.flatten())
        elif is_text:
            self._add_written(cells)
        elif isinstance(cells, list):
            self._add_values(cells)
        else:
            self._add_stored(cells)

    def _add_written(self, cells: pa.Array) -> None:
        """Adds a text file's cells, which may be lists in brackets."""
        if Spelling.TEXT in self.spellings:
            return
        distinct = pc.unique(cells.drop_null())
        if (lists := parse_lists(distinct)) is not None:
            self.guessed = True
            self._add_values(lists)
        elif self._add_text(distinct):
            self.shapes[False] = None

    def _add_text(self, cells: pa.Array) -> bool:
        """Returns whether any of the cells is more than a null."""
        self.guessed = True
        found = spellings_of(cells)
        self.spellings = found.examples | self.spellings
        self.decimal_places |= found.decimal_places
        self.largest = max(self.largest, found.largest)
        return bool(found.examples.keys() - {Spelling.NULL})

    def _add_values(self, values: list[Any]) -> None:
        """Adds JSON's values. JSON has no type for times, so its text may stand for them."""
        array = _as_array(values)
        if array is None:  # reading them names the row
            self.stored.append("string")
        elif pa.types.is_string(array.type) and (found := spellings_of(array).examples).keys() <= TIMES:
            self.guessed = True
            self.spellings = found | self.spellings
            self.shapes[False] = None
        else:
            self._add_stored(array)

    def _add_stored(self, cells: pa.Array) -> None:
        if not pa.types.is_null(cells.type):
            self.shapes[is_list(cells.type)] = None
        kind = stored_type(cells.type)
        if kind == "timestamp":
            self.stored_zone = self.stored_zone or getattr(_elements(cells).type, "tz", None)
        if _values_matter(cells.type):
            cells = _elements(cells)
            low, high = (int(bound.as_py() or 0) for bound in pc.min_max(cells).values())
            if pa.types.is_decimal(cells.type) and whole_decimals(cells):
                kind = "uint64" if high >= 2**63 else "int64"
            self.largest = max(self.largest, -low, high)
        if kind and kind not in self.stored:
            self.stored.append(kind)

    def inferred(self) -> Inferred:
        text = Inferred("string", False, guessed=self.guessed, is_label=self.is_label)
        if self.guessed and len(self.shapes) > 1:
            return text
        written = type_of(self.spellings.keys(), self.largest)
        kinds = list(dict.fromkeys([*self.stored, *filter(None, [written])]))
        kind = next(iter(kinds), None)
        # Where no type holds them all, the first is taken, and reading the others names the row.
        if self.guessed and len(kinds) > 1 and {"string", "timestamp", "bool"} & set(kinds):
            kind = "string"
        elif set(kinds) == {"int64", "uint64"}:
            kind = "uint64"
        elif len(kinds) > 1 and not {"string", "timestamp", "bool"} & set(kinds):
            kind = np.result_type(*kinds).name
        found = replace(text, type=kind, is_list=next(iter(self.shapes), None))
        if kind == "string":
            return found
        doubts = doubts_about(self.spellings.keys(), self.decimal_places, self.semicolons)
        respelled = [cell for spelling, cell in self.spellings.items() if spelling not in PLAIN]
        return replace(
            found,
            largest=self.largest if self.largest < 2**64 else 0,
            respelled=next(iter(respelled), None),
            doubtful=bool(doubts),
            zone=self.stored_zone or offset_in(self.spellings.get(Spelling.LOCAL_TIME, "")),
        )


def _as_array(values: list[Any]) -> pa.Array | None:
    # Arrow does not infer integers from 2**63 on.
    for kind in (None, pa.uint64(), pa.list_(pa.uint64())):
        try:
            return pa.array(values, kind)
        except (pa.ArrowException, OverflowError):
            continue
    return None
