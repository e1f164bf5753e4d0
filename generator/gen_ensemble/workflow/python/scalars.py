"""One row's value, inside `apply` or `map`. It is a Python object there, so Python's rules hold and not NumPy's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gen_ensemble.expressions.tree import COMPARISONS, HEAD, ITEM, MINUS, Tree
from gen_ensemble.workflow.python.objects import Builtin, Refusal
from gen_ensemble.workflow.python.tracing import Trace, Traced, listed

# Floats hold every integer up to the first. Past the second, one may have rounded down from beyond int64.
EXACT, _LIMIT = 2**53, 9.223372036854e18
TIME_PARTS = (
    "year",
    "quarter",
    "month",
    "day",
    "dayofyear",
    "dayofweek",
    "hour",
    "minute",
    "second",
    "days",
    "seconds",
)
_TEXT_METHODS = (
    "lower",
    "upper",
    "strip",
    "lstrip",
    "rstrip",
    "startswith",
    "endswith",
    "count",
    "split",
    "isdigit",
    "zfill",
)


class Scalar(Traced):
    described = "a row's value"

    def __init__(self, trace: Trace, tree: Tree, bound: float = 2.0**63, nones: bool = False) -> None:
        """`bound` is on the size of an integer. `nones` says that a null is None, as it always is in text."""
        self.trace, self.tree, self.bound, self.nones = trace, tree, bound, nones

    @classmethod
    def of_column(cls, trace: Trace, tree: Tree) -> Scalar:
        kind = trace.kind(tree)
        if kind not in ("int", "float"):
            return cls(trace, tree)
        dtype = trace.examined(tree).dtype
        if dtype == np.uint64:
            raise Refusal("applies a function to uint64 values, which int64 cannot hold")
        return cls(trace, tree if dtype.itemsize == 8 else trace.make(f"{kind}64", tree), 2.0 ** (8 * dtype.itemsize))

    @property
    def kind(self) -> str:
        return self.trace.kind(self)

    def made(self, function: str, /, *arguments: Any, bound: float = 2.0**63, **keywords: Any) -> Scalar:
        return Scalar(self.trace, self.trace.make(function, *arguments, **keywords), bound)

    def truth(self) -> Tree:
        make, kind = self.trace.make, self.kind
        if kind == "bool":
            return self.tree
        if kind == "list":  # an array of several elements has no truth, and a list is true if it has any
            return make(">", make("len", self), 0)
        if kind not in ("int", "float", "text"):
            raise Refusal(f"tests the truth of a {kind}")
        test = make("!=", self, "" if kind == "text" else 0)
        return make("and", test, self.is_not_none()) if kind == "text" or self.nones else test

    def is_not_none(self) -> Any:
        if self.nones and self.kind == "float":
            raise Refusal("tells None from NaN in a number that may be either")
        return self.trace.make("notna", self) if self.nones or self.kind == "text" else True

    def number(self) -> Scalar:
        if self.kind == "list":
            raise Refusal("computes with a row's whole list")
        return self.made("int64", self, bound=1) if self.kind == "bool" else self

    def integer(self) -> Scalar:
        """`int` of it."""
        if self.kind == "float":
            self.trace.fails(self.trace.make("not", self.trace.make("<", self.trace.make("abs", self), _LIMIT)), _UNFIT)
        return self.number() if self.kind in ("int", "bool") else self.made("int64", self)

    def text(self) -> Scalar:
        """`str` of it."""
        if self.kind == "bool":
            return self.made("where", self, "True", "False")
        text = self if self.kind == "text" else self.made("str", self)
        return (
            text.made("fillna", text, "None")
            if self.trace.examined(text).null and self.is_not_none() is not True
            else text
        )

    def attribute(self, name: str) -> Any:
        if name in TIME_PARTS:
            return self.made(name, self, bound=2**20)
        if name in ("weekday", "total_seconds"):
            return Builtin(name, lambda: self.made(name, self, bound=7))
        if name == "replace" and self.kind == "text":
            return Builtin(name, lambda old, new: self.made("replace_text", self, old, new))
        if name in _TEXT_METHODS and self.kind == "text":
            return Builtin(name, lambda *arguments: self.made(name, self, *arguments, bound=2**31))
        return super().attribute(name)

    def item(self, key: Any) -> Any:
        found = Scalar(self.trace, indexed(self.trace, self.tree, key))
        if not isinstance(key, slice):
            length = self.trace.make("len", self)
            self.trace.fails(self.trace.make("<", length, key + 1 if key >= 0 else -key), "raises IndexError")
        return Scalar.of_column(self.trace, found.tree) if self.kind == "list" else found


_UNFIT = "makes an integer of something beyond 64 bits"


def indexed(trace: Trace, tree: Tree, key: Any) -> Tree:
    """Of text, split text or a list."""
    if type(key) is int:
        if trace.kind(tree) != "text":
            return trace.make(ITEM, tree, key)
        character = trace.make("substring", tree, key, key + 1 or None)
        return trace.make("where", trace.make("==", character, ""), None, character)
    if not isinstance(key, slice) or key.step is not None:
        raise Refusal("indexes a row's value by something other than a constant place or slice")
    if not key.start and type(key.stop) is int and key.stop > 0:
        return trace.make(HEAD, tree, key.stop)
    return trace.make("substring", tree, key.start or 0, key.stop)


def _bound(value: Any) -> float:
    return value.bound if isinstance(value, Scalar) else abs(value) if isinstance(value, int) else 0


def operate(trace: Trace, sign: str, left: Any, right: Any) -> Any:
    """At least one side is a `Scalar`."""
    kinds, make = {trace.kind(left), trace.kind(right)}, trace.make
    if sign in COMPARISONS:
        if "none" in kinds and sign in ("==", "!="):
            return is_none(left if right is None else right, sign == "==")
        if "list" in kinds:
            raise Refusal("compares a row's whole list")
        test = make(sign, left, right)
        if kinds == {"text"} and isinstance(left, Scalar) and isinstance(right, Scalar):  # None equals None
            both = make("and", make("isna", left), make("isna", right))
            test = make("or", test, both) if sign == "==" else make("and", test, make("not", both))
        return Scalar(trace, test, 1)
    if kinds == {"bool"} and sign in ("&", "|", "^"):
        return Scalar(trace, make("xor" if sign == "^" else sign, left, right), 1)
    left, right = (one.number() if isinstance(one, Scalar) else one for one in (left, right))
    left, right = (int(one) if isinstance(one, bool) else one for one in (left, right))
    result = make(sign, left, right)
    if not kinds <= {"int", "bool"} or sign == "/":
        return Scalar(trace, result)
    return _whole(trace, sign, left, right, result)


def _whole(trace: Trace, sign: str, left: Any, right: Any, result: Tree) -> Scalar:
    """Python's integers never wrap around, so a request in which one could is failed."""
    make, first, second = trace.make, _bound(left), _bound(right)
    if sign in ("//", "%"):
        bound = first if sign == "//" else second
        if trace.kind(result) == "float":
            trace.fails(make("==", right, 0), "divides by zero") if isinstance(right, Scalar) else None
            trace.fails(
                make(">=", make("abs", result), EXACT), "has a quotient beyond 2**53"
            ) if bound > EXACT else None
            result = make("int64", result)
        return Scalar(trace, result, min(bound, 2.0**63))
    if sign == "**" and trace.kind(result) == "float":
        return Scalar(trace, result)
    bound = (
        first + second
        if sign in ("+", "-")
        else first * second
        if sign == "*"
        else first ** min(second, 15) * 2 ** (64 * (second > 15))
    )
    if bound >= 2.0**63:
        rough = make(sign, *(make("float64", one) if isinstance(one, Scalar) else float(one) for one in (left, right)))
        trace.fails(make(">=", make("abs", rough), _LIMIT), "computes an integer beyond 64 bits")
    return Scalar(trace, result, min(bound, 2.0**63))


def negated(value: Scalar) -> Scalar:
    value = value.number()
    return value.made(MINUS, value, bound=value.bound)


def is_none(value: Scalar, wanted: bool) -> Any:
    present = value.is_not_none()
    if present is True:
        return not wanted
    return value.made("isna", value, bound=1) if wanted else Scalar(value.trace, present, 1)


def chosen(trace: Trace, condition: Tree, first: Any, second: Any) -> Any:
    """`first if condition else second`, for numbers, texts and None."""
    if first is True and second is False:
        return Scalar(trace, condition, 1)
    nones = any(one is None or getattr(one, "nones", False) for one in (first, second))
    return Scalar(trace, trace.make("where", condition, first, second), max(_bound(first), _bound(second)), nones)


def contains(trace: Trace, whole: Any, part: Any) -> Scalar:
    """`part in whole`."""
    if isinstance(whole, Scalar) and whole.kind == "text":
        return whole.made("contains", whole, part, regex=False, bound=1)
    if isinstance(whole, str):
        parts = {whole[start:end] for end in range(min(len(whole), 64) + 1) for start in range(end + 1)}
        if len(whole) > 64:
            raise Refusal("looks for a row's value inside a long text")
        whole = parts
    if not isinstance(whole, Scalar):  # NaN equals nothing, and only text is ever None
        whole = [one for one in listed(whole) if one == one and (one is not None or part.is_not_none() is not True)]
    return Scalar(trace, trace.make("isin", part, whole), 1)


def looked_up(key: Scalar, entries: dict[Any, Any], *default: Any) -> Scalar:
    """Without a default, a missing key raises."""
    trace, found = key.trace, [*entries.values(), *default]
    entries = {one: value for one, value in entries.items() if one == one and (one is not None or key.kind == "text")}
    if not default:
        trace.fails(trace.make("not", trace.make("isin", key, list(entries))), "raises KeyError")
    tree = trace.make("map", key, entries, *default)
    return Scalar(trace, tree, max(map(_bound, found), default=0), any(one is None for one in found))


def extreme(trace: Trace, sign: str, values: Sequence[Any]) -> Any:
    """`min` and `max` keep the earlier one unless the later beats it, which decides what NaN does."""
    pick: Callable[[Any, Any], Any] = lambda best, other: (  # noqa: E731
        chosen(trace, trace.make(sign, other, best), other, best)
        if isinstance(best, Scalar) or isinstance(other, Scalar)
        else (min if sign == "<" else max)(best, other)
    )
    return functools.reduce(pick, values)
