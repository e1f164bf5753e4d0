"""Reads the tables of a FlatBuffer, whose fields are known by their numbers in the schema."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gen_ensemble.data.columns import Array


@dataclass(frozen=True)
class FlatTable:
    """A read beyond the buffer raises ValueError or `struct.error`."""

    buffer: memoryview
    start: int

    @classmethod
    def root(cls, buffer: memoryview) -> FlatTable:
        return cls(buffer, struct.unpack_from("<I", buffer)[0])

    def _unpack(self, code: str, position: int) -> Any:
        return struct.unpack_from(f"<{code}", self.buffer, position)[0]

    def _position(self, field: int) -> int | None:
        """Return where a field is stored, or None if it is left out."""
        directory = self.start - self._unpack("i", self.start)
        entry = 4 + 2 * field
        offset = self._unpack("H", directory + entry) if entry < self._unpack("H", directory) else 0
        return self.start + offset if offset else None

    def _follow(self, position: int) -> int:
        return position + self._unpack("I", position)

    def _vector(self, field: int) -> tuple[int, int]:
        """Return where a vector's elements start, and how many there are."""
        position = self._position(field)
        if position is None:
            return 0, 0
        start = self._follow(position)
        return start + 4, self._unpack("I", start)

    def number(self, field: int, code: str, default: float = 0) -> Any:
        """Return a scalar. `code` is its type, as the module `struct` writes it."""
        position = self._position(field)
        return default if position is None else self._unpack(code, position)

    def array(self, field: int, dtype: DTypeLike) -> Array:
        """Return a vector of scalars or of structs, without copying it."""
        start, count = self._vector(field)
        return np.frombuffer(self.buffer, dtype, count, start)

    def text(self, field: int) -> str:
        return self.array(field, np.uint8).tobytes().decode(errors="replace")

    def table(self, field: int) -> FlatTable:
        position = self._position(field)
        if position is None:
            raise ValueError("a table is missing")
        return FlatTable(self.buffer, self._follow(position))

    def tables(self, field: int) -> list[FlatTable]:
        start, _ = self._vector(field)
        offsets = self.array(field, "<u4").tolist()
        return [FlatTable(self.buffer, start + 4 * number + offset) for number, offset in enumerate(offsets)]
