"""The DataFrame that a function is given, one of its rows, and the selector of an operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gen_ensemble.expressions.tree import Tree
from gen_ensemble.workflow.python.objects import Builtin, Refusal, Symbol, Unknown, across_rows
from gen_ensemble.workflow.python.scalars import Scalar
from gen_ensemble.workflow.python.series import ACROSS_ROWS, Members, Rows, Series, of_each_row, selection
from gen_ensemble.workflow.python.tracing import listed

_FOR_EACH_COLUMN = ("abs", "astype", "clip", "fillna", "isna", "isnull", "notna", "notnull", "round")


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
        self.trace, self.like, self.columns, self.mask = like.trace, like, columns, mask
        self.trace.born(self)

    @property
    def _rows(self) -> Series:
        return Series(self.trace, self.like.tree, self.mask)

    def each(self, compute: Callable[[str, Series], Any], mask: Tree | None = None) -> Frame:
        columns = {name: one if isinstance(one, Unknown) else compute(name, one) for name, one in self.columns.items()}
        return Frame(self.like, columns, mask or self.mask)

    def _kept(self, mask: Tree | None) -> Frame:
        return self.each(lambda name, one: Series(self.trace, one.tree, mask, name=name), mask)

    def column(self, name: Any) -> Any:
        if name not in self.columns:
            raise Refusal(f"reads the column {name}, which its operator is not given")
        return self.columns[name]

    def elements(self) -> list[Any]:
        return list(self.columns)

    def item(self, key: Any) -> Any:
        if isinstance(key, Series):
            return self._kept(selection(self.mask, key))
        if isinstance(key, list | Selector):
            return Frame(self.like, {name: self.column(name) for name in listed(key)}, self.mask)._kept(self.mask)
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
            self.columns[key] = Series(self.trace, self._rows.spread(value), self.mask, name=key)

    def attribute(self, name: str) -> Any:
        if name in ("sum", "mean", "min", "max", "any", "all"):
            return Builtin(name, functools.partial(self._across, name))
        if name in ACROSS_ROWS:
            raise across_rows(f"`{name}`")
        if name in _FOR_EACH_COLUMN:
            return Builtin(name, functools.partial(self._for_each, name))
        methods: dict[str, Callable[..., Any]] = {
            "copy": lambda deep=True: self._kept(self.mask) if deep else self.each(lambda _, one: one.view(False)),
            "assign": self._assign,
            "apply": self._apply,
            "drop": self._drop,
            "dropna": self._dropna,
            "rename": lambda *, columns: Frame(
                self.like,
                {columns.get(name, name): one for name, one in self._kept(self.mask).columns.items()},
                self.mask,
            ),
        }
        if name in methods:
            return Builtin(name, methods[name])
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
        return (
            self.columns[name] if name in self.columns and name not in ("size", "values") else super().attribute(name)
        )

    def _for_each(self, method: str, /, *arguments: Any, **keywords: Any) -> Frame:
        if "inplace" in keywords:
            raise Refusal(f"uses `{method}` in place on the DataFrame; assign its result")
        if method in ("astype", "fillna") and arguments and isinstance(given := arguments[0], dict):
            return self.each(
                lambda name, one: one.attribute(method).run(given[name]) if name in given else one.alike(one.tree)
            )
        if any(isinstance(one, Series) for one in (*arguments, *keywords.values())):
            raise across_rows(f"`{method}` of the DataFrame with a column")
        return self.each(lambda _, one: one.attribute(method).run(*arguments, **keywords))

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
        made, columns = self._rows.made, list(self.columns.values())

        def folded(function: str, terms: list[Series]) -> Series:
            return functools.reduce(functools.partial(made, function), terms)

        if name in ("any", "all", "min", "max"):
            return folded({"any": "or", "all": "and"}.get(name, f"f{name}"), columns)
        total = folded(
            "+", [made("fillna", one if self.trace.kind(one) == "float" else made("int64", one), 0) for one in columns]
        )
        return (
            total
            if name == "sum"
            else made("/", total, folded("+", [made("int64", made("notna", one)) for one in columns]))
        )

    def _apply(self, func: Any, axis: Any = 0) -> Any:
        if axis not in (1, "columns"):
            return self.each(lambda _, one: self.trace.call(func, one.view(False)))
        # A row is a Series, so numbers alone take a common type.
        widens = {self.trace.kind(one) for one in self.columns.values()} == {"int", "float"}
        cells = {
            name: Scalar.of_column(self.trace, self.trace.make("float64", one) if widens else one.tree)
            for name, one in self.columns.items()
        }
        named = {
            name: one for name, one in cells.items() if name not in ("name", "size", "index", "values", *ACROSS_ROWS)
        }
        with self.trace.for_each_row(self.mask):
            return of_each_row(self._rows, self.trace.call(func, Members("a row", named, cells.__getitem__)))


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
            is_text = frame.trace.kind(value) == "text"
            blank = frame.like.made("full", frame.like, "" if is_text else 0.0)
            frame.store_item(
                name, Series(frame.trace, blank.made("where", blank.made("isna", blank), blank, None).tree, frame.mask)
            )
        frame.trace.changing(frame)
        # Whether a Series that was taken before sees this depends on the types.
        frame.columns[name] = column = frame.columns[name].view(False)
        column.store_item(rows, value)
