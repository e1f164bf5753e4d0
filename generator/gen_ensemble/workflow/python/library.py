"""NumPy, pandas and `math`, as far as they compute each row by itself."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gen_ensemble.expressions.times import UNITS
from gen_ensemble.workflow.python import operators
from gen_ensemble.workflow.python.frames import Frame
from gen_ensemble.workflow.python.objects import Builtin, DType, Name, Refusal, Symbol, across_rows, type_named
from gen_ensemble.workflow.python.scalars import Scalar, looked_up
from gen_ensemble.workflow.python.series import ACROSS_ROWS, SIGNS, Rows, Series, columns_in, computed, of_each_row
from gen_ensemble.workflow.python.tracing import Trace, listed

_UFUNCS = (
    "abs", "absolute", "arccos", "arcsin", "arctan", "arctan2", "cbrt", "ceil", "cos", "cosh", "degrees", "exp", "exp2",
    "expm1", "floor", "fmax", "fmin", "hypot", "isfinite", "isinf", "isnan", "log", "log10", "log1p", "log2", "maximum",
    "minimum", "negative", "radians", "rint", "sign", "sin", "sinc", "sinh", "sqrt", "square", "tan", "tanh", "trunc",
)  # fmt: skip
_MATH = {name: name for name in _UFUNCS if hasattr(math, name)} | {
    "fabs": "abs", "acos": "arccos", "asin": "arcsin", "atan": "arctan", "atan2": "arctan2", "pow": "power",
}  # fmt: skip
_SIGNS = SIGNS | {
    "true_divide": "/", "floor_divide": "//", "remainder": "%", "power": "**", "equal": "==", "not_equal": "!=",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "logical_and": "&", "logical_or": "|",
    "logical_xor": "^",
}  # fmt: skip
_TYPES = ["bool_", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float32", "float64"]
_SPELLED = {
    "days": "D",
    "day": "D",
    "d": "D",
    "hours": "h",
    "hour": "h",
    "H": "h",
    "minutes": "m",
    "min": "m",
    "seconds": "s",
}
CONSTANTS: dict[str, Any] = {
    f"{module}.{name}": value
    for module in ("numpy", "math")
    for name, value in {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan}.items()
} | {"numpy.NaN": math.nan, "numpy.Inf": math.inf, "math.tau": math.tau}


def _elementwise(trace: Trace, name: str, /, *values: Any) -> Any:
    if isinstance(frame := values[0], Frame):
        return frame.each(lambda _, one: _elementwise(trace, name, one, *values[1:]))
    for value in values:
        if isinstance(value, Scalar):
            numbers = [one.number() if isinstance(one, Scalar) else one for one in values]
            return value.made(name, *numbers)
    if columns_in(values):
        return computed(trace, name, *values)
    for value in values:
        trace.tree(value)  # refuses all but constants
    with np.errstate(all="ignore"):
        return operators.constant(trace, getattr(np, name)(*values))


def _math(trace: Trace, name: str, /, *values: Any) -> Any:
    if any(isinstance(value, Series) for value in values):
        raise Refusal(f"gives math.{name} a whole column, which Python refuses too")
    if name == "log" and len(values) == 2:
        return operators.binary(trace, "/", *(_math(trace, name, value) for value in values))
    if name in ("floor", "ceil", "trunc") and trace.kind(values[0]) != "float":
        return values[0]
    floats = [value.made("float64", value) if isinstance(value, Scalar) else float(value) for value in values]
    result = _elementwise(trace, _MATH[name], *floats)
    if name not in ("floor", "ceil", "trunc"):
        return result
    return result.integer() if isinstance(result, Scalar) else int(result)


def _as_array(result: Any) -> Any:
    return Series(result.trace, result.tree, result.mask, is_array=True) if isinstance(result, Series) else result


def _method(name: str) -> Callable[..., Any]:
    def run(trace: Trace, value: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(value, Series | Frame):
            return value.attribute(name).run(*arguments, **keywords)
        if name.startswith(("is", "not")) and not isinstance(value, Symbol):
            return (value is None or value != value) == name.startswith("is")
        return _elementwise(trace, name, value, *arguments, *keywords.values())

    return run


def _cast(trace: Trace, name: str, value: Any) -> Any:
    if isinstance(value, Series):
        return _as_array(value.attribute("astype").run(name))
    if isinstance(value, Scalar):  # what follows is computed in 64 bits again
        return Scalar.of_column(trace, trace.make("astype", value, name))
    return operators.constant(trace, getattr(np, name)(value if not isinstance(value, Symbol) else value.refuse()))


def _where(trace: Trace, condition: Any, x: Any, y: Any) -> Any:
    if isinstance(condition, Series) and trace.kind(condition) != "bool":
        condition = condition.made("!=", condition, 0)
    if isinstance(condition, Series) and trace.examined(condition).null:  # NaN is true and None false
        trace.fails(trace.make("isna", condition), "chooses by a null")
    return _as_array(_elementwise(trace, "where", condition, x, y))


def _filled(trace: Trace, like: Any, value: Any, dtype: Any) -> Series:
    like = like[0] if isinstance(like, tuple) and len(like) == 1 else like
    if not isinstance(like, Rows | Series):
        raise Refusal("makes an array that has no value for each row")
    rows = like.like if isinstance(like, Rows) else like
    column = _as_array(rows.alike(rows.spread(value)))
    return column.attribute("astype").run(dtype) if dtype is not None else column


def _like(trace: Trace, a: Series, value: Any, dtype: Any) -> Series:
    return _filled(trace, a, value, a.attribute("dtype") if dtype is None else dtype)


def _array(trace: Trace, values: Any, dtype: Any = None, *, copy: bool) -> Any:
    if isinstance(values, Series):
        array = _as_array(values) if copy else values.view(is_array=True)
        return array if dtype is None else array.attribute("astype").run(dtype, copy=copy)
    trace.tree(values)
    if columns_in([values]):
        raise Refusal("makes one array of several columns")
    return operators.constant(trace, np.array(values, type_named(dtype)))


def _series(trace: Trace, data: Any = None, index: Any = None, dtype: Any = None, name: Any = None) -> Series:
    if not isinstance(index, Rows | None) or not (isinstance(data, Series) or isinstance(index, Rows)):
        raise Refusal("makes a Series that has no value for each row")
    if isinstance(data, Series) and data.is_array and data.mask is not None and index is None:
        raise across_rows("a new index for some of the rows")
    if index is not None:
        index.like.spread(data)
    column = data.view(is_array=False) if isinstance(data, Series) else _filled(trace, index, data, None)
    column.is_array, column.name = False, name
    return column if dtype is None else column.attribute("astype").run(dtype)


def _cut(
    trace: Trace,
    x: Series,
    bins: Any,
    right: bool = True,
    labels: Any = None,
    include_lowest: bool = False,
    ordered: bool = True,
) -> Series:
    if isinstance(bins, int):
        raise across_rows("`cut` with a count of bins")
    options = {"right": bool(right), "include_lowest": bool(include_lowest)}
    codes = x.made("cut", x, listed(bins), labels=False, **options)
    if labels is False:
        return codes
    # Intervals have no tensor type, so without labels only the codes can be used.
    result = x.made("cut", x, listed(bins), labels="intervals" if labels is None else listed(labels), **options)
    if ordered:
        result.codes = trace.make("int8" if len(bins) < 128 else "int16", trace.make("fillna", codes, -1))
    return result


def _to_datetime(
    trace: Trace, arg: Any, unit: str | None = None, utc: bool | None = None, format: str | None = None
) -> Any:
    if isinstance(arg, str):
        return np.datetime64(arg.replace(" ", "T"), "ns")
    if format not in (None, "%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S"):
        raise Refusal(f"reads times as {format!r}, and only ISO 8601 is translated")
    time = _elementwise(trace, "to_datetime", arg, *([unit] if unit else []))
    return time.made("tz_localize", time, "UTC") if utc else time


def _timedelta(trace: Trace, value: Any = 0, unit: str = "ns", **parts: float) -> Any:
    if isinstance(value, str):
        count = value.rstrip("abcdefghijklmnopqrstuvwxyzDH")
        value, unit = float(count), value[len(count) :]
    total = sum(count * UNITS[_SPELLED.get(name, name)] for name, count in {unit: value, **parts}.items())
    return np.timedelta64(round(total), "ns")


def _vectorize(trace: Trace, pyfunc: Any, otypes: Any = None) -> Builtin:
    if otypes is None:
        raise across_rows("`np.vectorize` without `otypes`, which takes its type from the first row, and")

    def run(*columns: Series) -> Series:
        with trace.for_each_row(columns[0].mask):
            result = trace.call(pyfunc, *(Scalar.of_column(trace, columns[0].spread(one)) for one in columns))
        return _as_array(of_each_row(columns[0], result)).attribute("astype").run(otypes[0])

    return Builtin("vectorize", run)


def _nan_to_num(trace: Trace, x: Series, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if trace.kind(x) != "float":
        return _as_array(x.made("fillna", x, x.fitted(nan)))
    most = float(np.finfo(trace.examined(x).dtype).max)
    ends = {math.inf: most if posinf is None else posinf, -math.inf: -most if neginf is None else neginf}
    return _as_array(x.made("fillna", x.made("replace", x, ends), nan))


def _statistic(trace: Trace, name: str, values: Any, *_: Any, **__: Any) -> Any:
    if isinstance(values, Scalar) and name in ("mean", "min", "max", "sum"):
        return Scalar.of_column(trace, trace.make(f"list_{name}", values))
    raise across_rows(f"`{name}`")


def _spaced(trace: Trace, name: str, /, *arguments: float) -> Any:
    start, stop, step = (0, *arguments, 1)[len(arguments) > 1 :][:3]
    if (step if name != "arange" else (stop - start) / step) > operators.MOST:
        raise Refusal(f"makes a constant of more than {operators.MOST:,} elements")
    return getattr(np, name)(*arguments)


def new_frame(like: Series, data: Any = None, index: Any = None) -> Frame:
    frame = Frame(like, {})
    for name, column in (data.columns if isinstance(data, Frame) else data or {}).items():
        frame.store_item(name, column)
    return frame


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        f"{module}.{name}": lambda trace, *a, name=name, **k: _statistic(trace, name, *a, **k)
        for name in ACROSS_ROWS
        for module in ("numpy", "pandas")
    },
    **{f"numpy.{name}": lambda trace, *values, name=name: _elementwise(trace, name, *values) for name in _UFUNCS},
    **{f"math.{name}": lambda trace, *values, name=name: _math(trace, name, *values) for name in _MATH},
    **{
        f"numpy.{name}": lambda trace, a, b, sign=sign: operators.binary(trace, sign, a, b)
        for name, sign in _SIGNS.items()
        if sign not in ("//", "%")
    },
    **{f"numpy.{name}": lambda trace, value, name=name: _cast(trace, name, value) for name in _TYPES},
    **{
        f"numpy.{name}": lambda trace, *values, name=name: _spaced(trace, name, *values)
        for name in ("arange", "linspace")
    },
    **{f"pandas.{name}": _method(name) for name in ("isna", "isnull", "notna", "notnull")},
    **dict.fromkeys(("numpy.round", "numpy.around", "numpy.round_"), _method("round")),
    **dict.fromkeys(("pandas.Timedelta", "numpy.timedelta64", "pandas.to_timedelta"), _timedelta),
    **dict.fromkeys(("pandas.to_datetime", "pandas.Timestamp", "numpy.datetime64"), _to_datetime),
    **dict.fromkeys(("pandas.Series", "merlin.core.dispatch.make_series"), _series),
    "numpy.mod": lambda trace, a, b: operators.binary(trace, "%", a, b),
    "numpy.floor_divide": lambda trace, a, b: operators.binary(trace, "//", a, b),
    "numpy.fabs": lambda trace, x: _elementwise(trace, "abs", operators.binary(trace, "*", x, 1.0)),
    "numpy.logical_not": lambda trace, x: operators.binary(trace, "==", x, False),
    "numpy.clip": lambda trace, a, a_min, a_max: _method("clip")(trace, a, a_min, a_max),
    "numpy.where": _where,
    "numpy.select": lambda trace, condlist, choicelist, default=0: _as_array(
        computed(trace, "select", condlist, choicelist, default)
    ),
    "numpy.digitize": lambda trace, x, bins, right=False: _as_array(x.made("digitize", x, listed(bins), bool(right))),
    "numpy.isin": lambda trace, element, test_elements: _as_array(
        element.attribute("isin").run([one for one in listed(test_elements) if one == one])
    ),
    "numpy.nan_to_num": _nan_to_num,
    "numpy.vectorize": _vectorize,
    "numpy.array": functools.partial(_array, copy=True),
    "numpy.asarray": functools.partial(_array, copy=False),
    "numpy.dtype": lambda trace, name: DType(type_named(name) or ""),
    "numpy.zeros": lambda trace, shape, dtype="float64": _filled(trace, shape, 0, dtype),
    "numpy.ones": lambda trace, shape, dtype="float64": _filled(trace, shape, 1, dtype),
    "numpy.full": lambda trace, shape, fill_value, dtype=None: _filled(trace, shape, fill_value, dtype),
    "numpy.zeros_like": lambda trace, a, dtype=None: _like(trace, a, 0, dtype),
    "numpy.ones_like": lambda trace, a, dtype=None: _like(trace, a, 1, dtype),
    "numpy.full_like": lambda trace, a, fill_value, dtype=None: _like(trace, a, fill_value, dtype),
    "pandas.cut": _cut,
    "datetime.timedelta": lambda trace, days=0, **parts: _timedelta(trace, days, "D", **parts),
    "merlin.core.dispatch.get_lib": lambda trace: Name("pandas"),
}


def dict_get(entries: dict[Any, Any], key: Any, default: Any = None) -> Any:
    return looked_up(key, entries, default) if isinstance(key, Scalar) else entries.get(key, default)
