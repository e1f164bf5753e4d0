"""Emits the hash by which CatBoost knows a category: the low 32 bits of the first version of CityHash64.

That has a formula for each range of lengths. The one-letter names are those of the published algorithm.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.strings import by_length
from gen_ensemble.codegen.kernels.words import mix, rotate_right, signed, xor
from gen_ensemble.data.columns import INT32, INT64
from gen_ensemble.models.catboost.utf8 import utf8_bytes

_K0, _K1, _K2, _K3 = map(signed, (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F, 0xC949D7C7509E6557))
_FOLD = signed(0x9DDFEA08EB382D69)
_CHUNK = 64


def category_hashes(texts: Value) -> Value:
    """Return the hash of each string as int32, in the same shape. There must be at least one string."""
    # Rows share most of their categories, and finding those that are distinct is cheaper than hashing them all.
    distinct, _, places = texts.graph.ops("Unique", texts.reshape(-1), dtypes=[None, INT64, INT64])
    (hashes,) = by_length(distinct, lambda batch: [_city_hash(_Bytes(batch))], [INT64])
    return hashes.cast(INT32).op("GatherElements", places).op("Reshape", texts.op("Shape", dtype=INT64))


class _Bytes:
    """The bytes of some strings. A read may pass either end of a short string, and then gives bytes of no meaning."""

    def __init__(self, texts: Value) -> None:
        stream, self._starts, self.length = utf8_bytes(texts)
        self._ends = self._starts + self.length
        # Each place gets the word of eight bytes that starts there, so that any read is one gather.
        self._words = stream.append(np.zeros(_CHUNK + 8, INT64))
        for size in (1, 2, 4):
            self._words = self._words.slice(0, -size) + self._words.slice(size) * 256**size

    def word(self, offset: Value | int, size: int = 8) -> Value:
        """Return `size` bytes of each string as a little-endian integer. A negative constant counts from the end."""
        origin = self._ends if isinstance(offset, int) and offset < 0 else self._starts
        word = self._words.op("GatherElements", origin + offset)
        return word if size == 8 else word.op("BitwiseAnd", 256**size - 1)


def _city_hash(text: _Bytes) -> Value:
    length = text.length
    hashes = length.like(_K2).replace(length >= 1, _from_1(text))
    hashes = hashes.replace(length >= 4, _fold(length + text.word(0, 4) * 8, text.word(-4, 4)))
    for least, formula in ((9, _from_9), (17, _from_17), (33, _from_33), (65, _from_65)):
        hashes = _replace_if_any(hashes, length >= least, functools.partial(formula, text))
    return hashes


def _replace_if_any(values: Value, mask: Value, compute: Callable[[], Value]) -> Value:
    """Replace the masked values by those of `compute`, which does not run if there are none."""
    is_needed = mask.cast(INT32).sum(0) > 0
    return values.graph.choose(is_needed, lambda: [values.replace(mask, compute())], lambda: [values])[0].shaped(-1)


def _fold(low: Value, high: Value) -> Value:
    """Hash two words into one."""
    return mix(xor(high, mix(xor(low, high) * _FOLD)) * _FOLD) * _FOLD


def _from_1(text: _Bytes) -> Value:
    y = text.word(0, 1) + text.word(text.length.op("Div", 2), 1) * 256
    z = text.length + text.word(-1, 1) * 4
    return mix(xor(y * _K2, z * _K3)) * _K2


def _from_9(text: _Bytes) -> Value:
    last = text.word(-8)
    word = (last + text.length).cast(np.dtype(np.uint64))
    bits = text.length.at_least(9).at_most(16)
    right = word.op("BitShift", word.like(bits), direction="RIGHT").cast(INT64)
    left = word.op("BitShift", word.like(bits * -1 + 64), direction="LEFT").cast(INT64)
    return xor(_fold(text.word(0), right + left), last)


def _from_17(text: _Bytes) -> Value:
    a = text.word(0) * _K1
    b = text.word(8)
    c = text.word(-8) * _K2
    d = text.word(-16) * _K0
    low = rotate_right(a - b, 43) + rotate_right(c, 30) + d
    return _fold(low, a + rotate_right(xor(b, _K3), 20) - c + text.length)


def _from_33(text: _Bytes) -> Value:
    def half(a: Value, second: Value, third: Value, z: Value) -> tuple[Value, Value]:
        total = a + second + third
        spread = rotate_right(a + z, 52) + rotate_right(a, 37) + rotate_right(a + second, 7) + rotate_right(total, 31)
        return total + z, spread

    seed = (text.length + text.word(-16)) * _K0
    v0, v1 = half(text.word(0) + seed, text.word(8), text.word(16), text.word(24))
    w0, w1 = half(text.word(16) + text.word(-32), text.word(-24), text.word(-16), text.word(-8))
    r = mix((v0 + w1) * _K2 + (w0 + v1) * _K0)
    return mix(r * _K0 + v1) * _K2


def _weak_hash(text: _Bytes, offset: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """Hash 32 bytes and two seeds into two words."""
    first, second, third, fourth = (text.word(offset + step) for step in range(0, 32, 8))
    start = a + first
    total = start + second + third
    return total + fourth, rotate_right(b + start + fourth, 21) + rotate_right(total, 44) + start


def _from_65(text: _Bytes) -> Value:
    """Hash each string's end, and then each of its chunks."""
    length = text.length
    y = xor(text.word(-16), _K1)
    v0, v1 = _weak_hash(text, length - 64, length, y)
    w0, w1 = _weak_hash(text, length - 32, length * _K1, length.like(_K0))
    z = xor(text.word(-56), _K0) + mix(v1) * _K1
    x = rotate_right(z + text.word(0), 39) * _K1
    chunk_counts = (length - 1).op("Div", _CHUNK)

    def next_chunk(number: Value, *state: Value) -> tuple[Value, list[Value]]:
        x, y, z, v0, v1, w0, w1 = state
        has_chunk = chunk_counts > number
        offset = has_chunk.cast(INT64) * (number * _CHUNK)
        x = xor(rotate_right(x + y + v0 + text.word(offset + 16), 37) * _K1, w1)
        y = xor(rotate_right(y + v1 + text.word(offset + 48), 42) * _K1, v0)
        z = rotate_right(xor(z, w0), 33)
        # The next round has x and z in each other's places.
        updated = [z, y, x, *_weak_hash(text, offset, v1 * _K1, x + w0), *_weak_hash(text, offset + 32, z + w1, y)]
        has_more = (chunk_counts > number + 1).cast(INT32).sum(0) > 0
        return has_more, [old.replace(has_chunk, new) for old, new in zip(state, updated, strict=True)]

    first_state = [x, rotate_right(y, 33) * _K1, z, v0, v1, w0, w1]
    x, y, z, v0, v1, w0, w1 = length.graph.loop(length.like(2**62), first_state, next_chunk)
    return _fold(_fold(v0, w0) + mix(y) * _K1 + z, _fold(v1, w1) + x)
