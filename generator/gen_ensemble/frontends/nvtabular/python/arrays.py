"""Models the NumPy functions that make arrays or choose among them, and the `bisect` module."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gen_ensemble.codegen.expressions.terms import is_missing
from gen_ensemble.frontends.nvtabular.python import operators, scalars
from gen_ensemble.frontends.nvtabular.python.numerics import as_condition, elementwise
from gen_ensemble.frontends.nvtabular.python.objects import (
    Builtin,
    DType,
    Members,
    Symbol,
    TranslationError,
    across_rows,
    type_named,
)
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import (
    RowIndex,
    RowList,
    Series,
    apply_function,
    columns_in,
    from_row_results,
)
from gen_ensemble.frontends.nvtabular.python.tracing import MAX_ELEMENTS, Trace, constant_elements, to_python, too_large

_TYPES = ("bool_", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float32", "float64")


def _as_array(result: Any) -> Any:
    return Series(result.trace, result.tree, result.mask, is_array=True) if isinstance(result, Series) else result


def _cast(name: str, trace: Trace, value: Any) -> Any:
    if isinstance(value, Series):
        return _as_array(value.call("astype", name))
    if isinstance(value, Scalar):
        return Scalar.of_column(trace, trace.make("astype", value, name), as_numpy=True)
    if isinstance(value, Symbol):
        value.refuse()
    return operators.constant(trace, getattr(np, name)(value))


def _where(trace: Trace, condition: Any, x: Any, y: Any) -> Any:
    if isinstance(condition, Scalar):
        choice = scalars.choose(trace, condition.truth(), x, y)
        # `np.where` returns an array, so the result is neither a Python int nor a Python float.
        trace.numpy_or_python.add(id(trace.tree(choice)))
        return choice
    x = to_python(x)
    y = to_python(y)
    if isinstance(condition, Series):
        condition = as_condition(trace, condition)
    # NumPy makes text of both choices, even of NaN.
    if not columns_in([x, y]) and {type(x), type(y)} == {str, float}:
        x = str(x)
        y = str(y)
    if {trace.kind(x), trace.kind(y)} == {"int", "float"} and (is_missing(x) or is_missing(y) or _is_int64(x, y)):
        # Unlike pandas, NumPy makes floats whatever the rows are.
        x = _as_floats(x)
        y = _as_floats(y)
    return _as_array(elementwise("where", trace, condition, x, y))


def _is_int64(*values: Any) -> bool:
    return any(isinstance(value, Series) and value.trace.compiled(value).type == "int64" for value in values)


def _as_floats(value: Any) -> Any:
    if not isinstance(value, Series):
        return float(value)
    return value if value.trace.kind(value) == "float" else value.derive("astype", value, "float64")


def _select(trace: Trace, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    return _as_array(
        apply_function(trace, "select", constant_elements(condlist), constant_elements(choicelist), default)
    )


def _digitize(trace: Trace, x: Any, bins: Any, right: bool = False) -> Any:
    return _as_array(x.derive("digitize", x, constant_elements(bins), bool(right)))


def _searchsorted(trace: Trace, a: Any, v: Any, side: str = "left") -> Any:
    if constant_elements(a) != sorted(constant_elements(a)):
        raise TranslationError("searches edges that are not in order")
    return _digitize(trace, v, a, right=side == "left")


def _bisect(right: bool, trace: Trace, a: Any, x: Any) -> Any:
    """Count the edges that a value passes, with the comparisons that Python makes, since they decide what NaN does."""
    if constant_elements(a) != sorted(constant_elements(a)):
        raise TranslationError("searches edges that are not in order")
    position: Any = 0
    for edge in constant_elements(a):
        test = operators.binary(trace, "<", x, edge) if right else operators.binary(trace, "<", edge, x)
        position = operators.binary(trace, "+", position, operators.unary(trace, "not", test) if right else test)
    return position


def _isin(trace: Trace, element: Series, test_elements: Any) -> Any:
    # NaN equals nothing, so it is left out of the choices.
    return _as_array(element.call("isin", [choice for choice in constant_elements(test_elements) if choice == choice]))


def full_array(trace: Trace, like: Any, value: Any, dtype: Any) -> Series:
    """Return an array that holds `value` in each row. `like` is a column, or its length, shape or index."""
    like = like[0] if isinstance(like, tuple) and len(like) == 1 else like
    if not isinstance(like, RowIndex | Series):
        raise TranslationError("makes an array that has no value for each row")
    rows = like.like if isinstance(like, RowIndex) else like
    column = _as_array(rows.with_tree(rows.broadcast(value)))
    return column if dtype is None else column.call("astype", dtype)


def _full_like(trace: Trace, a: Series, value: Any, dtype: Any) -> Series:
    return full_array(trace, a, value, DType(trace.compiled(a).type) if dtype is None else dtype)


def _array(trace: Trace, values: Any, dtype: Any = None, *, copy: bool) -> Any:
    if isinstance(values, RowList):
        values = values.column()
        if trace.kind(values) == "text" and trace.compiled(values).null:
            raise TranslationError(
                "makes an array of text and nulls, whose type depended on the batch; `pd.Series` is translated"
            )
    if isinstance(values, Series):
        array = _as_array(values) if copy else values.view(is_array=True)
        return array if dtype is None else array.call("astype", dtype, copy=copy)
    if isinstance(values, Symbol):
        values.refuse()
    trace.tree(values)
    if columns_in([values]):
        raise TranslationError("makes one array of several columns")
    return operators.constant(trace, np.array(values, type_named(dtype)))


def _vectorize(trace: Trace, pyfunc: Any, otypes: Any = None) -> Builtin:
    if otypes is None:
        raise across_rows("`np.vectorize` without `otypes`, taking its type from the first row")

    def run(*columns: Series) -> Series:
        with trace.for_each_row(columns[0].mask):
            result = trace.call(pyfunc, *(Scalar.of_column(trace, columns[0].broadcast(column)) for column in columns))
        return _as_array(from_row_results(columns[0], result)).call("astype", otypes[0])

    return Builtin("np.vectorize", run)


def _nan_to_num(trace: Trace, x: Series, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if trace.kind(x) != "float":
        return _as_array(x.derive("fillna", x, x.coerce(nan)))
    largest = float(np.finfo(trace.compiled(x).dtype).max)
    infinities = {math.inf: largest if posinf is None else posinf, -math.inf: -largest if neginf is None else neginf}
    return _as_array(x.derive("fillna", x.derive("replace", x, infinities), nan))


def _arange(trace: Trace, *bounds: Any) -> Any:
    for bound in bounds:
        if isinstance(bound, Symbol):
            bound.refuse()
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if (stop - start) / step > MAX_ELEMENTS:
        raise too_large()
    return trace.check_size(np.arange(*bounds))


def _spaced(name: str, trace: Trace, start: float, stop: float, num: int = 50) -> Any:
    if num > MAX_ELEMENTS:
        raise too_large()
    return trace.check_size(getattr(np, name)(float(start), float(stop), num))


def _limits(name: str, trace: Trace, dtype: Any) -> Members:
    limits = getattr(np, name)(type_named(dtype))
    limit_names = [limit for limit in ("min", "max", "eps", "tiny") if hasattr(limits, limit)]
    return Members(f"`np.{name}`", {limit: operators.constant(trace, getattr(limits, limit)) for limit in limit_names})


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"numpy.{name}": functools.partial(_cast, name) for name in _TYPES},
    **{f"numpy.{name}": functools.partial(_spaced, name) for name in ("linspace", "logspace", "geomspace")},
    **{f"numpy.{name}": functools.partial(_limits, name) for name in ("finfo", "iinfo")},
    **dict.fromkeys(("bisect.bisect", "bisect.bisect_right"), functools.partial(_bisect, True)),
    "bisect.bisect_left": functools.partial(_bisect, False),
    "numpy.arange": _arange,
    "numpy.array": functools.partial(_array, copy=True),
    "numpy.asarray": functools.partial(_array, copy=False),
    "numpy.digitize": _digitize,
    "numpy.dtype": lambda trace, name: DType(type_named(name) or ""),
    "numpy.full": lambda trace, shape, fill_value, dtype=None: full_array(trace, shape, fill_value, dtype),
    "numpy.full_like": lambda trace, a, fill_value, dtype=None: _full_like(trace, a, fill_value, dtype),
    "numpy.isin": _isin,
    "numpy.nan_to_num": _nan_to_num,
    "numpy.ones": lambda trace, shape, dtype="float64": full_array(trace, shape, 1, dtype),
    "numpy.ones_like": lambda trace, a, dtype=None: _full_like(trace, a, 1, dtype),
    "numpy.searchsorted": _searchsorted,
    "numpy.select": _select,
    "numpy.vectorize": _vectorize,
    "numpy.where": _where,
    "numpy.zeros": lambda trace, shape, dtype="float64": full_array(trace, shape, 0, dtype),
    "numpy.zeros_like": lambda trace, a, dtype=None: _full_like(trace, a, 0, dtype),
}
