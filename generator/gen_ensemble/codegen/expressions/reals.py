"""Implements the functions of real numbers, from the few float64 kernels that every ONNX Runtime has."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import terms
from gen_ensemble.codegen.expressions.terms import Term
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT64


def _cos(x: Value) -> Value:
    # Up to 1.27, ONNX Runtime has no float64 cosine.
    half = (x / 2).op("Sin")
    return x.like(1) - half * half * 2


def _log1p(x: Value) -> Value:
    # Dividing by what was really added makes up for the rounding of 1 + x.
    sum_ = x + 1
    return (sum_.op("Log") * (x / (sum_ - 1))).replace(sum_.equals(1) | x.equals(math.inf), x)


def _logarithm(base: int, x: Value) -> Value:
    # The result must be exact at a power of the base, because `floor` or `ceil` of it is used to make buckets.
    estimate = x.op("Log") / math.log(base)
    whole = estimate.op("Round")
    return estimate.replace(x.like(base).op("Pow", whole).equals(x), whole)


def _expm1(x: Value) -> Value:
    power = x.op("Exp")
    small = ((power - 1) * x / power.op("Log")).replace(power.equals(1), x)
    return (power - 1).replace(x.op("Abs") < 1, small)


def _tanh(x: Value) -> Value:
    expm1 = _expm1(x.at_most(20).at_least(-20) * 2)
    return expm1 / (expm1 + 2)


def _sinc(x: Value) -> Value:
    return ((x * math.pi).op("Sin") / (x * math.pi)).replace(x.equals(0), 1)


def _is_negative(x: Value) -> Value:
    """Test for a negative sign, which -0.0 has too."""
    return (x < 0) | (x.like(1) / x < 0)


def _copy_sign(magnitude: Value, x: Value) -> Value:
    """Return `magnitude` with the sign of `x`."""
    return magnitude * x.like(1).replace(_is_negative(x), -1)


def _arctan2(y: Value, x: Value) -> Value:
    abs_y = y.op("Abs")
    abs_x = x.op("Abs")
    is_steep = abs_y > abs_x
    slope = (abs_y / abs_x).replace(is_steep, abs_x / abs_y).replace(abs_y.equals(abs_x), (abs_y > 0).cast(FLOAT64))
    # Atan has only a float32 kernel. The error of that estimate is so small that it equals its own tangent.
    estimate = slope.cast(np.dtype("float32")).op("Atan").cast(FLOAT64)
    sine = estimate.op("Sin")
    cosine = _cos(estimate)
    angle = estimate + (slope * cosine - sine) / (cosine + slope * sine)
    angle = angle.replace(is_steep, x.like(math.pi / 2) - angle)
    return _copy_sign(angle.replace(_is_negative(x), x.like(math.pi) - angle), y)


def _other_leg(x: Value) -> Value:
    """Return the square root of `1 - x**2`, which is the other leg of a right triangle with a hypotenuse of 1."""
    return ((x.like(1) - x) * (x + 1)).op("Sqrt")


def _half_exp(magnitude: Value) -> Value:
    # This takes two factors, because the whole power overflows sooner than half of it does.
    root = (magnitude / 2).op("Exp")
    return root / 2 * root


def _sinh(x: Value) -> Value:
    magnitude = x.op("Abs")
    expm1 = _expm1(magnitude)
    return _copy_sign(((expm1 + expm1 / (expm1 + 1)) / 2).replace(magnitude > 40, _half_exp(magnitude)), x)


def _cosh(x: Value) -> Value:
    half = _half_exp(x.op("Abs"))
    return half + x.like(0.25) / half


def _cbrt(x: Value) -> Value:
    magnitude = x.op("Abs")
    estimate = magnitude.op("Pow", 1 / 3)
    # One step of Newton's method corrects the rounding of the exponent.
    root = estimate - (estimate - magnitude / (estimate * estimate)) / 3
    return _copy_sign(root.replace(magnitude.equals(0) | magnitude.equals(math.inf), magnitude), x)


def _hypot(a: Value, b: Value) -> Value:
    a = a.op("Abs")
    b = b.op("Abs")
    # A power of two keeps the squares in range and rounds nothing.
    scale = a.like(1).replace(a + b > 2.0**500, 2.0**-600).replace(a + b < 2.0**-500, 2.0**600)
    length = ((a * scale) * (a * scale) + (b * scale) * (b * scale)).op("Sqrt") / scale
    return length.replace(a.equals(math.inf) | b.equals(math.inf), math.inf)


def _binary_ufunc(compute: Callable[[Value, Value], Value], left: Term, right: Term) -> Column:
    dtype = np.promote_types(terms.numbers(left, right)[1], terms.FLOAT16)
    return terms.real(
        compute, *(terms.cast(term, dtype) if isinstance(term, Column) else term for term in (left, right))
    )


_UNARY_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "sqrt": lambda x: x.op("Sqrt"),
    "exp": lambda x: x.op("Exp"),
    "expm1": _expm1,
    "log": lambda x: x.op("Log"),
    "log1p": _log1p,
    "log2": functools.partial(_logarithm, 2),
    "log10": functools.partial(_logarithm, 10),
    "sin": lambda x: x.op("Sin"),
    "cos": _cos,
    "tan": lambda x: x.op("Sin") / _cos(x),
    "tanh": _tanh,
    **dict.fromkeys(("arcsin", "asin"), lambda x: _arctan2(x, _other_leg(x))),
    **dict.fromkeys(("arccos", "acos"), lambda x: _arctan2(_other_leg(x), x)),
    **dict.fromkeys(("arctan", "atan"), lambda x: _arctan2(x, x.like(1))),
    "sinh": _sinh,
    "cosh": _cosh,
    "cbrt": _cbrt,
    "exp2": lambda x: x.like(2).op("Pow", x),
    **dict.fromkeys(("radians", "deg2rad"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("degrees", "rad2deg"), lambda x: x * (180 / math.pi)),
    "fabs": lambda x: x.op("Abs"),
    "floor": lambda x: x.op("Floor"),
    "ceil": lambda x: x.op("Ceil"),
    "trunc": lambda x: x.op("Floor").replace(x < 0, x.op("Ceil")),
    "rint": lambda x: x.op("Round"),
}


REAL_FUNCTIONS: dict[str, Callable[..., object]] = {
    **{name: functools.partial(terms.ufunc, compute) for name, compute in _UNARY_FUNCTIONS.items()},
    "sinc": functools.partial(terms.real, _sinc),
    **dict.fromkeys(("arctan2", "atan2"), functools.partial(_binary_ufunc, _arctan2)),
    "hypot": functools.partial(_binary_ufunc, _hypot),
}
