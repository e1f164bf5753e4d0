"""Joins the tables' files in Arrow, and holds the columns that a pipeline looked up against that."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.tables.reading import chunks, parts_of, row_of_nulls
from gen_ensemble.tables.table import Table
from gen_ensemble.verify.stages import Columns, stage_columns


class Joiner:
    def __init__(self, table: Table) -> None:
        self.key, self._fields = table.key.field, table.fields
        fields = [self.key, *self._fields.values()]
        read = [*chunks(table.location, fields), row_of_nulls(fields)]
        self._columns = {one.name: pa.chunked_array([chunk[one.name] for chunk in read]) for one in fields}

    def expected(self, stage: Mapping[str, Tensors]) -> Columns:
        """`stage` has the keys that were looked up, and names the columns that were."""
        sent, keys = stage[self.key.name], self._columns[self.key.name]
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
        joined = {
            name: parts_of(self._columns[name].take(rows).combine_chunks(), field)
            for name, field in self._fields.items()
            if name in stage
        }
        for name, parts in joined.items():
            if self._fields[name].dtype.kind == "f":
                del parts["null"]
        return stage_columns({self.key.name: sent, **joined})
