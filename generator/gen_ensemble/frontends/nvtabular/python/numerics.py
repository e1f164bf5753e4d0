"""Models the numeric functions of NumPy and `math`, on columns, on one row's value and on constants."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gen_ensemble.frontends.nvtabular.python import operators, scalars
from gen_ensemble.frontends.nvtabular.python.frames import Frame
from gen_ensemble.frontends.nvtabular.python.objects import TranslationError, across_rows
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import (
    ACROSS_ROWS,
    METHOD_OPERATORS,
    Series,
    apply_function,
    columns_in,
)
from gen_ensemble.frontends.nvtabular.python.tracing import Trace

_UFUNCS = (
    "abs", "absolute", "arccos", "arcsin", "arctan", "arctan2", "cbrt", "ceil", "cos", "cosh", "deg2rad", "degrees",
    "exp", "exp2", "expm1", "fabs", "floor", "fmax", "fmin", "hypot", "isfinite", "isinf", "isnan", "log", "log10",
    "log1p", "log2", "maximum", "minimum", "negative", "rad2deg", "radians", "rint", "sign", "sin", "sinc", "sinh",
    "sqrt", "square", "tan", "tanh", "trunc",
)  # fmt: skip
_MATH = {name: name for name in _UFUNCS if hasattr(math, name)} | {
    "acos": "arccos", "asin": "arcsin", "atan": "arctan", "atan2": "arctan2", "pow": "power",
}  # fmt: skip
_NUMPY_OPERATORS = METHOD_OPERATORS | {
    "true_divide": "/", "floor_divide": "//", "remainder": "%", "power": "**", "equal": "==", "not_equal": "!=",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=",
}  # fmt: skip
_LOGICAL = {"logical_and": "&", "logical_or": "|", "logical_xor": "^"}
_TO_INTEGER = ("floor", "ceil", "trunc")


def elementwise(name: str, trace: Trace, /, *values: Any) -> Any:
    """Apply the NumPy function `name` to a DataFrame, columns, one row's values or constants."""
    if isinstance(frame := values[0], Frame):
        return frame.map_columns(lambda _, column: elementwise(name, trace, column, *values[1:]))
    if any(isinstance(value, Scalar) for value in values):
        return Scalar.of_column(trace, trace.make(name, *map(_for_numpy, values)), as_numpy=True)
    if columns_in(values):
        return apply_function(trace, name, *values)
    for value in values:
        # This refuses anything that is not a constant.
        trace.tree(value)
    with np.errstate(all="ignore"):
        return operators.constant(trace, getattr(np, name)(*values))


def _for_numpy(value: Any) -> Any:
    if isinstance(value, Series):
        raise across_rows("a whole column inside a function of one row")
    if not isinstance(value, Scalar):
        return value
    return value.number() if value.kind == "list" or value.mixed else value.narrow


def _math(name: str, trace: Trace, /, *values: Any) -> Any:
    if any(isinstance(value, Series) for value in values):
        raise TranslationError(f"gives math.{name} a whole column, which Python refuses too")
    if not any(isinstance(value, Scalar) for value in values):
        return getattr(math, name)(*values)
    if name == "log" and len(values) == 2:
        return operators.binary(trace, "/", *(_math(name, trace, value) for value in values))
    if name in _TO_INTEGER:
        number = values[0].number()
        return (number.derive(name, number) if number.kind == "float" else number).integer()
    floats = [_as_float(value) for value in values]
    return Scalar(trace, trace.make(_MATH[name], *floats))


def _as_float(value: Any) -> Any:
    if not isinstance(value, Scalar):
        return float(value)
    if value.kind not in ("bool", "int", "float"):
        raise TranslationError("gives `math` something that is not a number")
    return value if value.kind == "float" else value.derive("float64", value)


def _operator(operator: str, trace: Trace, left: Any, right: Any, /) -> Any:
    return operators.binary(trace, operator, left, right)


def _logical(operator: str, trace: Trace, left: Any, right: Any, /) -> Any:
    return operators.binary(trace, operator, as_condition(trace, left), as_condition(trace, right))


def as_condition(trace: Trace, value: Any) -> Any:
    """Convert a value to booleans, as NumPy does with a condition."""
    if isinstance(value, Series):
        return value if trace.kind(value) == "bool" and not trace.compiled(value).null else value.call("astype", "bool")
    return scalars.from_test(trace, operators.truth(value))


def _clip(trace: Trace, a: Any, a_min: Any, a_max: Any) -> Any:
    if isinstance(a, Series | Frame):
        return a.call("clip", a_min, a_max)
    for function, bound in (("maximum", a_min), ("minimum", a_max)):
        if bound is not None:
            a = elementwise(function, trace, a, bound)
    return a


def _round(trace: Trace, a: Any, decimals: int = 0) -> Any:
    return a.call("round", decimals) if isinstance(a, Series | Frame) else elementwise("round", trace, a, decimals)


def _statistic(name: str, trace: Trace, values: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Model a reduction such as `np.mean`, which can be translated only over the list in one row."""
    if isinstance(values, Scalar) and name in ("mean", "min", "max", "sum") and not arguments and not keywords:
        return Scalar.of_column(trace, trace.make(f"list_{name}", values))
    if isinstance(values, Series | Frame):
        raise across_rows(f"`{name}`")
    raise TranslationError(f"calls `{name}` on a list or a row's value, which is not translated", harmless=True)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"numpy.{name}": functools.partial(_statistic, name) for name in ACROSS_ROWS},
    **{f"pandas.{name}": functools.partial(_statistic, name) for name in ACROSS_ROWS},
    **{f"numpy.{name}": functools.partial(elementwise, name) for name in _UFUNCS},
    **{f"math.{name}": functools.partial(_math, name) for name in _MATH},
    **{f"numpy.{name}": functools.partial(_operator, sign) for name, sign in _NUMPY_OPERATORS.items()},
    **{
        f"operator.{name}": functools.partial(_operator, sign)
        for name, sign in (METHOD_OPERATORS | {"and_": "&", "or_": "|"}).items()
    },
    **{f"numpy.{name}": functools.partial(_logical, sign) for name, sign in _LOGICAL.items()},
    **dict.fromkeys(("numpy.round", "numpy.around", "numpy.round_"), _round),
    "numpy.logical_not": lambda trace, x: operators.binary(trace, "==", as_condition(trace, x), False),
    "numpy.clip": _clip,
}
