"""A column as a function sees it: a pandas Series, or a NumPy array with one value for each row."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gen_ensemble.frontends.nvtabular.python import nulls, widening
from gen_ensemble.frontends.nvtabular.python.objects import Method, Refusal, Symbol, across_rows
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.tracing import Trace, Traced, native
from gen_ensemble.frontends.nvtabular.python.widening import EXACT
from gen_ensemble.ir.expressions.tree import Tree

ACROSS_ROWS = (
    "all", "any", "argmax", "argmin", "argsort", "average", "bfill", "count", "cummax", "cummin", "cumprod", "cumsum",
    "describe", "diff", "drop_duplicates", "duplicated", "ewm", "expanding", "factorize", "ffill", "groupby", "head",
    "iat", "idxmax", "idxmin", "iloc", "interpolate", "max", "mean", "median", "min", "mode", "nanmax", "nanmean",
    "nanmedian", "nanmin", "nanstd", "nansum", "nlargest", "nsmallest", "nunique", "pct_change", "percentile", "prod",
    "qcut", "quantile", "rank", "roll", "rolling", "shift", "sort", "sort_values", "std", "sum", "tail", "unique",
    "value_counts", "var", "amax", "amin", "get_dummies",
)  # fmt: skip
SIGNS = {
    "add": "+", "sub": "-", "subtract": "-", "mul": "*", "multiply": "*", "div": "/", "divide": "/", "truediv": "/",
    "floordiv": "//", "mod": "%", "pow": "**", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_GROWING = ("+", "-", "*", "**", "square")


def shared_change() -> Refusal:
    return Refusal("changes a column in place, then reads it by another name, which pandas may or may not have changed")


class Rows(Symbol):
    """The index of a column, or its length. It can size a new column, but its value is the batch's."""

    def __init__(self, like: Series, described: str) -> None:
        self.like = like
        self.described = described

    def refuse(self) -> NoReturn:
        raise across_rows(self.described)


class Series(Traced):
    described = "a column"

    def __init__(
        self, trace: Trace, tree: Tree, mask: Tree | None = None, is_array: bool = False, name: str | None = None
    ) -> None:
        """With `mask`, it has only the rows in which that holds."""
        self.trace = trace
        self._tree = tree
        self.mask = mask
        self.is_array = is_array
        self.name = name
        # Those that share its memory, itself included.
        self._views = [self]
        self.is_stale = False
        # Tells its DataFrame, if it has one, that the two may no longer agree.
        self.detach: Callable[[], None] = lambda: None
        # What `.cat.codes` gives, where the categories are fixed.
        self.codes: Tree | None = None
        trace.born(self)

    @property
    def tree(self) -> Tree:  # type: ignore[override]
        if self.is_stale:
            raise shared_change()
        return self._tree

    def view(self, is_array: bool) -> Series:
        view = Series(self.trace, self.tree, self.mask, is_array, self.name)
        self.share_with(view)
        return view

    def share_with(self, view: Series) -> None:
        view._views = self._views
        self._views.append(view)

    def become(self, tree: Tree) -> None:
        self.trace.changing(self)
        if self.is_array and self.trace.kind(self) != "text":  # an array keeps its type
            own = self.trace.examined(self).type
            tree = tree if self.trace.examined(tree).type == own else self.trace.make("astype", tree, own)
        for view in self._views:
            view.is_stale = view is not self
        self._tree = tree
        self.codes = None

    def made(self, function: str, /, *arguments: Any, **keywords: Any) -> Series:
        return computed(self.trace, function, *arguments, **keywords)

    def alike(self, tree: Tree) -> Series:
        return Series(self.trace, tree, self.mask, self.is_array, self.name)

    def fitted(self, value: Any) -> Any:
        """pandas puts a whole float into an integer column without widening that, and None among numbers as NaN."""
        value = native(value)
        if value is None and self.trace.kind(self) in ("int", "float"):
            return math.nan
        whole = type(value) is float and value.is_integer()
        return int(value) if whole and self.trace.kind(self) == "int" else value

    def item(self, key: Any) -> Any:
        if not isinstance(key, Series):
            raise across_rows("a column's rows by their place or label")
        return Series(self.trace, self.tree, selection(self.mask, key), self.is_array, self.name)

    def store_item(self, key: Any, value: Any) -> None:
        if isinstance(key, slice) and key == slice(None):
            self.become(self.spread(value))
            return
        if not isinstance(key, Series):
            raise across_rows("a column's rows by their place or label")
        rows = selection(self.mask, key)
        if isinstance(value, Series):
            # A Series is aligned by its index. An array is taken in order, so it must have just the chosen rows.
            if value.mask is not rows and (value.is_array or self.is_array or value.mask is not self.mask):
                raise across_rows("an assignment from other rows than those it chooses")
            value = Series(self.trace, value.tree, self.mask)
        self.become(self.made("where", key, self.fitted(value), self).tree)

    def spread(self, value: Any) -> Tree:
        """A column with the same rows, or a constant for each."""
        if isinstance(value, RowList):
            value = value.column()
        if not isinstance(value, Series):
            return self.made("full", self, value).tree
        if value.mask is not self.mask:
            raise Refusal("combines columns that keep different rows")
        return value.tree

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Series:
        return self.trace.call(Method(self, method), *arguments, **keywords)

    def elements(self) -> list[Any]:
        self.rows().refuse()

    def rows(self) -> RowList:
        return RowList(self, Scalar.of_column(self.trace, self.tree, as_numpy=self.is_array))


class RowList(Symbol):
    """A Python list with one element for each row."""

    described = "a list of the rows"

    def __init__(self, rows: Series, value: Any) -> None:
        self.rows = rows
        self.value = value

    def refuse(self) -> NoReturn:
        raise Refusal("loops over a column's rows; `apply` is translated, and so is a list comprehension without `if`")

    def elements(self) -> list[Any]:
        self.refuse()

    def column(self) -> Series:
        return of_each_row(Series(self.rows.trace, self.rows.tree, self.rows.mask), self.value)


def selection(mask: Tree | None, key: Series) -> Tree:
    if key.trace.kind(key) != "bool":
        raise across_rows("a column as an index into another")
    if key.mask is not None and key.mask is not mask:
        raise Refusal("combines columns that keep different rows")
    return key.trace.make("and", mask, key) if mask else key.tree


def columns_in(values: Any) -> list[Series]:
    found = []
    for value in values:
        if isinstance(value, Rows):
            value.refuse()
        if isinstance(value, Scalar):
            raise across_rows("a whole column inside a function of one row")
        found += columns_in(value) if isinstance(value, list | tuple) else [value] if isinstance(value, Series) else []
    return found


def computed(trace: Trace, function: str, /, *arguments: Any, **keywords: Any) -> Series:
    first, *others = columns = columns_in([*arguments, *keywords.values()])
    if any(other.mask is not first.mask for other in others):
        raise Refusal("combines columns that keep different rows")
    tree = trace.make(function, *arguments, **keywords)
    if function in _GROWING and trace.kind(tree) == "int" and widening.type_varies(trace, tree):
        tree = _without_wrapping(first, function, arguments)
    name = first.name if all(other.name == first.name for other in others) else None
    return Series(trace, tree, first.mask, all(one.is_array for one in columns), name)


def _without_wrapping(like: Series, function: str, arguments: tuple[Any, ...]) -> Tree:
    """Arithmetic on integers that pandas holds as floats, which never wrap around, in batches that have a null."""
    trace = like.trace
    if function in ("**", "square"):
        return trace.make(function, trace.make("float64", arguments[0]), *arguments[1:])
    with trace.for_each_row(like.mask):
        widening.fail_if_wrapped(trace, function, *arguments)
    return trace.make(function, *arguments)


def operate(trace: Trace, sign: str, left: Any, right: Any) -> Series:
    """At least one side is a `Series`."""
    if any(isinstance(one, list | tuple | np.ndarray) for one in (left, right)):
        raise across_rows("a list with a value for each row")
    result = computed(trace, "xor" if sign == "^" else sign, left, right)
    if sign not in ("//", "%") or not {trace.kind(left), trace.kind(right)} <= {"int", "bool"}:
        return result
    return _whole_quotient(result, left, right) if trace.kind(result) == "float" else result


def _whole_quotient(result: Series, left: Any, right: Any) -> Series:
    """An expression gives it as a float, as pandas does once a divisor is zero."""
    trace = result.trace
    trace.varying.add(id(result.tree))
    if any(isinstance(one, Series) and trace.examined(one).dtype.itemsize == 8 for one in (left, right)):
        rounded = trace.make("between", trace.make("abs", result), EXACT, 2.0**64)
        with trace.for_each_row(result.mask):
            trace.fails(rounded, "divides integers into something beyond 2**53")
    if not result.is_array:
        return result
    # NumPy gives 0 for a zero divisor.
    return result.made("astype", result.made("where", result.made("isfinite", result), result, 0), "int64")


def of_each_row(like: Series, result: Any) -> Series:
    """The column that pandas makes of what a function gave for each row."""
    trace = like.trace
    if isinstance(result, Series):
        raise across_rows("a whole column inside a function of one row")
    if isinstance(result, list | tuple | dict):
        raise Refusal("makes a list or a dict for each row, which is not translated")
    if not isinstance(result, Scalar):
        return like.alike(like.spread(result))
    tree = result.narrow
    if result.kind in ("int", "float") and nulls.is_none(trace, tree) is not False:
        tree = trace.make("where", trace.make("isna", tree), math.nan, tree)  # among numbers, None becomes NaN
        trace.varying.add(id(tree))
    if result.mixed:
        trace.varying.add(id(tree))
    return like.alike(tree)
