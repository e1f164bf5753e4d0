"""Perfect hash tables for int32 keys, built by the "hash and displace" method.

Keys are divided into buckets. Each bucket gets a salt that hashes its keys to cells that no other key has.

Beyond the CPU's cache these tables beat LabelEncoder, since a cell holds both key and result, and the reads overlap.
Unlike a cuckoo table, they are built in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.cuckoo import prime_from
from gen_ensemble.data.columns import INT32, INT64, Array

_KEYS_PER_BUCKET = 3
_CELLS_PER_KEY = 1.2
_FULLEST_BUCKET = 24
# Keys are shifted to lie from 0 to _WORD, and results are below _HALF, so nothing overflows.
_HALF = 2**31
_WORD = 2**32 - 1
_MIXER = 0x61C88647
_SALTS = [turn * 0x2545F491 % _HALF for turn in range(5000)]


def _assign_cells(keys: Array) -> tuple[Array, Array] | None:
    bucket_count = prime_from(len(keys) // _KEYS_PER_BUCKET + 3)
    cell_count = prime_from(int(len(keys) * _CELLS_PER_KEY) + 9)
    return find_salts(
        keys % bucket_count,
        bucket_count,
        cell_count,
        lambda rows, salt: ((keys[rows] ^ salt) * _MIXER & _WORD) % cell_count,
    )


def find_salts(
    bucket_by_key: Array, bucket_count: int, cell_count: int, cells_of: Callable[[Array, int], Array]
) -> tuple[Array, Array] | None:
    """Return each bucket's salt, and each cell's row or -1. Return None if some bucket finds no salt.

    `cells_of` hashes the keys of some rows with a salt. The fullest buckets choose first, while most cells are free.
    """
    order = np.argsort(bucket_by_key, kind="stable")
    sizes = np.bincount(bucket_by_key)[bucket_by_key[order]]
    if not len(sizes) or sizes.max() > _FULLEST_BUCKET:
        return None
    salts = np.zeros(bucket_count, INT32)
    rows = np.full(cell_count, -1, INT32)
    for size in range(sizes.max(), 0, -1):
        # Each row has the keys of one bucket that still needs a salt.
        waiting = order[sizes == size].reshape(-1, size)
        for salt in _SALTS:
            wanted = cells_of(waiting, salt)
            free = np.flatnonzero((rows[wanted] < 0).all(axis=1))
            rows[wanted[free]] = waiting[free]
            # Keys may have taken the same cell. A bucket that lost any cell gives up the rest, and tries the next salt.
            kept_cell = rows[wanted[free]] == waiting[free]
            is_settled = kept_cell.all(axis=1)
            rows[wanted[free][kept_cell & ~is_settled[:, None]]] = -1
            salts[bucket_by_key[waiting[free[is_settled], 0]]] = salt
            waiting = np.delete(waiting, free[is_settled], axis=0)
            if not len(waiting):
                break
        else:
            return None
    return salts, rows


def encode(matrix: Value, tables: Sequence[tuple[Array, Array]], missing: int) -> Value | None:
    """Look each row of `matrix` up in its own table of keys and results, and return the results or `missing`.

    Return None if the keys or the results do not suit this kind of table.
    """
    salts = []
    cells = []
    for keys, results in tables:
        assigned = _assign_cells(keys + _HALF)
        if assigned is None or results.min() < 0 or results.max() >= _HALF:
            return None
        bucket_salts, row_by_cell = assigned
        salts.append(bucket_salts)
        # An empty cell repeats the last key with its result, so it can answer nothing wrong.
        cells.append(((keys + _HALF) * _HALF + results)[row_by_cell])
    shape = matrix.op("Shape")
    values = matrix + _HALF

    def read(parts: list[Array], hashed: Value) -> Value:
        """Read each row of `hashed` in its own one of `parts`, modulo that part's length."""
        sizes = np.array([[len(part)] for part in parts])
        index = (hashed.op("Mod", sizes) + (np.cumsum(sizes, axis=0) - sizes)).reshape(-1)
        found = matrix.graph.constant(np.concatenate(parts)).op("GatherElements", index)
        return found.op("Reshape", shape, allowzero=1).cast(INT64)

    cell = read(cells, (values.op("BitwiseXor", read(salts, values)) * _MIXER).op("BitwiseAnd", _WORD))
    result = cell.op("BitwiseAnd", _HALF - 1)
    # This is the result where the cell holds the value's key, and else `missing`. Where is several times slower.
    return (result - missing) * (cell - result).equals(values * _HALF).cast(INT64) + missing
