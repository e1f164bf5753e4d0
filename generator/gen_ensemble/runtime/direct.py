"""The short way for a few rows whose columns already are the request's tensors.

On a small request, a trip through Arrow costs several times as much as the pipeline.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import Array, Field, is_nan
from gen_ensemble.data.contract import BatchingConstraints, Contract
from gen_ensemble.data.rows import raw_columns
from gen_ensemble.runtime.ensemble import Tensors


class Direct:
    def __init__(self, contract: Contract) -> None:
        self._max_rows = contract.max_rows
        self._dtypes = {field.name: field.dtype for field in contract.inputs}
        self._possible = contract.cohesion == BatchingConstraints() and all(map(_is_plain, contract.inputs))

    def request(self, rows: Any) -> Tensors | None:
        """Returns None unless the rows fit one request, with nothing to convert and nothing to complain of."""
        if not self._possible:
            return None
        columns = raw_columns(rows)
        request = {}
        for name, dtype in self._dtypes.items():
            values = _as_numpy(columns.get(name))
            if values is None or values.dtype != dtype or values.ndim != 1 or not 0 < len(values) <= self._max_rows:
                return None
            request[name] = np.ascontiguousarray(values)[:, None]
        return request if len(set(map(len, request.values()))) == 1 else None


def _is_plain(field: Field) -> bool:
    """Tells whether the column is one number for each row, and is sent as NumPy holds it."""
    if field.is_list or field.shape is not None or field.type in ("string", "timestamp"):
        return False
    return field.dtype.kind != "f" or field.null is None or is_nan(field.null)


def _as_numpy(column: Any) -> Array | None:
    if type(column) is np.ndarray:  # not a subclass, which may hide a mask
        return column
    if not isinstance(column, pa.ChunkedArray) or column.num_chunks != 1:
        return None
    # Null floats come out as NaN, which is how they are sent.
    if pa.types.is_floating(column.type) or (pa.types.is_integer(column.type) and not column.null_count):
        return np.asarray(column.chunk(0).to_numpy(zero_copy_only=False))
    return None
