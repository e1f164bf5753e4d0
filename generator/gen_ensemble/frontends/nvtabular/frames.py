"""Rebuilds a pickled table as an Arrow table, from the raw buffers in its records and without importing pandas."""

from __future__ import annotations

import contextlib
import datetime
import functools
from typing import Any

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import Array
from gen_ensemble.frontends.nvtabular.inert import Record
from gen_ensemble.frontends.nvtabular.pickled import to_builtin

_UNREADABLE = (LookupError, AttributeError, TypeError, ValueError, pa.ArrowException)


def read_frame(record: Record) -> pa.Table:
    """Read the pandas frame that a CPU fit stores, or the Arrow table that a GPU fit stores.

    Anything else raises ValueError. Columns whose pandas type has no tensor type, such as intervals, are left out,
    because few of them are ever served.
    """
    try:
        table = _read_arrow(record) if record.module.startswith("pyarrow") else _read_pandas_frame(record)
        table.validate(full=True)
    except (LookupError, AttributeError, TypeError, pa.ArrowException) as error:
        raise ValueError(f"it is stored as {record!r}, in a form that cannot be read") from error
    return table


def numpy_type(record: Record) -> np.dtype[Any]:
    code = record.args[0]
    if code in ("M8", "m8"):
        return np.dtype(f"{code}[{record.state[-1][1][0].decode()}]")
    return np.dtype("O" if code.startswith("O") else code)


def numpy_array(record: Record) -> Array:
    if record.name == "_frombuffer":
        data, dtype, shape, order = record.args[:4]
    else:
        _, shape, dtype, is_fortran_order, data = record.state
        # NumPy lists objects in C order, whatever the order of the array is.
        order = "F" if is_fortran_order and not isinstance(data, list) else "C"
    if not isinstance(data, list):
        return np.frombuffer(data, numpy_type(dtype)).reshape(shape, order=order)
    array = np.empty(len(data), object)
    for position, item in enumerate(map(to_builtin, data)):
        array[position] = _read_cell(item) if isinstance(item, Record) else item
    return array.reshape(shape)


def _read_cell(record: Record) -> Any:
    if record.name in ("NA", "__nat_unpickle", "_nat_unpickle"):
        return None
    if (record.module, record.name) == ("datetime", "date"):
        return datetime.date(*record.args)
    return numpy_array(record).tolist() if record.module.startswith("numpy") else record


def _read_index(record: Record) -> list[Any]:
    fields = record.args[1]
    if "data" not in fields:
        return list(range(fields["start"], fields["stop"], fields["step"]))
    return list(_read_column(fields["data"], 0).to_pylist())


def read_sequence(value: Any) -> Array:
    """Read a pickled list, range, array, or pandas Series or Index as an array."""
    if not isinstance(value, Record):
        return np.array(value)
    if value.name == "range":
        return np.arange(*value.args)
    if value.name == "_new_Index":
        return np.array(_read_index(value))
    if value.name == "Series":
        return numpy_array(value.attributes["_mgr"].state[1][0])
    return numpy_array(value)


def _zone_name(record: Record) -> str:
    """Return the name of a time zone that pytz, which pandas uses for named zones, or the standard library pickled."""
    if record.name in ("_UTC", "tzutc"):
        return "UTC"
    if record.name == "_p":
        return str(record.args[0])
    if record.name not in ("FixedOffset", "timezone"):
        return next((argument for argument in record.args if isinstance(argument, str)), "unknown")
    offset = record.args[0]
    minutes = offset if isinstance(offset, int) else offset.args[0] * 1440 + offset.args[1] // 60
    return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"


# The columns of a block are read one after another, so caching the latest block decodes each block once.
_read_block = functools.lru_cache(1)(numpy_array)


def _read_column(values: Record, row: int) -> pa.Array:
    """Read one column of a pandas block. A block is a 2-D array that has a row for each of its columns."""
    if values.module.startswith("numpy"):
        return pa.array(np.atleast_2d(_read_block(values))[row], from_pandas=True)
    if "_mask" in values.attributes:
        return pa.array(numpy_array(values.attributes["_data"]), mask=numpy_array(values.attributes["_mask"]))
    if values.args[0].name not in ("Categorical", "StringArray", "DatetimeArray", "TimedeltaArray"):
        raise TypeError(values)
    # Each of these classes wraps a NumPy array, which may come before or after the dtype.
    first, second = values.state[:2]
    inner, dtype = (first, second) if first.module.startswith("numpy") and first.name != "dtype" else (second, first)
    if "tz" in dtype.attributes:
        return _read_column(inner, row).cast(pa.timestamp("ns", _zone_name(dtype.attributes["tz"])))
    if "categories" not in dtype.attributes:
        return _read_column(inner, row)
    codes = numpy_array(inner)
    categories = pa.array(_read_index(dtype.attributes["categories"]))
    # pandas sorts by code even where a category is not called ordered.
    return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), categories, ordered=True)


def _read_pandas_frame(record: Record) -> pa.Table:
    blocks, (names, _) = record.attributes["_mgr"].args[:2]
    columns: dict[int, pa.Array] = {}
    for block in blocks:
        values, positions = block.args[:2]
        positions = range(*positions.args) if positions.name == "slice" else numpy_array(positions).tolist()
        for row, position in enumerate(positions):
            with contextlib.suppress(*_UNREADABLE):
                columns[position] = _read_column(values, row)
    return pa.table(
        {name: columns[position] for position, name in enumerate(_read_index(names)) if position in columns}
    )


def _restore_array(kind: Any, length: int, nulls: int, offset: int, buffers: Any, children: Any, *_: Any) -> pa.Array:
    """Rebuild an Arrow array from the fields that Arrow pickles."""
    child_arrays = [_restore_array(*child) for child in children] or None
    return pa.Array.from_buffers(kind, length, list(buffers), nulls, offset, child_arrays)


# These are the only functions that a pickled Arrow table may name.
_ARROW_BUILDERS = {
    "type_for_alias": pa.type_for_alias,
    "timestamp": pa.timestamp,
    "list_": pa.list_,
    "large_list": pa.large_list,
    "field": lambda name, kind, *_: pa.field(name, kind),
    "schema": lambda fields, *_: pa.schema(fields),
    "py_buffer": pa.py_buffer,
    "chunked_array": pa.chunked_array,
    "_restore_array": lambda data: _restore_array(*data),
    "_reconstruct_table": lambda arrays, schema: pa.table(arrays, schema=schema),
    "bytearray": bytes,
}


def _read_arrow(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_read_arrow(item) for item in value]
    return _ARROW_BUILDERS[value.name](*_read_arrow(value.args)) if isinstance(value, Record) else value
