"""Left joins against a stored table."""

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
    """The table's distinct keys are numbered from 0."""

    found: Value  # for each row, its key's number or -1
    numbers: Array  # for each stored row, its key's number
    rows: RowSpace

    @property
    def unique(self) -> bool:
        return not len(self.numbers) or int(self.numbers.max()) + 1 == len(self.numbers)

    @property
    def order(self) -> Array:
        """The stored rows, by key number."""
        return np.argsort(self.numbers, kind="stable")

    def gather(self, values: Array, missing: float) -> Value:
        return gather(values[self.order], self.found, missing)


def match(site: Site, columns: Sequence[Column], stored: Sequence[pa.ChunkedArray]) -> Match:
    """Null matches null, as in a pandas merge."""
    found: Value | None = None
    numbers = np.empty(0, INT64)
    for column, keys in zip(columns, (read_keys(site, one) for one in stored), strict=True):
        distinct, inverse = np.unique(keys.known, return_inverse=True)
        codes = np.full(len(keys.is_null), len(distinct), INT64)
        codes[~keys.is_null] = inverse
        code = find(site, column, distinct, 0, -1, len(distinct) if keys.is_null.any() else -1)
        if found is None:
            found = code
            numbers = codes
        else:  # renumbered at each column, so that the product stays small
            pairs, numbers = np.unique(numbers * (len(distinct) + 1) + codes, return_inverse=True)
            found = lookup((found * (len(distinct) + 1) + code).replace(code < 0, -1), pairs)
    if found is None:
        raise site.error("it has no key columns")
    return Match(found, numbers, columns[0].rows)


def joined(site: Site, stored: pa.ChunkedArray, index: Value, rows: RowSpace) -> Column:
    """The stored value at each of `index`, which is `[rows, 1]`. -1 gives null, or an empty list."""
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
    absent = np.nan if dtype.kind == "f" else blank(dtype)
    values = np.full(len(array), absent, dtype)
    values[~keys.is_null] = keys.known
    null = None
    if dtype.kind != "f" and keys.is_null.any():
        null = graph.constant(np.append(keys.is_null, True)).take(index)
    elif dtype.kind != "f" and offsets is None:
        null = index < 0
    timestamp = pa.types.is_timestamp(array.type) or pa.types.is_date(array.type)
    return Column(gather(values, index, absent), rows, offsets, null, timestamp=timestamp)
