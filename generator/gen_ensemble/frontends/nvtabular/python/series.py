"""Defines the symbol for a column: a pandas Series, or a NumPy array with one value for each row."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gen_ensemble.frontends.nvtabular.python import nulls, widening
from gen_ensemble.frontends.nvtabular.python.objects import Method, Symbol, TranslationError, across_rows
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.tracing import Trace, TracedValue, to_python
from gen_ensemble.frontends.nvtabular.python.widening import EXACT_FLOAT_LIMIT
from gen_ensemble.ir.expressions.tree import Tree

# These methods and functions read other rows than the one that they compute, so they cannot be translated.
ACROSS_ROWS = (
    "all", "any", "argmax", "argmin", "argsort", "average", "bfill", "count", "cummax", "cummin", "cumprod", "cumsum",
    "describe", "diff", "drop_duplicates", "duplicated", "ewm", "expanding", "factorize", "ffill", "groupby", "head",
    "iat", "idxmax", "idxmin", "iloc", "interpolate", "max", "mean", "median", "min", "mode", "nanmax", "nanmean",
    "nanmedian", "nanmin", "nanstd", "nansum", "nlargest", "nsmallest", "nunique", "pct_change", "percentile", "prod",
    "qcut", "quantile", "rank", "roll", "rolling", "shift", "sort", "sort_values", "std", "sum", "tail", "unique",
    "value_counts", "var", "amax", "amin", "get_dummies",
)  # fmt: skip
# This gives the operator that each arithmetic or comparison method stands for.
METHOD_OPERATORS = {
    "add": "+", "sub": "-", "subtract": "-", "mul": "*", "multiply": "*", "div": "/", "divide": "/", "truediv": "/",
    "floordiv": "//", "mod": "%", "pow": "**", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_CAN_OVERFLOW = ("+", "-", "*", "**", "square")


def aliasing_error() -> TranslationError:
    """Return the refusal of a column that was changed in place through another name."""
    return TranslationError(
        "changes a column in place, then reads it by another name, which pandas may or may not have changed"
    )


class RowIndex(Symbol):
    """The index of a column, or its length. It can size a new column, but its value depends on the batch."""

    def __init__(self, like: Series, description: str) -> None:
        self.like = like
        self.description = description

    def refuse(self) -> NoReturn:
        raise across_rows(self.description)


class Series(TracedValue):
    """A column, held as the expression that computes each of its rows."""

    description = "a column"

    def __init__(
        self, trace: Trace, tree: Tree, mask: Tree | None = None, is_array: bool = False, name: str | None = None
    ) -> None:
        """If `mask` is given, the column has only the rows in which that condition holds."""
        self.trace = trace
        self._tree = tree
        self.mask = mask
        self.is_array = is_array
        self.name = name
        # These are the columns that share this one's memory, including itself.
        self._views = [self]
        # A column is stale once another that shares its memory has been changed in place.
        self.is_stale = False
        # This tells the column's DataFrame, if it has one, that the two may no longer agree.
        self.detach: Callable[[], None] = lambda: None
        # This is the expression for `.cat.codes`, if the categories are fixed.
        self.codes: Tree | None = None
        trace.track_new(self)

    @property
    def tree(self) -> Tree:  # type: ignore[override]
        if self.is_stale:
            raise aliasing_error()
        return self._tree

    def view(self, is_array: bool) -> Series:
        view = Series(self.trace, self.tree, self.mask, is_array, self.name)
        self.share_with(view)
        return view

    def share_with(self, view: Series) -> None:
        view._views = self._views
        self._views.append(view)

    def overwrite(self, tree: Tree) -> None:
        """Change the column in place, which makes the columns that share its memory stale."""
        self.trace.check_mutable(self)
        # An array keeps its type when it is assigned to.
        if self.is_array and self.trace.kind(self) != "text":
            own_type = self.trace.compiled(self).type
            tree = tree if self.trace.compiled(tree).type == own_type else self.trace.make("astype", tree, own_type)
        for view in self._views:
            view.is_stale = view is not self
        self._tree = tree
        self.codes = None

    def derive(self, function: str, /, *arguments: Any, **keywords: Any) -> Series:
        """Return the column that a function of the expression language gives for these arguments."""
        return apply_function(self.trace, function, *arguments, **keywords)

    def with_tree(self, tree: Tree) -> Series:
        """Return a new column with the same rows and name, and another expression."""
        return Series(self.trace, tree, self.mask, self.is_array, self.name)

    def coerce(self, value: Any) -> Any:
        """Convert a constant as pandas does when it puts one into this column.

        A whole float goes into an integer column without widening it, and None among numbers becomes NaN.
        """
        value = to_python(value)
        if value is None and self.trace.kind(self) in ("int", "float"):
            return math.nan
        is_whole = type(value) is float and value.is_integer()
        return int(value) if is_whole and self.trace.kind(self) == "int" else value

    def item(self, key: Any) -> Any:
        if not isinstance(key, Series):
            raise across_rows("a column's rows by their place or label")
        return Series(self.trace, self.tree, selection(self.mask, key), self.is_array, self.name)

    def store_item(self, key: Any, value: Any) -> None:
        if isinstance(key, slice) and key == slice(None):
            self.overwrite(self.broadcast(value))
            return
        if not isinstance(key, Series):
            raise across_rows("a column's rows by their place or label")
        rows = selection(self.mask, key)
        if isinstance(value, Series):
            # A Series is aligned by its index. An array is taken in order, so it must have just the chosen rows.
            if value.mask is not rows and (value.is_array or self.is_array or value.mask is not self.mask):
                raise across_rows("an assignment from other rows than those it chooses")
            value = Series(self.trace, value.tree, self.mask)
        self.overwrite(self.derive("where", key, self.coerce(value), self).tree)

    def broadcast(self, value: Any) -> Tree:
        """Return the expression for a constant, or for a column of the same rows, in this column's rows."""
        if isinstance(value, RowList):
            value = value.column()
        if not isinstance(value, Series):
            return self.derive("full", self, value).tree
        if value.mask is not self.mask:
            raise TranslationError("combines columns that keep different rows")
        return value.tree

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Series:
        return self.trace.call(Method(self, method), *arguments, **keywords)

    def elements(self) -> list[Any]:
        self.rows().refuse()

    def rows(self) -> RowList:
        return RowList(self, Scalar.of_column(self.trace, self.tree, as_numpy=self.is_array))


class RowList(Symbol):
    """A Python list with one element for each row. `value` is the element of any one row."""

    description = "a list of the rows"

    def __init__(self, rows: Series, value: Any) -> None:
        self.rows = rows
        self.value = value

    def refuse(self) -> NoReturn:
        raise TranslationError(
            "loops over a column's rows; `apply` is translated, and so is a list comprehension without `if`"
        )

    def elements(self) -> list[Any]:
        self.refuse()

    def column(self) -> Series:
        return from_row_results(Series(self.rows.trace, self.rows.tree, self.rows.mask), self.value)


def selection(mask: Tree | None, key: Series) -> Tree:
    """Return the mask of the rows that `column[key]` keeps, where the column has `mask`."""
    if key.trace.kind(key) != "bool":
        raise across_rows("a column as an index into another")
    if key.mask is not None and key.mask is not mask:
        raise TranslationError("combines columns that keep different rows")
    return key.trace.make("and", mask, key) if mask else key.tree


def columns_in(values: Any) -> list[Series]:
    """Return the columns among some arguments, including those inside lists."""
    columns = []
    for value in values:
        if isinstance(value, RowIndex):
            value.refuse()
        if isinstance(value, Scalar):
            raise across_rows("a whole column inside a function of one row")
        if isinstance(value, list | tuple):
            columns += columns_in(value)
        elif isinstance(value, Series):
            columns.append(value)
    return columns


def apply_function(trace: Trace, function: str, /, *arguments: Any, **keywords: Any) -> Series:
    """Apply a function of the expression language to columns, which must all have the same rows."""
    columns = columns_in([*arguments, *keywords.values()])
    first, *others = columns
    if any(other.mask is not first.mask for other in others):
        raise TranslationError("combines columns that keep different rows")
    tree = trace.make(function, *arguments, **keywords)
    if function in _CAN_OVERFLOW and trace.kind(tree) == "int" and widening.type_varies(trace, tree):
        tree = _without_wrapping(first, function, arguments)
    name = first.name if all(other.name == first.name for other in others) else None
    return Series(trace, tree, first.mask, all(column.is_array for column in columns), name)


def _without_wrapping(like: Series, function: str, arguments: tuple[Any, ...]) -> Tree:
    """Build integer arithmetic that must not wrap around.

    pandas holds these integers as floats in any batch that has a null, and floats do not wrap around.
    """
    trace = like.trace
    if function in ("**", "square"):
        return trace.make(function, trace.make("float64", arguments[0]), *arguments[1:])
    with trace.for_each_row(like.mask):
        widening.fail_if_wrapped(trace, function, *arguments)
    return trace.make(function, *arguments)


def operate(trace: Trace, op: str, left: Any, right: Any) -> Series:
    """Model `left op right`, where at least one side is a `Series`."""
    if any(isinstance(operand, list | tuple | np.ndarray) for operand in (left, right)):
        raise across_rows("a list with a value for each row")
    result = apply_function(trace, "xor" if op == "^" else op, left, right)
    if op not in ("//", "%") or not {trace.kind(left), trace.kind(right)} <= {"int", "bool"}:
        return result
    return _whole_quotient(result, left, right) if trace.kind(result) == "float" else result


def _whole_quotient(result: Series, left: Any, right: Any) -> Series:
    """Adjust `//` or `%` of integers, which an expression gives as a float, as pandas does once a divisor is zero."""
    trace = result.trace
    trace.type_varies_ids.add(id(result.tree))
    if any(isinstance(operand, Series) and trace.compiled(operand).dtype.itemsize == 8 for operand in (left, right)):
        rounded = trace.make("between", trace.make("abs", result), EXACT_FLOAT_LIMIT, 2.0**64)
        with trace.for_each_row(result.mask):
            trace.fail_where(rounded, "divides integers into something beyond 2**53")
    if not result.is_array:
        return result
    # NumPy gives 0 for a zero divisor.
    return result.derive("astype", result.derive("where", result.derive("isfinite", result), result, 0), "int64")


def from_row_results(like: Series, result: Any) -> Series:
    """Return the column that pandas makes of what a function returned for each row."""
    trace = like.trace
    if isinstance(result, Series):
        raise across_rows("a whole column inside a function of one row")
    if isinstance(result, list | tuple | dict):
        raise TranslationError("makes a list or a dict for each row, which is not translated")
    if not isinstance(result, Scalar):
        return like.with_tree(like.broadcast(result))
    tree = result.narrow
    if result.kind in ("int", "float") and nulls.is_none(trace, tree) is not False:
        # Among numbers, pandas turns None into NaN.
        tree = trace.make("where", trace.make("isna", tree), math.nan, tree)
        trace.type_varies_ids.add(id(tree))
    if result.mixed:
        trace.type_varies_ids.add(id(tree))
    return like.with_tree(tree)
