"""The input of a job: files of any format, as conformed tables whose rows remember where they came from."""

from __future__ import annotations

import bisect
import contextlib
import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from gen_ensemble.batch import formats
from gen_ensemble.batch.cells import Dialect, parse_cells, parse_times
from gen_ensemble.columns import Array, Field
from gen_ensemble.deploy import storage
from gen_ensemble.errors import Error
from gen_ensemble.runtime.rows import conform

# Each row's number in the whole input, from 0.
NUMBER = "__gen_ensemble_row__"


@dataclass(frozen=True)
class BadRow:
    number: int
    cause: str
    column: str | None = None


def _natural(name: object) -> list[str]:
    """part.2 comes before part.10, as Dask reads them."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name)), str(name)]


def _find(location: str) -> dict[str, str]:
    """The files, in order, each with something that changes when it does."""
    local = storage.local_path(location)
    if local is None:
        source = storage.locate(location)
        store, protocol = source.store, location.partition("://")[0]
        if not glob.has_magic(source.path) or protocol.startswith("http"):
            return (
                {location: str(entry)}
                if (entry := source.entry())
                else {
                    f"{location.rstrip('/')}/{name}": str(entry)
                    for name, entry in sorted(source.files().items(), key=lambda pair: _natural(pair[0]))
                    if _is_data(name)
                }
            )
        return {f"{protocol}://{name}": str(store.size(name)) for name in sorted(store.glob(source.path), key=_natural)}
    if local.is_dir():
        paths = [
            path
            for path in sorted(local.rglob("*"), key=_natural)
            if path.is_file() and _is_data(path.relative_to(local).as_posix())
        ]
    else:
        paths = (
            [local]
            if local.exists()
            else [Path(name) for name in sorted(glob.glob(str(local), recursive=True), key=_natural)]
        )
    return {str(path): f"{path.stat().st_size} {path.stat().st_mtime_ns}" for path in paths if not path.is_dir()}


def _is_data(name: str) -> bool:
    """Spark, Dask and NVTabular leave their bookkeeping beside the data."""
    return not any(part.startswith((".", "_")) for part in name.split("/")) and not name.endswith(
        (".crc", ".pbtxt", ".md")
    )


@dataclass
class Source:
    location: str
    fields: Sequence[Field]
    dialect: Dialect = field(default_factory=Dialect)
    # Where bad rows go. Without it, the first one stops the run.
    rejects: list[BadRow] | None = None

    def __post_init__(self) -> None:
        self.files = _find(self.location)
        if not self.files:
            raise Error("there is no such file, or it matches none", where=self.location)
        self.rows = 0
        self._starts: list[int] = []

    def place(self, bad: BadRow) -> tuple[str, int]:
        """Its file, and its row there. Rows count from 1, without the header and blank rows."""
        index = bisect.bisect_right(self._starts, bad.number) - 1
        return list(self.files)[index], bad.number - self._starts[index] + 1

    def reject(self, bad: BadRow) -> None:
        if self.rejects is None:
            name, row = self.place(bad)
            raise Error(bad.cause, "Mend it, or set such rows aside with --rejects FILE.", where=f"{name}, row {row}")
        self.rejects.append(bad)

    def __iter__(self) -> Iterator[pa.Table]:
        for name in self.files:
            self._starts.append(self.rows)
            found: list[BadRow] = []
            for columns, delimiter in _read(name, self.fields, self.dialect, self.rows, found):
                count = len(next(iter(columns.values())))
                good = np.setdiff1d(np.arange(count), [one.number - self.rows for one in found], assume_unique=True)
                self._drain(found)
                yield from self._conformed(columns, good, count, delimiter)
                self.rows += count
            self._drain(found)

    def _drain(self, found: list[BadRow]) -> None:
        while found:
            self.reject(found.pop(0))

    def _conformed(
        self, columns: formats.Columns, good: Array, count: int, delimiter: str | None
    ) -> Iterator[pa.Table]:
        def convert(one: Field, rows: Array) -> pa.ChunkedArray:
            cells = columns[one.name]
            if len(rows) < count:
                cells = [cells[row] for row in rows] if isinstance(cells, list) else cells.take(rows)
            try:
                if delimiter:
                    cells = parse_cells(cells, one, self.dialect, delimiter)
                elif one.type == "timestamp" and not one.is_list and pa.array(cells).type == pa.string():
                    cells = parse_times(pa.array(cells), self.dialect.date_format)
            except (ValueError, pa.ArrowException) as error:
                raise Error(f"the column {one.name} must hold {one.type}: {error}") from error
            return conform({one.name: cells}, [one])[0]

        def culprits(one: Field, rows: Array) -> Iterator[BadRow]:
            try:
                convert(one, rows)
            except Error as error:
                if len(rows) == 1:
                    cell = columns[one.name][int(rows[0])]
                    yield BadRow(
                        self.rows + int(rows[0]), f"{error.problems[0].cause} (found {str(cell)[:60]!r})", one.name
                    )
                for half in np.array_split(rows, 2) if len(rows) > 1 else ():
                    yield from culprits(one, half)

        try:
            arrays = {one.name: convert(one, good) for one in self.fields}
        except Error:
            bad: dict[int, BadRow] = {}
            for row in (row for one in self.fields for row in culprits(one, good)):
                if bad.setdefault(row.number, row) is row:
                    self.reject(row)
            good = np.setdiff1d(good, [number - self.rows for number in bad])
            arrays = {one.name: convert(one, good) for one in self.fields}
        if len(good):
            yield pa.table({**arrays, NUMBER: self.rows + good})


def _read(
    name: str, fields: Sequence[Field] | None, dialect: Dialect, first: int, bad: list[BadRow]
) -> Iterator[tuple[formats.Columns, str | None]]:
    """Pieces of a file, with its delimiter if they are text."""

    def complain(row: int, cause: str) -> None:
        bad.append(BadRow(first + row, cause))

    with contextlib.ExitStack() as stack:
        path = storage.local_path(name)
        if path is None:
            source = storage.locate(name)
            path = stack.enter_context(storage.scratch(source.parent.url)) / source.name
            storage.download(source, {"": entry} if (entry := source.entry()) else {}, path)
        try:
            kind = formats.KINDS.get(formats.suffix(path.name))
            if kind is None:
                with path.open("rb") as file:
                    kind = "parquet" if file.read(4) == b"PAR1" else "text"
            if kind == "text":
                header = formats.find_header(path, fields, dialect)
                yield from ((columns, header[1]) for columns in formats.read_text(path, fields, header, complain))
            else:
                pieces = (
                    formats.read_json(path, fields, complain) if kind == "json" else formats.read_parquet(path, fields)
                )
                yield from ((columns, None) for columns in pieces)
        except Error as error:
            if bad:  # the likelier cause
                raise Error(bad[0].cause, "Write one object on each line.", where=name) from error
            raise Error.of(replace(one, where=name) for one in error.problems) from error
        except UnicodeDecodeError as error:
            raise Error("this is not UTF-8 text", "Save it as UTF-8.", where=name) from error
        except (OSError, EOFError, pa.ArrowException) as error:
            raise Error(
                f"cannot read it: {error}", "Check that it is whole, and that text is UTF-8.", where=name
            ) from error


def peek(location: str) -> pa.Table:
    """The first rows, in whatever types the file has."""
    for columns, _ in _read(location, None, Dialect(), 0, []):
        with contextlib.suppress(pa.ArrowException):
            return pa.table({name: cells[:1000] for name, cells in columns.items()})
        return pa.table({name: pa.nulls(0) for name in columns})
    raise Error("it has no rows", where=location)


def read_all(source: Source, most: int | None = None) -> pa.Table:
    tables = []
    for table in source:
        tables.append(table.drop_columns(NUMBER))
        if most is not None and source.rows + len(table) >= most:
            break
    return pa.concat_tables(tables).slice(0, most) if tables else conform([], source.fields)
