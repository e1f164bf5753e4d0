"""The input of a job: files of any format, as conformed tables whose rows remember where they came from."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from gen_ensemble.data import formats
from gen_ensemble.data.cells import IN_SPEC, Dialect, parse_cells, parse_times
from gen_ensemble.data.columns import Array, Field, default_marker
from gen_ensemble.data.conventions import Ambiguous, Conventions, texts
from gen_ensemble.data.files import find_files, partitions
from gen_ensemble.data.pieces import DataFile
from gen_ensemble.data.rows import conform, contiguous
from gen_ensemble.errors import Crashed, Error

# Each row's number in the whole input, from 0.
NUMBER = "__gen_ensemble_row__"


@dataclass(frozen=True)
class BadRow:
    number: int
    cause: str
    column: str | None = None
    # The row passed validation, and the model failed on it.
    crashed: bool = False

    @classmethod
    def of(cls, number: int, error: Error) -> BadRow:
        text = ". ".join(part for one in error.problems for part in (one.cause, one.remedy) if part)
        return cls(number, " ".join(text.split()), crashed=isinstance(error, Crashed))


@dataclass
class Source:
    location: str
    fields: Sequence[Field]
    dialect: Dialect = field(default_factory=Dialect)
    # Where bad rows go. Without it, the first one stops the run.
    rejects: list[BadRow] | None = None

    def __post_init__(self) -> None:
        self.files = find_files(self.location)
        if not self.files:
            raise Error("there is no such file, or it matches none", where=self.location)
        self.rows = 0
        # What the user should know about how the files were read.
        self.notes: list[str] = []
        self._starts: list[int] = []

    def place(self, number: int) -> tuple[str, int]:
        """A row's file, and its place there. Rows count from 1, without the header and blank rows."""
        index = bisect.bisect_right(self._starts, number) - 1
        return list(self.files)[index], number - self._starts[index] + 1

    def _where(self, number: int) -> str:
        return "{}, row {}".format(*self.place(number))

    def explain(self, bad: BadRow) -> Error:
        if bad.crashed:
            return Error(
                f"the model {bad.cause}",
                f"It was scoring {self._where(bad.number)}, which had passed validation.\n"
                "Check that the model was trained with this workflow. --rejects FILE sets aside the rows it fails on.",
            )
        remedy = self.dialect.advice("Mend it, or set such rows aside with --rejects FILE.", "Mend it.")
        return Error(bad.cause, remedy, where=self._where(bad.number))

    def reject(self, bad: BadRow) -> None:
        if self.rejects is None:
            raise self.explain(bad)
        self.rejects.append(bad)

    def __iter__(self) -> Iterator[pa.Table]:
        # One thread for all files, since Arrow's allocator keeps freed memory for the thread that used it.
        with ThreadPoolExecutor(1) as decoder:
            for name in self.files:
                yield from self._file(name, decoder)

    def _file(self, name: str, decoder: Executor) -> Iterator[pa.Table]:
        self._starts.append(self.rows)
        found: list[BadRow] = []
        first = self.rows
        pieces = DataFile(name, self.dialect, decoder, partitions(self.location, name)).pieces(
            self.fields,
            lambda row, cause: found.append(BadRow(first + row, cause)),
            lambda text: self.notes.append(f"{name}: {text}"),
        )
        for piece in pieces:
            columns = piece.columns
            count = len(next(iter(columns.values())))
            good = np.setdiff1d(np.arange(count), [one.number - self.rows for one in found], assume_unique=True)
            self._drain(found)
            yield from self._conformed(columns, good, count, piece.conventions)
            self.rows += count
        self._drain(found)

    def _drain(self, found: list[BadRow]) -> None:
        while found:
            self.reject(found.pop(0))

    def _conformed(
        self, columns: formats.Columns, good: Array, count: int, conventions: Conventions
    ) -> Iterator[pa.Table]:
        try:
            dialects = {one.name: conventions.dialect(one.name, columns) for one in self.fields}
        except Ambiguous as error:  # the file's fault rather than a row's, so it is never set aside
            raise Error.of([replace(error.problems[0], where=self._where(self.rows + error.row))]) from error

        def convert(one: Field, rows: Array) -> pa.ChunkedArray:
            cells = columns[one.name]
            if len(rows) < count:
                cells = [cells[row] for row in rows] if isinstance(cells, list) else cells.take(rows)
            return _convert(cells, one, dialects[one.name], conventions.is_text(one.name))

        bad: set[int] = set()

        def sift(one: Field) -> tuple[list[Array], pa.ChunkedArray]:
            """The rows that convert, and their values. JSON's 1 and "2" do so only apart."""
            # Not by recursion: a closure that names itself keeps the piece in memory until a collection.
            suspects, kept, chunks, refusal = [good], [good[:0]], [], ""
            while suspects:
                rows = suspects.pop()
                try:
                    chunks += convert(one, rows).chunks
                    kept.append(rows)
                except Error as error:
                    refusal = refusal or error.problems[0].cause
                    if len(rows) > 1:
                        suspects += np.array_split(rows, 2)[::-1]
                    elif len(rows) and (row := int(rows[0])) not in bad:
                        bad.add(row)
                        cause = f"{error.problems[0].cause} (found {str(columns[one.name][row])[:60]!r})"
                        self.reject(BadRow(self.rows + row, cause, one.name))
            if len({chunk.type for chunk in chunks}) > 1:  # tensors of several shapes
                raise Error(refusal, where=self.place(self.rows)[0])
            return kept, pa.chunked_array(chunks or [pa.nulls(0)])

        sifted = {one.name: sift(one) for one in self.fields}
        if len(good) > len(bad):
            left = np.setdiff1d(good, list(bad)) if bad else good
            arrays = {
                name: cells.filter(np.isin(np.concatenate(kept), left)) if bad else cells
                for name, (kept, cells) in sifted.items()
            }
            yield pa.table({**arrays, NUMBER: self.rows + left})


def _convert(cells: Any, one: Field, dialect: Dialect, as_text: bool) -> pa.ChunkedArray:
    try:
        if as_text:
            cells = parse_cells(cells, one, dialect)
        elif one.type == "timestamp" and not one.is_list and (written := texts(cells)) is not None:
            nulls = cells.count(None) if isinstance(cells, list) else cells.null_count
            cells = parse_times(written, dialect) if written.null_count == nulls else cells
    except (ValueError, pa.ArrowException) as error:
        raise Error(f"the column {one.name} must hold {one.type}: {error}") from error
    return conform({one.name: cells}, [one])[0]


def json_reader(fields: Sequence[Field], dialect: Dialect) -> Callable[[Any], pa.Table]:
    """For objects that arrive a few at a time. Each call reads them as a file of their own."""

    def read(records: Any) -> pa.Table:
        if not isinstance(records, list) or not all(isinstance(one, dict) for one in records):
            raise Error("this is neither a JSON object nor a list of them")
        if not records:
            return conform([], fields)
        columns = formats.Records(fields).columns(records)
        conventions = Conventions(dialect, fields, None, lambda: iter([columns]))
        return pa.table(
            {
                one.name: _convert(columns[one.name], one, conventions.dialect(one.name, columns), False)
                for one in fields
            }
        )

    return read


def stored_chunks(location: str, fields: Sequence[Field]) -> Iterator[dict[str, pa.Array]]:
    """Reads a table that a spec names. Unlike a request, it may hold nulls in any type."""
    for table in Source(location, list(map(_nullable, fields)), IN_SPEC):
        yield {one.name: contiguous(table[one.name]) for one in fields}


def _nullable(column: Field) -> Field:
    """Where the type has no marker for nulls, NaN takes no value's place."""
    marker = next(one for one in (column.null, default_marker(column.dtype), math.nan) if one is not None)
    return replace(column, null=marker)


def read_all(source: Source, most: int | None = None) -> pa.Table:
    tables = []
    for table in source:
        tables.append(table.drop_columns(NUMBER))
        if most is not None and source.rows + len(table) >= most:
            break
    return pa.concat_tables(tables).slice(0, most) if tables else conform([], source.fields)
