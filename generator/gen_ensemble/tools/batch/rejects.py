"""Lists the rows that a job set aside."""

from __future__ import annotations

from pathlib import Path

import pyarrow as pa

from gen_ensemble.data.source import Source
from gen_ensemble.data.spreadsheet import DELIMITERS, write_delimited
from gen_ensemble.data.writers import json_text, writing

_SCHEMA = pa.schema({"file": pa.string(), "row": pa.int64(), "column": pa.string(), "error": pa.string()})


def write_rejects(source: Source, path: Path, raw_text: bool) -> None:
    """Writes CSV or TSV if the name says so, since a spreadsheet will then open it. Otherwise as JSON Lines."""
    records = []
    for bad in sorted(source.rejects or (), key=lambda bad: bad.number):
        name, row = source.locate(bad.number)
        records.append({"file": name, "row": row, "column": bad.column, "error": bad.cause})
    suffix = path.suffix.lower()
    with writing(path), path.open("wb") as file:
        if suffix in DELIMITERS:
            write_delimited([pa.Table.from_pylist(records, _SCHEMA)], file, suffix, raw_text)
        else:
            file.writelines(f"{json_text(record)}\n".encode() for record in records)
