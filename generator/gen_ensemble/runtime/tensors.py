"""Arrow tables to request tensors, and response tensors to Arrow tables."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT32, OUT, Array, Field, blank, is_nan
from gen_ensemble.data.contract import CONTENDERS, COUNT, PRIORITY, SCORES, Contract, Output
from gen_ensemble.data.rows import arrow_type, contiguous
from gen_ensemble.repository.config import wire_type
from gen_ensemble.runtime.ensemble import Tensors


class Encoded:
    """A conformed table, converted once, from which requests are cut without copying."""

    def __init__(self, table: pa.Table, fields: Sequence[Field]) -> None:
        self._scalars: Tensors = {}
        self._shared: Tensors = {}
        self._lists: list[tuple[list[str], Array, Array]] = []
        for field in fields:
            array = contiguous(table[field.name])
            if field.is_list:
                offsets = array.offsets.to_numpy()
                self._lists.append((field.tensors(), _mark(array.flatten(), field), offsets - offsets[0]))
                continue
            inner: list[int] = []
            while pa.types.is_fixed_size_list(array.type):
                inner = [*inner, array.type.list_size]
                array = array.flatten()
            flat = field.shape == (-1,)
            values = _mark(array, field).reshape(-1, *(() if flat else inner or [1]))
            (self._scalars if field.per_row else self._shared)[field.name] = values

    def row_keys(self) -> Iterator[Hashable]:
        """Returns a key for each row that is equal for rows that would be sent alike."""
        columns = [_cells(array) for array in (*self._scalars.values(), *self._shared.values())]
        for _, values, offsets in self._lists:
            columns.append([_cells(values[None, start:end])[0] for start, end in itertools.pairwise(offsets)])
        return zip(*columns, strict=True)

    def request(self, start: int, end: int, shared_row: int | None = None) -> Tensors:
        """Returns the rows from `start` to `end`. A column sent only once comes from `shared_row`, or the first."""
        shared_row = start if shared_row is None else shared_row
        tensors = {name: array[start:end] for name, array in self._scalars.items()}
        for name, array in self._shared.items():
            tensors[name] = (
                array[shared_row] if len(array) else np.full(array.shape[1:], blank(array.dtype), array.dtype)
            )
        for (values_name, offsets_name), values, offsets in self._lists:
            tensors[values_name] = values[offsets[start] : offsets[end]]
            tensors[offsets_name] = (offsets[start : end + 1] - offsets[start]).astype(INT32)
        return tensors


def _cells(array: Array) -> list[Hashable]:
    if array.dtype.kind == "O":
        return [tuple(cell.flat) for cell in array]
    if array.dtype.kind == "f":  # NaN and zero each have several spellings
        array = np.where(np.isnan(array), math.nan, array + 0)
    return [cell.tobytes() for cell in array]


def _mark(array: pa.Array, field: Field) -> Array:
    if field.type == "timestamp":
        array = array.cast(pa.int64())
    if field.dtype.kind == "f":  # NumPy gets NaN for a null
        if field.null is not None and not is_nan(field.null):
            array = pc.if_else(pc.is_nan(array), None, array).fill_null(field.null)
    elif array.null_count:
        array = array.fill_null(math.nan if field.null is None else field.null)
    return np.asarray(array.to_numpy(zero_copy_only=False), field.dtype)


def _unmark(values: Array, field: Field) -> pa.Array:
    if field.null is None or is_nan(field.null):
        return pa.array(values, arrow_type(field))
    is_null = values == np.array(field.null, field.dtype)
    if field.dtype.kind == "f" and field.null == np.finfo(field.dtype).min:  # It stands for NaN, which JSON lacks.
        return pa.array(np.where(is_null, field.dtype.type(math.nan), values), arrow_type(field))
    return pa.array(values, arrow_type(field), mask=is_null if np.count_nonzero(is_null) else None)


def with_infinity(scores: Array) -> Array:
    """A response has the highest finite float for a score of infinity, which JSON lacks."""
    if scores.dtype not in (FLOAT32, FLOAT64):
        return scores
    return np.where(scores == np.finfo(scores.dtype).max, scores.dtype.type(math.inf), scores)


def _lists(lengths: Array, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32()), values)


def _ranking(tensors: Tensors, output: Output) -> pa.Array:
    """Returns each result's real entries. The contenders' tensors have no others."""
    values, *offsets = (tensors[name] for name in output.tensors(output.suffix))
    if output.name in (SCORES, PRIORITY) and output.suffix != OUT:
        values = with_infinity(values)
    is_padded = output.suffix != CONTENDERS
    count = tensors[COUNT if is_padded else COUNT + CONTENDERS]
    entries = np.diff(offsets[0]) if output.is_list else values
    if is_padded:
        k = entries.size // max(len(count), 1)
        entries = entries.reshape(len(count), k)[np.arange(k) < count]
    return _lists(count[:, 0], _lists(entries, _unmark(values, output)) if output.is_list else _unmark(entries, output))


def decode(tensors: Tensors, outputs: Sequence[Output]) -> pa.Table:
    columns = {}
    for output in outputs:
        values, *offsets = (tensors[name] for name in output.tensors(output.suffix))
        if output.ranked:
            column = _ranking(tensors, output)
        elif output.is_list:
            column = _lists(np.diff(offsets[0]), _unmark(values, output))
        else:
            column = _unmark(values.reshape(-1), output)
            shape = values.shape[:1] if output.scalar else values.shape
            for axis in range(len(shape) - 1, 0, -1):
                column = _lists(np.full(math.prod(shape[:axis]), shape[axis]), column)
        columns[output.name] = column
    return pa.table(columns)


def decode_all(responses: Sequence[Tensors], outputs: Sequence[Output]) -> pa.Table:
    """Joins the responses first where shapes allow, since converting one row costs as much as a thousand."""
    names = [name for output in outputs for name in output.tensors(output.suffix)]
    ragged = any(output.is_list for output in outputs)
    if (
        len(responses) == 1
        or ragged
        or any(response[name].shape[1:] != responses[0][name].shape[1:] for response in responses for name in names)
    ):
        return pa.concat_tables(decode(response, outputs) for response in responses)
    return decode({name: np.concatenate([response[name] for response in responses]) for name in names}, outputs)


def request_json(tensors: Tensors) -> bytes:
    """Returns a KServe v2 body, with one input on each line."""
    inputs = (
        {
            "name": name,
            "shape": list(array.shape),
            "datatype": wire_type(array.dtype),
            "data": array.ravel().tolist(),
        }
        for name, array in tensors.items()
    )
    lines = ",\n".join(json.dumps(tensor, ensure_ascii=False) for tensor in inputs)
    return f'{{"inputs": [\n{lines}\n]}}\n'.encode()


def sample_request(repository: Path, contract: Contract) -> Tensors:
    dtypes = {
        name: field.dtype if name == field.tensors()[0] else "int32"
        for field in contract.inputs
        for name in field.tensors()
    }
    inputs = json.loads((repository / "request.json").read_bytes())["inputs"]
    return {
        tensor["name"]: np.array(tensor["data"], dtypes[tensor["name"]]).reshape(tensor["shape"]) for tensor in inputs
    }
