"""Python's signs, on constants, a row's values, columns and DataFrames."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gen_ensemble.expressions.tree import MINUS, Tree
from gen_ensemble.workflow.python import scalars, series
from gen_ensemble.workflow.python.frames import Frame
from gen_ensemble.workflow.python.objects import DType, Name, Refusal, Symbol, Unknown, across_rows
from gen_ensemble.workflow.python.scalars import Scalar
from gen_ensemble.workflow.python.series import Rows, Series
from gen_ensemble.workflow.python.tracing import Trace

# The most elements, characters or bits in a constant that a function computes.
MOST = 1_000_000
_ON_CONSTANTS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv,
    "%": operator.mod, "**": operator.pow, "&": operator.and_, "|": operator.or_, "^": operator.xor,
    "<<": operator.lshift, ">>": operator.rshift, "<": operator.lt, "<=": operator.le, "==": operator.eq,
    "!=": operator.ne, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip


def size_of(value: Any) -> int:
    if isinstance(value, int):
        return value.bit_length()
    return len(value) if isinstance(value, str | list | tuple | dict | set | range) else getattr(value, "size", 1)


def constant(trace: Trace, value: Any) -> Any:
    """What Python or NumPy made of constants."""
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if not isinstance(value, Symbol) and size_of(value) > MOST:
        raise Refusal(f"makes a constant of more than {MOST:,} elements")
    return trace.born(value) if isinstance(value, list | dict | set) else value


def _on_constants(trace: Trace, sign: str, left: Any, right: Any) -> Any:
    whole = isinstance(left, int), isinstance(right, int)
    grown = 0
    if sign in ("**", "<<") and all(whole):
        grown = size_of(left) * right
    elif (
        sign == "*"
        and any(whole)
        and not all(whole)
        and not isinstance(left if whole[1] else right, float | np.generic)
    ):
        grown = size_of(left) * right if whole[1] else size_of(right) * left
    if grown > MOST or (sign == "%" and isinstance(left, str) and any(len(part) > 4 for part in _digits(left))):
        raise Refusal(f"makes a constant of more than {MOST:,} elements")
    with np.errstate(all="ignore"):
        return constant(trace, _ON_CONSTANTS[sign](left, right))


def _digits(text: str) -> list[str]:
    return "".join(one if one.isdigit() else " " for one in text).split()


def binary(trace: Trace, sign: str, left: Any, right: Any) -> Any:
    for one in (left, right):
        if isinstance(one, Unknown | Rows):
            one.refuse()
    if sign in ("is", "is not"):
        return _identical(left, right, sign == "is")
    if sign in ("in", "not in"):
        found = _contains(trace, right, left)
        return found if sign == "in" else unary(trace, "not", found)
    if isinstance(left, Frame) or isinstance(right, Frame):
        return _on_frames(trace, sign, left, right)
    if isinstance(left, Series) or isinstance(right, Series):
        return series.operate(trace, sign, left, right)
    if isinstance(left, Scalar) or isinstance(right, Scalar):
        return scalars.operate(trace, sign, left, right)
    if isinstance(right, DType):
        left, right = right, left
    return _on_constants(trace, sign, left, right)


def in_place(trace: Trace, sign: str, left: Any, right: Any) -> Any:
    result = binary(trace, sign, left, right)
    if isinstance(left, Series):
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
    if any(
        isinstance(one, Series) or (isinstance(one, Frame) and set(one.columns) != set(frame.columns))
        for one in (left, right)
    ):
        raise Refusal("combines a DataFrame with something that pandas aligns by labels")
    return frame.each(
        lambda name, _: binary(
            trace, sign, *(one.columns[name] if isinstance(one, Frame) else one for one in (left, right))
        )
    )


def _identical(left: Any, right: Any, wanted: bool) -> Any:
    if isinstance(right, Scalar):
        left, right = right, left
    if isinstance(left, Scalar) and right is None:
        return scalars.is_none(left, wanted)
    if isinstance(left, Name) and isinstance(right, Name):
        return (left == right) == wanted
    if isinstance(left, Scalar) or not any(one is None or isinstance(one, bool) for one in (left, right)):
        raise Refusal("uses `is` on something other than None")
    return (left is right) == wanted


def _contains(trace: Trace, whole: Any, part: Any) -> Any:
    if isinstance(whole, Series):
        raise across_rows("`in` on a column")
    if isinstance(whole, Scalar) or isinstance(part, Scalar):
        return scalars.contains(trace, whole, part)
    return part in (whole.elements() if isinstance(whole, Symbol) else whole)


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
    if isinstance(value, Scalar) and sign != "~":
        return scalars.negated(value) if sign == "-" else value.number()
    if isinstance(value, Symbol):
        value.refuse()
    return constant(trace, -value if sign == "-" else +value if sign == "+" else ~value)
