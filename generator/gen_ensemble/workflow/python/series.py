"""A column as a function sees it: a pandas Series, or a NumPy array with one value for each row."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

from gen_ensemble.expressions.tree import Tree
from gen_ensemble.workflow.python.loading import Keyed
from gen_ensemble.workflow.python.objects import Builtin, DType, Name, Refusal, Symbol, across_rows, type_named
from gen_ensemble.workflow.python.scalars import EXACT, TIME_PARTS, Scalar, indexed
from gen_ensemble.workflow.python.tracing import Trace, Traced, listed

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


class Rows(Symbol):
    """The index of a column, or its length. It can size a new column, but its value is the batch's."""

    def __init__(self, like: Series, described: str) -> None:
        self.like, self.described = like, described

    def refuse(self) -> NoReturn:
        raise across_rows(self.described)


class Members(Symbol):
    """An accessor, such as `.str`."""

    def __init__(self, described: str, members: dict[str, Any], item: Callable[[Any], Any] | None = None) -> None:
        self.described, self._members, self._item = described, members, item

    def attribute(self, name: str) -> Any:
        found = self._members[name] if name in self._members else super().attribute(name)
        return found.run() if isinstance(found, Builtin) and not found.name else found

    def item(self, key: Any) -> Any:
        return self._item(key) if self._item else super().item(key)


class Series(Traced):
    described = "a column"

    def __init__(
        self, trace: Trace, tree: Tree, mask: Tree | None = None, is_array: bool = False, name: str | None = None
    ) -> None:
        """With `mask`, it has only the rows in which that holds."""
        self.trace, self._tree, self.mask, self.is_array, self.name = trace, tree, mask, is_array, name
        # Those that share its memory, itself included.
        self._views = [self]
        self._stale = False
        # What `.cat.codes` gives, where the categories are fixed.
        self.codes: Tree | None = None
        trace.born(self)

    @property
    def tree(self) -> Tree:  # type: ignore[override]
        if self._stale:
            raise Refusal("reads a column after a view of it was changed, which may or may not have changed it too")
        return self._tree

    def view(self, is_array: bool) -> Series:
        view = Series(self.trace, self.tree, self.mask, is_array, self.name)
        view._views = self._views
        self._views.append(view)
        return view

    def become(self, tree: Tree) -> None:
        self.trace.changing(self)
        if self.is_array and self.trace.kind(self) != "text":  # an array keeps its type
            own = self.trace.examined(self).type
            tree = tree if self.trace.examined(tree).type == own else self.trace.make("astype", tree, own)
        for view in self._views:
            view._stale = view is not self
        self._tree, self.codes = tree, None

    def made(self, function: str, /, *arguments: Any, **keywords: Any) -> Series:
        return computed(self.trace, function, *arguments, **keywords)

    def alike(self, tree: Tree) -> Series:
        return Series(self.trace, tree, self.mask, self.is_array, self.name)

    def fitted(self, value: Any) -> Any:
        """pandas puts a whole float into an integer column without widening that."""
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
        if not isinstance(value, Series):
            return self.made("full", self, value).tree
        if value.mask is not self.mask:
            raise Refusal("combines columns that keep different rows")
        return value.tree

    def attribute(self, name: str) -> Any:
        if name in ACROSS_ROWS:
            raise across_rows(f"`{name}`")
        if name in SIGNS or (name[0] == "r" and name[1:] in SIGNS):
            order = 1 if name in SIGNS else -1
            return Builtin(name, lambda other: operate(self.trace, SIGNS[name[order < 0 :]], *(self, other)[::order]))
        if name in _METHODS:
            return Builtin(name, functools.partial(self._call, name))
        match name:
            case "values":
                return self.view(is_array=True)
            case "loc":
                return self
            case "index" | "size":
                return Rows(self, f"a column's {name}")
            case "shape":
                return (Rows(self, "a column's length"),)
            case "dtype":
                return DType(self.trace.examined(self).type)
            case "name" if self.name:
                return self.name
            case "str" | "list":
                return _text(self)
            case "dt":
                return _calendar(self)
            case "cat" if self.codes:
                return Members("`.cat`", {"codes": self.alike(self.codes)})
            case "cat":
                raise across_rows("a category's codes")
        return super().attribute(name)

    def _call(self, name: str, /, *arguments: Any, inplace: bool = False, **keywords: Any) -> Series | None:
        result = _METHODS[name](self, *arguments, **keywords)
        return self.become(result.tree) if inplace else result  # type: ignore[func-returns-value]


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
    name = first.name if all(other.name == first.name for other in others) else None
    return Series(trace, tree, first.mask, all(one.is_array for one in columns), name)


def operate(trace: Trace, sign: str, left: Any, right: Any) -> Series:
    """At least one side is a `Series`."""
    if any(isinstance(one, list | tuple) for one in (left, right)):
        raise across_rows("a list with a value for each row")
    result = computed(trace, "xor" if sign == "^" else sign, left, right)
    if (
        sign in ("//", "%")
        and {trace.kind(left), trace.kind(right)} <= {"int", "bool"}
        and trace.kind(result) == "float"
    ):
        if result.is_array:  # NumPy gives 0 for a zero divisor, and pandas infinity or NaN
            result = result.made("int64", result.made("where", result.made("isfinite", result), result, 0))
        wide = (getattr(trace.examined(one), "dtype", None) for one in (left, right))
        if any(dtype is not None and dtype.itemsize == 8 for dtype in wide):
            rounded = trace.make("between", trace.make("abs", result), EXACT, 2.0**64)
            with trace.for_each_row(result.mask):
                trace.fails(rounded, "divides integers into something beyond 2**53")
    return result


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


def of_each_row(like: Series, result: Any) -> Series:
    if isinstance(result, Series):
        raise across_rows("a whole column inside a function of one row")
    return like.alike(result.tree if isinstance(result, Scalar) else like.spread(result))


def _map(self: Series, arg: Any, na_action: str | None = None) -> Series:
    if isinstance(arg, Series):
        raise across_rows("a column as a lookup")
    if isinstance(arg, Keyed) and arg.factory is not None:
        mapped = self.made("map", self, arg.entries, self.trace.call(arg.factory))
    elif isinstance(arg, dict | Keyed):
        return self.made("map", self, arg if isinstance(arg, dict) else arg.entries)
    else:
        present = selection(self.mask, self.made("notna", self)) if na_action else self.mask
        mapped = self.alike(_apply(Series(self.trace, self.tree, present), arg).tree)
    return self.made("where", self.made("notna", self), mapped, None) if na_action else mapped


def _astype(self: Series, dtype: Any, copy: bool = True) -> Series:
    name = type_named(dtype)
    if name is None:
        raise Refusal("casts to a type that is not translated")
    if name == "category":  # the values stay as they are
        result = self.alike(self.tree)
        result.codes = self.codes
        return result
    if name in ("object", "O", "object_") or (name == "string" and self.trace.kind(self) == "text"):
        if self.trace.kind(self) != "text":
            raise Refusal("makes objects of numbers, whose arithmetic is then Python's")
        return self.alike(self.tree)
    if name in ("str", "str_") and self.trace.kind(self) in ("text", "bool"):
        return self.alike(Scalar(self.trace, self.tree).text().tree)
    if name[0].isupper():
        raise Refusal(f"casts to pandas' {name}, whose nulls follow other rules")
    result = self.made("astype", self, name)
    if not copy:
        result._views = self._views
        self._views.append(result)
    return result


def _clip(self: Series, lower: Any = None, upper: Any = None) -> Series:
    lower, upper = (None if isinstance(one, float) and math.isnan(one) else self.fitted(one) for one in (lower, upper))
    if not isinstance(lower, Series | None) and not isinstance(upper, Series | None) and not self.is_array:
        lower, upper = min(lower, upper), max(lower, upper)
    if self.is_array or not columns_in([lower, upper]):
        return self.made("clip", self, lower, upper)
    result = self
    for bound, sign in ((lower, "<"), (upper, ">")):  # a null bound is none, and each is held against the original
        if bound is not None:
            result = self.made("where", self.made(sign, self, bound), bound, result)
    return result


def _choose(self: Series, keep: bool, cond: Any, other: Any) -> Series:
    cond, other = (
        one if isinstance(one, Symbol | int | float | str | None) else self.trace.call(one, self)
        for one in (cond, other)
    )
    other = None if isinstance(other, float) and math.isnan(other) else self.fitted(other)
    return self.alike(self.made("where", cond, *((self, other) if keep else (other, self))).tree)


def _fillna(self: Series, value: Any = None, method: str | None = None) -> Series:
    if method:
        raise across_rows(f"`fillna` by {method}")
    return self.made("fillna", self, self.fitted(value))


_METHODS: dict[str, Callable[..., Series]] = {
    **{name: lambda self, name=name: self.made(name, self) for name in ("abs", "isna", "isnull", "notna", "notnull")},
    "apply": _apply,
    "map": _map,
    "astype": _astype,
    "clip": _clip,
    "fillna": _fillna,
    "where": lambda self, cond, other=None: _choose(self, True, cond, other),
    "mask": lambda self, cond, other=None: _choose(self, False, cond, other),
    "round": lambda self, decimals=0: self.made("round", self, decimals),
    "isin": lambda self, values: self.made("isin", self, _choices(values)),
    "between": lambda self, left, right, inclusive="both": self.made(
        "between", self, left, right, {True: "both", False: "neither"}.get(inclusive, inclusive)
    ),
    "replace": lambda self, to_replace, *value, **named: _replace(self, to_replace, *value, **named),
    "copy": lambda self, deep=True: self.alike(self.tree) if deep else self.view(self.is_array),
    "to_numpy": lambda self, dtype=None: (_astype(self, dtype) if dtype is not None else self).view(is_array=True),
    "rename": lambda self, index: (
        Series(self.trace, self.tree, self.mask, name=index) if type(index) is str else self.refuse()
    ),
    "pipe": lambda self, func, *arguments, **keywords: self.trace.call(func, self, *arguments, **keywords),
}


def _choices(values: Any) -> list[Any]:
    if isinstance(values, Series):
        raise across_rows("`isin` with a column")
    return listed(values)


_NOTHING = object()


def _replace(self: Series, to_replace: Any, value: Any = _NOTHING) -> Series:
    if value is _NOTHING:
        if not isinstance(to_replace, dict):
            raise across_rows("`replace` with no value")
        return self.made("replace", self, to_replace)
    old = listed(to_replace) if isinstance(to_replace, list | tuple) else [to_replace]
    new = listed(value) if isinstance(value, list | tuple) else [value] * len(old)
    return self.made("replace", self, dict(zip(old, new, strict=True)))


def _text(self: Series) -> Members:
    def plain(name: str) -> Builtin:
        return Builtin(name, lambda *arguments: self.made(name, self, *arguments))

    def tested(test: Series, na: Any) -> Series:
        return test if na is None or na != na else self.made("fillna", test, bool(na) if na in (0, 1) else na)

    def unpatterned(name: str, pat: Any, is_pattern: bool) -> Any:
        if is_pattern and isinstance(pat, str) and set(pat) & set("\\.^$*+?{}[]|()"):
            raise Refusal(f"gives `str.{name}` the pattern {pat!r}, and only plain text is translated")
        return pat

    def split(pat: str | None = None, n: int = -1, regex: bool | None = None) -> Series:
        pat = unpatterned("split", pat, bool(regex) or (regex is None and len(pat or "") > 1))
        return self.made("split", self, *([pat, n] if n > 0 else [] if pat is None else [pat]))

    def replace(pat: str, repl: str, regex: bool | None = None) -> Series:
        # Up to pandas 1.5 the default is a pattern, unless it is one character.
        is_pattern = regex is not False and len(pat) > 1 if regex is None else regex
        return self.made("replace_text", self, pat, repl, regex=bool(is_pattern))

    def item(key: Any) -> Series:
        return self.alike(indexed(self.trace, self.tree, key))

    methods: dict[str, Callable[..., Any]] = {
        "contains": lambda pat, case=True, na=None, regex=True: tested(
            self.made("contains", self, pat, case, regex), na
        ),
        "startswith": lambda pat, na=None: tested(self.made("startswith", self, pat), na),
        "endswith": lambda pat, na=None: tested(self.made("endswith", self, pat), na),
        "count": lambda pat: self.made("count", self, unpatterned("count", pat, True)),
        "slice": lambda start=None, stop=None: item(slice(start, stop)),
        "cat": lambda others, sep="": self.made("+", self.made("+", self, sep) if sep else self, others),
        "split": split,
        "replace": replace,
        "get": item,
    }
    simple = {
        name: plain(name) for name in ("lower", "upper", "strip", "lstrip", "rstrip", "len", "isdigit", "zfill", "join")
    }
    return Members("`.str`", simple | {name: Builtin(name, run) for name, run in methods.items()}, item)


def _calendar(self: Series) -> Members:
    parts = {name: name for name in (*TIME_PARTS, "weekday", "week", "is_month_start", "is_month_end", "days_in_month")}
    parts |= {
        "day_of_week": "weekday",
        "day_of_year": "dayofyear",
        "weekofyear": "week",
        "daysinmonth": "days_in_month",
    }
    # One without a name is a property.
    members = {name: Builtin("", functools.partial(self.made, function, self)) for name, function in parts.items()}
    for name in ("total_seconds", "normalize", "tz_convert", "tz_localize"):
        members[name] = Builtin(name, lambda *tz, name=name: self.made(name, self, *tz))
    week = Members("`isocalendar()`", {"week": members["week"]})
    return Members("`.dt`", members | {"isocalendar": Builtin("isocalendar", lambda: week)})
