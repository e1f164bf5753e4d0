"""A table's file, as columns of tensors, a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from gen_ensemble.columns import INT64, Array, Field, blank, default_marker
from gen_ensemble.data.source import Source
from gen_ensemble.errors import Error, Problem
from gen_ensemble.runtime.rows import arrow_type, contiguous


def _nullable(field: Field) -> Field:
    """A table may hold nulls in any type. Where the type has no marker for them, NaN takes no value's place."""
    marker = next(one for one in (field.null, default_marker(field.dtype), math.nan) if one is not None)
    return replace(field, null=marker)


def chunks(location: str, fields: Sequence[Field]) -> Iterator[dict[str, pa.Array]]:
    """In the fields' own types."""
    try:
        for table in Source(location, [_nullable(field) for field in fields]):
            yield {field.name: contiguous(table[field.name]) for field in fields}
    except Error as error:
        raise Error.of(map(_without_flags, error.problems)) from error


def _without_flags(problem: Problem) -> Problem:
    """A table has none of the flags that tell `predict` how to read a file."""
    remedy = problem.remedy.replace(", or set such rows aside with --rejects FILE", "")
    if "--" in remedy:
        remedy = "Save the table as Parquet, or as pandas writes CSV: a header, decimal points and ISO dates."
    return replace(
        problem, cause=problem.cause.replace("; give --date-format, such as '%d/%m/%Y %H:%M'", ""), remedy=remedy
    )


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
