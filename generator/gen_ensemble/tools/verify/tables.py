"""Joins the tables' files in Arrow, and holds the columns that a pipeline looked up against that."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.codegen.tables.joined import JoinedTable
from gen_ensemble.codegen.tables.reading import parts_of, row_of_nulls
from gen_ensemble.data.columns import Field
from gen_ensemble.data.source import stored_chunks
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.tools.verify.stages import Columns, stage_columns


def read_columns(location: str, fields: Sequence[Field]) -> dict[str, pa.ChunkedArray]:
    """With one more row, all null."""
    read = [*stored_chunks(location, fields), row_of_nulls(fields)]
    return {one.name: pa.chunked_array([chunk[one.name] for chunk in read]) for one in fields}


def cells_at(column: pa.ChunkedArray, field: Field, rows: pa.Array) -> Tensors:
    parts = parts_of(column.take(rows).combine_chunks(), field)
    return {part: array for part, array in parts.items() if part != "null" or field.dtype.kind != "f"}


class Joiner:
    def __init__(self, table: JoinedTable) -> None:
        self.key, self.fields = table.key.field, table.fields
        self._columns = read_columns(table.location, [self.key, *self.fields.values()])

    def expected(self, stage: Mapping[str, Tensors]) -> Columns:
        """`stage` has the keys that were looked up, and names the columns that were."""
        sent = stage[self.key.name]
        return stage_columns({self.key.name: sent, **self.join(sent, stage)})

    def join(self, sent: Tensors, names: Collection[str]) -> dict[str, Tensors]:
        keys = self._columns[self.key.name]
        keys = keys.cast(pa.int64()) if self.key.type == "timestamp" else keys
        values = sent["values"].ravel()
        asked = pa.array(
            values,
            pa.string() if values.dtype == object else None,
            sent.get("null", np.zeros(len(values), bool)).ravel(),
        )
        common = (
            pa.float64() if pa.types.is_floating(asked.type) else keys.type if values.dtype == object else pa.int64()
        )
        rows = pc.index_in(
            asked.cast(common, safe=False), keys.cast(common, safe=False).combine_chunks(), skip_nulls=True
        )
        rows = rows.fill_null(len(keys) - 1)
        return {name: cells_at(self._columns[name], one, rows) for name, one in self.fields.items() if name in names}
