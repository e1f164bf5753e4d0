"""Reads the key columns of stored tables, and looks a column's values up among them."""

from __future__ import annotations

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.lookup import find_keys
from gen_ensemble.data.columns import FLOAT64, STRING, Array
from gen_ensemble.frontends.nvtabular.filled import FilledText
from gen_ensemble.frontends.nvtabular.integers import refuse_rounded_keys, were_rounded
from gen_ensemble.frontends.nvtabular.lower import Site


@dataclass(frozen=True)
class Keys:
    """A stored key column, split into its values and its null mask."""

    # These are the keys that are not null.
    known: Array
    is_null: Array


def read_keys(site: Site, stored: pa.ChunkedArray) -> Keys:
    """Convert a stored key column to the type in which a request sends it, or refuse keys that no tensor can hold."""
    if pa.types.is_dictionary(stored.type):
        stored = stored.cast(stored.type.value_type)
    is_null = pc.is_null(stored, nan_is_null=True)
    known = stored.filter(pc.invert(is_null))
    if pa.types.is_null(known.type):
        known = known.cast(pa.string())
    try:
        known = _as_sent(known)
    except pa.ArrowInvalid as error:
        remedy = "Convert the column to text or to integers, and fit again."
        raise site.error(f"its keys are of type {known.type}, and no tensor can hold them: {error}", remedy) from error
    if pa.types.is_string(known.type) or pa.types.is_large_string(known.type):
        if pc.any(pc.match_substring(known, "\0")).as_py():
            raise site.error(
                "a key contains a NUL character, at which Triton cuts strings short",
                "Clean the column and fit again.",
            )
    elif len(known) and (isinstance(known.type, pa.BaseExtensionType) or known[:1].to_numpy().dtype.kind not in "biuf"):
        raise site.error(f"its keys are of type {known.type}, which no tensor can hold")
    return Keys(known.to_numpy(), is_null.to_numpy())


def _as_sent(keys: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast keys to the type of their tensor.

    Times and durations are sent as nanoseconds, decimals as whole numbers, and bytes as UTF-8.
    """
    key_type = keys.type
    if pa.types.is_timestamp(key_type) or pa.types.is_date(key_type):
        return keys.cast(pa.timestamp("ns", getattr(key_type, "tz", None))).cast(pa.int64())
    if pa.types.is_duration(key_type):
        return keys.cast(pa.duration("ns")).cast(pa.int64())
    if pa.types.is_decimal(key_type):
        return keys.cast(pa.int64())
    return keys.cast(pa.large_string()) if key_type in (pa.binary(), pa.large_binary()) else keys


def find(site: Site, column: Column, known: Array, first: int, missing: int, null: int) -> Value:
    """Return `first + i` where the value is `known[i]`, `null` where it is null, and `missing` elsewhere."""
    values = column.values
    if not len(known):
        known = known.astype(values.dtype)
    if (values.dtype == STRING) != (known.dtype == STRING):
        raise site.error(f"the column is of type {column.type}, but its stored keys are not")
    site.resolver.check_keys(column.source, known)
    if column.filled:
        site.resolver.check_keys(column.filled[0], known[known != column.filled[1]])
    if isinstance(column, FilledText):
        # The number that filled the text is not a null, and it equals no text key.
        null = missing
    refuse_rounded_keys(site, column, known)
    if were_rounded(site, known) and not column.source:
        known = known.astype(FLOAT64)
    return find_keys(column, known, first, missing, null)
