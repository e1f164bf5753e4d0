"""Reads CSV and TSV in pieces. Every cell stays text, so that 007 and long ids survive."""

from __future__ import annotations

import collections
import csv
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gen_ensemble.columns import Field
from gen_ensemble.data.cells import Dialect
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
    quoted: bool
    has_rows: bool
    keep_empty_rows: bool


def find_layout(path: Path, fields: Sequence[Field] | None, dialect: Dialect, hint: str | None = None) -> Layout:
    """The header is the first line with the most wanted columns. `hint` is one that it probably has."""
    with io.TextIOWrapper(open_bytes(path), "utf-8-sig") as file:
        lines = [file.readline(1 << 20) for _ in range(_MOST_TITLE_LINES + 1)]
    if not any(lines) and not dialect.names:
        raise Error("the file is empty")
    wanted = {fold(field.name) for field in fields or ()} | ({fold(hint)} if hint else set())
    found = [
        (number + 1, delimiter, next(csv.reader([line], delimiter=delimiter), []))
        for number, line in enumerate(lines[:1] if dialect.names else lines[:-1])
        for delimiter in dialect.delimiter or ",;\t|"
    ]
    most = max(len(wanted.intersection(map(fold, one[2]))) for one in found)
    found = [one for one in found if len(wanted.intersection(map(fold, one[2]))) == most]
    skip, delimiter, names = max(found, key=lambda one: (-one[0] if most else 0, len(one[2])))
    if fields and not most and not dialect.names:
        raise Error(
            "no line near the top names the columns that are needed", "If the file has no header, give --names."
        )
    skip, names = (0, list(dialect.names)) if dialect.names else (skip, names)
    return Layout(skip, delimiter, names, dialect.quoted, any(lines[skip:]), dialect.keep_empty_rows)


def read_text(
    path: Path, fields: Sequence[Field] | None, layout: Layout, complain: Complain, note: Callable[[str], None] | None
) -> Iterator[Columns]:
    """An empty cell is null, unless it is quoted. `note` is told of the rows that were skipped as empty."""
    names, empty = match_names(layout.names, fields), 0
    if not layout.has_rows:
        return
    skipped: collections.deque[tuple[int, str]] = collections.deque()
    for batch, gaps in _numbered(_batches(path, layout, skipped), skipped, complain, layout.keep_empty_rows):
        empty += gaps
        yield {
            ours: _unspaced(batch[layout.names.index(theirs)], theirs, layout.delimiter)
            for ours, theirs in names.items()
        }
    if empty and note:
        note(_describe_empty(path, layout, empty))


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
    """The last is empty. Ragged rows go to `skipped`, each with its number and a cause unless it is blank."""
    places = [str(place) for place in range(len(layout.names))]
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
                    column_names=places, skip_rows=layout.skip, block_size=_BLOCK, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.delimiter,
                    quote_char=layout.quoted and '"',
                    newlines_in_values=layout.quoted,
                    # With one column, an empty line is a row whose cell is empty.
                    ignore_empty_lines=len(places) > 1,
                    invalid_row_handler=ragged,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(places, pa.string()),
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
    """Each row's first line number, its lines and its cells."""
    csv.field_size_limit(max(csv.field_size_limit(), _BLOCK))
    held: list[str] = []
    line = layout.skip + 1

    def lines(file: Iterator[str]) -> Iterator[str]:
        for text in itertools.islice(file, layout.skip, None):
            held.append(text)
            yield text

    with io.TextIOWrapper(open_bytes(path), "utf-8-sig", newline="") as file:
        try:
            for cells in csv.reader(lines(file), delimiter=layout.delimiter, quotechar='"' if layout.quoted else None):
                yield line, held, cells
                line += len(held)
                held.clear()
        except csv.Error as error:
            raise _stray_quote(line) from error


def _stray_quote(line: int) -> Error:
    remedy = "Close it. If quotes are plain text in this file, give --unquoted."
    return Error(f"a quote opens on line {line} and takes in the rows after it", remedy)


def _check_quotes(path: Path, layout: Layout) -> None:
    """Arrow lets a stray quote swallow the rows up to the next one, so a row of several lines must be well formed."""
    if not layout.quoted:
        return
    for line, texts, cells in _records(path, layout):
        if len(texts) == 1:
            continue
        try:
            next(csv.reader(texts, delimiter=layout.delimiter, strict=True))
        except csv.Error as error:
            raise _stray_quote(line) from error
        # Two stray quotes can pair up. Unlike commas, tabs in the right number are no accident.
        if len(cells) > 1 and all(text.count("\t") == len(layout.names) - 1 for text in texts):
            raise _stray_quote(line)


def _numbered(
    batches: Iterator[pa.RecordBatch], skipped: collections.deque[tuple[int, str]], complain: Complain, keep_empty: bool
) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Also how many empty rows each lost. A ragged row keeps its place, as nulls, so later rows keep their numbers."""
    parsed = given = 0
    for batch in batches:
        causes: dict[int, str] = {}
        while skipped and (place := skipped[0][0] - parsed) <= len(batch) + len(causes):
            causes[place] = skipped.popleft()[1]
        if causes:
            holes = np.isin(np.arange(len(batch) + len(causes)), list(causes))
            batch = batch.take(pa.array(np.cumsum(~holes) - 1, mask=holes))
        kept = np.array(functools.reduce(pc.or_, (column.is_valid() for column in batch.columns)), bool) | keep_empty
        empty = int(np.delete(~kept, list(causes)).sum())
        kept[list(causes)] = list(map(bool, causes.values()))
        numbers = given + np.cumsum(kept) - 1
        for place in filter(causes.get, causes):
            complain(int(numbers[place]), causes[place])
        parsed, given = parsed + len(batch), given + int(kept.sum())
        if len(batch):
            yield batch.filter(kept), empty


def _unspaced(cells: pa.Array, name: str, delimiter: str) -> pa.Array:
    """A space before the name and before every cell that needs no quotes belongs to the delimiter."""
    if not name.startswith(" "):
        return cells
    spaced, quoted = pc.starts_with(cells, " "), pc.match_substring_regex(cells, f'["\n{re.escape(delimiter)}]')
    if not pc.all(pc.or_(spaced, quoted)).as_py():
        return cells
    return pc.if_else(pc.equal(cells, " "), None, pc.if_else(spaced, pc.utf8_slice_codeunits(cells, 1), cells))
