"""Rebuilds a pickled table as an Arrow one, from the raw buffers in its records."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from gen_ensemble.columns import Array
from gen_ensemble.workflow.inert import Record
from gen_ensemble.workflow.pickled import plain


def read_frame(record: Record) -> pa.Table:
    """A pandas frame after a CPU fit, or an Arrow table after a GPU one. Raises ValueError on anything else."""
    try:
        table = _arrow(record) if record.module.startswith("pyarrow") else _pandas(record)
        table.validate(full=True)
    except (LookupError, AttributeError, TypeError, pa.ArrowException) as error:
        raise ValueError(f"it is stored as {record!r}, in a form that cannot be read") from error
    return table


def _dtype(record: Record) -> np.dtype[Any]:
    code = record.args[0]
    if code == "M8":
        return np.dtype(f"M8[{record.state[-1][1][0].decode()}]")
    return np.dtype("O" if code.startswith("O") else code)


def numpy_array(record: Record) -> Array:
    if record.name == "_frombuffer":
        data, dtype, shape, order = record.args[:4]
    else:
        _, shape, dtype, fortran, data = record.state
        # Objects are listed in C order whatever the array's own.
        order = "F" if fortran and not isinstance(data, list) else "C"
    if not isinstance(data, list):
        return np.frombuffer(data, _dtype(dtype)).reshape(shape, order=order)
    array = np.empty(len(data), object)
    for position, item in enumerate(map(plain, data)):
        array[position] = _cell(item) if isinstance(item, Record) else item
    return array.reshape(shape)


def _cell(record: Record) -> Any:
    return None if record.name in ("NA", "__nat_unpickle", "_nat_unpickle") else numpy_array(record).tolist()


def _index(record: Record) -> list[Any]:
    return list(numpy_array(record.args[1]["data"]))


def _columns(values: Record) -> list[pa.Array]:
    """The columns of one block."""
    if values.module.startswith("numpy"):
        return [pa.array(row, from_pandas=True) for row in np.atleast_2d(numpy_array(values))]
    if "_mask" in values.attributes:
        return [pa.array(numpy_array(values.attributes["_data"]), mask=numpy_array(values.attributes["_mask"]))]
    # Categorical, string and datetime arrays wrap a NumPy one.
    first, second = values.state[:2]
    inner, dtype = (first, second) if first.module.startswith("numpy") and first.name != "dtype" else (second, first)
    if "categories" not in dtype.attributes:
        return _columns(inner)
    codes = numpy_array(inner)
    return [pa.array(_index(dtype.attributes["categories"])).take(pa.array(codes, mask=codes < 0))]


def _pandas(record: Record) -> pa.Table:
    blocks, (names, _) = record.attributes["_mgr"].args[:2]
    columns: dict[int, pa.Array] = {}
    for block in blocks:
        values, places = block.args[:2]
        places = range(*places.args) if places.name == "slice" else numpy_array(places).tolist()
        columns.update(zip(places, _columns(values), strict=True))
    return pa.table({name: columns[place] for place, name in enumerate(_index(names))})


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
