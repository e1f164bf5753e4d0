"""Emits the arithmetic of hash functions on unsigned 64-bit words.

The words are held in int64, whose sums and products wrap in the same way.
"""

from __future__ import annotations

import numpy as np

from gen_ensemble.codegen.graph import Operand, Value
from gen_ensemble.data.columns import INT64


def signed(word: int) -> int:
    """Return the int64 that has the lowest 64 bits of a number."""
    return (word + 2**63) % 2**64 - 2**63


def xor(word: Value, other: Operand) -> Value:
    return word.op("BitwiseXor", word.like(other))


def shift_right(word: Value, bits: int) -> Value:
    unsigned = word.cast(np.dtype(np.uint64))
    return unsigned.op("BitShift", unsigned.like(bits), direction="RIGHT").cast(INT64)


def rotate_right(word: Value, bits: int) -> Value:
    return shift_right(word, bits) + word * signed(1 << (64 - bits))


def mix(word: Value) -> Value:
    """Fold a word's high bits into its low ones, as CityHash and FarmHash do."""
    return xor(word, shift_right(word, 47))
