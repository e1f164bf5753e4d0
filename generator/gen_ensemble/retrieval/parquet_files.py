"""Vectors in Parquet: the item column, and either one list column or only numeric columns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gen_ensemble.columns import Array
from gen_ensemble.errors import Error, listing, suggest

# What pandas and Dask call a row number that was saved as a column.
_ROW_NUMBER = re.compile(r"__index_level_\d+__|__null_dask_index__|index|level_0|Unnamed: 0")
_LAYOUT = "Keep the item column, and either one list of numbers or one numeric column for each coordinate."
_BATCH = 4096


def read_parts(paths: Mapping[str, Path], item: str, needs_ids: bool) -> tuple[pa.Array | None, Array]:
    """Ids, unless there are none, and vectors. `paths` has each file under the name that the user knows."""
    sizes = {}
    for name, path in paths.items():
        with _opened(name, path) as file:
            sizes[name] = file.metadata.num_rows
    ids, values, filled = [], np.zeros((sum(sizes.values()), 0), np.float32), 0
    columns: list[str] = []
    for name in filter(sizes.get, paths):  # an empty part often has other types
        with _opened(name, paths[name]) as file:
            if needs_ids or item in file.schema_arrow.names or _range_named(file, item) is not None:
                ids.append(pa.table({item: _ids(file, item)}))
            own = _coordinates(file.schema_arrow, item)
            columns = columns or own
            if own != columns:
                raise Error(f"it has the columns {listing(own)}, but earlier parts have {listing(columns)}", _LAYOUT)
            first = filled
            for batch in file.iter_batches(_BATCH, columns=columns, use_threads=False):
                block = _block([_plain(batch[one]) for one in columns], values.shape[1], filled - first)
                if block.shape[1] > values.shape[1]:  # any rows so far were null
                    values = np.full((len(values), block.shape[1]), np.nan, np.float32)
                with np.errstate(over="ignore"):
                    values[filled : filled + len(block)] = block
                filled += len(block)
    if not ids:
        return None, values
    try:
        return pa.concat_tables(ids, promote_options="permissive")[item].combine_chunks(), values
    except pa.ArrowException as error:
        types = listing(dict.fromkeys(one[item].type for one in ids))
        raise Error(f"the parts hold {item} as {types}", "Give it one type.", where=name) from error


@contextmanager
def _opened(name: str, path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            yield file
    except Error as error:
        raise Error(error.problems[0].cause, error.problems[0].remedy, where=name) from error
    except (OSError, pa.ArrowException) as error:
        remedy = "Check that the file is whole."
        if "LogicalType" in str(error):
            remedy = f"PyArrow {pa.__version__} lacks one of its types, such as float16. Upgrade it, or save float32."
        raise Error(f"cannot read it: {error}", remedy, where=name) from error


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind)


def _plain(cells: pa.Array) -> pa.Array:
    cells = cells.storage if isinstance(cells, pa.ExtensionArray) else cells
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def _pandas_index(schema: pa.Schema) -> list[str | dict[str, Any]]:
    """Each level is a column's name, or a range that no column holds."""
    return (schema.pandas_metadata or {}).get("index_columns", [])


def _range_named(file: pq.ParquetFile, item: str) -> Array | None:
    """The ids, where they are a pandas RangeIndex, which no column holds."""
    for level in _pandas_index(file.schema_arrow):
        if isinstance(level, dict) and level["name"] == item:
            ids = np.arange(*(level[key] for key in ("start", "stop", "step")))
            if len(ids) == file.metadata.num_rows:
                return ids
    return None


def _ids(file: pq.ParquetFile, item: str) -> pa.Array:
    schema = file.schema_arrow
    if len(set(schema.names)) < len(schema.names):
        raise Error("two of its columns have the same name", _LAYOUT)
    if item not in schema.names:
        if (ids := _range_named(file, item)) is not None:
            return pa.array(ids)
        advice = (
            f"If the ids are a pandas index, save it with rename_axis({item!r}).reset_index(). "
            "If it has no ids, and its vectors follow the catalogue's rows, set `ids: rows`."
        )
        raise Error(f"it has no column {item}", f"{suggest(item, schema.names)}\n{advice}")
    cells = _plain(file.read([item], use_threads=False)[item].combine_chunks())
    if _is_list(cells.type):
        if pc.any(pc.not_equal(pc.list_value_length(cells), 1)).as_py():
            raise Error(f"{item} holds lists that are not of one id", "Give each vector a row, with one id.")
        cells = _plain(cells.flatten()).take(_places(cells))
    if pa.types.is_nested(cells.type):
        raise Error(f"{item} holds {cells.type}", "Give each vector one id, a number or a text.")
    return cells


def _places(lists: pa.Array) -> pa.Array:
    """Each list's number among those that are not null."""
    valid = lists.is_valid().to_numpy(zero_copy_only=False)
    return pa.array(valid.cumsum() - 1, mask=~valid)


def _coordinates(schema: pa.Schema, item: str) -> list[str]:
    others = (item, *_pandas_index(schema))
    types = {
        field.name: getattr(field.type, "storage_type", field.type)
        for field in schema
        if field.name not in others and not _ROW_NUMBER.fullmatch(field.name)
    }
    if not types:
        raise Error(f"it has no vectors beside {item}", _LAYOUT)
    lists = [name for name, kind in types.items() if _is_list(kind)]
    if lists and len(types) > 1:
        raise Error(f"beside the list {lists[0]} it has {listing(one for one in types if one != lists[0])}", _LAYOUT)
    for name, kind in types.items():
        if not _is_number(kind.value_type if lists else kind):
            raise Error(f"the column {name} holds {kind}, which is not a vector or a coordinate", _LAYOUT)
    # A pivot or a sort by name puts v10 before v2, and the names still tell the coordinates.
    numbered = [found for name in types if (found := re.fullmatch(r"(.*?)([0-9]+)", name))]
    if len(numbered) == len(types) and len({found[1] for found in numbered}) == 1:
        return [found[0] for found in sorted(numbered, key=lambda found: int(found[2]))]
    return list(types)


def _block(columns: list[pa.Array], width: int, first: int) -> Array:
    """`width` is that of earlier rows, or 0. `first` is the number of rows before these in the file."""
    cells = columns[0]
    if not _is_list(cells.type):
        return np.array([one.to_numpy(zero_copy_only=False) for one in columns]).T
    rows = np.flatnonzero(cells.is_valid().to_numpy(zero_copy_only=False))
    lengths = pc.list_value_length(cells).drop_null().to_numpy()
    width = width or int(lengths[:1].sum())
    for odd in np.flatnonzero((lengths != width) | (lengths == 0))[:1]:
        others = f", but earlier ones have {width}" if width else ""
        raise Error(
            f"the vector in row {first + rows[odd] + 1} has {lengths[odd]} numbers{others}",
            "Give every vector the same width.",
        )
    numbers = cells.flatten().to_numpy(zero_copy_only=False).reshape(len(rows), width)
    if not cells.null_count:
        return numbers
    block = np.full((len(cells), width), np.nan)
    block[rows] = numbers
    return block
