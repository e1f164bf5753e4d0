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
from gen_ensemble.data.rows import conform, contiguous, default_column, one_id_hint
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
        text = ". ".join(part for problem in error.problems for part in (problem.cause, problem.remedy) if part)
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

    def locate(self, number: int) -> tuple[str, int]:
        """Returns a row's file, and its number there. Rows count from 1, without the header and blank rows."""
        index = bisect.bisect_right(self._starts, number) - 1
        return list(self.files)[index], number - self._starts[index] + 1

    def _where(self, number: int) -> str:
        return "{}, row {}".format(*self.locate(number))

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
        first_number = self.rows
        self._starts.append(first_number)
        unparsed: list[BadRow] = []
        pieces = DataFile(name, self.dialect, decoder, partitions(self.location, name)).pieces(
            self.fields,
            lambda row, cause: unparsed.append(BadRow(first_number + row, cause)),
            lambda text: self.notes.append(f"{name}: {text}"),
        )
        for piece in pieces:
            row_count = len(next(iter(piece.columns.values())))
            unparsed_rows = [bad_row.number - self.rows for bad_row in unparsed]
            parsed_rows = np.setdiff1d(np.arange(row_count), unparsed_rows, assume_unique=True)
            self._reject_all(unparsed)
            yield from self._conformed(piece.columns, parsed_rows, row_count, piece.conventions)
            self.rows += row_count
        self._reject_all(unparsed)

    def _reject_all(self, bad_rows: list[BadRow]) -> None:
        """Empties the list."""
        while bad_rows:
            self.reject(bad_rows.pop(0))

    def _conformed(
        self, columns: formats.Columns, parsed_rows: Array, row_count: int, conventions: Conventions
    ) -> Iterator[pa.Table]:
        """Yields a table of the rows whose cells all convert, if there are any, and rejects the other rows."""
        present = [column for column in self.fields if column.name in columns]
        try:
            dialects = {column.name: conventions.dialect(column.name, columns) for column in present}
        except Ambiguous as error:  # This is the file's fault rather than a row's, so it is never set aside.
            raise Error.of([replace(error.problems[0], where=self._where(self.rows + error.row))]) from error

        def convert(column: Field, rows: Array) -> pa.ChunkedArray:
            cells = columns[column.name]
            if len(rows) < row_count:
                cells = [cells[row] for row in rows] if isinstance(cells, list) else cells.take(rows)
            return _convert(cells, column, dialects[column.name], conventions.is_text(column.name))

        rejected_rows: set[int] = set()

        def convert_or_bisect(column: Field) -> tuple[list[Array], pa.ChunkedArray]:
            """Returns the rows that convert, and their values. Some, like JSON's 1 and "2", convert only apart."""
            # This is a loop, because a closure that calls itself keeps the piece in memory until a collection.
            pending = [parsed_rows]
            converted_rows = [parsed_rows[:0]]
            chunks = []
            first_cause = ""
            while pending:
                rows = pending.pop()
                try:
                    chunks += convert(column, rows).chunks
                    converted_rows.append(rows)
                except Error as error:
                    cause = error.problems[0].cause
                    first_cause = first_cause or cause
                    if len(rows) > 1:
                        pending += np.array_split(rows, 2)[::-1]
                    elif len(rows) and (row := int(rows[0])) not in rejected_rows:
                        rejected_rows.add(row)
                        cell = str(columns[column.name][row])[:60]
                        self.reject(BadRow(self.rows + row, f"{cause} (found {cell!r})", column.name))
            if len({chunk.type for chunk in chunks}) > 1:  # The column holds tensors of several shapes.
                raise Error(first_cause, where=self.locate(self.rows)[0])
            return converted_rows, pa.chunked_array(chunks or [pa.nulls(0)])

        converted = {column.name: convert_or_bisect(column) for column in present}
        if len(parsed_rows) > len(rejected_rows):
            good_rows = np.setdiff1d(parsed_rows, list(rejected_rows)) if rejected_rows else parsed_rows
            arrays = {
                name: values.filter(np.isin(np.concatenate(rows), good_rows)) if rejected_rows else values
                for name, (rows, values) in converted.items()
            }
            arrays = {
                column.name: arrays[column.name] if column in present else default_column(column, len(good_rows))
                for column in self.fields
            }
            yield pa.table({**arrays, NUMBER: self.rows + good_rows})


def _convert(cells: Any, column: Field, dialect: Dialect, as_text: bool) -> pa.ChunkedArray:
    try:
        if as_text:
            cells = parse_cells(cells, column, dialect)
        elif column.type == "timestamp" and not column.is_list and (written := texts(cells)) is not None:
            nulls = cells.count(None) if isinstance(cells, list) else cells.null_count
            cells = parse_times(written, dialect) if written.null_count == nulls else cells
    except (ValueError, pa.ArrowException) as error:
        wanted = f"lists of {column.type}" if column.is_list else column.type
        raise Error(f"the column {column.name} must hold {wanted}: {error}{one_id_hint(column)}") from error
    return conform({column.name: cells}, [column])[0]


def json_reader(fields: Sequence[Field], dialect: Dialect) -> Callable[[Any], pa.Table]:
    """Returns a reader for objects that arrive a few at a time. Each call reads them as a file of their own."""

    def read(records: Any) -> pa.Table:
        if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
            raise Error("this is neither a JSON object nor a list of them")
        if not records:
            return conform([], fields)
        columns = formats.Records(fields).columns(records)
        conventions = Conventions(dialect, fields, None, lambda: iter([columns]))
        return pa.table(
            {
                column.name: _convert(columns[column.name], column, conventions.dialect(column.name, columns), False)
                for column in fields
            }
        )

    return read


def stored_chunks(location: str, fields: Sequence[Field]) -> Iterator[dict[str, pa.Array]]:
    """Reads a table that a spec names. Unlike a request, it may hold nulls in any type."""
    for table in Source(location, list(map(_nullable, fields)), IN_SPEC):
        yield {column.name: contiguous(table[column.name]) for column in fields}


def _nullable(column: Field) -> Field:
    """Where the type has no marker for nulls, NaN takes no value's place."""
    marker = next(
        candidate for candidate in (column.null, default_marker(column.dtype), math.nan) if candidate is not None
    )
    return replace(column, null=marker)


def read_all(source: Source, most: int | None = None) -> pa.Table:
    tables = []
    for table in source:
        tables.append(table.drop_columns(NUMBER))
        if most is not None and source.rows + len(table) >= most:
            break
    return pa.concat_tables(tables).slice(0, most) if tables else conform([], source.fields)
