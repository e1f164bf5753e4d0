"""Reads the Parquet files of a saved workflow, which hold its vocabularies and group statistics."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gen_ensemble.data.files import find_files
from gen_ensemble.errors import Error

COPY_AGAIN = "Copy the whole folder again, or save the fitted workflow again with `Workflow.save`."


@dataclass(frozen=True)
class FittedTable:
    """A vocabulary or a table of statistics that fitting wrote."""

    path: Path
    table: pa.Table
    # This is the first value of the pandas index. NVTabular uses the index, not the row number, as the id.
    start: int

    def column(self, name: str) -> pa.ChunkedArray:
        if name not in self.table.column_names:
            raise Error(
                f"the column {name} is missing; two operators on the same column save over each other's file",
                "Rename the column in one of the branches, then fit and save again.",
                where=self.path,
            )
        column = self.table[name]
        return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def read_stored(folder: Path, relative: str, hint: str = "") -> FittedTable:
    with _open_parts(folder, relative, hint) as parts:
        tables = [part.read() for part in parts]
        return FittedTable(
            folder / relative, pa.concat_tables(tables, promote_options="permissive"), _index_start(tables[0])
        )


def stored_schema(folder: Path, relative: str) -> pa.Schema:
    with _open_parts(folder, relative, "") as parts:
        return parts[0].schema_arrow


@contextlib.contextmanager
def _open_parts(folder: Path, relative: str, hint: str) -> Iterator[list[pq.ParquetFile]]:
    """Open the parts of a Parquet file or folder that have rows, or the first part if none has any."""
    path = _require_inside(folder, folder / relative)
    if not path.exists():
        raise Error("the workflow needs this file, but it is missing", hint or COPY_AGAIN, where=path)
    paths = [Path(name) for name in find_files(str(path)) if name.endswith(".parquet")] if path.is_dir() else [path]
    try:
        parts = [pq.ParquetFile(_require_inside(folder, part)) for part in paths]
        yield [part for part in parts if part.metadata.num_rows] or parts[:1]
    except (OSError, pa.ArrowException, IndexError) as error:
        raise Error("this Parquet file is truncated or damaged", COPY_AGAIN, where=path) from error


def _require_inside(folder: Path, path: Path) -> Path:
    if not path.resolve().is_relative_to(folder.resolve()):
        raise Error(
            f"the workflow refers to {path}, which is outside its folder and was not opened",
            "Save it again with `Workflow.save`, and copy files into the folder rather than linking them.",
            where=folder,
        )
    return path


def _index_start(table: pa.Table) -> int:
    index = (table.schema.pandas_metadata or {}).get("index_columns") or [{"start": 0}]
    if isinstance(index[0], dict):
        return int(index[0]["start"])
    labels = table[index[0]]
    return int(np.min(labels)) if len(labels) and pa.types.is_integer(labels.type) else 0
