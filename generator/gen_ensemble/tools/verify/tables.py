"""Joins the tables' files in Arrow, and holds the columns that a pipeline looked up against that."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.codegen.tables.joined import JoinedTable
from gen_ensemble.codegen.tables.reading import parts_of, row_of_nulls, table_chunks
from gen_ensemble.data.columns import Array, Field
from gen_ensemble.ir.artifacts import TableSource
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.tools.verify.stages import Columns, stage_columns


def read_columns(source: TableSource, fields: Sequence[Field]) -> dict[str, pa.ChunkedArray]:
    """With one more row, all null."""
    read = [*table_chunks(source, fields), row_of_nulls(fields)] if fields else []
    return {field.name: pa.chunked_array([chunk[field.name] for chunk in read]) for field in fields}


def cells_at(column: pa.ChunkedArray, field: Field, rows: pa.Array) -> Tensors:
    parts = parts_of(column.take(rows).combine_chunks(), field)
    return {part: array for part, array in parts.items() if part != "null" or field.dtype.kind != "f"}


class Joiner:
    def __init__(self, table: JoinedTable) -> None:
        # The columns that it is looked up by.
        self.reads = table.source.reads
        self.fields = table.fields
        self._keys = list(read_columns(table.source, table.key_fields).values())
        self._columns = read_columns(table.source, list(self.fields.values()))

    def expected(self, stage: Mapping[str, Tensors]) -> Columns:
        """`stage` has the keys that were looked up, and names the columns that were."""
        sent = {name: stage[name] for name in self.reads}
        return stage_columns(sent | self.join(list(sent.values()), stage))

    def join(self, sent: Sequence[Tensors], names: Collection[str]) -> dict[str, Tensors]:
        """`sent` has the `values`, `null` and `offsets` of each column in `reads`."""
        offsets = next((key["offsets"] for key in sent if "offsets" in key), None)
        rows = self._rows([_cells(key, offsets) for key in sent])
        found = {
            name: cells_at(self._columns[name], field, rows) for name, field in self.fields.items() if name in names
        }
        return found if offsets is None else {name: _as_lists(parts, offsets) for name, parts in found.items()}

    def _rows(self, asked: Sequence[pa.Array]) -> pa.Array:
        """Returns the table's row for each key, or its last, which is all null."""
        names = [f"key{number}" for number in range(len(asked))]
        pairs = list(map(_comparable, asked, self._keys))
        left = pa.table([*(pair[0] for pair in pairs), np.arange(len(asked[0]))], [*names, "asked"])
        right = pa.table([*(pair[1] for pair in pairs), np.arange(len(self._keys[0]))], [*names, "row"])
        # Only rows that can match are joined, since Arrow would hash the whole table for each request.
        right = right.filter(pc.is_in(right[names[0]], left[names[0]].combine_chunks(), skip_nulls=True))
        joined = left.join(right, names, use_threads=False).sort_by("asked")
        return joined["row"].combine_chunks().fill_null(len(self._keys[0]) - 1)


def _cells(key: Tensors, offsets: Array | None) -> pa.Array:
    """Beside a list, a single value is repeated for each of that list's elements."""
    values = key["values"].ravel()
    null = key.get("null", np.zeros(len(values), bool)).ravel()
    cells = pa.array(values, pa.string() if values.dtype == object else None, null)
    if offsets is None or "offsets" in key:
        return cells
    return cells.take(np.repeat(np.arange(len(cells)), np.diff(offsets)))


def _comparable(asked: pa.Array, keys: pa.ChunkedArray) -> tuple[pa.Array, pa.ChunkedArray]:
    keys = keys.cast(pa.int64()) if pa.types.is_timestamp(keys.type) else keys
    if pa.types.is_string(asked.type):
        return asked.cast(keys.type), keys
    common = pa.float64() if pa.types.is_floating(asked.type) or pa.types.is_floating(keys.type) else pa.int64()
    return asked.cast(common, safe=False), keys.cast(common, safe=False)


def _as_lists(parts: Tensors, offsets: Array) -> Tensors:
    """`parts` have a row for each element of the lists that `offsets` delimit."""
    flat = {part: array.ravel() for part, array in parts.items()}
    return flat | {"offsets": parts["offsets"][offsets] if "offsets" in parts else offsets}
