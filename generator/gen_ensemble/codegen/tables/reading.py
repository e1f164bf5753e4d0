"""A table's cells, as the tensors that the graph holds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import INT64, Array, Field, blank
from gen_ensemble.data.rows import arrow_type
from gen_ensemble.data.source import stored_chunks
from gen_ensemble.ir.artifacts import TableSource


def table_chunks(source: TableSource, fields: Sequence[Field]) -> Iterator[dict[str, pa.Array]]:
    """Reads some of a table's columns, or some of its keys, by the names that the spec gives them."""
    stored = {field.name: replace(field, name=source.stored_name(field.name)) for field in fields}
    for chunk in stored_chunks(source.location, list(stored.values())):
        yield {name: chunk[field.name] for name, field in stored.items()}


def row_of_nulls(fields: Sequence[Field]) -> dict[str, pa.Array]:
    return {
        field.name: pa.array([[]], pa.large_list(arrow_type(field)))
        if field.is_list
        else pa.nulls(1, arrow_type(field))
        for field in fields
    }


def parts_of(cells: pa.Array, field: Field) -> dict[str, Array]:
    """A column's `values`, `null` and `offsets`, as the graph holds them."""
    parts, shape = {}, [-1, 1]
    if field.is_list:
        offsets = cells.offsets.to_numpy().astype(INT64)
        parts["offsets"], cells, shape = offsets - offsets[0], cells.flatten(), [-1]
    if field.type == "timestamp":
        cells = cells.cast(pa.int64())
    filler = np.nan if field.dtype.kind == "f" else False if field.type == "bool" else blank(field.dtype)
    parts["values"] = np.asarray(cells.fill_null(filler).to_numpy(zero_copy_only=False), field.dtype).reshape(shape)
    parts["null"] = cells.is_null().to_numpy(zero_copy_only=False).reshape(shape)
    return parts
