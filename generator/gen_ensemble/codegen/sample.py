"""The rows that a build is tested with."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.request import Request
from gen_ensemble.codegen.vector_lengths import fitting_length
from gen_ensemble.data.columns import Field
from gen_ensemble.data.rows import arrow_type, conform, nested
from gen_ensemble.errors import Error

ROWS = 8
# Of unequal lengths, which shows up a model whose answers depend on the longest.
_SESSIONS = [0, 0, 1, 0, 2, 0, 1, 0]
_NEW_YEAR_2024 = 1_704_067_200 * 10**9


def generate(request: Request, fields: Sequence[Field], most: int | None = None) -> pa.Table:
    """Known keys wherever a column has a vocabulary. No randomness, so that builds are reproducible."""
    known = max((len(request.examples.get(field.name, ())) for field in fields), default=0)
    rows = min(max(min(most or 0, known), ROWS), request.max_rows)
    columns = {}
    for number, field in enumerate(fields):
        pool = _pool(request, field)
        order = np.arange(rows) + number
        if field.name in request.cohesion.grouped_by:
            order = np.resize(_SESSIONS, rows) + np.arange(rows) // ROWS * 3
        elif not field.per_row or field.name in request.cohesion.shared:
            order = order * 0
        if field.is_list:
            lengths = np.minimum(1 + np.arange(rows) % 3, request.longest.get(field.name, 3))
            if length := field.length or request.lengths.get(field.name) or fitting_length(request.graph, field.name):
                lengths = np.full(rows, length)
            elements = np.arange(lengths.sum())
            if field.name in request.cohesion.shared:
                lengths, elements = np.full(rows, lengths.max()), np.tile(np.arange(lengths.max()), rows)
            values = pool.take(elements % len(pool))
            columns[field.name] = pa.ListArray.from_arrays([0, *np.cumsum(lengths).tolist()], values)
        else:
            inner = [3 if size < 0 else size for size in field.inner]
            columns[field.name] = nested(
                pool.take((order[:, None] + np.arange(math.prod(inner))).ravel() % len(pool)), inner
            )
    return conform(pa.table(columns), fields)


def _pool(request: Request, field: Field) -> pa.Array:
    # An integer may be an id, and few tables have fewer than two rows.
    ids = field.dtype.kind in "iu" and field.type != "timestamp" and field.name not in request.cohesion.grouped_by
    plain: list[Any] = [1, 0, 1, 1, 0] if ids else [1, 3, 2, 5, 4]
    if field.type == "timestamp":
        plain = [_NEW_YEAR_2024 + 25 * 3600 * 10**9 * step for step in plain]
    elif field.type == "string":
        plain = list("abcde")
    elif field.type == "bool":
        plain = [True, False]
    for values in (request.examples.get(field.name, []), plain):
        sendable = []
        for value in values:
            with contextlib.suppress(pa.ArrowException, OverflowError):
                if value != field.null:
                    sendable.append(pa.array([value]).cast(arrow_type(field)))
        if sendable:
            return pa.concat_arrays(sendable)
    raise Error(
        f"{field.name} is {field.type}, to which PyArrow {pa.__version__} cannot convert",
        "Upgrade PyArrow, or export the model with float32 inputs.",
    )


def finite_rows(table: pa.Table, most: int) -> pa.Table:
    """The first rows that standard JSON can carry."""

    def finite(value: object) -> bool:
        if isinstance(value, list):
            return all(map(finite, value))
        return value is not None and bool(np.isfinite(np.float64(value)))  # type: ignore[arg-type]

    floats = [column.name for column in table.schema if "float" in str(column.type) or "double" in str(column.type)]
    head = table.slice(0, 1000)
    records = head.select(floats).to_pylist() if floats else [{}] * len(head)
    chosen = [number for number, record in enumerate(records) if finite(list(record.values()))]
    return head.take(pa.array(chosen[:most], pa.int64()))
