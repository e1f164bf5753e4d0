"""Emits exact lookups of keys, by the method that suits the table.

A small table is one LabelEncoder node. A large one is memory-mapped, so that a server's instances share it: as a plain
array if its keys are dense integers, as a cuckoo hash table if they are sparse, and through `texts` if they are
strings.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from onnx import numpy_helper

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.kernels import cuckoo, texts
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT64, STRING, Array, Scalar, is_nan

# LabelEncoder is one fast node, but every instance builds its own copy while loading.
_ALWAYS_INLINE = 256
_INLINE_KEYS = 100_000
_INLINE_BUDGET = 64 << 20
# These estimate the memory that one key takes in such a copy.
_BYTES_PER_NUMBER = 60
_BYTES_PER_STRING = 380


@dataclass(frozen=True)
class _InlineTable:
    """A table that cannot be memory-mapped."""

    bytes_per_instance: int


def lookup(
    values: Value, keys: Array, first: int = 0, missing: int = -1, extra: tuple[Scalar, int] | None = None
) -> Value:
    """Return `first + i` where a value is `keys[i]`, and else `missing`. `extra` is one more key, with its result.

    The keys are distinct and have the values' type, which is int64, a float or string.
    """
    cost = len(keys) * (_BYTES_PER_STRING if keys.dtype == STRING else _BYTES_PER_NUMBER)
    graph = values.graph
    is_small = _fits_inline(graph, len(keys), cost)
    # Float keys are ids that a CPU fit widened. True fractions are too rare in such numbers to be worth a table.
    has_no_fractions = keys.dtype.kind != "f" or bool(np.all((np.abs(keys) < 2.0**63) & (keys == np.floor(keys))))
    if is_small or not has_no_fractions:
        graph.annotate(_InlineTable(cost))
        return _inline(values, keys, first, missing, extra)
    if keys.dtype == STRING:
        rows = texts.find(values, keys)
    else:
        ids = values.cast(INT64)
        rows = mapped_rows(ids, keys.astype(INT64, copy=False)).cast(INT64)
        if values is not ids:
            # A fraction must not match the whole number that the cast made of it.
            rows = rows.replace(~ids.cast(values.dtype).equals(values), -1)
    found = (rows + first).replace(rows < 0, missing)
    if not extra:
        return found
    extra_key, extra_result = extra
    return found.replace(values.is_nan() if is_nan(extra_key) else values.equals(extra_key), extra_result)


def rounded_like(column: Column, keys: Array) -> Column:
    """Return a float64 column as float32 if the keys were fitted on that, since it could equal few of them."""
    is_wider = column.dtype == FLOAT64 and keys.dtype == FLOAT32
    return replace(column, values=column.values.cast(FLOAT32), marker=None) if is_wider else column


def find_keys(column: Column, known: Array, first: int, missing: int, null: int) -> Value:
    """Return `first + i` where the column's value is `known[i]`, `null` where it is null, and else `missing`."""
    values = column.values
    if "f" in (values.dtype.kind, known.dtype.kind):
        dtype = values.dtype if values.dtype == known.dtype else FLOAT64
        return lookup(column.as_float(dtype), known.astype(dtype), first, missing, (np.nan, null))
    if known.dtype != STRING:
        one_is_uint64 = (values.dtype == np.uint64) != (known.dtype == np.uint64)
        values = values.cast(INT64)
        known = known.astype(INT64, copy=False)
        if one_is_uint64 and (known < 0).any():
            # As int64, the upper half of uint64 is negative, and would match a signed value that it does not equal.
            found = lookup(values, known, first, missing).replace(values < 0, missing)
            return found.replace(column.null, null) if column.null else found
    if column.null and column.marker is not None and column.source and column.dtype != np.uint64:
        return lookup(values, known, first, missing, (column.marker, null))
    found = lookup(values, known, first, missing)
    return found.replace(column.null, null) if column.null else found


def _inline(values: Value, keys: Array, first: int, missing: int, extra: tuple[Scalar, int] | None) -> Value:
    """Look the values up with one LabelEncoder node, which holds the table itself."""
    results = np.arange(first, first + len(keys), dtype=INT64)
    if not extra and not len(keys):
        # An empty table does not load.
        extra = ("" if keys.dtype == STRING else 0, missing)
    if extra:
        keys = np.append(keys, np.array([extra[0]], keys.dtype))
        results = np.append(results, extra[1])
    return values.op(
        "LabelEncoder",
        dtype=INT64,
        domain="ai.onnx.ml",
        keys_tensor=numpy_helper.from_array(keys),
        values_tensor=numpy_helper.from_array(results),
        default_tensor=numpy_helper.from_array(np.array([missing], INT64)),
    )


def mapped_rows(values: Value, keys: Array) -> Value:
    """Return the row of each int64 value in `keys`, or -1, as int32. Only memory-mapped tables are used."""
    low = int(keys.min())
    high = int(keys.max())
    if high - low > 4 * len(keys) + 1024:
        return cuckoo.find(values, keys)
    # The keys are dense enough to index an array. Its last cell stays -1, for the values that are out of range.
    rows = cuckoo.empty_cells(high - low + 2)
    for start in range(0, len(keys), cuckoo.CHUNK):
        chunk = keys[start : start + cuckoo.CHUNK]
        rows[chunk - low] = np.arange(start, start + len(chunk))
    return values.graph.constant(rows).take((values - low).replace((values < low) | (values > high), -1))


def gather(table: Array, index: Value, missing: Scalar) -> Value:
    """Return `table[index]`, with `missing` where the index is -1."""
    graph = index.graph
    values = np.append(table, np.array([missing], table.dtype))
    cost = len(values) * _BYTES_PER_STRING if values.dtype == STRING else 0
    if cost and not _fits_inline(graph, len(values), cost) and any(values):
        return texts.Texts.of(values).at(index.replace(index < 0, len(table)))
    graph.annotate(_InlineTable(cost))
    return graph.constant(values).take(index)


def _fits_inline(graph: Graph, key_count: int, cost: int) -> bool:
    """Return whether a table is small enough for every instance to hold its own copy."""
    spent = sum(table.bytes_per_instance for table in graph.annotations(_InlineTable))
    return key_count <= _ALWAYS_INLINE or (key_count <= _INLINE_KEYS and spent + cost <= _INLINE_BUDGET)
