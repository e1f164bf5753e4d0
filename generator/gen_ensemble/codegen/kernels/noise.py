"""Emits the noise behind `explore`. It is a hash of a seed and an item, so that a request can be repeated."""

from __future__ import annotations

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.hashing import hash_column, murmur3
from gen_ensemble.data.columns import FLOAT64, INT64


def _hashed(column: Column) -> Value:
    """Hash a column, so that an integer has the same hash in a type of any width."""
    if column.dtype.kind in "iub":
        column = column.computed(column.values.cast(INT64), column.null)
    return hash_column(column, legacy=False).reshape(-1)


def gumbel(seed: Column, item: Column) -> Value:
    """Return Gumbel noise. Sorting by logits plus this noise samples from their softmax, without replacement."""
    # The outer hash mixes what the inner one leaves alike for neighbouring ids.
    uniform = (murmur3(_hashed(seed) * 2**32 + _hashed(item)).cast(FLOAT64) + 0.5) / 2**32
    return uniform.op("Log").op("Neg").op("Log").op("Neg")
