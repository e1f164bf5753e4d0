"""Universal Binary JSON, with its typed arrays as NumPy's. A large model is mostly those."""

from __future__ import annotations

from typing import Any

import numpy as np

_NUMBERS = {b"i": ">i1", b"U": ">u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def loads(data: bytes) -> Any:
    """Raises ValueError or LookupError on anything else."""
    return _Reader(data).value()


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = memoryview(data), 0

    def _take(self, count: int) -> memoryview:
        if not 0 <= count <= len(self._data) - self._at:
            raise ValueError("it ends too soon")
        self._at += count
        return self._data[self._at - count : self._at]

    def _skip(self, mark: bytes) -> bool:
        found = self._data[self._at : self._at + 1] == mark
        self._at += found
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
        typed = bytes(self._take(1)) if self._skip(b"$") else None
        if not self._skip(b"#"):
            return [self.value() for _ in iter(lambda: self._skip(b"]"), True)]
        return self._numbers(typed, self.value()) if typed else [self.value() for _ in range(self.value())]
