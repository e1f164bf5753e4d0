"""Converts rows that fit one request straight to its tensors, and the response straight to Python's lists.

For a few rows, the general way through Arrow and the request splitter takes longer than the pipeline does. Whatever
is unusual is left to that way, and so are all the error messages.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from gen_ensemble.data.columns import INT32, STRING, Array, Field, is_nan
from gen_ensemble.data.contract import COUNT, Contract, Output
from gen_ensemble.data.rows import split_cells
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.tools.gateway.results import Columns
from gen_ensemble.tools.gateway.rows import Row, map_leaves, nanoseconds

# By the kind of a tensor's dtype. Rows may have been validated for the release before this one.
_PYTHON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {float, int}, "O": {str}}


class DirectCodec:
    def __init__(self, contract: Contract) -> None:
        self._max_rows = min(contract.max_rows, contract.cohesion.max_results or contract.max_rows)
        self._shared = contract.cohesion.shared
        self._inputs = [_Input(field) for field in contract.inputs]
        self._outputs = [_Output(output) for output in contract.outputs + contract.monitored]
        self._is_ranked = any(output.ranked for output in contract.outputs)

    def encode(self, rows: Sequence[Row]) -> Tensors | None:
        """Returns None unless the rows fit one request, with nothing to complain of."""
        if len(rows) > self._max_rows:
            return None
        if any(row.get(name, ...) != rows[0].get(name, ...) for name in self._shared for row in rows):
            return None
        request: Tensors = {}
        try:
            for column in self._inputs:
                column.encode(rows, request)
        except (KeyError, TypeError, ValueError, OverflowError, struct.error):
            return None
        return request

    def decode(self, response: Tensors) -> Columns:
        counts = response[COUNT].ravel().tolist() if self._is_ranked else []
        return {output.name: output.decode(response, counts) for output in self._outputs}


class _Input:
    def __init__(self, field: Field) -> None:
        self._field = field
        self._names = field.tensors()
        self._dtype = field.dtype
        self._types = _PYTHON_TYPES[field.dtype.kind]
        self._null = math.nan if field.null is None and field.dtype.kind == "f" else field.null
        self._default = field.default_cell
        if field.separator and isinstance(self._default, str):
            self._default = split_cells([self._default], field.separator).to_pylist()[0]  # type: ignore[union-attr]

    def encode(self, rows: Sequence[Row], request: Tensors) -> None:
        field = self._field
        if field.default is None:
            cells = [row[field.name] for row in rows]
        else:
            cells = [row.get(field.name, self._default) for row in rows]
        if field.is_list:
            cells = [[] if cell is None else cell for cell in cells]
            values, lengths = _flatten(cells)
            request[self._names[0]] = self._array(values)
            request[self._names[1]] = np.array([0, *itertools.accumulate(lengths)], INT32)
        elif field.shape is None:
            request[field.name] = self._array(cells).reshape(-1, 1)
        else:
            request[field.name] = self._tensor(cells)

    def _tensor(self, cells: list[Any]) -> Array:
        """Returns a model's own input, whose cells may be nested lists."""
        field = self._field
        shape = [len(cells)]
        for wanted in field.inner if field.inner != (1,) else ():
            cells, lengths = _flatten(cells)
            (size,) = set(lengths)
            if wanted not in (-1, size) or not size:
                raise ValueError
            shape.append(size)
        if len(shape) == 1 and field.shape != (-1,):
            shape.append(1)
        tensor = self._array(cells).reshape(shape)
        return tensor if field.per_row else tensor[0]

    def _array(self, values: list[Any]) -> Array:
        if self._field.type == "timestamp":
            values = map_leaves(values, nanoseconds)
        if None in values:
            values = [self._null if value is None else value for value in values]
        if not self._types.issuperset(map(type, values)):
            raise TypeError
        if self._dtype is not STRING:
            # Unlike NumPy, `struct` refuses a number that is out of range.
            return np.frombuffer(struct.pack(f"{len(values)}{self._dtype.char}", *values), self._dtype)
        if "\0" in "".join(values):
            raise ValueError
        return np.array(values, STRING)


def _flatten(cells: list[Any]) -> tuple[list[Any], list[int]]:
    """Returns the lists' elements, and the length of each list."""
    values: list[Any] = []
    lengths = []
    for cell in cells:
        if type(cell) is not list:
            raise TypeError
        values += cell
        lengths.append(len(cell))
    return values, lengths


class _Output:
    def __init__(self, output: Output) -> None:
        self.name = output.name
        self._output = output
        self._names = output.tensors(output.suffix)
        has_marker = output.null is not None and not is_nan(output.null)
        self._null = np.array(output.null, output.dtype).item() if has_marker else None

    def decode(self, response: Tensors, counts: list[int]) -> list[Any]:
        """Returns a cell for each result. `counts` tell how many of a ranking's entries are not padding."""
        output = self._output
        tensor = response[self._names[0]]
        cells: list[Any] = tensor.ravel().tolist()
        if self._null is not None and self._null in cells:
            cells = [None if cell == self._null else cell for cell in cells]
        if output.is_list:
            offsets = response[self._names[1]].tolist()
            cells = [cells[start:end] for start, end in itertools.pairwise(offsets)]
        elif not (output.scalar or output.ranked):
            cells = np.array(cells, object).reshape(tensor.shape).tolist()
        if not output.ranked:
            return cells
        k = len(cells) // max(len(counts), 1)
        return [cells[number * k : number * k + count] for number, count in enumerate(counts)]
