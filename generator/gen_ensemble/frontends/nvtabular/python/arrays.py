"""NumPy's functions that make arrays, or choose among them."""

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
    Refusal,
    Symbol,
    across_rows,
    type_named,
)
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import RowList, Rows, Series, columns_in, computed, of_each_row
from gen_ensemble.frontends.nvtabular.python.tracing import MOST_ELEMENTS, Trace, listed, native, too_large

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
        choice = scalars.chosen(trace, condition.truth(), x, y)
        trace.of_either_library.add(id(trace.tree(choice)))  # it is an array, so neither an int nor a float
        return choice
    x = native(x)
    y = native(y)
    if isinstance(condition, Series):
        condition = as_condition(trace, condition)
    if not columns_in([x, y]) and {type(x), type(y)} == {str, float}:  # NumPy makes text of both, even of NaN
        x = str(x)
        y = str(y)
    if {trace.kind(x), trace.kind(y)} == {"int", "float"} and (is_missing(x) or is_missing(y) or _is_int64(x, y)):
        x, y = _as_floats(x), _as_floats(y)  # unlike pandas, NumPy makes floats whatever the rows are
    return _as_array(elementwise("where", trace, condition, x, y))


def _is_int64(*values: Any) -> bool:
    return any(isinstance(value, Series) and value.trace.examined(value).type == "int64" for value in values)


def _as_floats(value: Any) -> Any:
    if not isinstance(value, Series):
        return float(value)
    return value if value.trace.kind(value) == "float" else value.made("astype", value, "float64")


def _select(trace: Trace, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    return _as_array(computed(trace, "select", listed(condlist), listed(choicelist), default))


def _digitize(trace: Trace, x: Any, bins: Any, right: bool = False) -> Any:
    return _as_array(x.made("digitize", x, listed(bins), bool(right)))


def _searchsorted(trace: Trace, a: Any, v: Any, side: str = "left") -> Any:
    if listed(a) != sorted(listed(a)):
        raise Refusal("searches edges that are not in order")
    return _digitize(trace, v, a, right=side == "left")


def _bisect(right: bool, trace: Trace, a: Any, x: Any) -> Any:
    """By the comparisons that Python makes, which decide what NaN does."""
    if listed(a) != sorted(listed(a)):
        raise Refusal("searches edges that are not in order")
    place: Any = 0
    for edge in listed(a):
        test = operators.binary(trace, "<", x, edge) if right else operators.binary(trace, "<", edge, x)
        place = operators.binary(trace, "+", place, operators.unary(trace, "not", test) if right else test)
    return place


def _isin(trace: Trace, element: Series, test_elements: Any) -> Any:
    return _as_array(element.call("isin", [one for one in listed(test_elements) if one == one]))


def filled(trace: Trace, like: Any, value: Any, dtype: Any) -> Series:
    like = like[0] if isinstance(like, tuple) and len(like) == 1 else like
    if not isinstance(like, Rows | Series):
        raise Refusal("makes an array that has no value for each row")
    rows = like.like if isinstance(like, Rows) else like
    column = _as_array(rows.alike(rows.spread(value)))
    return column if dtype is None else column.call("astype", dtype)


def _like(trace: Trace, a: Series, value: Any, dtype: Any) -> Series:
    return filled(trace, a, value, DType(trace.examined(a).type) if dtype is None else dtype)


def _array(trace: Trace, values: Any, dtype: Any = None, *, copy: bool) -> Any:
    if isinstance(values, RowList):
        values = values.column()
        if trace.kind(values) == "text" and trace.examined(values).null:
            raise Refusal(
                "makes an array of text and nulls, whose type depended on the batch; `pd.Series` is translated"
            )
    if isinstance(values, Series):
        array = _as_array(values) if copy else values.view(is_array=True)
        return array if dtype is None else array.call("astype", dtype, copy=copy)
    if isinstance(values, Symbol):
        values.refuse()
    trace.tree(values)
    if columns_in([values]):
        raise Refusal("makes one array of several columns")
    return operators.constant(trace, np.array(values, type_named(dtype)))


def _vectorize(trace: Trace, pyfunc: Any, otypes: Any = None) -> Builtin:
    if otypes is None:
        raise across_rows("`np.vectorize` without `otypes`, taking its type from the first row")

    def run(*columns: Series) -> Series:
        with trace.for_each_row(columns[0].mask):
            result = trace.call(pyfunc, *(Scalar.of_column(trace, columns[0].spread(one)) for one in columns))
        return _as_array(of_each_row(columns[0], result)).call("astype", otypes[0])

    return Builtin("np.vectorize", run)


def _nan_to_num(trace: Trace, x: Series, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if trace.kind(x) != "float":
        return _as_array(x.made("fillna", x, x.fitted(nan)))
    most = float(np.finfo(trace.examined(x).dtype).max)
    ends = {math.inf: most if posinf is None else posinf, -math.inf: -most if neginf is None else neginf}
    return _as_array(x.made("fillna", x.made("replace", x, ends), nan))


def _arange(trace: Trace, *bounds: Any) -> Any:
    for bound in bounds:
        if isinstance(bound, Symbol):
            bound.refuse()
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if (stop - start) / step > MOST_ELEMENTS:
        raise too_large()
    return trace.sized(np.arange(*bounds))


def _spaced(name: str, trace: Trace, start: float, stop: float, num: int = 50) -> Any:
    if num > MOST_ELEMENTS:
        raise too_large()
    return trace.sized(getattr(np, name)(float(start), float(stop), num))


def _limits(name: str, trace: Trace, dtype: Any) -> Members:
    limits = getattr(np, name)(type_named(dtype))
    known = [one for one in ("min", "max", "eps", "tiny") if hasattr(limits, one)]
    return Members(f"`np.{name}`", {one: operators.constant(trace, getattr(limits, one)) for one in known})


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
    "numpy.full": lambda trace, shape, fill_value, dtype=None: filled(trace, shape, fill_value, dtype),
    "numpy.full_like": lambda trace, a, fill_value, dtype=None: _like(trace, a, fill_value, dtype),
    "numpy.isin": _isin,
    "numpy.nan_to_num": _nan_to_num,
    "numpy.ones": lambda trace, shape, dtype="float64": filled(trace, shape, 1, dtype),
    "numpy.ones_like": lambda trace, a, dtype=None: _like(trace, a, 1, dtype),
    "numpy.searchsorted": _searchsorted,
    "numpy.select": _select,
    "numpy.vectorize": _vectorize,
    "numpy.where": _where,
    "numpy.zeros": lambda trace, shape, dtype="float64": filled(trace, shape, 0, dtype),
    "numpy.zeros_like": lambda trace, a, dtype=None: _like(trace, a, 0, dtype),
}
