"""The Parquet files of a saved workflow: vocabularies and group statistics."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gen_ensemble.errors import Error
from gen_ensemble.workflow.read import COPY_AGAIN


@dataclass(frozen=True)
class Stored:
    path: Path
    table: pa.Table
    # Where the pandas index starts. NVTabular uses the index, not the row number, as the id.
    start: int

    def column(self, name: str) -> pa.ChunkedArray:
        if name not in self.table.column_names:
            raise Error(
                f"the column {name} is missing; two operators on the same column save over each other's file",
                "Rename the column in one of the branches, then fit and save again.",
                where=self.path,
            )
        return self.table[name]


def read_stored(folder: Path, relative: str, hint: str = "") -> Stored:
    path = _inside(folder, folder / relative)
    if not path.exists():
        raise Error("the workflow needs this file, but it is missing", hint or COPY_AGAIN, where=path)
    parts = sorted(path.glob("*.parquet"), key=_natural) if path.is_dir() else [path]
    try:
        tables = [pq.ParquetFile(_inside(folder, part)).read() for part in parts]
        tables = [table for table in tables if len(table)] or tables[:1]
        return Stored(path, pa.concat_tables(tables, promote_options="permissive"), _start(tables[0]))
    except (OSError, pa.ArrowException, IndexError) as error:
        raise Error("this Parquet file is truncated or damaged", COPY_AGAIN, where=path) from error


def _inside(folder: Path, path: Path) -> Path:
    if not path.resolve().is_relative_to(folder.resolve()):
        raise Error(
            f"the workflow refers to {path}, which is outside its folder and was not opened",
            "Save it again with `Workflow.save`, and copy files into the folder rather than linking them.",
            where=folder,
        )
    return path


def _natural(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", path.name)]


def _start(table: pa.Table) -> int:
    index = (table.schema.pandas_metadata or {}).get("index_columns") or [{"start": 0}]
    if isinstance(index[0], dict):
        return int(index[0]["start"])
    labels = table[index[0]]
    return int(np.min(labels)) if len(labels) and pa.types.is_integer(labels.type) else 0
