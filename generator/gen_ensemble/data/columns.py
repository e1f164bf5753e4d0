"""How a column travels as tensors: names, types and null markers. All of it is public interface."""

from __future__ import annotations

import functools
import json
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Scalar = bool | int | float | str
DType = np.dtype[Any]
Array = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)

OUT = "__out"
VALUES = "__values"
OFFSETS = "__offsets"


@functools.cache
def storage(type_name: str) -> DType:
    """Returns the tensor type that holds a column type. Timestamps are nanoseconds."""
    return {"string": STRING, "timestamp": INT64}.get(type_name) or np.dtype(type_name)


def type_name(dtype: DType) -> str:
    return {"O": "string", "U": "string", "S": "string", "M": "timestamp"}.get(dtype.kind, dtype.name)


def default_marker(dtype: DType) -> Scalar | None:
    if dtype.kind == "f":
        return math.nan
    if dtype in (INT32, INT64):
        return int(np.iinfo(dtype).min)
    return "<null>" if dtype == STRING else None


def blank(dtype: DType) -> Scalar:
    """Returns a value for cells that nobody reads."""
    return "" if dtype == STRING else 0


def holds(dtype: DType, value: Scalar) -> bool:
    if isinstance(value, str) or dtype == STRING:
        return isinstance(value, str) and dtype == STRING
    if dtype.kind in "iu":
        return float(value).is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    return dtype.kind == "f" or value in (0, 1)


def is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


@dataclass(frozen=True)
class TypeHint:
    """What a column's reader would like it to be. None leaves the choice to others."""

    type: str | None = None
    is_list: bool | None = None
    shape: tuple[int, ...] | None = None
    # The type to take if nothing else tells one.
    fallback: str | None = None
    # Whether `type` was only read off the look of some text.
    guessed: bool = False


@dataclass(frozen=True)
class Field:
    """A column of a request or a response."""

    name: str
    type: str
    is_list: bool = False
    # The value that stands for null; in a list, for a null element.
    null: Scalar | None = None
    # A model's own shape, in place of `[rows, 1]`. Unless it starts with -1, one value serves all the rows.
    shape: tuple[int, ...] | None = None
    # Of a list that is a vector, and so has no other.
    length: int | None = field(default=None, kw_only=True)
    # What divides a text cell into this list's elements. Rows may be written so; tensors never are.
    separator: str | None = field(default=None, kw_only=True)
    # As JSON, the cell of a row that lacks this column. Rows may leave it out; a request of tensors may not.
    default: str | None = field(default=None, kw_only=True)

    @property
    def default_cell(self) -> Any:
        """What a row without this column's key holds."""
        return None if self.default is None else json.loads(self.default)

    @property
    def per_row(self) -> bool:
        return self.shape is None or self.shape[:1] == (-1,)

    @property
    def inner(self) -> tuple[int, ...]:
        """Returns the shape of one row's value."""
        return (self.shape or ())[self.per_row :] or (1,)

    @property
    def dtype(self) -> DType:
        return storage(self.type)

    def tensors(self, suffix: str = "") -> list[str]:
        stem = self.name + suffix
        return [stem + VALUES, stem + OFFSETS] if self.is_list else [stem]
