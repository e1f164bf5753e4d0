"""Finds the 64-bit keys of many combinations at once, each in a perfect hash table of its own.

A model makes hundreds of these lookups for each row, which is most of its work. So the tables' sizes are powers of two,
and no lookup divides or branches. A key's low bits choose a bucket, which has a multiplier. The high bits of their
product are the key's cell.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.perfect import find_salts
from gen_ensemble.data.columns import INT64, Array

_UINT64 = np.dtype(np.uint64)
_MOST_KEYS_PER_BUCKET = 3
_LEAST_CELLS_PER_KEY = 1.25
# Its bits look random: it is 2**64 over the golden ratio.
_SPREADER = 0x9E3779B97F4A7C15


def _bits_for(counts: Array) -> Array:
    """Return how many bits it takes to number so many things, and at least one."""
    return np.array([math.ceil(math.log2(max(count, 2))) for count in counts])


def _starts(sizes: Array) -> Array:
    return np.cumsum(sizes) - sizes


def _multipliers(salts: Array) -> Array:
    return (salts.astype(_UINT64) * np.uint64(2) + np.uint64(1)) * np.uint64(_SPREADER)


def read_table(table: Array, index: Value) -> Value:
    """Return `table[index]`. On one axis, GatherElements is several times faster than Gather."""
    found = index.graph.constant(table).op("GatherElements", index.reshape(-1))
    return found.op("Reshape", index.op("Shape", dtype=INT64))


@dataclass(frozen=True)
class GroupTables:
    # For each table, the logarithm of its number of buckets, and of cells.
    bucket_bits: Array
    cell_bits: Array
    # The buckets and the cells of all the tables, one table after another. An empty cell has the key 0.
    multipliers: Array
    keys: Array
    # For each table, the cell of each of its keys.
    cells: list[Array]

    @classmethod
    def of(cls, tables: Sequence[Array]) -> GroupTables:
        """Build the tables from the distinct int64 keys of each."""
        for room in (1, 2, 4, 8):
            if built := cls._attempt(tables, room):
                return built
        raise ValueError("the keys are not hashes")

    @classmethod
    def _attempt(cls, tables: Sequence[Array], room: int) -> GroupTables | None:
        counts = np.array([len(table) for table in tables])
        bucket_bits = _bits_for(counts * room / _MOST_KEYS_PER_BUCKET)
        cell_bits = _bits_for(counts * room * _LEAST_CELLS_PER_KEY)
        keys = np.concatenate(tables)
        buckets = (keys & np.repeat(2**bucket_bits - 1, counts)) + np.repeat(_starts(2**bucket_bits), counts)
        shifts = np.repeat(64 - cell_bits, counts).astype(np.uint8)
        first_cells = np.repeat(_starts(2**cell_bits), counts)

        def cells_of(rows: Array, salts: Array | int) -> Array:
            products = keys[rows].view(_UINT64) * _multipliers(np.atleast_1d(salts))
            return (products >> shifts[rows]).view(INT64) + first_cells[rows]

        found = find_salts(buckets, (2**bucket_bits).sum(), (2**cell_bits).sum(), cells_of)
        if found is None:
            return None
        salts, row_by_cell = found
        cells = cells_of(np.arange(len(keys)), salts[buckets]) - first_cells
        multipliers = _multipliers(salts).view(INT64)
        stored = np.append(keys, 0)[row_by_cell]
        return cls(bucket_bits, cell_bits, multipliers, stored, np.split(cells, np.cumsum(counts)[:-1]))

    def find(self, keys: Value) -> Value:
        """Return 1 plus the cell of each key, or 0 if its table lacks it. `keys` has a row for each table."""
        bucket_counts = 2**self.bucket_bits
        buckets = keys.op("BitwiseAnd", bucket_counts[:, None] - 1) + _starts(bucket_counts)[:, None]
        products = (keys * read_table(self.multipliers, buckets)).cast(_UINT64)
        cells = products.op("BitShift", products.like(64 - self.cell_bits[:, None]), direction="RIGHT").cast(INT64)
        stored = read_table(self.keys, cells + _starts(2**self.cell_bits)[:, None])
        return (cells + 1) * stored.equals(keys).cast(INT64)
