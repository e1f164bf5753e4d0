"""The attributes and methods of a column, with pandas' own parameters."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from gen_ensemble.codegen.expressions.terms import is_missing
from gen_ensemble.frontends.nvtabular.python import accessors, nulls, widening
from gen_ensemble.frontends.nvtabular.python.objects import (
    Builtin,
    Categories,
    DType,
    Keyed,
    Members,
    Name,
    Refusal,
    Symbol,
    across_rows,
    type_named,
)
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import (
    ACROSS_ROWS,
    SIGNS,
    RowList,
    Rows,
    Series,
    columns_in,
    of_each_row,
    operate,
    selection,
)
from gen_ensemble.frontends.nvtabular.python.tracing import Test, listed, native

_NOTHING = object()


def attribute(column: Series, name: str) -> Any:
    if name in ACROSS_ROWS:
        raise across_rows(f"`{name}`")
    if name in SIGNS:
        return Builtin(name, lambda other: operate(column.trace, SIGNS[name], column, other))
    if name[0] == "r" and name[1:] in SIGNS:
        return Builtin(name, lambda other: operate(column.trace, SIGNS[name[1:]], other, column))
    if name in _METHODS:
        return Builtin(name, functools.partial(_call, column, name))
    match name:
        case "values":
            return column.view(is_array=True)
        case "loc":
            return column
        case "index" | "size":
            return Rows(column, f"a column's {name}")
        case "shape":
            return (Rows(column, "a column's length"),)
        case "dtype":
            return DType(column.trace.examined(column).type)
        case "name" if column.name:
            return column.name
        case "str" | "list":
            return accessors.text(column)
        case "dt":
            return accessors.calendar(column)
        case "cat" if column.codes:
            return Members("`.cat`", {"codes": column.alike(column.codes)})
        case "codes" if column.codes:
            return column.alike(column.codes)
        case "cat":
            raise across_rows("a category's codes")
    return column.attribute(name)


def _call(column: Series, name: str, /, *arguments: Any, inplace: bool = False, **keywords: Any) -> Any:
    result = _METHODS[name](column, *arguments, **keywords)
    if not inplace:
        return result
    column.become(result.tree)
    return None


def _apply(self: Series, func: Any, convert_dtype: bool = True, args: tuple[Any, ...] = (), **keywords: Any) -> Series:
    trace = self.trace
    if isinstance(func, Name) and func.path.startswith("numpy.") and trace.kind(self) != "list":
        found = trace.call(func, self, *args, **keywords)
        if isinstance(found, Series):
            return found
    if isinstance(func, Symbol | str | list | dict) or not convert_dtype:
        raise Refusal("applies something that is not a function")
    with trace.for_each_row(self.mask):
        return of_each_row(self, trace.call(func, Scalar.of_column(trace, self.tree), *args, **keywords))


def _map(self: Series, arg: Any, na_action: str | None = None) -> Series:
    if isinstance(arg, Series):
        raise across_rows("a column as a lookup")
    if isinstance(arg, Keyed) and arg.factory is not None:
        mapped = self.made("map", self, arg.entries, self.trace.call(arg.factory))
    elif isinstance(arg, dict | Keyed):
        return _map_table(self, arg if isinstance(arg, dict) else native(arg.entries))
    else:
        present = selection(self.mask, self.made("notna", self)) if na_action else self.mask
        mapped = self.alike(_apply(Series(self.trace, self.tree, present), arg).tree)
    if not na_action:
        return mapped
    # A null is handed on as it is.
    none = nulls.is_none(self.trace, self.tree) if self.trace.kind(mapped) == "text" else False
    result = self.made("where", self.made("notna", self), mapped, math.nan)
    return result if none is False else result.made("where", none, None, result)


def _map_table(self: Series, table: dict[Any, Any]) -> Series:
    values = table.values()
    if any(map(is_missing, values)) and not any(isinstance(value, str | bool) for value in values):
        # pandas first makes a Series of the dict, whose numbers are then floats whatever the rows are.
        table = {key: math.nan if value is None else float(value) for key, value in table.items()}
    result = self.made("map", self, table)
    null_keys = [key for key in table if is_missing(key)]
    if not null_keys or self.trace.kind(self) != "text":
        return result
    other_null = self.trace.both(
        nulls.is_null(self.trace, self.tree), self.trace.negation(_among_nulls(self, null_keys))
    )
    return result if other_null is False else result.made("where", other_null, math.nan, result)


def _among_nulls(self: Series, choices: list[Any]) -> Test:
    """In text, None and NaN each match only themselves."""
    is_none = {one is None for one in choices if is_missing(one)}
    if len(is_none) != 1:
        return bool(is_none) and nulls.is_null(self.trace, self.tree)
    return (nulls.is_none if True in is_none else nulls.is_nan)(self.trace, self.tree)


def _isin(self: Series, values: Any) -> Series:
    if isinstance(values, Series):
        raise across_rows("`isin` with a column")
    choices = listed(values)
    if self.trace.kind(self) != "text":
        # Unlike `==`, this compares a float32 column in float64.
        exact = {"exact": True} if self.trace.examined(self).type == "float32" else {}
        return self.made("isin", self, choices, **exact)
    found = self.made("isin", self, [one for one in choices if not is_missing(one)])
    null = _among_nulls(self, choices)
    return found if null is False else found.made("or", found, null)


def _astype(self: Series, dtype: Any, copy: bool = True) -> Series:
    if isinstance(dtype, Categories):
        return _categorical(self, dtype.values)
    name = type_named(dtype)
    kind = self.trace.kind(self)
    if name is None:
        raise Refusal("casts to a type that is not translated", True)
    if name == "category":  # the values stay as they are
        result = self.alike(self.tree)
        result.codes = self.codes
    elif name in ("object", "O", "object_") or (name == "string" and kind == "text"):
        if kind != "text":
            raise Refusal("makes objects of numbers, whose arithmetic is then Python's", True)
        result = self.alike(self.tree)
    elif name in ("str", "str_"):
        result = _as_text(self)
    elif name in ("bool", "bool_") and kind in ("bool", "text"):
        result = self.alike(Scalar(self.trace, self.tree).truth())
    elif kind in ("time", "duration") and self.trace.on_pandas_2 and "[" not in name:
        raise Refusal("makes a number of a time, which pandas 2 counts in the data's own unit", True)
    elif name[0].isupper():
        raise Refusal(f"casts to pandas' {name}, whose nulls follow other rules", True)
    else:
        result = self.made("astype", self, name)
    if not copy:
        self.share_with(result)
    return result


def _as_text(self: Series) -> Series:
    trace = self.trace
    if not trace.on_cpu:  # cuDF keeps a null
        return self.made("astype", self, "str")
    if widening.type_varies(trace, self.tree):
        raise Refusal("makes text of integers that pandas writes as 1 or as 1.0, as it depended on the batch", True)
    return self.alike(nulls.as_text(trace, self.tree))


def _categorical(self: Series, categories: list[Any]) -> Series:
    result = self.made("where", self.made("isin", self, categories), self, math.nan)
    places = self.made("map", self, {value: place for place, value in enumerate(categories)}, -1)
    result.codes = self.trace.make(code_type(len(categories)), places)
    return result


def code_type(categories: int) -> str:
    return "int8" if categories < 127 else "int16" if categories < 32767 else "int32"


def _clip(self: Series, lower: Any = None, upper: Any = None, *, min: Any = None, max: Any = None) -> Series:
    """NumPy calls the bounds `min` and `max`."""
    bounds = (min if lower is None else lower, max if upper is None else upper)
    if self.is_array:
        return self.made("clip", self, *bounds)
    lower, upper = (None if is_missing(one) else self.fitted(one) for one in bounds)
    if not columns_in([lower, upper]):
        if lower is not None and upper is not None and lower > upper:
            lower, upper = upper, lower
        # An infinite bound changes no row, so it leaves integers as they are.
        return self.made("clip", self, None if lower == -math.inf else lower, None if upper == math.inf else upper)
    result = self
    for bound, sign in ((lower, "<"), (upper, ">")):  # a null bound is none, and each is held against the original
        if bound is not None:
            result = self.made("where", self.made(sign, self, bound), bound, result)
    return result


def _choose(self: Series, keep: bool, cond: Any, other: Any) -> Series:
    def resolved(given: Any) -> Any:
        return given if isinstance(given, Symbol | int | float | str | None) else self.trace.call(given, self)

    condition = resolved(cond)
    other = self.fitted(resolved(other))
    sides = (self, other) if keep else (other, self)
    return self.alike(self.made("where", condition, *sides).tree)


def _fillna(self: Series, value: Any = None, method: str | None = None) -> Series:
    if method:
        raise across_rows(f"`fillna` by {method}")
    return self.made("fillna", self, self.fitted(value))


def _replace(self: Series, to_replace: Any, value: Any = _NOTHING) -> Series:
    if value is not _NOTHING:
        old = listed(to_replace) if isinstance(to_replace, list | tuple) else [to_replace]
        new = listed(value) if isinstance(value, list | tuple) else [value] * len(old)
        to_replace = dict(zip(old, new, strict=True))
    if not isinstance(to_replace, dict):
        raise across_rows("`replace` with no value")
    return self.made("replace", self, to_replace)


def _between(self: Series, left: Any, right: Any, inclusive: Any = "both") -> Series:
    if isinstance(inclusive, bool):
        inclusive = "both" if inclusive else "neither"
    return self.made("between", self, left, right, inclusive)


def _round(self: Series, decimals: int = 0) -> Series:
    result = self.made("round", self, decimals)
    if self.trace.kind(self) == "int":  # NumPy hands back the same memory
        self.share_with(result)
    return result


def _rename(self: Series, index: Any) -> Series:
    if type(index) is not str:
        raise across_rows("`rename` of rows")
    return Series(self.trace, self.tree, self.mask, name=index)


def _reset_index(self: Series, *, drop: bool) -> Series:
    if not drop or self.mask is not None:
        raise across_rows("a new index")
    return self.alike(self.tree)


def _to_list(self: Series) -> RowList:
    return RowList(self, Scalar.of_column(self.trace, self.tree))


def _to_numpy(self: Series, dtype: Any = None) -> Series:
    return (self if dtype is None else _astype(self, dtype, copy=False)).view(is_array=True)


def _of_itself(function: str) -> Callable[[Series], Series]:
    return lambda self: self.made(function, self)


_METHODS: dict[str, Callable[..., Any]] = {
    **{name: _of_itself(name) for name in ("abs", "isna", "isnull", "notna", "notnull")},
    "apply": _apply,
    "astype": _astype,
    "between": _between,
    "clip": _clip,
    "combine_first": lambda self, other: _fillna(self, other),
    "copy": lambda self, deep=True: self.alike(self.tree) if deep else self.view(self.is_array),
    "fillna": _fillna,
    "isin": _isin,
    "map": _map,
    "mask": lambda self, cond, other=math.nan: _choose(self, False, cond, other),
    "pipe": lambda self, func, *arguments, **keywords: self.trace.call(func, self, *arguments, **keywords),
    "rename": _rename,
    "replace": _replace,
    "reset_index": _reset_index,
    "round": _round,
    "to_list": _to_list,
    "tolist": _to_list,
    "to_numpy": _to_numpy,
    "where": lambda self, cond, other=math.nan: _choose(self, True, cond, other),
}
