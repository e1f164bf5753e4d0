"""A column in NumPy, and pandas 1.5's rules for combining columns with constants."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gen_ensemble.data.columns import BOOL, FLOAT64, INT64, STRING, Array, DType


@dataclass(frozen=True, eq=False)
class Cells:
    """A column of one row stands for that value in every row."""

    # 1-D. For lists, all their elements.
    values: Array
    null: Array
    offsets: Array | None = None
    # Of times, whose values are in UTC.
    zone: str | None = None

    @classmethod
    def of(cls, values: Array, null: Array | bool = False, offsets: Array | None = None) -> Cells:
        """Floats and times hold their nulls as NaN and NaT too."""
        null = np.broadcast_to(null, values.shape)
        if values.dtype.kind in "fmM":
            missing = np.array(math.nan if values.dtype.kind == "f" else "NaT", values.dtype)
            values = np.where(null, missing, values)
            null = np.isnan(values)
        return cls(values, null, offsets)

    @property
    def kind(self) -> str:
        return self.values.dtype.kind

    def like(self, values: Array) -> Cells:
        """Returns other values, which are null where these are."""
        return Cells.of(values, self.null, self.offsets)

    def condition(self, values: Array) -> Cells:
        return Cells.of(values, False, self.offsets)

    def cast(self, dtype: DType | type) -> Cells:
        return self if self.values.dtype == dtype else self.like(self.values.astype(dtype))

    def take(self, rows: Array) -> Cells:
        if self.offsets is None:
            return replace(self, values=self.values[rows], null=self.null[rows])
        lengths = np.diff(self.offsets)[rows]
        offsets = np.append(0, np.cumsum(lengths))
        elements = np.arange(offsets[-1]) + np.repeat(self.offsets[rows] - offsets[:-1], lengths)
        return Cells(self.values[elements], self.null[elements], offsets)

    def apply(self, function: Callable[[Any], Any], dtype: DType | type = object) -> Cells:
        """Calls a Python function on each value that is not null. It may return None."""
        filler = "" if dtype is object else 0
        values = np.full(len(self.values), filler, dtype)
        null = self.null.copy()
        for index, value in zip(np.flatnonzero(~self.null), self.values[~self.null].tolist(), strict=True):
            result = function(value)
            null[index] = result is None
            values[index] = filler if result is None else result
        return Cells.of(values, null, self.offsets)


def is_missing(constant: object) -> bool:
    return constant is None or (isinstance(constant, float) and math.isnan(constant))


def common_type(*operands: Any) -> DType:
    """A constant widens a column just enough to be held, as in NumPy 1, whichever NumPy is installed."""
    if any(isinstance(operand, str) for operand in operands):
        return STRING
    dtypes = [operand.values.dtype for operand in operands if isinstance(operand, Cells)]
    dtype = np.result_type(*dtypes or [BOOL])
    for number in (operand for operand in operands if type(operand) in (int, float)):
        if dtype.kind in "OmM":
            continue
        if isinstance(number, float) and dtype.kind != "f":
            dtype = FLOAT64
        elif dtype == BOOL:
            dtype = INT64
        else:
            is_signed = dtype.kind == "i" and number >= 0
            dtype = np.promote_types(dtype, np.min_scalar_type(-number - 1 if is_signed else number))
    return FLOAT64 if dtype == STRING and STRING not in dtypes else dtype  # an integer beyond 64 bits


def as_cells(operand: Any, dtype: DType | None = None) -> Cells:
    dtype = common_type(operand) if dtype is None else dtype
    if isinstance(operand, Cells):
        return operand.cast(dtype)
    if is_missing(operand):
        return Cells.of(np.full(1, "", object) if dtype == STRING else np.zeros(1, dtype), True)
    return Cells.of(np.array([operand], dtype))


def offsets_of(*operands: Any) -> Array | None:
    lists = (operand.offsets for operand in operands if isinstance(operand, Cells) and operand.offsets is not None)
    return next(lists, None)


def elementwise(function: Callable[..., Any], *operands: Any, dtype: DType | None = None) -> Cells:
    """Computes in `dtype`, or in the operands' common type. It is null wherever an operand is, or for floats NaN."""
    columns = [as_cells(operand, common_type(*operands) if dtype is None else dtype) for operand in operands]
    values = function(*(column.values for column in columns))
    if values.dtype.kind == columns[0].kind == "f":  # NaN does not always spread: to the power of 0, it is 1
        return Cells.of(values, False, offsets_of(*operands))
    null = functools.reduce(np.logical_or, (column.null for column in columns))
    return Cells.of(values, null, offsets_of(*operands))


def truth(operand: Any) -> Array:
    column = as_cells(operand)
    return np.asarray(column.values.astype(BOOL) & ~column.null)


def compare(test: Callable[..., Any], left: Any, right: Any) -> Cells:
    """The result is false where either side is null. Text beside a time is a time."""
    sides = [left, right]
    if any(isinstance(side, Cells) and side.kind == "M" for side in sides):
        sides = [Cells.of(np.array([side], "M8[ns]")) if isinstance(side, str) else side for side in sides]
    result = elementwise(test, *sides)
    return result.condition(truth(result))


def logic(combine: Callable[..., Any], *conditions: Any) -> Cells:
    return Cells.of(combine(*map(truth, conditions)), False, offsets_of(*conditions))
