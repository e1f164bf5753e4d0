"""Lists every library function that can be translated, by its full name.

The stand-ins for the functions of pandas, Merlin and `re` are defined here too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from gen_ensemble.codegen.expressions.terms import is_missing
from gen_ensemble.frontends.nvtabular.python import arrays, numerics, times
from gen_ensemble.frontends.nvtabular.python.frames import Frame
from gen_ensemble.frontends.nvtabular.python.methods import code_type
from gen_ensemble.frontends.nvtabular.python.objects import (
    Categories,
    DType,
    Name,
    Partial,
    Pattern,
    QuietContext,
    Symbol,
    TranslationError,
    across_rows,
    pattern_text,
)
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar, choose
from gen_ensemble.frontends.nvtabular.python.series import RowIndex, RowList, Series
from gen_ensemble.frontends.nvtabular.python.tracing import Trace, constant_elements

_NUMBERS = {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan}
CONSTANTS: dict[str, Any] = {
    **{f"{module}.{name}": value for module in ("numpy", "math") for name, value in _NUMBERS.items()},
    "numpy.NaN": math.nan,
    "numpy.Inf": math.inf,
    "math.tau": math.tau,
}
_TYPE_TESTS = {
    "is_numeric_dtype": ("bool", "int", "uint", "float"),
    "is_integer_dtype": ("int", "uint"),
    "is_float_dtype": ("float",),
    "is_bool_dtype": ("bool",),
    "is_datetime64_any_dtype": ("timestamp",),
}


def _is_null(name: str, trace: Trace, value: Any) -> Any:
    if isinstance(value, Series | Frame):
        return value.call(name)
    if isinstance(value, Scalar) and value.kind != "list":
        return value.derive(name, value, bound=1)
    if not isinstance(value, int | float | str | None):
        raise TranslationError(f"uses `{name}` of a whole list")
    return is_missing(value) == (name == "isna")


def _has_type(prefixes: tuple[str, ...], trace: Trace, value: Series | DType) -> bool:
    if isinstance(value, DType):
        return value.name.startswith(prefixes)
    return trace.kind(value) != "list" and trace.compiled(value).type.startswith(prefixes)


def _series(trace: Trace, data: Any = None, index: Any = None, dtype: Any = None, name: Any = None) -> Series:
    if isinstance(data, RowList):
        data = data.column()
    if not isinstance(index, RowIndex | None) or not (isinstance(data, Series) or isinstance(index, RowIndex)):
        raise TranslationError("makes a Series that has no value for each row")
    if isinstance(data, Series) and data.is_array and data.mask is not None and index is None:
        raise across_rows("a new index for some of the rows")
    if index is not None:
        index.like.broadcast(data)
    column = data.view(is_array=False) if isinstance(data, Series) else arrays.full_array(trace, index, data, None)
    column.is_array = False
    column.name = name
    return column if dtype is None else column.call("astype", dtype, copy=False)


def _frame(trace: Trace, data: Any = None, index: Any = None) -> Frame:
    if index is not None and (not isinstance(index, RowIndex) or index.like.mask is not None):
        raise across_rows("a DataFrame with another index")
    frame = Frame(Series(trace, trace.anchor), {})
    for name, column in (data.columns if isinstance(data, Frame) else data or {}).items():
        frame.store_item(name, column)
    return frame


def _concat(trace: Trace, objs: Any, axis: Any = 0) -> Frame:
    if axis not in (1, "columns"):
        raise across_rows("`concat` of rows")
    columns: dict[str, Any] = {}
    for position, part in enumerate(constant_elements(objs)):
        # The name of a computed column is not followed, so it gets one that nothing can ask for.
        new_columns = part.columns if isinstance(part, Frame) else {f"\0{position}": part}
        if columns.keys() & new_columns.keys():
            raise TranslationError("gives two columns one name")
        columns |= new_columns
    return _frame(trace, columns)


def _cut(
    trace: Trace,
    x: Series,
    bins: Any,
    right: bool = True,
    labels: Any = None,
    *,
    include_lowest: bool = False,
    ordered: bool = True,
) -> Series:
    if isinstance(bins, int):
        raise across_rows("`cut` with a count of bins")
    edges = constant_elements(bins)
    options = {"right": bool(right), "include_lowest": bool(include_lowest)}
    codes = x.derive("cut", x, edges, labels=False, **options)
    if labels is False:
        return codes
    # Intervals have no tensor type, so without labels only the codes can be used.
    result = x.derive("cut", x, edges, labels="intervals" if labels is None else constant_elements(labels), **options)
    if ordered:
        result.codes = trace.make(code_type(len(edges) - 1), trace.make("fillna", codes, -1))
    return result


def _categories(trace: Trace, categories: Any = None, ordered: bool = False) -> Any:
    return "category" if categories is None else Categories(constant_elements(categories))


def _categorical(trace: Trace, values: Series, categories: Any = None, ordered: bool = False) -> Series:
    if categories is None:
        raise across_rows("`Categorical` without its categories")
    return values.call("astype", _categories(trace, categories))


def _to_numeric(trace: Trace, arg: Series, errors: str = "raise") -> Series:
    if trace.kind(arg) in ("bool", "int", "float"):
        return arg.with_tree(arg.tree)
    raise TranslationError(
        "uses `to_numeric` on text, whose type depended on the batch; `astype` is translated", harmless=True
    )


def _regex_sub(trace: Trace, pattern: str, repl: str, string: Scalar) -> Scalar:
    return string.derive("replace_text", string, pattern_text(pattern), repl, regex=True)


def _regex_search(form: str, trace: Trace, pattern: str, string: Scalar) -> Any:
    """Model `re.search` and its relatives. True stands for the match object, of which nothing else is translated."""
    if isinstance(pattern := pattern_text(pattern), Symbol):
        pattern.refuse()
    return choose(trace, trace.make("contains", string, form.format(pattern)), True, None)


def _reduce(trace: Trace, function: Any, values: Any, *initial: Any) -> Any:
    return functools.reduce(functools.partial(trace.call, function), constant_elements(values), *initial)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **numerics.FUNCTIONS,
    **arrays.FUNCTIONS,
    **times.FUNCTIONS,
    **dict.fromkeys(("pandas.isna", "pandas.isnull"), functools.partial(_is_null, "isna")),
    **dict.fromkeys(("pandas.notna", "pandas.notnull"), functools.partial(_is_null, "notna")),
    **dict.fromkeys(("pandas.Series", "merlin.core.dispatch.make_series"), _series),
    **dict.fromkeys(("pandas.DataFrame", "merlin.core.dispatch.make_df"), _frame),
    **{
        f"{module}.{name}": functools.partial(_has_type, prefixes)
        for name, prefixes in _TYPE_TESTS.items()
        for module in ("pandas", "pandas.api.types")
    },
    **dict.fromkeys(("numpy.errstate", "nvtx.annotate", "nvtx.nvtx.annotate"), lambda trace, *_, **__: QuietContext()),
    "pandas.cut": _cut,
    "pandas.Categorical": _categorical,
    "pandas.CategoricalDtype": _categories,
    "pandas.to_numeric": _to_numeric,
    "merlin.core.dispatch.get_lib": lambda trace: Name("pandas"),
    "functools.partial": lambda trace, function, /, *arguments, **keywords: Partial(function, arguments, keywords),
    "functools.reduce": _reduce,
    "re.compile": lambda trace, pattern: Pattern(pattern),
    "pandas.concat": _concat,
    "re.sub": _regex_sub,
    "re.search": functools.partial(_regex_search, "{}"),
    "re.match": functools.partial(_regex_search, r"\A(?:{})"),
    "re.fullmatch": functools.partial(_regex_search, r"\A(?:{})\Z"),
}
