"""Emits the nodes that turn strings into their UTF-8 bytes, for which ONNX has no operator.

Strings are split into characters, and a small table gives the bytes of ASCII. A table of all other characters would
take megabytes. Their bytes are instead recovered from their MurmurHash3, which the runtime does compute: each step of
that hash can be undone if its input has at most four bytes.
"""

from __future__ import annotations

import numpy as np

from gen_ensemble.codegen.expressions.characters import characters
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.hashing import murmur3
from gen_ensemble.codegen.kernels.lookup import lookup
from gen_ensemble.codegen.kernels.strings import has_more_bytes
from gen_ensemble.codegen.kernels.words import shift_right, xor
from gen_ensemble.data.columns import INT32, INT64, STRING

# These are the codes of the padding after a string's last character, and of a character beyond ASCII.
_PADDING = -1
_NOT_ASCII = -2
_PADDING_AND_ASCII = np.array(["", *map(chr, range(128))], STRING)
_LOW_32_BITS = 2**32 - 1


def utf8_bytes(texts: Value) -> list[Value]:
    """Return a run of bytes, where each string starts in it, and each string's length. All are 1-D int64.

    Call this function within `strings.by_length`, since it pads every string to the longest.
    """
    cells = characters(texts)
    codes = lookup(cells, _PADDING_AND_ASCII, _PADDING, _NOT_ASCII)
    flat_codes = codes.reshape(-1)
    is_wide = flat_codes.equals(_NOT_ASCII)

    def only_ascii() -> list[Value]:
        lengths = (codes > _PADDING).cast(INT32).sum(1).cast(INT64)
        return [flat_codes.at_least(0), cells.size().arange() * cells.size(1), lengths]

    def any_text() -> list[Value]:
        wide_places = flat_codes.size().arange().compress(is_wide)
        wide_words, wide_sizes = _character_bytes(cells.reshape(-1).take(wide_places))
        words = flat_codes.op("ScatterElements", wide_places, wide_words)
        sizes = (flat_codes > _PADDING).cast(INT64).op("ScatterElements", wide_places, wide_sizes)
        four_bytes = words.unsqueeze(1).op("Div", 256 ** np.arange(4)).op("BitwiseAnd", 255)
        in_use = sizes.unsqueeze(1) > np.arange(4)
        lengths = sizes.op("Reshape", codes.op("Shape")).sum(1)
        return [four_bytes.reshape(-1).compress(in_use.reshape(-1)), lengths.op("CumSum", 0, exclusive=1), lengths]

    has_wide = is_wide.cast(INT32).sum(0) > 0
    return [result.shaped(-1) for result in texts.graph.choose(has_wide, any_text, only_ascii)]


def _character_bytes(wide: Value) -> tuple[Value, Value]:
    """Return the bytes of each character beyond ASCII as one little-endian integer, and how many they are."""
    has_four = has_more_bytes(wide, 3)
    sizes = has_more_bytes(wide, 2).cast(INT64) + has_four.cast(INT64) + 2
    # This undoes the hash's last steps, which scramble its state and the length.
    state = _undo_product(_undo_fold(murmur3(wide), 16), 0xC2B2AE35)
    state = _undo_product(_undo_fold(state, 13), 0x85EBCA6B)
    state = xor(_undo_fold(state, 16), sizes)
    # Four bytes are a whole block, which is mixed once more than a shorter rest.
    block = state.replace(has_four, _undo_rotation(_undo_product(state - 0xE6546B64, 5), 13))
    return _undo_product(_undo_rotation(_undo_product(block, 0x1B873593), 15), 0xCC9E2D51), sizes


def _undo_product(word: Value, factor: int) -> Value:
    return (word * pow(factor, -1, 2**32)).op("BitwiseAnd", _LOW_32_BITS)


def _undo_fold(word: Value, bits: int) -> Value:
    """Return the 32-bit `x` for which `x ^ (x >> bits)` is `word`."""
    original = word
    for shift in range(bits, 32, bits):
        original = xor(original, shift_right(word, shift))
    return original


def _undo_rotation(word: Value, bits: int) -> Value:
    """Rotate 32 bits to the right, by shifting two copies that lie side by side."""
    return shift_right(word * (2**32 + 1), bits).op("BitwiseAnd", _LOW_32_BITS)
