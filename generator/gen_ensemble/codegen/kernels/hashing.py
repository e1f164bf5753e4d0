"""Emits MurmurHash3 (x86, 32 bits) of a value's bytes, as cuDF computes it."""

from __future__ import annotations

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT32, INT64

_WORD = 2**32 - 1
_GOLDEN_RATIO = 0x9E3779B9


def murmur3(values: Value, seed: int = 0) -> Value:
    """Return each value's hash as an int64, from 0 to 2**32 - 1."""
    size = values.dtype.itemsize
    if size < 4:
        return _short_murmur3(values.cast(INT64).op("BitwiseAnd", 256**size - 1), size)
    if values.dtype.kind == "u":
        values = values.cast(INT32 if size == 4 else INT64)
    elif values.dtype.kind == "f":
        values = values.replace(values.equals(0), 0)  # -0.0 hashes as 0.0
    hashed = values.op("MurmurHash3", dtype=np.dtype(np.uint32), domain="com.microsoft", seed=seed, positive=1)
    return hashed.cast(INT64)


def _short_murmur3(word: Value, size: int) -> Value:
    """Hash a value of one or two bytes by arithmetic, since ONNX Runtime's operator refuses those."""

    def times(value: Value, factor: int) -> Value:
        return (value * factor).op("BitwiseAnd", _WORD)

    def fold(value: Value, bits: int) -> Value:
        return value.op("BitwiseXor", value.op("Div", 2**bits))

    word = times(word, 0xCC9E2D51)
    word = times(times(word, 2**15) + word.op("Div", 2**17), 0x1B873593).op("BitwiseXor", size)
    return fold(times(fold(times(fold(word, 16), 0x85EBCA6B), 13), 0xC2B2AE35), 16)


def hash_column(column: Column, legacy: bool) -> Value:
    """Hash a column. A null hashes to the largest value, and `legacy` adds the constant that older cuDF does."""
    hashed = murmur3(column.values)
    nulls = column.nulls
    hashed = hashed.replace(nulls, _WORD) if nulls else hashed
    return (hashed + _GOLDEN_RATIO).op("BitwiseAnd", _WORD) if legacy else hashed
