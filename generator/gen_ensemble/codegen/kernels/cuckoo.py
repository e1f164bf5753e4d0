"""A hash table that ONNX can probe in constant time: each key lies in one of two cells."""

from __future__ import annotations

import itertools
import math
import tempfile

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT32, INT64, Array
from gen_ensemble.errors import Error

# Keys handled at a time, which bounds the temporary arrays.
CHUNK = 1 << 21
_ROUNDS = 500
_ATTEMPTS = 12


def prime_from(start: int) -> int:
    return next(n for n in itertools.count(start) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def empty_cells(count: int) -> Array:
    """All -1. A large table is built in a file, so that the build's own memory stays small."""
    if count < 8 * CHUNK:
        return np.full(count, -1, INT32)
    with tempfile.TemporaryFile() as file:
        cells = np.memmap(file, INT32, "w+", shape=count)
    cells[:] = -1
    return cells


def _fill(hashes: Array, sizes: tuple[int, int]) -> Array | None:
    """Each cell's row, or -1. None if these sizes leave some key without a cell."""
    cells = empty_cells(sum(sizes))
    for start in range(0, len(hashes), CHUNK):
        homeless = np.arange(start, min(start + CHUNK, len(hashes)), dtype=INT32)
        for turn in range(_ROUNDS):
            side = turn % 2
            wanted = hashes[homeless] % sizes[side] + side * sizes[0]
            evicted = cells[wanted]
            cells[wanted] = homeless
            won = cells[wanted] == homeless
            homeless = np.concatenate([homeless[~won], evicted[won & (evicted >= 0)]])
            if not len(homeless):
                break
        else:
            return None
    return cells


def _table(hashes: Array) -> list[Array]:
    """Its two sides. A key's cell in each is the key modulo that side's length."""
    for attempt in range(_ATTEMPTS):
        first = prime_from(int(len(hashes) * (1.15 + 0.1 * attempt)) + 11 + 7 * attempt)
        cells = _fill(hashes, (first, prime_from(first + first // 13 + 1)))
        if cells is not None:
            return [cells[:first], cells[first:]]
    raise Error("cannot build a hash table for these keys", "Check that no key is stored several times.")


def find(values: Value, keys: Array) -> Value:
    """The row of each value in `keys`, or -1, as int32."""
    graph, flat = values.graph, values.reshape(-1)
    stored = graph.constant(keys)
    # On one axis, GatherElements is several times faster than Gather, which copies each element by a call.
    first, second = (graph.constant(side).op("GatherElements", flat % len(side)) for side in _table(keys))
    # An empty cell reads the last key, but matches nothing: a stored key's first cell is never empty.
    rows = second.replace(stored.op("GatherElements", first).equals(flat), first)
    rows = rows.like(-1).replace(stored.op("GatherElements", rows).equals(flat), rows)
    return rows.op("Reshape", values.op("Shape", dtype=INT64), allowzero=1)
