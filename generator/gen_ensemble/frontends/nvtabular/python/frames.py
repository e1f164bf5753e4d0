"""The DataFrame that a function is given, one of its rows, and the selector of an operator."""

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
    Refusal,
    Symbol,
    Unknown,
    across_rows,
)
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import (
    ACROSS_ROWS,
    Rows,
    Series,
    of_each_row,
    selection,
    shared_change,
)
from gen_ensemble.frontends.nvtabular.python.tracing import listed
from gen_ensemble.ir.expressions.tree import Tree

_FOR_EACH_COLUMN = ("abs", "astype", "clip", "fillna", "isna", "isnull", "notna", "notnull", "replace", "round")


class Selector(Symbol):
    described = "the selector"

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def attribute(self, name: str) -> Any:
        return self.elements() if name == "names" else super().attribute(name)

    def elements(self) -> list[Any]:
        return list(self._names)


class Frame(Symbol):
    described = "the DataFrame"

    def __init__(self, like: Series, columns: dict[str, Any], mask: Tree | None = None) -> None:
        """`like` has the function's rows. A column is a `Series` with the frame's `mask`, or `Unknown`."""
        self.trace = like.trace
        self.like = like
        self.columns = columns
        self.mask = mask
        self.trace.born(self)
        for name, column in columns.items():
            self._hold(name, column)

    def _hold(self, name: str, column: Any) -> None:
        def detach() -> None:
            if self.columns.get(name) is column:
                self.columns[name] = Unknown(shared_change())

        self.columns[name] = column
        if isinstance(column, Series):
            column.detach = detach

    def _rearranged(self) -> None:
        """pandas may now have moved its values away from the columns that were taken from it."""
        for name, column in self.columns.items():
            if isinstance(column, Series):
                self._hold(name, Unknown(shared_change()) if column.is_stale else column.view(False))

    @property
    def _rows(self) -> Series:
        return Series(self.trace, self.like.tree, self.mask)

    def each(self, compute: Callable[[str, Series], Any], mask: Tree | None = None) -> Frame:
        columns = {name: one if isinstance(one, Unknown) else compute(name, one) for name, one in self.columns.items()}
        return Frame(self.like, columns, mask or self.mask)

    def _kept(self, mask: Tree | None) -> Frame:
        return self.each(lambda name, one: Series(self.trace, one.tree, mask, name=name), mask)

    def _of(self, columns: dict[str, Any]) -> Frame:
        """A new one, with copies of these."""
        frame = Frame(self.like, {}, self.mask)
        frame.columns = columns
        return frame._kept(self.mask)

    def column(self, name: Any) -> Any:
        if name not in self.columns:
            raise Refusal(f"reads the column {name}, which its operator is not given")
        return self.columns[name]

    def elements(self) -> list[Any]:
        return list(self.columns)

    def item(self, key: Any) -> Any:
        if isinstance(key, Series):
            self._rearranged()
            return self._kept(selection(self.mask, key))
        if isinstance(key, list | Selector):
            self._rearranged()
            return self._of({name: self.column(name) for name in listed(key)})
        return self.column(key) if isinstance(key, str | Unknown) else super().item(key)

    def store_item(self, key: Any, value: Any) -> None:
        self.trace.changing(self)
        if isinstance(key, list | Selector):  # pandas pairs them by their order
            names = listed(key)
            values = list(value.columns.values()) if isinstance(value, Frame) else [value] * len(names)
            for name, one in zip(names, values, strict=True):
                self.store_item(name, one)
        elif type(key) is not str:
            super().store_item(key, value)
        elif isinstance(value, Unknown):
            self.columns[key] = value
        else:
            column = Series(self.trace, self._rows.spread(value), self.mask, name=key)
            if isinstance(old := self.columns.get(key), Series):  # pandas writes a later change of it back
                old.share_with(column)
            self._rearranged()
            self._hold(key, column)

    def attribute(self, name: str) -> Any:
        if name in ("sum", "mean", "min", "max", "any", "all"):
            return Builtin(name, functools.partial(self._across, name))
        if name in ACROSS_ROWS:
            raise across_rows(f"`{name}`")
        if name in _FOR_EACH_COLUMN:
            return Builtin(name, functools.partial(self._method, functools.partial(self._for_each, name)))
        methods: dict[str, Callable[..., Any]] = {
            "copy": lambda deep=True: self._kept(self.mask) if deep else self.each(lambda _, one: one.view(False)),
            "assign": self._assign,
            "apply": self._apply,
            "drop": self._drop,
            "dropna": self._dropna,
            "eval": lambda expr: queries.evaluated(expr, self.column),
            "query": lambda expr: self.item(queries.evaluated(expr, self.column)),
            "pipe": lambda func, /, *arguments, **keywords: self.trace.call(func, self, *arguments, **keywords),
            "rename": self._rename,
            "reset_index": self._reset_index,
        }
        if name in methods:
            return Builtin(name, functools.partial(self._method, methods[name]))
        match name:
            case "columns":
                return self.elements()
            case "index":
                return Rows(self._rows, "the DataFrame's index")
            case "shape":
                return Rows(self._rows, "the DataFrame's length"), len(self.columns)
            case "loc":
                return _Located(self)
        # A column that is named like a method is not an attribute, but then the function would call it, and be refused.
        if name in self.columns and name not in ("size", "values"):
            return self.columns[name]
        return super().attribute(name)

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self.trace.call(Method(self, method), *arguments, **keywords)

    def _for_each(self, method: str, /, *arguments: Any, **keywords: Any) -> Frame:
        if any(isinstance(one, Series) for one in (*arguments, *keywords.values())):
            raise across_rows(f"`{method}` of the DataFrame with a column")
        given = next(iter((*arguments, *keywords.values())), None)
        if not isinstance(given, dict):
            return self.each(lambda _, one: one.call(method, *arguments, **keywords))
        if method not in ("astype", "fillna") or len(arguments) + len(keywords) > 1:
            raise Refusal(f"gives the DataFrame's `{method}` a dict; that of a column is translated")
        return self.each(lambda name, one: one.call(method, given[name]) if name in given else one.alike(one.tree))

    def _method(self, run: Callable[..., Any], /, *arguments: Any, inplace: bool = False, **keywords: Any) -> Any:
        result = run(*arguments, **keywords)
        if not inplace:
            return result
        self.trace.changing(self)
        self._rearranged()
        before = self.columns
        self.columns = {}
        self.mask = result.mask
        for name, column in result.columns.items():
            if isinstance(column, Series) and isinstance(old := before.get(name), Series) and old.mask is column.mask:
                if old.tree is not column.tree:
                    old.become(column.tree)
                column = old
            self._hold(name, column)
        return None

    def _rename(self, *, columns: dict[str, str]) -> Frame:
        renamed = {columns.get(name, name): one for name, one in self.columns.items()}
        if len(renamed) < len(self.columns):
            raise Refusal("gives two columns one name")
        return self._of(renamed)

    def _reset_index(self, *, drop: bool) -> Frame:
        """Its rows then pair with no others, as `Series.mask` tells by identity."""
        if not drop:
            raise across_rows("the DataFrame's index")
        return self._kept(self.mask and self.trace.make("and", self.mask, self.mask))

    def _assign(self, /, **columns: Any) -> Frame:
        frame = self._kept(self.mask)
        for name, value in columns.items():
            given = isinstance(value, Symbol | int | float | str)
            frame.store_item(name, value if given else self.trace.call(value, frame))
        return frame

    def _drop(self, labels: Any = None, axis: Any = 0, columns: Any = None) -> Frame:
        if columns is None and axis not in (1, "columns"):
            raise across_rows("`drop` of rows by their labels")
        names = labels if columns is None else columns
        names = [names] if isinstance(names, str) else listed(names)
        return self.item([name for name in self.columns if name not in names])

    def _dropna(self, *, subset: Any = None) -> Frame:
        frame = self if subset is None else self.item([subset] if isinstance(subset, str) else subset)
        return self.item(frame._for_each("notna")._across("all", axis=1))

    def _across(self, name: str, axis: Any = 0) -> Series:
        """Over each row's columns, leaving nulls out."""
        if axis not in (1, "columns"):
            raise across_rows(f"`{name}`")
        made = self._rows.made
        columns = list(self.columns.values())

        def folded(function: str, terms: list[Series]) -> Series:
            return functools.reduce(functools.partial(made, function), terms)

        if name in ("any", "all", "min", "max"):
            return folded({"any": "or", "all": "and"}.get(name, f"f{name}"), columns)
        numbers = [one if self.trace.kind(one) == "float" else made("int64", one) for one in columns]
        total = folded("+", [made("fillna", one, 0) for one in numbers])
        if name == "sum":
            return total
        return made("/", total, folded("+", [made("int64", made("notna", one)) for one in columns]))

    def _apply(self, func: Any, axis: Any = 0, *, args: tuple[Any, ...] = (), **keywords: Any) -> Any:
        if axis not in (1, "columns"):
            return self.each(lambda _, one: self.trace.call(func, one.view(False), *args, **keywords))
        with self.trace.for_each_row(self.mask):
            return of_each_row(self._rows, self.trace.call(func, self._row(), *args, **keywords))

    def _row(self) -> Members:
        """It is a Series, so numbers alone take a common type, and stay NumPy's."""
        trace = self.trace
        kinds = {trace.kind(one) for one in self.columns.values()}
        is_numpy = kinds <= {"int", "float"} or kinds == {"bool"}
        common = np.result_type(*(trace.examined(one).dtype for one in self.columns.values())) if is_numpy else None

        def cell(name: str) -> Scalar:
            tree = self.column(name).tree
            if common is not None and trace.examined(tree).dtype != common:
                tree = trace.make(common.name, tree)
            return Scalar.of_column(trace, tree, as_numpy=is_numpy)

        taken = ("name", "size", "index", "values", *ACROSS_ROWS)
        members: dict[str, Any] = {
            name: Property(functools.partial(cell, name)) for name in self.columns if name not in taken
        }
        members["get"] = Builtin("get", lambda key, default=None: cell(key) if key in self.columns else default)
        return Members("a row", members, cell)


class _Located(Symbol):
    described = "`.loc`"

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    def item(self, key: Any) -> Any:
        rows, *columns = key if isinstance(key, tuple) else (key,)
        found = self._frame.item(columns[0]) if columns else self._frame
        return found if isinstance(rows, slice) and rows == slice(None) else found.item(rows)

    def store_item(self, key: Any, value: Any) -> None:
        frame = self._frame
        if not isinstance(key, tuple) or type(key[1]) is not str:
            super().store_item(key, value)
        rows, name = key
        if name not in frame.columns:
            blank = frame._rows.made("full", frame._rows, "" if frame.trace.kind(value) == "text" else 0.0)
            frame.store_item(name, blank.made("where", blank.made("isna", blank), blank, math.nan))
        frame.trace.changing(frame)
        # Whether a Series that was taken before sees this depends on the types.
        frame._rearranged()
        frame.column(name).store_item(rows, value)
