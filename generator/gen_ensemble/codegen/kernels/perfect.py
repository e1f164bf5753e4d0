"""Perfect hash tables for int32 keys, by hash and displace: a bucket's salt leads its keys to cells of their own.

Beyond the CPU's cache they beat LabelEncoder, since a cell holds both key and result, and the reads overlap. Unlike a
cuckoo table, they are built in memory.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.cuckoo import prime_from
from gen_ensemble.data.columns import INT32, INT64, Array

_KEYS_PER_BUCKET, _CELLS_PER_KEY = 3, 1.2
_FULLEST_BUCKET = 24
# Keys are shifted to lie from 0 to _WORD, and results are below _HALF, so nothing overflows.
_HALF, _WORD, _MIXER = 2**31, 2**32 - 1, 0x61C88647
_SALTS = [turn * 0x2545F491 % _HALF for turn in range(5000)]


def _place(keys: Array) -> tuple[Array, Array] | None:
    """Each bucket's salt, and each cell's row or -1. The fullest buckets choose first."""
    buckets, cells = prime_from(len(keys) // _KEYS_PER_BUCKET + 3), prime_from(int(len(keys) * _CELLS_PER_KEY) + 9)
    homes = keys % buckets
    order = np.argsort(homes, kind="stable")
    sizes = np.bincount(homes)[homes[order]]
    if not len(keys) or sizes.max() > _FULLEST_BUCKET:
        return None
    salts, rows = np.zeros(buckets, INT32), np.full(cells, -1, INT32)
    for size in range(sizes.max(), 0, -1):
        waiting = order[sizes == size].reshape(-1, size)
        for salt in _SALTS:
            wanted = ((keys[waiting] ^ salt) * _MIXER & _WORD) % cells
            free = np.flatnonzero((rows[wanted] < 0).all(axis=1))
            rows[wanted[free]] = waiting[free]
            got = rows[wanted[free]] == waiting[free]
            whole = got.all(axis=1)
            rows[wanted[free][got & ~whole[:, None]]] = -1
            salts[homes[waiting[free[whole], 0]]] = salt
            waiting = np.delete(waiting, free[whole], axis=0)
            if not len(waiting):
                break
        else:
            return None
    return salts, rows


def encode(matrix: Value, tables: Sequence[tuple[Array, Array]], missing: int) -> Value | None:
    """Looks each row of `matrix` up in its own keys and results. None if those do not suit this kind of table."""
    salts, cells = [], []
    for keys, results in tables:
        placed = _place(keys + _HALF)
        if placed is None or results.min() < 0 or results.max() >= _HALF:
            return None
        salts.append(placed[0])
        # An empty cell repeats the last key with its result, so it can answer nothing wrong.
        cells.append(((keys + _HALF) * _HALF + results)[placed[1]])
    shape, values = matrix.op("Shape"), matrix + _HALF

    def read(parts: list[Array], hashed: Value) -> Value:
        sizes = np.array([[len(part)] for part in parts])
        index = (hashed.op("Mod", sizes) + (np.cumsum(sizes, axis=0) - sizes)).reshape(-1)
        found = matrix.graph.constant(np.concatenate(parts)).op("GatherElements", index)
        return found.op("Reshape", shape, allowzero=1).cast(INT64)

    cell = read(cells, (values.op("BitwiseXor", read(salts, values)) * _MIXER).op("BitwiseAnd", _WORD))
    result = cell.op("BitwiseAnd", _HALF - 1)
    # Several times faster than Where.
    return (result - missing) * (cell - result).equals(values * _HALF).cast(INT64) + missing
