"""A table's file, as columns of tensors, a chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.batch.source import Source
from gen_ensemble.columns import INT64, Array, Field, blank, default_marker
from gen_ensemble.errors import Error
from gen_ensemble.runtime.rows import arrow_type, contiguous


def _nullable(field: Field) -> Field:
    """A table may hold nulls in any type, and only some types have a marker for them."""
    if field.null is not None or field.dtype.kind == "f":
        return field
    if field.type == "uint64":
        return replace(field, null=2**64 - 1)
    wide = field if field.type in ("string", "timestamp") else replace(field, type="int64")
    return replace(wide, null=default_marker(wide.dtype))


def chunks(location: str, fields: Sequence[Field]) -> Iterator[dict[str, pa.Array]]:
    """In the fields' own types."""
    source = Source(location, [_nullable(field) for field in fields])
    try:
        for table in source:
            yield {field.name: _narrowed(contiguous(table[field.name]), field, location) for field in fields}
    except Error as error:
        raise Error.of(
            replace(one, remedy=one.remedy.partition(", or set such")[0]) for one in error.problems
        ) from error


def _narrowed(cells: pa.Array, field: Field, location: str) -> pa.Array:
    if _nullable(field).type == field.type:
        return cells
    values = cells.flatten() if field.is_list else cells
    try:
        if field.type == "bool" and pc.any(pc.or_(pc.less(values, 0), pc.greater(values, 1))).as_py():
            raise pa.ArrowInvalid("it holds numbers other than 0 and 1")
        return cells.cast(pa.large_list(arrow_type(field)) if field.is_list else arrow_type(field))
    except pa.ArrowInvalid as error:
        raise Error(f"the column {field.name} must hold {field.type}: {error}", "Mend it.", where=location) from error


def row_of_nulls(fields: Sequence[Field]) -> dict[str, pa.Array]:
    return {
        one.name: pa.array([[]], pa.large_list(arrow_type(one))) if one.is_list else pa.nulls(1, arrow_type(one))
        for one in fields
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
