"""Models the attributes and methods of a pandas Series. Each method takes the same parameters as in pandas."""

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
    Members,
    Name,
    StoredLookup,
    Symbol,
    TranslationError,
    across_rows,
    type_named,
)
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import (
    ACROSS_ROWS,
    METHOD_OPERATORS,
    RowIndex,
    RowList,
    Series,
    columns_in,
    from_row_results,
    operate,
    selection,
)
from gen_ensemble.frontends.nvtabular.python.tracing import Test, constant_elements, to_python

_NOT_GIVEN = object()


def attribute(column: Series, name: str) -> Any:
    """Return an attribute of a column, or a stand-in for one of its methods."""
    if name in ACROSS_ROWS:
        raise across_rows(f"`{name}`")
    if name in METHOD_OPERATORS:
        return Builtin(name, lambda other: operate(column.trace, METHOD_OPERATORS[name], column, other))
    if name[0] == "r" and name[1:] in METHOD_OPERATORS:
        return Builtin(name, lambda other: operate(column.trace, METHOD_OPERATORS[name[1:]], other, column))
    if name in _METHODS:
        return Builtin(name, functools.partial(_call, column, name))
    match name:
        case "values":
            return column.view(is_array=True)
        case "loc":
            return column
        case "index" | "size":
            return RowIndex(column, f"a column's {name}")
        case "shape":
            return (RowIndex(column, "a column's length"),)
        case "dtype":
            return DType(column.trace.compiled(column).type)
        case "name" if column.name:
            return column.name
        case "str" | "list":
            return accessors.str_accessor(column)
        case "dt":
            return accessors.dt_accessor(column)
        case "cat" if column.codes:
            return Members("`.cat`", {"codes": column.with_tree(column.codes)})
        case "codes" if column.codes:
            return column.with_tree(column.codes)
        case "cat":
            raise across_rows("a category's codes")
    return column.attribute(name)


def _call(column: Series, name: str, /, *arguments: Any, inplace: bool = False, **keywords: Any) -> Any:
    result = _METHODS[name](column, *arguments, **keywords)
    if not inplace:
        return result
    column.overwrite(result.tree)
    return None


def _apply(self: Series, func: Any, convert_dtype: bool = True, args: tuple[Any, ...] = (), **keywords: Any) -> Series:
    trace = self.trace
    if isinstance(func, Name) and func.path.startswith("numpy.") and trace.kind(self) != "list":
        result = trace.call(func, self, *args, **keywords)
        if isinstance(result, Series):
            return result
    if isinstance(func, Symbol | str | list | dict) or not convert_dtype:
        raise TranslationError("applies something that is not a function")
    with trace.for_each_row(self.mask):
        return from_row_results(self, trace.call(func, Scalar.of_column(trace, self.tree), *args, **keywords))


def _map(self: Series, arg: Any, na_action: str | None = None) -> Series:
    if isinstance(arg, Series):
        raise across_rows("a column as a lookup")
    if isinstance(arg, StoredLookup) and arg.factory is not None:
        mapped = self.derive("map", self, arg.entries, self.trace.call(arg.factory))
    elif isinstance(arg, dict | StoredLookup):
        return _map_table(self, arg if isinstance(arg, dict) else to_python(arg.entries))
    else:
        non_null_rows = selection(self.mask, self.derive("notna", self)) if na_action else self.mask
        mapped = self.with_tree(_apply(Series(self.trace, self.tree, non_null_rows), arg).tree)
    if not na_action:
        return mapped
    # With `na_action`, a null is passed on as it is.
    is_none = nulls.is_none(self.trace, self.tree) if self.trace.kind(mapped) == "text" else False
    result = self.derive("where", self.derive("notna", self), mapped, math.nan)
    return result if is_none is False else result.derive("where", is_none, None, result)


def _map_table(self: Series, table: dict[Any, Any]) -> Series:
    values = table.values()
    if any(map(is_missing, values)) and not any(isinstance(value, str | bool) for value in values):
        # pandas first makes a Series of the dict, whose numbers are then floats whatever the rows are.
        table = {key: math.nan if value is None else float(value) for key, value in table.items()}
    result = self.derive("map", self, table)
    null_keys = [key for key in table if is_missing(key)]
    if not null_keys or self.trace.kind(self) != "text":
        return result
    other_null = self.trace.both(
        nulls.is_null(self.trace, self.tree), self.trace.negation(_among_nulls(self, null_keys))
    )
    return result if other_null is False else result.derive("where", other_null, math.nan, result)


def _among_nulls(self: Series, choices: list[Any]) -> Test:
    """Test which rows are nulls that are among the choices. In text, None and NaN each match only themselves."""
    null_kinds = {choice is None for choice in choices if is_missing(choice)}
    if len(null_kinds) != 1:
        return bool(null_kinds) and nulls.is_null(self.trace, self.tree)
    return (nulls.is_none if True in null_kinds else nulls.is_nan)(self.trace, self.tree)


def _isin(self: Series, values: Any) -> Series:
    if isinstance(values, Series):
        raise across_rows("`isin` with a column")
    choices = constant_elements(values)
    if self.trace.kind(self) != "text":
        # Unlike `==`, this compares a float32 column in float64.
        exact = {"exact": True} if self.trace.compiled(self).type == "float32" else {}
        return self.derive("isin", self, choices, **exact)
    matches = self.derive("isin", self, [choice for choice in choices if not is_missing(choice)])
    null_matches = _among_nulls(self, choices)
    return matches if null_matches is False else matches.derive("or", matches, null_matches)


def _astype(self: Series, dtype: Any, copy: bool = True) -> Series:
    if isinstance(dtype, Categories):
        return _categorical(self, dtype.values)
    name = type_named(dtype)
    kind = self.trace.kind(self)
    if name is None:
        raise TranslationError("casts to a type that is not translated", harmless=True)
    # The values of a category stay as they are.
    if name == "category":
        result = self.with_tree(self.tree)
        result.codes = self.codes
    elif name in ("object", "O", "object_") or (name == "string" and kind == "text"):
        if kind != "text":
            raise TranslationError("makes objects of numbers, whose arithmetic is then Python's", harmless=True)
        result = self.with_tree(self.tree)
    elif name in ("str", "str_"):
        result = _as_text(self)
    elif name in ("bool", "bool_") and kind in ("bool", "text"):
        result = self.with_tree(Scalar(self.trace, self.tree).truth())
    elif kind in ("time", "duration") and self.trace.on_pandas_2 and "[" not in name:
        raise TranslationError("makes a number of a time, which pandas 2 counts in the data's own unit", harmless=True)
    elif name[0].isupper():
        raise TranslationError(f"casts to pandas' {name}, whose nulls follow other rules", harmless=True)
    else:
        result = self.derive("astype", self, name)
    if not copy:
        self.share_with(result)
    return result


def _as_text(self: Series) -> Series:
    trace = self.trace
    # cuDF keeps a null as a null, where pandas spells it out.
    if not trace.on_cpu:
        return self.derive("astype", self, "str")
    if widening.type_varies(trace, self.tree):
        raise TranslationError(
            "makes text of integers that pandas writes as 1 or as 1.0, as it depended on the batch", harmless=True
        )
    return self.with_tree(nulls.as_text(trace, self.tree))


def _categorical(self: Series, categories: list[Any]) -> Series:
    result = self.derive("where", self.derive("isin", self, categories), self, math.nan)
    codes = self.derive("map", self, {value: code for code, value in enumerate(categories)}, -1)
    result.codes = self.trace.make(code_type(len(categories)), codes)
    return result


def code_type(categories: int) -> str:
    """Return the type that pandas gives to the codes of this many categories."""
    return "int8" if categories < 127 else "int16" if categories < 32767 else "int32"


def _clip(self: Series, lower: Any = None, upper: Any = None, *, min: Any = None, max: Any = None) -> Series:
    """Model `clip` of a Series or of an array. NumPy calls the bounds `min` and `max`."""
    bounds = (min if lower is None else lower, max if upper is None else upper)
    if self.is_array:
        return self.derive("clip", self, *bounds)
    lower, upper = (None if is_missing(bound) else self.coerce(bound) for bound in bounds)
    if not columns_in([lower, upper]):
        if lower is not None and upper is not None and lower > upper:
            lower, upper = upper, lower
        # An infinite bound changes no row, so it leaves integers as they are.
        return self.derive("clip", self, None if lower == -math.inf else lower, None if upper == math.inf else upper)
    result = self
    # A null bound limits nothing. Each bound is compared with the original values, not with the clipped ones.
    for bound, comparison in ((lower, "<"), (upper, ">")):
        if bound is not None:
            result = self.derive("where", self.derive(comparison, self, bound), bound, result)
    return result


def _where_or_mask(self: Series, keep: bool, cond: Any, other: Any) -> Series:
    """Model `where` if `keep` is true, and `mask` if it is false."""

    def resolved(given: Any) -> Any:
        return given if isinstance(given, Symbol | int | float | str | None) else self.trace.call(given, self)

    condition = resolved(cond)
    other = self.coerce(resolved(other))
    sides = (self, other) if keep else (other, self)
    return self.with_tree(self.derive("where", condition, *sides).tree)


def _fillna(self: Series, value: Any = None, method: str | None = None) -> Series:
    if method:
        raise across_rows(f"`fillna` by {method}")
    return self.derive("fillna", self, self.coerce(value))


def _replace(self: Series, to_replace: Any, value: Any = _NOT_GIVEN) -> Series:
    if value is not _NOT_GIVEN:
        old = constant_elements(to_replace) if isinstance(to_replace, list | tuple) else [to_replace]
        new = constant_elements(value) if isinstance(value, list | tuple) else [value] * len(old)
        to_replace = dict(zip(old, new, strict=True))
    if not isinstance(to_replace, dict):
        raise across_rows("`replace` with no value")
    return self.derive("replace", self, to_replace)


def _between(self: Series, left: Any, right: Any, inclusive: Any = "both") -> Series:
    if isinstance(inclusive, bool):
        inclusive = "both" if inclusive else "neither"
    return self.derive("between", self, left, right, inclusive)


def _round(self: Series, decimals: int = 0) -> Series:
    result = self.derive("round", self, decimals)
    # For integers, NumPy returns the same memory.
    if self.trace.kind(self) == "int":
        self.share_with(result)
    return result


def _rename(self: Series, index: Any) -> Series:
    if type(index) is not str:
        raise across_rows("`rename` of rows")
    return Series(self.trace, self.tree, self.mask, name=index)


def _reset_index(self: Series, *, drop: bool) -> Series:
    if not drop or self.mask is not None:
        raise across_rows("a new index")
    return self.with_tree(self.tree)


def _to_list(self: Series) -> RowList:
    return RowList(self, Scalar.of_column(self.trace, self.tree))


def _to_numpy(self: Series, dtype: Any = None) -> Series:
    return (self if dtype is None else _astype(self, dtype, copy=False)).view(is_array=True)


def _without_arguments(function: str) -> Callable[[Series], Series]:
    return lambda self: self.derive(function, self)


_METHODS: dict[str, Callable[..., Any]] = {
    **{name: _without_arguments(name) for name in ("abs", "isna", "isnull", "notna", "notnull")},
    "apply": _apply,
    "astype": _astype,
    "between": _between,
    "clip": _clip,
    "combine_first": lambda self, other: _fillna(self, other),
    "copy": lambda self, deep=True: self.with_tree(self.tree) if deep else self.view(self.is_array),
    "fillna": _fillna,
    "isin": _isin,
    "map": _map,
    "mask": lambda self, cond, other=math.nan: _where_or_mask(self, False, cond, other),
    "pipe": lambda self, func, *arguments, **keywords: self.trace.call(func, self, *arguments, **keywords),
    "rename": _rename,
    "replace": _replace,
    "reset_index": _reset_index,
    "round": _round,
    "to_list": _to_list,
    "tolist": _to_list,
    "to_numpy": _to_numpy,
    "where": lambda self, cond, other=math.nan: _where_or_mask(self, True, cond, other),
}
