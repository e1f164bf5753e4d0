"""Functions of real numbers, made of the few float64 kernels that every ONNX Runtime has."""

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
    # Whole at a power of the base, since `floor` or `ceil` of it makes buckets.
    rough = x.op("Log") / math.log(base)
    whole = rough.op("Round")
    return rough.replace(x.like(base).op("Pow", whole).equals(x), whole)


def _expm1(x: Value) -> Value:
    power = x.op("Exp")
    small = ((power - 1) * x / power.op("Log")).replace(power.equals(1), x)
    return (power - 1).replace(x.op("Abs") < 1, small)


def _tanh(x: Value) -> Value:
    grown = _expm1(x.at_most(20).at_least(-20) * 2)
    return grown / (grown + 2)


def _sinc(x: Value) -> Value:
    return ((x * math.pi).op("Sin") / (x * math.pi)).replace(x.equals(0), 1)


def _is_negative(x: Value) -> Value:
    """True of -0.0 too."""
    return (x < 0) | (x.like(1) / x < 0)


def _signed(size: Value, x: Value) -> Value:
    return size * x.like(1).replace(_is_negative(x), -1)


def _arctan2(y: Value, x: Value) -> Value:
    up = y.op("Abs")
    along = x.op("Abs")
    steep = up > along
    slope = (up / along).replace(steep, along / up).replace(up.equals(along), (up > 0).cast(FLOAT64))
    # The tangent of what float32 missed is so small that it is its own angle.
    rough = slope.cast(np.dtype("float32")).op("Atan").cast(FLOAT64)
    sine = rough.op("Sin")
    cosine = _cos(rough)
    angle = rough + (slope * cosine - sine) / (cosine + slope * sine)
    angle = angle.replace(steep, x.like(math.pi / 2) - angle)
    return _signed(angle.replace(_is_negative(x), x.like(math.pi) - angle), y)


def _other_leg(x: Value) -> Value:
    return ((x.like(1) - x) * (x + 1)).op("Sqrt")


def _half_exp(size: Value) -> Value:
    # In two factors, since the whole power overflows sooner than its half.
    root = (size / 2).op("Exp")
    return root / 2 * root


def _sinh(x: Value) -> Value:
    size = x.op("Abs")
    grown = _expm1(size)
    return _signed(((grown + grown / (grown + 1)) / 2).replace(size > 40, _half_exp(size)), x)


def _cosh(x: Value) -> Value:
    half = _half_exp(x.op("Abs"))
    return half + x.like(0.25) / half


def _cbrt(x: Value) -> Value:
    size = x.op("Abs")
    rough = size.op("Pow", 1 / 3)
    root = rough - (rough - size / (rough * rough)) / 3
    return _signed(root.replace(size.equals(0) | size.equals(math.inf), size), x)


def _hypot(a: Value, b: Value) -> Value:
    a = a.op("Abs")
    b = b.op("Abs")
    # A power of two keeps the squares in range and rounds nothing.
    scale = a.like(1).replace(a + b > 2.0**500, 2.0**-600).replace(a + b < 2.0**-500, 2.0**600)
    length = ((a * scale) * (a * scale) + (b * scale) * (b * scale)).op("Sqrt") / scale
    return length.replace(a.equals(math.inf) | b.equals(math.inf), math.inf)


def _of_two(compute: Callable[[Value, Value], Value], left: Term, right: Term) -> Column:
    dtype = np.promote_types(terms.numbers(left, right)[1], terms.FLOAT16)
    return terms.real(compute, *(terms.cast(one, dtype) if isinstance(one, Column) else one for one in (left, right)))


_REAL: dict[str, Callable[[Value], Value]] = {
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
    **{name: functools.partial(terms.ufunc, compute) for name, compute in _REAL.items()},
    "sinc": functools.partial(terms.real, _sinc),
    **dict.fromkeys(("arctan2", "atan2"), functools.partial(_of_two, _arctan2)),
    "hypot": functools.partial(_of_two, _hypot),
}
