"""Writes results in the format that a file's name asks for."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gen_ensemble.data.columns import blank, default_marker, is_nan
from gen_ensemble.data.contract import ITEM_IDS, ROW_INDEX, Contract
from gen_ensemble.data.formats import COMPRESSED, KINDS, suffix
from gen_ensemble.data.rows import is_list
from gen_ensemble.data.spreadsheet import write_delimited
from gen_ensemble.errors import Error, SpecError

Writer = Callable[[Iterable[pa.Table], Path], None]
_NPY_HEADER = 256


@contextlib.contextmanager
def writing(where: object, remedy: str = "Check that there is room, and that you may write there.") -> Iterator[None]:
    """The system's own error names no file once that is open."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise Error(f"cannot write it: {cause}", remedy, where=where) from error


def _standard(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_standard, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_text(value: Any) -> str:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        value = {name: _standard(item) for name, item in value.items()}
    return json.dumps(_standard(value), ensure_ascii=False, default=str)


def records(table: pa.Table) -> list[dict[str, Any]]:
    """Times become text first, since Python's own hold no nanoseconds."""
    columns = (column.cast(pa.string()) if pa.types.is_timestamp(column.type) else column for column in table.columns)
    return pa.table(list(columns), table.column_names).to_pylist()


def choose_writer(name: str, contract: Contract, raw_text: bool = False) -> Writer:
    kind = suffix(name)
    compression = Path(name).suffix.lower()
    compression = compression if compression in COMPRESSED else ""
    codecs = COMPRESSED[:4] if KINDS.get(kind) in ("text", "json") else ()
    if kind not in (*KINDS, ".npy") or compression not in ("", *codecs):
        raise SpecError(
            "this name tells no format", "End it in .parquet, .csv, .tsv, .jsonl or .npy; text may add .gz.", where=name
        )
    if kind == ".npy":
        return lambda tables, path: _write_npy(tables, path, contract)
    if KINDS[kind] == "parquet":
        return lambda tables, path: _write_parquet(tables, path, contract)
    codec = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}.get(compression)

    def write(tables: Iterable[pa.Table], path: Path) -> None:
        with pa.output_stream(str(path), codec) as file:
            if KINDS[kind] == "json":
                for table in tables:
                    file.write("".join(json_text(record) + "\n" for record in records(table)).encode())
            else:
                write_delimited(map(_with_lists_as_json, tables), file, kind, raw_text)

    return write


def _with_lists_as_json(table: pa.Table) -> pa.Table:
    columns = [
        pa.array(map(json_text, column.to_pylist()), pa.string()) if is_list(column.type) else column
        for column in table.columns
    ]
    return pa.table(columns, table.column_names)


def _write_parquet(tables: Iterable[pa.Table], path: Path, contract: Contract) -> None:
    tables = iter(tables)
    first = next(tables, None)
    if first is None:
        return
    # Marking each value as present would take nearly half the time.
    certain = {output.name for output in contract.outputs if output.null is None or is_nan(output.null)}
    schema = pa.schema(field.with_nullable(field.name not in certain) for field in first.schema)
    leaves = dict(map(_leaf, first.column_names, first.columns))
    # Statistics take longer than computing the values. Delta encoding would be quick, but the cuDF of the Merlin
    # images cannot read it.
    with pq.ParquetWriter(
        path,
        schema,
        use_dictionary=[name for name, values in leaves.items() if _suits_dictionary(values)],
        compression="zstd",
        compression_level=1,
        write_statistics=False,
    ) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(pa.Table.from_arrays(table.columns, schema=schema))


def _leaf(name: str, column: pa.ChunkedArray) -> tuple[str, pa.ChunkedArray]:
    """Returns Parquet's name for a column's values, and those values."""
    return _leaf(f"{name}.list.element", pc.list_flatten(column)) if is_list(column.type) else (name, column)


def _suits_dictionary(values: pa.ChunkedArray) -> bool:
    """Each row group repeats the dictionary, so among numbers it pays only where few are distinct."""
    if pa.types.is_integer(values.type) or values.type in (pa.float32(), pa.float64()):
        return len(values.unique()) * 8 <= len(values)
    return bool(values.type == pa.string())


def _dense(column: pa.ChunkedArray, width: int | None) -> Any:
    """Lists become an axis. A ranking is filled up to `width`."""
    array = column.combine_chunks()
    if not is_list(array.type):
        values = np.asarray(array.drop_null().to_numpy(zero_copy_only=False))
        if values.dtype == object:
            raise Error("a .npy file cannot hold text", "Write Parquet, CSV or JSON Lines.")
        marker = default_marker(values.dtype)
        return array.fill_null(marker).to_numpy(zero_copy_only=False) if array.null_count else values
    lengths = pc.list_value_length(array).to_numpy()
    values = _dense(pa.chunked_array([array.flatten()]), None)
    if width is None and len(set(lengths)) > 1:
        raise Error("a .npy file cannot hold lists of different lengths", "Write Parquet, CSV or JSON Lines.")
    shape = (len(lengths), width or int(lengths.max(initial=0)), *values.shape[1:])
    dense = np.full(shape, default_marker(values.dtype) or blank(values.dtype), values.dtype)
    dense[np.arange(shape[1]) < lengths[:, None]] = values
    return dense


def _write_npy(tables: Iterable[pa.Table], path: Path, contract: Contract) -> None:
    """Writes a ranking's items, or the only output. The header comes last, once the rows are counted."""
    rows = 0
    shapes = set()
    with path.open("wb") as file:
        file.seek(_NPY_HEADER)
        for table in tables:
            if contract.top_k:
                array = _dense(table[ITEM_IDS if ITEM_IDS in table.column_names else ROW_INDEX], contract.k)
            elif table.num_columns == 1:
                array = _dense(table[0], None)
            elif ROW_INDEX in table.column_names:
                raise Error("a .npy file cannot say which rows are left out", "Write Parquet, CSV or JSON Lines.")
            else:
                raise Error("a .npy file holds one output, and there are several", "Write Parquet, CSV or JSON Lines.")
            rows += len(array)
            shapes |= {array.shape[1:]} if len(array) else set()
            file.write(array.tobytes())
        if len(shapes) > 1:
            raise Error("a .npy file cannot hold lists of different lengths", "Write Parquet, CSV or JSON Lines.")
        header = repr({"descr": array.dtype.str, "fortran_order": False, "shape": (rows, *next(iter(shapes), ()))})
        file.seek(0)
        file.write(
            b"\x93NUMPY\x01\x00"
            + (_NPY_HEADER - 10).to_bytes(2, "little")
            + header.ljust(_NPY_HEADER - 11).encode()
            + b"\n"
        )
