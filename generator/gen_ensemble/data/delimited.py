"""Reads CSV and TSV in pieces. Every cell stays text, so that 007 and long ids survive."""

from __future__ import annotations

import collections
import csv
import functools
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gen_ensemble.data import totals
from gen_ensemble.data.cells import Dialect
from gen_ensemble.data.columns import Field
from gen_ensemble.data.formats import Columns, Complain, fold, match_names, open_bytes
from gen_ensemble.errors import Error, listing

_MOST_TITLE_LINES = 50
_BLOCK = 4 << 20
_MOST_NAMED_LINES = 10


@dataclass(frozen=True)
class Layout:
    # The lines before the first row.
    skip: int
    delimiter: str
    names: list[str]
    has_rows: bool
    dialect: Dialect


@dataclass(frozen=True)
class _Line:
    """One of the first lines, as some delimiter would split it."""

    number: int
    delimiter: str
    cells: list[str]


def find_layout(path: Path, needed: Collection[str], dialect: Dialect, hints: Collection[str] = ()) -> Layout:
    """The header is the first line with the most names among `needed` and `hints`, or else the one atop a table."""
    with io.TextIOWrapper(open_bytes(path), "utf-8-sig") as file:
        texts = [file.readline(1 << 20) for _ in range(_MOST_TITLE_LINES + 1)]
    if not any(map(str.strip, texts)) and not dialect.names:
        raise Error("the file is empty", "Check that this is the right file.")
    csv.field_size_limit(max(csv.field_size_limit(), _BLOCK))
    lines = [
        _Line(number, delimiter, next(csv.reader([text.replace("\0", "")], delimiter=delimiter), []))
        for number, text in enumerate(texts[:1] if dialect.names else texts[:-1], 1)
        for delimiter in dialect.delimiter or ",;\t|"
    ]
    if dialect.names:
        delimiter = max(lines, key=lambda line: len(line.cells)).delimiter
        return Layout(0, delimiter, list(dialect.names), any(texts), dialect)
    wanted = {fold(name) for name in (*needed, *hints)}
    scores = [len(wanted.intersection(map(fold, line.cells))) for line in lines]
    if needed and not max(scores):
        remedy = dialect.advice("If the file has no header, give --names.", "Give the file a header.")
        raise Error(f"no line near the top names the columns that are needed: {listing(needed)}", remedy)
    named = [line for line, score in zip(lines, scores, strict=True) if score == max(scores) > 0]
    header = max(named, key=lambda line: (-line.number, len(line.cells))) if named else _top_of_table(lines)
    return Layout(header.number, header.delimiter, header.cells, any(texts[header.number :]), dialect)


def _top_of_table(lines: list[_Line]) -> _Line:
    """A table is a header of distinct names, and below it lines of as many cells."""
    lines = [line for line in lines if any(map(str.strip, line.cells))] or lines

    def rows_under(header: _Line) -> float:
        names = [cell.strip() for cell in header.cells]
        # A title is padded with empty cells, while pandas leaves only the first name empty.
        named = [name for name in names[1:] if name]
        if not named or 2 * len(named) < len(names) - 1 or any(re.fullmatch(r"-?\d*\.\d+", name) for name in names):
            return 0
        below = [line for line in lines if line.delimiter == header.delimiter and line.number >= header.number]
        alike = sum(len(line.cells) == len(names) for line in below)
        # Under a lone name, `A|B` and `0,5` are more likely cells than a header.
        if header.number > lines[0].number and (header.delimiter == "|" or all(map(str.isdigit, names))):
            return 0
        return alike if 2 * alike > len(below) else 0

    header = max(lines, key=lambda line: (rows_under(line), -line.number, len(line.cells)))
    if rows_under(header):
        return header
    # The first line is the header, and no delimiter should split its rows more than it does.
    first = [line for line in lines if line.number == lines[0].number]
    return max(first, key=lambda line: len(line.cells))


def read_text(
    path: Path, fields: Sequence[Field] | None, layout: Layout, complain: Complain, note: Callable[[str], None] | None
) -> Iterator[Columns]:
    """An empty cell is null, unless it is quoted. `note` is told of the rows that were skipped as empty."""
    names = match_names(layout.names, fields)
    empty = 0
    if not layout.has_rows:
        return
    skipped: collections.deque[tuple[int, str]] = collections.deque()
    find_totals = functools.cache(functools.partial(_find_totals, path, layout))
    rows = 0
    for batch, gaps in _numbered(_batches(path, layout, skipped), skipped, complain, layout.dialect.keep_empty_rows):
        empty += gaps
        for edge in {0, len(batch) - 1} if len(batch) else ():
            cells = [column[edge].as_py() or "" for column in batch.columns]
            if totals.has_label(cells) and (line := find_totals().get(tuple(cells))):
                complain(rows + edge, f"line {line} holds a spreadsheet's totals rather than data: {listing(cells, 4)}")
        rows += len(batch)
        yield {
            ours: _unspaced(batch[layout.names.index(theirs)], theirs, layout.delimiter)
            for ours, theirs in names.items()
        }
    if empty and note:
        note(_describe_empty(path, layout, empty))


def _find_totals(path: Path, layout: Layout) -> dict[tuple[str, ...], int]:
    """Returns the line of the first or the last row, by its cells, if it sums up the others."""

    def rows() -> Iterator[tuple[int, list[str]]]:
        return ((line, cells) for line, _, cells in _records(path, layout) if any(cells))

    decimal = layout.dialect.decimal or ("," if layout.delimiter == ";" else ".")
    edges = [*itertools.islice(rows(), 1), *collections.deque(rows(), 1)]
    return {
        tuple(cells): line
        for line, cells in edges
        if totals.is_total(cells, (other for number, other in rows() if number != line), decimal)
    }


def _describe_empty(path: Path, layout: Layout, count: int) -> str:
    """Arrow does not count lines, so they are looked for again."""
    bare = layout.delimiter * (len(layout.names) - 1)
    found = (line for line, texts, _ in _records(path, layout) if texts[0].rstrip("\r\n") == bare)
    lines = listing(itertools.islice(found, min(count, _MOST_NAMED_LINES)))
    if count == 1:
        return f"line {lines} has only empty cells, and was skipped. --keep-empty-rows scores it as a row of nulls."
    if count > _MOST_NAMED_LINES:
        lines += f" and {count - _MOST_NAMED_LINES:,} more"
    return f"lines {lines} have only empty cells, and were skipped. --keep-empty-rows scores them as rows of nulls."


def _batches(path: Path, layout: Layout, skipped: collections.deque[tuple[int, str]]) -> Iterator[pa.RecordBatch]:
    """The last batch is empty. Ragged rows go to `skipped`, each with its number and a cause unless it is blank."""
    positional_names = [str(index) for index in range(len(layout.names))]
    check_quotes = functools.cache(functools.partial(_check_quotes, path, layout))

    def ragged(row: Any) -> str:
        cause = f"a row has {row.actual_columns} cells rather than {row.expected_columns}: {row.text[:80]!r}"
        skipped.append((row.number - layout.skip - 1, cause if row.text.strip(f"{layout.delimiter} \t") else ""))
        return "skip"

    try:
        with open_bytes(path) as file:
            reader = pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(
                    column_names=positional_names, skip_rows=layout.skip, block_size=_BLOCK, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.delimiter,
                    quote_char=layout.dialect.quoted and '"',
                    newlines_in_values=layout.dialect.quoted,
                    # With one column, an empty line is a row whose cell is empty.
                    ignore_empty_lines=len(positional_names) > 1,
                    invalid_row_handler=ragged,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(positional_names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            )
            for batch in itertools.chain(reader, [pa.RecordBatch.from_pylist([], reader.schema)]):
                if skipped or any(map(_has_line_break, batch.columns)):
                    check_quotes()
                yield batch
    except pa.ArrowInvalid:
        check_quotes()
        raise


def _has_line_break(cells: pa.Array) -> bool:
    text = bytes(cells.buffers()[2] or b"")
    return b"\n" in text or b"\r" in text


def _records(path: Path, layout: Layout) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yields each row's first line number, its lines and its cells."""
    held: list[str] = []
    line = layout.skip + 1

    def lines(file: Iterator[str]) -> Iterator[str]:
        for text in itertools.islice(file, layout.skip, None):
            held.append(text)
            yield text

    with io.TextIOWrapper(open_bytes(path), "utf-8-sig", newline="") as file:
        try:
            for cells in csv.reader(
                lines(file), delimiter=layout.delimiter, quotechar='"' if layout.dialect.quoted else None
            ):
                yield line, held, cells
                line += len(held)
                held.clear()
        except csv.Error as error:
            raise _stray_quote(line, layout) from error


def _stray_quote(line: int, layout: Layout) -> Error:
    remedy = layout.dialect.advice("Close it. If quotes are plain text in this file, give --unquoted.", "Close it.")
    return Error(f"a quote opens on line {line} and takes in the rows after it", remedy)


def _check_quotes(path: Path, layout: Layout) -> None:
    """Arrow lets a stray quote swallow the rows up to the next one, so a row of several lines must be well formed."""
    if not layout.dialect.quoted:
        return
    for line, texts, cells in _records(path, layout):
        if len(texts) == 1:
            continue
        try:
            next(csv.reader(texts, delimiter=layout.delimiter, strict=True))
        except csv.Error as error:
            raise _stray_quote(line, layout) from error
        # Two stray quotes can pair up. Unlike commas, tabs in the right number are no accident.
        if len(cells) > 1 and all(text.count("\t") == len(layout.names) - 1 for text in texts):
            raise _stray_quote(line, layout)


def _numbered(
    batches: Iterator[pa.RecordBatch], skipped: collections.deque[tuple[int, str]], complain: Complain, keep_empty: bool
) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Each batch comes with the number of empty rows that it lost.

    A ragged row keeps its place, as nulls, so later rows keep their numbers.
    """
    parsed = given = 0
    for batch in batches:
        causes: dict[int, str] = {}
        while skipped and (position := skipped[0][0] - parsed) <= len(batch) + len(causes):
            causes[position] = skipped.popleft()[1]
        if causes:
            holes = np.isin(np.arange(len(batch) + len(causes)), list(causes))
            batch = batch.take(pa.array(np.cumsum(~holes) - 1, mask=holes))
        kept = np.array(functools.reduce(pc.or_, (column.is_valid() for column in batch.columns)), bool) | keep_empty
        empty = int(np.delete(~kept, list(causes)).sum())
        kept[list(causes)] = list(map(bool, causes.values()))
        numbers = given + np.cumsum(kept) - 1
        for position in filter(causes.get, causes):
            complain(int(numbers[position]), causes[position])
        parsed = parsed + len(batch)
        given = given + int(kept.sum())
        if len(batch):
            yield batch.filter(kept), empty


def _unspaced(cells: pa.Array, name: str, delimiter: str) -> pa.Array:
    """A space before the name and before every cell that needs no quotes belongs to the delimiter."""
    if not name.startswith(" "):
        return cells
    spaced = pc.starts_with(cells, " ")
    quoted = pc.match_substring_regex(cells, f'["\n{re.escape(delimiter)}]')
    if not pc.all(pc.or_(spaced, quoted)).as_py():
        return cells
    return pc.if_else(pc.equal(cells, " "), None, pc.if_else(spaced, pc.utf8_slice_codeunits(cells, 1), cells))
