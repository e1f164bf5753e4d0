"""Emits TensorFlow's hash functions as ONNX nodes.

They work on unsigned 64-bit words. Those are held in int64 here, whose arithmetic wraps in the same way. The one-letter
names are those of the published algorithms.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.words import mix, rotate_right, signed, xor
from gen_ensemble.data.columns import INT32, INT64

_UINT64 = np.dtype(np.uint64)
# Three words hold the longest int64, of 20 characters.
_BYTES = 24


_K0, _K1, _K2 = map(signed, (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F))
_CAT = signed(0xC6A4A7935BD1E995)


def bucket(word: Value, count: int) -> Value:
    unsigned = word.cast(_UINT64)
    return unsigned.op("Mod", unsigned.like(count)).cast(INT64)


def concatenated(first: Value, second: Value) -> Value:
    """Combine two hashes, as TensorFlow's FingerprintCat64 does."""
    word = xor(xor(first, _CAT), mix(second * _CAT) * _CAT) * _CAT
    return mix(mix(word) * _CAT)


class Decimal:
    """The decimal text of some integers, as one row of bytes for each. `length` and every word are `[n, 1]`."""

    def __init__(self, numbers: Value) -> None:
        numbers = numbers.cast(INT64).reshape(-1).unsqueeze(1)
        negative = numbers < 0
        # The numbers are made negative, since the lowest int64 has no positive twin.
        leading = numbers.replace(~negative, numbers * -1).op("Div", 10 ** np.arange(19, dtype=INT64))
        digits = leading.op("Div", 10) * 10 - leading
        self.length = (leading < 0).cast(INT32).sum(1, keep=True).cast(INT64).at_least(1) + negative.cast(INT64)
        positions = np.arange(_BYTES)
        power = self.length - (positions + 1)
        text = digits.op("GatherElements", power.at_least(0).at_most(18), axis=1) + ord("0")
        text = text.replace(negative & numbers.graph.constant(positions == 0), ord("-"))
        self._bytes = text.replace(power < 0, 0)

    def word(self, start: Value | int, size: int = 8) -> Value:
        """Return `size` bytes from `start` as one little-endian integer."""
        positions = np.arange(size)
        if isinstance(start, Value):
            chosen = self._bytes.op("GatherElements", start.at_least(0) + positions, axis=1)
        else:
            chosen = self._bytes.slice(start, start + size, axis=1)
        return (chosen * 256**positions).op("CumSum", 1).slice(-1, axis=1)


def farmhash(text: Decimal) -> Value:
    """Return FarmHash's Fingerprint64, which has a formula for each range of lengths."""
    length = text.length
    factor = length * 2 + _K2

    def fold(first: Value, second: Value) -> Value:
        return mix(xor(second, mix(xor(first, second) * factor)) * factor) * factor

    low = text.word(0, 1) + text.word(length.op("Div", 2), 1) * 256
    high = length + text.word(length - 1, 1) * 4
    from_1 = mix(xor(low * _K2, high * _K0)) * _K2
    from_4 = fold(length + text.word(0, 4) * 8, text.word(length - 4, 4))
    head = text.word(0) + _K2
    tail = text.word(length - 8)
    from_8 = fold(rotate_right(tail, 37) * factor + head, (rotate_right(head, 25) + tail) * factor)
    a = text.word(0) * _K1
    b = text.word(8)
    c = tail * factor
    d = text.word(length - 16) * _K2
    from_17 = fold(rotate_right(a + b, 43) + rotate_right(c, 30) + d, a + rotate_right(b + _K2, 18) + c)
    return from_1.replace(length >= 4, from_4).replace(length >= 8, from_8).replace(length >= 17, from_17)


def _sip_rounds(state: Sequence[Value], count: int) -> list[Value]:
    a, b, c, d = state
    for _ in range(count):
        a = a + b
        c = c + d
        b = xor(rotate_right(b, 64 - 13), a)
        d = xor(rotate_right(d, 64 - 16), c)
        a = rotate_right(a, 32) + d
        c = c + b
        b = xor(rotate_right(b, 64 - 17), c)
        d = xor(rotate_right(d, 64 - 21), a)
        c = rotate_right(c, 32)
    return [a, b, c, d]


def siphash(text: Decimal, key: Sequence[int]) -> Value:
    """Return SipHash-2-4 under a key of two words."""
    seeds = np.frombuffer(b"somepseudorandomlygeneratedbytes", ">i8").tolist()
    state = [text.length.like(seed ^ key[number % 2]) for number, seed in enumerate(seeds)]
    last = text.length.op("Div", 8)
    for block in range(_BYTES // 8):
        word = text.word(8 * block)
        word = word.replace(last.equals(block), word + text.length * 2**56)
        a, *others = _sip_rounds([*state[:3], xor(state[3], word)], 2)
        state = [old.replace(last >= block, new) for old, new in zip(state, [xor(a, word), *others], strict=True)]
    a, b, c, d = _sip_rounds([state[0], state[1], xor(state[2], 0xFF), state[3]], 4)
    return xor(xor(a, b), xor(c, d))
