"""Builds left joins of request columns against a table that was stored with the workflow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.lookup import gather, lookup
from gen_ensemble.data.columns import INT64, Array, blank
from gen_ensemble.frontends.nvtabular.keys import find, read_keys
from gen_ensemble.frontends.nvtabular.lower import Site


@dataclass(frozen=True)
class Match:
    """The result of matching rows against a stored table, whose distinct keys are numbered from 0."""

    # For each row, this is the number of its key, or -1 if the table lacks that key.
    found: Value
    # For each stored row, this is the number of its key.
    numbers: Array
    rows: RowSpace

    @property
    def unique(self) -> bool:
        return not len(self.numbers) or int(self.numbers.max()) + 1 == len(self.numbers)

    @property
    def order(self) -> Array:
        """The indices of the stored rows, sorted by the number of their key."""
        return np.argsort(self.numbers, kind="stable")

    def gather(self, values: Array, missing: float) -> Value:
        return gather(values[self.order], self.found, missing)


def match(site: Site, columns: Sequence[Column], stored: Sequence[pa.ChunkedArray]) -> Match:
    """Match key columns against a table's stored keys. A null matches a null, as in a pandas merge."""
    found: Value | None = None
    numbers = np.empty(0, INT64)
    for column, keys in zip(columns, (read_keys(site, stored_column) for stored_column in stored), strict=True):
        distinct, inverse = np.unique(keys.known, return_inverse=True)
        stored_codes = np.full(len(keys.is_null), len(distinct), INT64)
        stored_codes[~keys.is_null] = inverse
        row_codes = find(site, column, distinct, 0, -1, len(distinct) if keys.is_null.any() else -1)
        if found is None:
            found = row_codes
            numbers = stored_codes
        else:
            # The keys are renumbered after each column, so that the product stays small.
            pairs, numbers = np.unique(numbers * (len(distinct) + 1) + stored_codes, return_inverse=True)
            found = lookup((found * (len(distinct) + 1) + row_codes).replace(row_codes < 0, -1), pairs)
    if found is None:
        raise site.error("it has no key columns")
    return Match(found, numbers, columns[0].rows)


def gather_column(site: Site, stored: pa.ChunkedArray, index: Value, rows: RowSpace) -> Column:
    """Return the stored value at each `index`, which has the shape `[rows, 1]`.

    An index of -1 gives a null, or an empty list in a list column.
    """
    graph = index.graph
    array = stored.combine_chunks()
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    offsets = None
    if pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
        lengths = np.append(pc.list_value_length(array).fill_null(0).to_numpy(), 0).astype(INT64)
        starts = np.cumsum(lengths) - lengths
        index = index.reshape(-1)
        index, offsets = ragged.spans(graph.constant(starts).take(index), graph.constant(lengths).take(index))
        array = array.flatten()
    keys = read_keys(site, pa.chunked_array([array]))
    dtype = keys.known.dtype
    null_value = np.nan if dtype.kind == "f" else blank(dtype)
    values = np.full(len(array), null_value, dtype)
    values[~keys.is_null] = keys.known
    null = None
    if dtype.kind != "f" and keys.is_null.any():
        null = graph.constant(np.append(keys.is_null, True)).take(index)
    elif dtype.kind != "f" and offsets is None:
        null = index < 0
    is_timestamp = pa.types.is_timestamp(array.type) or pa.types.is_date(array.type)
    return Column(gather(values, index, null_value), rows, offsets, null, timestamp=is_timestamp)
