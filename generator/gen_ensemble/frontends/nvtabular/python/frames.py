"""Defines the symbols for the DataFrame that a function is given, for one of its rows, and for a column selector."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gen_ensemble.frontends.nvtabular.python import queries
from gen_ensemble.frontends.nvtabular.python.objects import (
    Builtin,
    Members,
    Method,
    Property,
    Symbol,
    TranslationError,
    Unknown,
    across_rows,
)
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import (
    ACROSS_ROWS,
    RowIndex,
    Series,
    aliasing_error,
    from_row_results,
    selection,
)
from gen_ensemble.frontends.nvtabular.python.tracing import constant_elements
from gen_ensemble.ir.expressions.tree import Tree

_FOR_EACH_COLUMN = ("abs", "astype", "clip", "fillna", "isna", "isnull", "notna", "notnull", "replace", "round")


class Selector(Symbol):
    """The `ColumnSelector` that a custom operator's `transform` is given."""

    description = "the selector"

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def attribute(self, name: str) -> Any:
        return self.elements() if name == "names" else super().attribute(name)

    def elements(self) -> list[Any]:
        return list(self._names)


class Frame(Symbol):
    """A DataFrame, as the user's function sees it."""

    description = "the DataFrame"

    def __init__(self, like: Series, columns: dict[str, Any], mask: Tree | None = None) -> None:
        """`like` is any column with the function's rows. Each column is `Unknown`, or a `Series` with this `mask`."""
        self.trace = like.trace
        self.like = like
        self.columns = columns
        self.mask = mask
        self.trace.track_new(self)
        for name, column in columns.items():
            self._hold(name, column)

    def _hold(self, name: str, column: Any) -> None:
        """Store a column, and let it tell the frame when the two may no longer agree."""

        def detach() -> None:
            if self.columns.get(name) is column:
                self.columns[name] = Unknown(aliasing_error())

        self.columns[name] = column
        if isinstance(column, Series):
            column.detach = detach

    def _detach_columns(self) -> None:
        """Note that pandas may have moved the frame's values away from the columns that were taken from it."""
        for name, column in self.columns.items():
            if isinstance(column, Series):
                self._hold(name, Unknown(aliasing_error()) if column.is_stale else column.view(False))

    @property
    def _rows(self) -> Series:
        return Series(self.trace, self.like.tree, self.mask)

    def map_columns(self, compute: Callable[[str, Series], Any], mask: Tree | None = None) -> Frame:
        """Return a new frame in which each column is what `compute` makes of it. Unknown columns stay unknown."""
        columns = {
            name: column if isinstance(column, Unknown) else compute(name, column)
            for name, column in self.columns.items()
        }
        return Frame(self.like, columns, mask or self.mask)

    def _with_mask(self, mask: Tree | None) -> Frame:
        """Return a copy that has only the rows in which `mask` holds."""
        return self.map_columns(lambda name, column: Series(self.trace, column.tree, mask, name=name), mask)

    def _with_columns(self, columns: dict[str, Any]) -> Frame:
        """Return a new frame with copies of these columns."""
        frame = Frame(self.like, {}, self.mask)
        frame.columns = columns
        return frame._with_mask(self.mask)

    def column(self, name: Any) -> Any:
        if name not in self.columns:
            raise TranslationError(f"reads the column {name}, which its operator is not given")
        return self.columns[name]

    def elements(self) -> list[Any]:
        return list(self.columns)

    def item(self, key: Any) -> Any:
        if isinstance(key, Series):
            self._detach_columns()
            return self._with_mask(selection(self.mask, key))
        if isinstance(key, list | Selector):
            self._detach_columns()
            return self._with_columns({name: self.column(name) for name in constant_elements(key)})
        return self.column(key) if isinstance(key, str | Unknown) else super().item(key)

    def store_item(self, key: Any, value: Any) -> None:
        self.trace.check_mutable(self)
        # pandas pairs the names with the values by position.
        if isinstance(key, list | Selector):
            names = constant_elements(key)
            values = list(value.columns.values()) if isinstance(value, Frame) else [value] * len(names)
            for name, column_value in zip(names, values, strict=True):
                self.store_item(name, column_value)
        elif type(key) is not str:
            super().store_item(key, value)
        elif isinstance(value, Unknown):
            self.columns[key] = value
        else:
            column = Series(self.trace, self._rows.broadcast(value), self.mask, name=key)
            # pandas writes a later change of the old column back into the frame.
            if isinstance(old := self.columns.get(key), Series):
                old.share_with(column)
            self._detach_columns()
            self._hold(key, column)

    def attribute(self, name: str) -> Any:
        if name in ("sum", "mean", "min", "max", "any", "all"):
            return Builtin(name, functools.partial(self._reduce_columns, name))
        if name in ACROSS_ROWS:
            raise across_rows(f"`{name}`")
        if name in _FOR_EACH_COLUMN:
            return Builtin(name, functools.partial(self._call_method, functools.partial(self._for_each, name)))
        methods: dict[str, Callable[..., Any]] = {
            "copy": lambda deep=True: (
                self._with_mask(self.mask) if deep else self.map_columns(lambda _, column: column.view(False))
            ),
            "assign": self._assign,
            "apply": self._apply,
            "drop": self._drop,
            "dropna": self._dropna,
            "eval": lambda expr: queries.translate_query(expr, self.column),
            "query": lambda expr: self.item(queries.translate_query(expr, self.column)),
            "pipe": lambda func, /, *arguments, **keywords: self.trace.call(func, self, *arguments, **keywords),
            "rename": self._rename,
            "reset_index": self._reset_index,
        }
        if name in methods:
            return Builtin(name, functools.partial(self._call_method, methods[name]))
        match name:
            case "columns":
                return self.elements()
            case "index":
                return RowIndex(self._rows, "the DataFrame's index")
            case "shape":
                return RowIndex(self._rows, "the DataFrame's length"), len(self.columns)
            case "loc":
                return _LocIndexer(self)
        # A column that is named like a method is not an attribute in pandas. That needs no check here, because the
        # function would then call the column, which is refused.
        if name in self.columns and name not in ("size", "values"):
            return self.columns[name]
        return super().attribute(name)

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self.trace.call(Method(self, method), *arguments, **keywords)

    def _for_each(self, method: str, /, *arguments: Any, **keywords: Any) -> Frame:
        """Call a method on each column."""
        if any(isinstance(argument, Series) for argument in (*arguments, *keywords.values())):
            raise across_rows(f"`{method}` of the DataFrame with a column")
        first_argument = next(iter((*arguments, *keywords.values())), None)
        if not isinstance(first_argument, dict):
            return self.map_columns(lambda _, column: column.call(method, *arguments, **keywords))
        if method not in ("astype", "fillna") or len(arguments) + len(keywords) > 1:
            raise TranslationError(f"gives the DataFrame's `{method}` a dict; that of a column is translated")
        return self.map_columns(
            lambda name, column: (
                column.call(method, first_argument[name]) if name in first_argument else column.with_tree(column.tree)
            )
        )

    def _call_method(self, run: Callable[..., Any], /, *arguments: Any, inplace: bool = False, **keywords: Any) -> Any:
        """Call a method that returns a new frame, and apply the result to this frame if `inplace` is set."""
        result = run(*arguments, **keywords)
        if not inplace:
            return result
        self.trace.check_mutable(self)
        self._detach_columns()
        old_columns = self.columns
        self.columns = {}
        self.mask = result.mask
        for name, column in result.columns.items():
            if (
                isinstance(column, Series)
                and isinstance(old := old_columns.get(name), Series)
                and old.mask is column.mask
            ):
                if old.tree is not column.tree:
                    old.overwrite(column.tree)
                column = old
            self._hold(name, column)
        return None

    def _rename(self, *, columns: dict[str, str]) -> Frame:
        renamed = {columns.get(name, name): column for name, column in self.columns.items()}
        if len(renamed) < len(self.columns):
            raise TranslationError("gives two columns one name")
        return self._with_columns(renamed)

    def _reset_index(self, *, drop: bool) -> Frame:
        """Give the frame a new mask object, so that its rows no longer pair with those of other columns.

        Masks are compared by identity.
        """
        if not drop:
            raise across_rows("the DataFrame's index")
        return self._with_mask(self.mask and self.trace.make("and", self.mask, self.mask))

    def _assign(self, /, **columns: Any) -> Frame:
        frame = self._with_mask(self.mask)
        for name, value in columns.items():
            is_value = isinstance(value, Symbol | int | float | str)
            frame.store_item(name, value if is_value else self.trace.call(value, frame))
        return frame

    def _drop(self, labels: Any = None, axis: Any = 0, columns: Any = None) -> Frame:
        if columns is None and axis not in (1, "columns"):
            raise across_rows("`drop` of rows by their labels")
        names = labels if columns is None else columns
        names = [names] if isinstance(names, str) else constant_elements(names)
        return self.item([name for name in self.columns if name not in names])

    def _dropna(self, *, subset: Any = None) -> Frame:
        frame = self if subset is None else self.item([subset] if isinstance(subset, str) else subset)
        return self.item(frame._for_each("notna")._reduce_columns("all", axis=1))

    def _reduce_columns(self, name: str, axis: Any = 0) -> Series:
        """Reduce the columns of each row to one value, leaving out nulls."""
        if axis not in (1, "columns"):
            raise across_rows(f"`{name}`")
        derive = self._rows.derive
        columns = list(self.columns.values())

        def fold(function: str, terms: list[Series]) -> Series:
            return functools.reduce(functools.partial(derive, function), terms)

        if name in ("any", "all", "min", "max"):
            return fold({"any": "or", "all": "and"}.get(name, f"f{name}"), columns)
        numbers = [column if self.trace.kind(column) == "float" else derive("int64", column) for column in columns]
        total = fold("+", [derive("fillna", column, 0) for column in numbers])
        if name == "sum":
            return total
        return derive("/", total, fold("+", [derive("int64", derive("notna", column)) for column in columns]))

    def _apply(self, func: Any, axis: Any = 0, *, args: tuple[Any, ...] = (), **keywords: Any) -> Any:
        if axis not in (1, "columns"):
            return self.map_columns(lambda _, column: self.trace.call(func, column.view(False), *args, **keywords))
        with self.trace.for_each_row(self.mask):
            return from_row_results(self._rows, self.trace.call(func, self._row(), *args, **keywords))

    def _row(self) -> Members:
        """Return the row that `apply(axis=1)` gives to its function.

        pandas makes a Series of the row. If it has only numbers, they take a common type and stay NumPy scalars.
        """
        trace = self.trace
        kinds = {trace.kind(column) for column in self.columns.values()}
        is_numpy = kinds <= {"int", "float"} or kinds == {"bool"}
        common_dtype = (
            np.result_type(*(trace.compiled(column).dtype for column in self.columns.values())) if is_numpy else None
        )

        def cell(name: str) -> Scalar:
            tree = self.column(name).tree
            if common_dtype is not None and trace.compiled(tree).dtype != common_dtype:
                tree = trace.make(common_dtype.name, tree)
            return Scalar.of_column(trace, tree, as_numpy=is_numpy)

        series_attributes = ("name", "size", "index", "values", *ACROSS_ROWS)
        members: dict[str, Any] = {
            name: Property(functools.partial(cell, name)) for name in self.columns if name not in series_attributes
        }
        members["get"] = Builtin("get", lambda key, default=None: cell(key) if key in self.columns else default)
        return Members("a row", members, cell)


class _LocIndexer(Symbol):
    """The `.loc` indexer of a DataFrame."""

    description = "`.loc`"

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    def item(self, key: Any) -> Any:
        rows, *columns = key if isinstance(key, tuple) else (key,)
        selected = self._frame.item(columns[0]) if columns else self._frame
        return selected if isinstance(rows, slice) and rows == slice(None) else selected.item(rows)

    def store_item(self, key: Any, value: Any) -> None:
        frame = self._frame
        if not isinstance(key, tuple) or type(key[1]) is not str:
            super().store_item(key, value)
        rows, name = key
        if name not in frame.columns:
            blank = frame._rows.derive("full", frame._rows, "" if frame.trace.kind(value) == "text" else 0.0)
            frame.store_item(name, blank.derive("where", blank.derive("isna", blank), blank, math.nan))
        frame.trace.check_mutable(frame)
        # Whether a Series that was taken earlier sees this change depends on the types.
        frame._detach_columns()
        frame.column(name).store_item(rows, value)
