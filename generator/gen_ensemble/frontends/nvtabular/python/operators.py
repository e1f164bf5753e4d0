"""Python's signs, on constants, a row's values, columns and DataFrames."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gen_ensemble.frontends.nvtabular.python import classes, formatting, nulls, scalars, series
from gen_ensemble.frontends.nvtabular.python.classes import RowType
from gen_ensemble.frontends.nvtabular.python.frames import Frame
from gen_ensemble.frontends.nvtabular.python.objects import DType, Keyed, Name, Refusal, Symbol, Unknown, across_rows
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import Rows, Series
from gen_ensemble.frontends.nvtabular.python.tracing import MOST_ELEMENTS, Trace, listed, native, too_large
from gen_ensemble.ir.expressions.tree import MINUS, Tree

_ON_CONSTANTS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv,
    "%": operator.mod, "**": operator.pow, "&": operator.and_, "|": operator.or_, "^": operator.xor,
    "<<": operator.lshift, ">>": operator.rshift, "<": operator.lt, "<=": operator.le, "==": operator.eq,
    "!=": operator.ne, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip


def constant(trace: Trace, value: Any) -> Any:
    """What Python or NumPy made of constants."""
    trace.sized(value)
    return trace.born(value) if isinstance(value, list | dict | set) else value


def _on_constants(trace: Trace, sign: str, left: Any, right: Any) -> Any:
    trace.sized((left, right))
    if sign in ("*", "**", "<<") and _grown(sign, native(left), native(right)) > MOST_ELEMENTS:
        raise too_large()
    with np.errstate(all="ignore"):
        return constant(trace, _ON_CONSTANTS[sign](left, right))


def _grown(sign: str, left: Any, right: Any) -> int:
    """About how many bits or elements the result has."""
    if isinstance(left, int) and isinstance(right, int):
        return {"*": left.bit_length() + right.bit_length(), "**": left.bit_length() * right, "<<": right}[sign]
    repeated, count = (right, left) if isinstance(left, int) else (left, right)
    return len(repeated) * count if isinstance(repeated, str | bytes | list | tuple) and isinstance(count, int) else 0


def binary(trace: Trace, sign: str, left: Any, right: Any) -> Any:
    for one in (left, right):
        if isinstance(one, Unknown | Rows):
            one.refuse()
    if sign in ("==", "!=", "is", "is not") and all(isinstance(one, Name | RowType) for one in (left, right)):
        same = _same_class(left, right)
        return same if sign in ("==", "is") else unary(trace, "not", same)
    if sign == "|" and all(isinstance(one, Name | tuple) for one in (left, right)):  # as in `int | float`
        return left, right
    if sign in ("is", "is not"):
        return _identical(left, right, sign == "is")
    if sign in ("in", "not in"):
        found = _contains(trace, right, left)
        return found if sign == "in" else unary(trace, "not", found)
    if sign == "%" and isinstance(left, str):
        return formatting.with_percent(trace, left, right)
    if isinstance(left, Frame) or isinstance(right, Frame):
        return _on_frames(trace, sign, left, right)
    if isinstance(left, Series) or isinstance(right, Series):
        return series.operate(trace, sign, native(left), native(right))
    if isinstance(left, Scalar) or isinstance(right, Scalar):
        return scalars.operate(trace, sign, left, right)
    if isinstance(right, DType):
        left, right = right, left
    return _on_constants(trace, sign, left, right)


def in_place(trace: Trace, sign: str, left: Any, right: Any) -> Any:
    result = binary(trace, sign, left, right)
    if isinstance(left, Series):
        if not left.is_array and trace.examined(left).type != trace.examined(result).type:
            left.detach()
        left.become(result.tree)
    elif isinstance(left, Frame):
        for name, column in left.columns.items():
            column.become(result.columns[name].tree)
    elif isinstance(left, list):
        trace.changing(left)
        left[:] = result
    elif isinstance(left, dict | set | np.ndarray):
        raise Refusal(f"uses `{sign}=` on a {type(left).__name__}, which is not translated")
    else:
        return result
    return left


def _on_frames(trace: Trace, sign: str, left: Any, right: Any) -> Frame:
    frame = left if isinstance(left, Frame) else right
    for one in (left, right):
        if isinstance(one, Series) or (isinstance(one, Frame) and list(one.columns) != list(frame.columns)):
            raise Refusal("combines a DataFrame with something that pandas aligns by labels")

    def side(value: Any, name: str) -> Any:
        if isinstance(value, Keyed) and set(value.entries) == set(frame.columns):  # a statistic for each column
            return value.entries[name]
        return value.columns[name] if isinstance(value, Frame) else value

    return frame.each(lambda name, _: binary(trace, sign, side(left, name), side(right, name)))


def _same_class(left: Any, right: Any) -> Any:
    if isinstance(right, RowType):
        left, right = right, left
    return left.is_among(right) if isinstance(left, RowType) else classes.are_same(left, right)


def _identical(left: Any, right: Any, wanted: bool) -> Any:
    if isinstance(right, Scalar):
        left, right = right, left
    if isinstance(left, Scalar) and right is None:
        none = nulls.is_none(left.trace, left.tree)
        return scalars.of_test(left.trace, none if wanted else left.trace.negation(none))
    if isinstance(left, Scalar) or not any(one is None or isinstance(one, bool) for one in (left, right)):
        raise Refusal("uses `is` on something other than None")
    return (left is right) == wanted


def _contains(trace: Trace, whole: Any, part: Any) -> Any:
    if isinstance(part, RowType):
        return part.is_among(whole)
    if isinstance(part, Name) and isinstance(whole, list | tuple | set) and all(isinstance(one, Name) for one in whole):
        return any(classes.are_same(part, name) for name in whole)
    if isinstance(whole, Keyed) and whole.factory is None:
        whole = whole.entries
    if isinstance(whole, list | tuple) and any(isinstance(one, Scalar) for one in whole):
        tests = [truth(binary(trace, "==", one, part)) for one in whole]
        return scalars.of_test(trace, functools.reduce(trace.either, tests))
    if isinstance(whole, Series):
        raise across_rows("`in` on a column")
    if isinstance(whole, Scalar) or isinstance(part, Scalar):
        return scalars.contains(trace, whole, part)
    if isinstance(whole, Symbol) or (isinstance(whole, range) and not isinstance(part, int)):
        whole = listed(whole)
    return part in (whole if isinstance(whole, dict | set | frozenset) else trace.sized(whole))


def truth(value: Any) -> bool | Tree:
    if isinstance(value, Series | Frame):
        raise Refusal("tests a whole column's truth, which pandas refuses too")
    return value.truth() if isinstance(value, Scalar) else bool(value)


def unary(trace: Trace, sign: str, value: Any) -> Any:
    if sign == "not":
        test = truth(value)
        return Scalar(trace, trace.make("not", test), 1) if isinstance(test, Tree) else not test
    if isinstance(value, Frame):
        return value.each(lambda _, one: unary(trace, sign, one))
    if isinstance(value, Series):
        if sign == "~" and trace.examined(value).null:
            # pandas holds such a test as objects, on which `~` counts or raises.
            trace.fails(trace.make("isna", value), "inverts a null")
        return value.alike(value.tree) if sign == "+" else value.made(MINUS if sign == "-" else "not", value)
    if isinstance(value, Scalar):
        if sign == "~":
            return scalars.inverted(value)
        return scalars.signed(value, MINUS) if sign == "-" else value.number()
    if isinstance(value, Symbol):
        value.refuse()
    value = int(value) if isinstance(value, bool) else value  # `~True` is -2, with a warning in newer Pythons
    with np.errstate(all="ignore"):
        return constant(trace, -value if sign == "-" else +value if sign == "+" else ~value)
