"""Reads Parquet and JSON Lines in pieces, with the columns as the file has them."""

from __future__ import annotations

import io
import itertools
import json
import lzma
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, wait
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gen_ensemble.data.columns import Field
from gen_ensemble.data.rows import refuse_misspelt_defaults, refuse_misspelt_keys, require_columns
from gen_ensemble.errors import Error

# A piece ends at whichever comes first.
ROWS = 32_768
BYTES = 16 << 20
COMPRESSED = (".gz", ".bz2", ".zst", ".lz4", ".xz", ".zip")
KINDS = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".parq": "parquet",
    ".csv": "text",
    ".tsv": "text",
    ".txt": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
}

Columns = dict[str, Any]
# Takes a row's number in the file, from 0, and what is wrong with it.
Complain = Callable[[int, str], None]


def suffix(name: str) -> str:
    """Returns the format's suffix, under any compression's."""
    return next((ending for ending in reversed(Path(name.lower()).suffixes) if ending not in COMPRESSED), "")


def kind_of(path: Path) -> str:
    if kind := KINDS.get(suffix(path.name)):
        return kind
    with path.open("rb") as file:
        return "parquet" if file.read(4) == b"PAR1" else "text"


def open_bytes(path: Path) -> Any:
    if path.suffix.lower() == ".xz":
        return lzma.open(path)
    if path.suffix.lower() != ".zip":
        return io.BufferedReader(pa.input_stream(str(path)))
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(members) != 1:
            raise Error(f"this archive holds {len(members)} files rather than one", "Unpack it, and give the folder.")
        return archive.open(members[0])


def fold(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


def match_names(present: Sequence[str], fields: Sequence[Field] | None) -> dict[str, str]:
    """Returns the file's name for each column, but for those that it leaves to their defaults.

    Case, padding and a space for `_` may differ where that is not ambiguous.
    """
    if fields is None:
        return {name: name for name in present}
    exact = {field.name for field in fields}
    wanted = {fold(field.name): field.name for field in fields}
    ours = [
        name if name in exact or wanted.get(fold(name)) in present else wanted.get(fold(name), name) for name in present
    ]
    require_columns(ours, fields)
    refuse_misspelt_defaults(ours, fields)
    return {field.name: present[ours.index(field.name)] for field in fields if field.name in ours}


def read_parquet(path: Path, fields: Sequence[Field] | None, decoder: Executor) -> Iterator[Columns]:
    """Each piece is decoded while the one before it is scored."""
    with pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
        if not file.metadata.num_rows:  # an empty part often lacks columns
            return
        ranges = _range_index(file)
        names = match_names([*file.schema_arrow.names, *ranges], fields)
        # Batches of no column would not tell their rows.
        stored = [name for name in names.values() if name not in ranges] or file.schema_arrow.names[:1]
        batches = file.iter_batches(_piece_rows(file, stored), columns=stored, use_threads=False)
        coming = decoder.submit(next, batches, None)
        start = 0
        try:
            while (batch := coming.result()) is not None:
                coming = decoder.submit(next, batches, None)
                index = {
                    name: pa.array(labels[start : start + len(batch)], pa.int64())
                    for name, labels in ranges.items()
                    if name in names.values()
                }
                yield {
                    ours: index[theirs] if theirs in index else _plain(batch[theirs]) for ours, theirs in names.items()
                }
                start += len(batch)
        finally:
            wait([coming])


def _plain(cells: pa.Array) -> pa.Array:
    """An extension type, such as a tensor, is read as the type that stores it."""
    return cells.storage if isinstance(cells, pa.ExtensionArray) else cells


def index_columns(path: Path) -> list[str]:
    """Returns the columns of a Parquet file that were a pandas index."""
    described = (pq.read_schema(path).pandas_metadata or {}).get("index_columns", ())
    return [str(index.get("name")) if isinstance(index, dict) else index for index in described]


def _range_index(file: pq.ParquetFile) -> dict[str, range]:
    """pandas saves a named index of evenly spaced integers as a description, without a column."""
    described = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
    ranges = {
        index["name"]: range(index["start"], index["stop"], index["step"])
        for index in described
        if isinstance(index, dict) and index.get("kind") == "range" and isinstance(index.get("name"), str)
    }
    # Other tools keep the description when they filter the rows.
    rows = file.metadata.num_rows
    return {
        name: labels for name, labels in ranges.items() if len(labels) == rows and name not in file.schema_arrow.names
    }


def _piece_rows(file: pq.ParquetFile, names: list[str]) -> int:
    """Returns as many rows as fit in BYTES, in the row group where they are widest."""
    prefixes = tuple(f"{name}." for name in names)
    leaves = [leaf for leaf in range(len(file.schema)) if f"{file.schema.column(leaf).path}.".startswith(prefixes)]
    widest = 1
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in map(group.column, leaves))
        # A column's headers would make a few rows seem wide.
        widest = max(widest, size // max(group.num_rows, 16))
    # The file's sizes count a repeated text only once, so the first rows are measured too.
    if any(file.schema.column(leaf).physical_type == "BYTE_ARRAY" for leaf in leaves):
        for batch in itertools.islice(file.iter_batches(256, columns=names, use_threads=False), 1):
            plain = (
                column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
                for column in batch.columns
            )
            widest = max(widest, sum(column.nbytes for column in plain) // max(len(batch), 1))
    return max(1, min(ROWS, BYTES // widest))


class Records:
    """Turns JSON objects into columns. An object may leave a key out, as null, once any has had it."""

    def __init__(self, fields: Sequence[Field] | None) -> None:
        self._fields = fields
        self._met: dict[str, None] = {}
        self._with_defaults = [field for field in fields or () if field.default is not None]

    def meet(self, records: Iterable[dict[str, Any]]) -> None:
        self._met |= {name: None for record in records for name in record}

    def has_keys(self) -> bool:
        return bool(self._met)

    def lacks_keys(self) -> bool:
        required = {fold(field.name) for field in self._fields or () if field.default is None}
        return not required <= set(map(fold, self._met))

    def _filled(self, records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Gives each object the defaults of the columns that it has under no spelling."""
        fields = self._fields or ()
        exact = {field.name for field in fields}
        by_fold = {fold(name): name for name in sorted(exact)}
        defaults = {}
        for keys in {tuple(record) for record in records}:
            ours = [key if key in exact else by_fold.get(fold(key), key) for key in keys]
            refuse_misspelt_defaults(ours, fields)
            defaults[keys] = {field.name: field.default_cell for field in self._with_defaults if field.name not in ours}
        return [record | defaults[tuple(record)] for record in records]

    def columns(self, records: Sequence[dict[str, Any]]) -> Columns:
        records = self._filled(records) if self._with_defaults else records
        self.meet(records)
        names = match_names(list(self._met), self._fields)
        refuse_misspelt_keys(records, names.values())
        columns = {ours: [record.get(theirs) for record in records] for ours, theirs in names.items()}
        taken = {fold(theirs): ours for ours, theirs in names.items()}
        for spelling in sorted(self._met.keys() - names.values()):
            if ours := taken.get(fold(spelling)):
                pairs = zip(records, columns[ours], strict=True)
                columns[ours] = [
                    cell if names[ours] in record else record.get(spelling, cell) for record, cell in pairs
                ]
        return columns


def read_json(path: Path, fields: Sequence[Field] | None, complain: Complain) -> Iterator[Columns]:
    objects = Records(fields)
    for records in _json_pieces(path, complain):
        objects.meet(records)
        if objects.lacks_keys():  # how far a key is looked for must not depend on how wide the rows are
            objects.meet(itertools.islice(itertools.chain.from_iterable(_json_pieces(path, lambda *_: None)), ROWS))
        if not objects.has_keys():  # such as one list of all the rows, or objects that span lines
            raise Error("no line of it is a JSON object with keys", "Write one object on each line.")
        yield objects.columns(records)


def _json_pieces(path: Path, complain: Complain) -> Iterator[list[dict[str, Any]]]:
    records = []
    size = 0
    with io.TextIOWrapper(open_bytes(path), "utf-8-sig") as file:
        for number, line in enumerate(filter(str.strip, file)):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                complain(number, "this line is not one JSON object; write one object on each line")
            records.append(record if isinstance(record, dict) else {})
            size += len(line)
            # Python's objects take several times the room of their text.
            if len(records) == ROWS or size >= BYTES // 4:
                yield records
                records = []
                size = 0
    if records:
        yield records
