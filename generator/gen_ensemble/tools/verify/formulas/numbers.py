"""Arithmetic, and the functions on numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gen_ensemble.data.columns import BOOL, FLOAT64, INT64, DType
from gen_ensemble.tools.verify.formulas.cells import Cells, as_cells, common_type, elementwise, offsets_of

_UFUNCS = (
    "sqrt exp expm1 log log1p log2 log10 sin cos tan tanh arcsin arccos arctan sinh cosh cbrt exp2 "
    "radians deg2rad degrees rad2deg fabs floor ceil trunc rint arctan2 hypot"
)
_ALIASES = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2"}


def _has_time(*operands: Any) -> bool:
    return any(isinstance(operand, Cells) and operand.kind in "mM" for operand in operands)


def _of_times(function: Callable[..., Any], left: Cells, right: Cells) -> Cells:
    result = Cells.of(function(left.values, right.values), left.null | right.null, offsets_of(left, right))
    return replace(result, zone=left.zone or right.zone) if result.kind == "M" else result


def _in_floats(function: Callable[..., Any], *operands: Any, dtype: DType | None = None) -> Cells:
    """Computes in float64 and then rounds, since NumPy's narrower functions differ between processors."""
    dtype = common_type(*operands) if dtype is None else dtype
    dtype = dtype if dtype.kind == "f" else FLOAT64
    return elementwise(function, *(as_cells(operand, dtype) for operand in operands), dtype=FLOAT64).cast(dtype)


def _ufunc(function: Callable[..., Any], *operands: Any) -> Cells | float:
    if not any(isinstance(operand, Cells) for operand in operands):
        return float(function(*map(float, operands)))
    return _in_floats(function, *operands, dtype=np.promote_types(common_type(*operands), np.float16))


def add(left: Any, right: Any) -> Cells:
    return _of_times(np.add, left, right) if _has_time(left, right) else elementwise(np.add, left, right)


def subtract(left: Any, right: Any) -> Cells:
    if _has_time(left, right):
        return _of_times(np.subtract, left, right)
    return elementwise(np.subtract, left, right, dtype=INT64 if common_type(left, right) == BOOL else None)


def multiply(left: Any, right: Any) -> Cells:
    return elementwise(np.multiply, left, right)


def divide(left: Any, right: Any) -> Cells:
    return _of_times(np.divide, left, right) if _has_time(left, right) else _in_floats(np.divide, left, right)


def _whole_division(function: Callable[..., Any], left: Any, right: Any) -> Cells:
    """Integers give float64, so that a divisor of 0 has an answer, unless the divisor is a positive constant."""
    if _has_time(left, right):
        return _of_times(function, left, right)
    if common_type(left, right).kind == "f":
        return _in_floats(function, left, right)
    # pandas does not take False for a zero in a remainder.
    if (type(right) is int and right > 0) or (function is np.mod and common_type(right) == BOOL):
        return elementwise(function, left, right)

    def exact_unless_by_zero(dividend: Any, divisor: Any) -> Any:
        return np.where(divisor == 0, function(dividend, divisor.astype(float)), function(dividend, divisor))

    return elementwise(exact_unless_by_zero, left, right, dtype=INT64)


floor_divide = functools.partial(_whole_division, np.floor_divide)
modulo = functools.partial(_whole_division, np.mod)


def power(base: Any, exponent: Any) -> Cells:
    if common_type(base).kind != "f" and type(exponent) is int and 0 < exponent <= 64:
        return elementwise(np.power, base, exponent)
    return _in_floats(np.power, base, exponent)


def negative(column: Cells) -> Cells:
    return elementwise(np.logical_not if column.kind == "b" else np.negative, column)


def _clip(column: Cells, lower: Any = None, upper: Any = None) -> Cells:
    column = column if lower is None else elementwise(np.maximum, column, lower)
    return column if upper is None else elementwise(np.minimum, column, upper)


def _round(column: Cells, decimals: int = 0) -> Cells:
    column = column.cast(np.float16) if column.kind == "b" else column
    return column.like(np.round(column.values, decimals))


def _decimal_round(column: Cells, decimals: int) -> Cells:
    return column.apply(lambda value: round(value, decimals), FLOAT64 if column.kind == "f" else INT64)


NUMBER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: functools.partial(_ufunc, getattr(np, _ALIASES.get(name, name))) for name in [*_UFUNCS.split(), *_ALIASES]
    },
    **{name: functools.partial(elementwise, getattr(np, name)) for name in ("abs", "absolute", "minimum", "maximum")},
    "sinc": functools.partial(_in_floats, np.sinc),
    "negative": negative,
    "sign": lambda column: elementwise(np.sign, column, dtype=common_type(column, 1)),
    "square": lambda column: power(column, 2),
    "power": power,
    "clip": _clip,
    "round": _round,
    "decimal_round": _decimal_round,
    "isinf": lambda column: column.condition(np.isinf(column.cast(FLOAT64).values)),
    "isfinite": lambda column: column.condition(np.isfinite(column.cast(FLOAT64).values)),
}
