"""Reading and writing files of rows."""

from __future__ import annotations

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gen_ensemble.errors import Error


def read_rows(path: Path | str, fields: object = ()) -> pa.Table:
    try:
        return pq.ParquetFile(path).read()
    except FileNotFoundError as error:
        raise Error("there is no such file", where=path) from error
    except (OSError, pa.ArrowException) as error:
        raise Error("this is not a whole Parquet file", "Check that it was written to the end.", where=path) from error


def write_rows(table: pa.Table, path: Path) -> None:
    partial = path.with_name(f".{path.name}.partial")
    pq.write_table(table, partial)
    os.replace(partial, path)
