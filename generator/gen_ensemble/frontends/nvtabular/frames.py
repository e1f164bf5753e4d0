"""Rebuilds a pickled table as an Arrow one, from the raw buffers in its records."""

from __future__ import annotations

import contextlib
import datetime
import functools
from typing import Any

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import Array
from gen_ensemble.frontends.nvtabular.inert import Record
from gen_ensemble.frontends.nvtabular.pickled import plain

_UNREADABLE = (LookupError, AttributeError, TypeError, ValueError, pa.ArrowException)


def read_frame(record: Record) -> pa.Table:
    """A pandas frame after a CPU fit, or an Arrow table after a GPU one. Raises ValueError on anything else.

    Columns of pandas types that have no tensor, such as intervals, are left out: few are ever served.
    """
    try:
        table = _arrow(record) if record.module.startswith("pyarrow") else _pandas(record)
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
        _, shape, dtype, fortran, data = record.state
        # Objects are listed in C order whatever the array's own.
        order = "F" if fortran and not isinstance(data, list) else "C"
    if not isinstance(data, list):
        return np.frombuffer(data, numpy_type(dtype)).reshape(shape, order=order)
    array = np.empty(len(data), object)
    for position, item in enumerate(map(plain, data)):
        array[position] = _cell(item) if isinstance(item, Record) else item
    return array.reshape(shape)


def _cell(record: Record) -> Any:
    if record.name in ("NA", "__nat_unpickle", "_nat_unpickle"):
        return None
    if (record.module, record.name) == ("datetime", "date"):
        return datetime.date(*record.args)
    return numpy_array(record).tolist() if record.module.startswith("numpy") else record


def _index(record: Record) -> list[Any]:
    fields = record.args[1]
    if "data" not in fields:
        return list(range(fields["start"], fields["stop"], fields["step"]))
    return list(_column(fields["data"], 0).to_pylist())


def sequence(value: Any) -> Array:
    """A list, a range, an array, or a pandas Series or Index."""
    if not isinstance(value, Record):
        return np.array(value)
    if value.name == "range":
        return np.arange(*value.args)
    if value.name == "_new_Index":
        return np.array(_index(value))
    if value.name == "Series":
        return numpy_array(value.attributes["_mgr"].state[1][0])
    return numpy_array(value)


def _zone(record: Record) -> str:
    """Of pytz, which pandas uses for a zone that is given by name, or of the standard library."""
    if record.name in ("_UTC", "tzutc"):
        return "UTC"
    if record.name == "_p":
        return str(record.args[0])
    if record.name not in ("FixedOffset", "timezone"):
        return next((one for one in record.args if isinstance(one, str)), "unknown")
    offset = record.args[0]
    minutes = offset if isinstance(offset, int) else offset.args[0] * 1440 + offset.args[1] // 60
    return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"


# A block's columns are read in turn.
_block = functools.lru_cache(1)(numpy_array)


def _column(values: Record, row: int) -> pa.Array:
    """One of the columns of a block."""
    if values.module.startswith("numpy"):
        return pa.array(np.atleast_2d(_block(values))[row], from_pandas=True)
    if "_mask" in values.attributes:
        return pa.array(numpy_array(values.attributes["_data"]), mask=numpy_array(values.attributes["_mask"]))
    if values.args[0].name not in ("Categorical", "StringArray", "DatetimeArray", "TimedeltaArray"):
        raise TypeError(values)
    # These wrap a NumPy array.
    first, second = values.state[:2]
    inner, dtype = (first, second) if first.module.startswith("numpy") and first.name != "dtype" else (second, first)
    if "tz" in dtype.attributes:
        return _column(inner, row).cast(pa.timestamp("ns", _zone(dtype.attributes["tz"])))
    if "categories" not in dtype.attributes:
        return _column(inner, row)
    codes = numpy_array(inner)
    categories = pa.array(_index(dtype.attributes["categories"]))
    # pandas sorts by code even where a category is not called ordered.
    return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), categories, ordered=True)


def _pandas(record: Record) -> pa.Table:
    blocks, (names, _) = record.attributes["_mgr"].args[:2]
    columns: dict[int, pa.Array] = {}
    for block in blocks:
        values, places = block.args[:2]
        places = range(*places.args) if places.name == "slice" else numpy_array(places).tolist()
        for row, place in enumerate(places):
            with contextlib.suppress(*_UNREADABLE):
                columns[place] = _column(values, row)
    return pa.table({name: columns[place] for place, name in enumerate(_index(names)) if place in columns})


def _restore(kind: Any, length: int, nulls: int, offset: int, buffers: Any, children: Any, *_: Any) -> pa.Array:
    inner = [_restore(*child) for child in children] or None
    return pa.Array.from_buffers(kind, length, list(buffers), nulls, offset, inner)


_ARROW = {
    "type_for_alias": pa.type_for_alias,
    "timestamp": pa.timestamp,
    "list_": pa.list_,
    "large_list": pa.large_list,
    "field": lambda name, kind, *_: pa.field(name, kind),
    "schema": lambda fields, *_: pa.schema(fields),
    "py_buffer": pa.py_buffer,
    "chunked_array": pa.chunked_array,
    "_restore_array": lambda data: _restore(*data),
    "_reconstruct_table": lambda arrays, schema: pa.table(arrays, schema=schema),
    "bytearray": bytes,
}


def _arrow(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_arrow(item) for item in value]
    return _ARROW[value.name](*_arrow(value.args)) if isinstance(value, Record) else value
