"""A cuckoo hash table of int64 keys, which ONNX can probe in constant time.

The table has two sides of prime lengths. A key lies in one of two cells: its remainder by either side's length. A cell
holds the key's row, or -1.
"""

from __future__ import annotations

import itertools
import math
import tempfile

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT32, INT64, Array
from gen_ensemble.errors import Error

# This many keys are handled at a time, which bounds the temporary arrays.
CHUNK = 1 << 21
_ROUNDS = 500
_ATTEMPTS = 12


def prime_from(start: int) -> int:
    """Return the smallest prime that is at least `start`."""
    return next(
        number
        for number in itertools.count(start)
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
    )


def empty_cells(count: int) -> Array:
    """Return cells that are all -1. A large table is built in a file, so that the build's own memory stays small."""
    if count < 8 * CHUNK:
        return np.full(count, -1, INT32)
    with tempfile.TemporaryFile() as file:
        cells = np.memmap(file, INT32, "w+", shape=count)
    cells[:] = -1
    return cells


def _fill(hashes: Array, sizes: tuple[int, int]) -> Array | None:
    """Return the cells of both sides, or None if these sizes leave some key without a cell.

    In each round, the keys that have no cell take theirs on one side. The keys that they evict try the other side next.
    """
    cells = empty_cells(sum(sizes))
    for start in range(0, len(hashes), CHUNK):
        unplaced = np.arange(start, min(start + CHUNK, len(hashes)), dtype=INT32)
        for turn in range(_ROUNDS):
            side = turn % 2
            wanted = hashes[unplaced] % sizes[side] + side * sizes[0]
            evicted = cells[wanted]
            cells[wanted] = unplaced
            won = cells[wanted] == unplaced
            unplaced = np.concatenate([unplaced[~won], evicted[won & (evicted >= 0)]])
            if not len(unplaced):
                break
        else:
            return None
    return cells


def _table(hashes: Array) -> list[Array]:
    """Return the table's two sides. They grow until every key has a cell."""
    for attempt in range(_ATTEMPTS):
        first_size = prime_from(int(len(hashes) * (1.15 + 0.1 * attempt)) + 11 + 7 * attempt)
        cells = _fill(hashes, (first_size, prime_from(first_size + first_size // 13 + 1)))
        if cells is not None:
            return [cells[:first_size], cells[first_size:]]
    raise Error("cannot build a hash table for these keys", "Check that no key is stored several times.")


def find(values: Value, keys: Array) -> Value:
    """Return the row of each value in `keys`, or -1, as int32."""
    graph = values.graph
    flat = values.reshape(-1)
    stored = graph.constant(keys)
    # On one axis, GatherElements is several times faster than Gather, which copies each element by a call.
    first, second = (graph.constant(side).op("GatherElements", flat % len(side)) for side in _table(keys))
    # An empty cell reads the last key, but matches nothing: a stored key's first cell is never empty.
    rows = second.replace(stored.op("GatherElements", first).equals(flat), first)
    rows = rows.like(-1).replace(stored.op("GatherElements", rows).equals(flat), rows)
    return rows.op("Reshape", values.op("Shape", dtype=INT64), allowzero=1)
