"""Sorts a table's rows by key columns and finds its groups. NaN counts as null throughout."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import Array


def has_key(table: pa.Table, keys: Sequence[str]) -> Array:
    """Returns a mask of the rows in which no key is null. A workflow that groups rows drops the others."""
    mask = np.ones(len(table), bool)
    for name in keys:
        mask &= ~pc.is_null(table[name], nan_is_null=True).to_numpy()
    return mask


def sort_order(table: pa.Table, keys: Sequence[str]) -> Array:
    """Returns the row indices in a stable, ascending order by the keys, with nulls last."""
    columns = pa.table({name: _nan_as_null(table[name].combine_chunks()) for name in keys})
    return pc.sort_indices(columns, [(name, "ascending") for name in keys]).to_numpy().astype(np.int64)


def group_rows(table: pa.Table, keys: Sequence[str]) -> tuple[Array, Array]:
    """Returns the sort order and the groups' offsets: group `n` is `order[offsets[n] : offsets[n + 1]]`."""
    order = sort_order(table, keys)
    is_offset = np.zeros(len(table) + 1, bool)
    is_offset[[0, -1]] = True
    for name in keys:
        column = _nan_as_null(table[name].combine_chunks()).take(order)
        current = column[1:]
        previous = column[:-1]
        differs = pc.coalesce(pc.not_equal(current, previous), pc.xor(current.is_null(), previous.is_null()))
        is_offset[1:-1] |= differs.to_numpy(zero_copy_only=False)
    return order, np.flatnonzero(is_offset)


def _nan_as_null(array: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_nan(array), None, array) if pa.types.is_floating(array.type) else array
