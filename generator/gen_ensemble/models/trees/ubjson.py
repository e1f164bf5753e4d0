"""Reads Universal Binary JSON, one of XGBoost's formats. Typed arrays, most of a large model, become NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

_NUMBERS = {b"i": ">i1", b"U": ">u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def loads(data: bytes) -> Any:
    """Parse a document. Anything that is not UBJSON raises ValueError or LookupError."""
    return _Reader(data).value()


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = memoryview(data)
        self._position = 0

    def _take(self, count: int) -> memoryview:
        if not 0 <= count <= len(self._data) - self._position:
            raise ValueError("it ends too soon")
        self._position += count
        return self._data[self._position - count : self._position]

    def _skip(self, mark: bytes) -> bool:
        """Pass over the next byte if it is `mark`, and return whether it was."""
        found = self._data[self._position : self._position + 1] == mark
        self._position += found
        return found

    def _numbers(self, kind: bytes, count: int) -> Any:
        dtype = np.dtype(_NUMBERS[kind])
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _text(self) -> str:
        return str(self._take(self.value()), "utf-8")

    def value(self) -> Any:
        kind = bytes(self._take(1))
        if kind in _NUMBERS:
            return self._numbers(kind, 1).item()
        if kind == b"S":
            return self._text()
        if kind == b"{":
            return {self._text(): self.value() for _ in iter(lambda: self._skip(b"}"), True)}
        if kind != b"[":
            return _CONSTANTS[kind]
        # An array may state the type of its elements after `$`, and their number after `#`.
        typed = bytes(self._take(1)) if self._skip(b"$") else None
        if not self._skip(b"#"):
            return [self.value() for _ in iter(lambda: self._skip(b"]"), True)]
        return self._numbers(typed, self.value()) if typed else [self.value() for _ in range(self.value())]
