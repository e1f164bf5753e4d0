"""Models Python's operators on constants, on one row's values, on columns and on DataFrames."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gen_ensemble.frontends.nvtabular.python import classes, formatting, nulls, scalars, series
from gen_ensemble.frontends.nvtabular.python.classes import RowType
from gen_ensemble.frontends.nvtabular.python.frames import Frame
from gen_ensemble.frontends.nvtabular.python.objects import (
    DType,
    Name,
    StoredLookup,
    Symbol,
    TranslationError,
    Unknown,
    across_rows,
)
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar
from gen_ensemble.frontends.nvtabular.python.series import RowIndex, Series
from gen_ensemble.frontends.nvtabular.python.tracing import MAX_ELEMENTS, Trace, constant_elements, to_python, too_large
from gen_ensemble.ir.expressions.tree import MINUS, Tree

_ON_CONSTANTS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv,
    "%": operator.mod, "**": operator.pow, "&": operator.and_, "|": operator.or_, "^": operator.xor,
    "<<": operator.lshift, ">>": operator.rshift, "<": operator.lt, "<=": operator.le, "==": operator.eq,
    "!=": operator.ne, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip


def constant(trace: Trace, value: Any) -> Any:
    """Register a value that Python or NumPy computed from constants, and return it."""
    trace.check_size(value)
    return trace.track_new(value) if isinstance(value, list | dict | set) else value


def _on_constants(trace: Trace, op: str, left: Any, right: Any) -> Any:
    trace.check_size((left, right))
    if op in ("*", "**", "<<") and _estimated_size(op, to_python(left), to_python(right)) > MAX_ELEMENTS:
        raise too_large()
    with np.errstate(all="ignore"):
        return constant(trace, _ON_CONSTANTS[op](left, right))


def _estimated_size(op: str, left: Any, right: Any) -> int:
    """Estimate how many bits or elements the result has, so that a huge one is refused before it is computed."""
    if isinstance(left, int) and isinstance(right, int):
        return {"*": left.bit_length() + right.bit_length(), "**": left.bit_length() * right, "<<": right}[op]
    repeated, count = (right, left) if isinstance(left, int) else (left, right)
    return len(repeated) * count if isinstance(repeated, str | bytes | list | tuple) and isinstance(count, int) else 0


def binary(trace: Trace, op: str, left: Any, right: Any) -> Any:
    """Model `left op right`, by dispatching on the types of the operands."""
    for operand in (left, right):
        if isinstance(operand, Unknown | RowIndex):
            operand.refuse()
    if op in ("==", "!=", "is", "is not") and all(isinstance(operand, Name | RowType) for operand in (left, right)):
        same = _same_class(left, right)
        return same if op in ("==", "is") else unary(trace, "not", same)
    # A union of types, such as `int | float`, becomes a tuple of them.
    if op == "|" and all(isinstance(operand, Name | tuple) for operand in (left, right)):
        return left, right
    if op in ("is", "is not"):
        return _identical(left, right, op == "is")
    if op in ("in", "not in"):
        found = _contains(trace, right, left)
        return found if op == "in" else unary(trace, "not", found)
    if op == "%" and isinstance(left, str):
        return formatting.format_percent(trace, left, right)
    if isinstance(left, Frame) or isinstance(right, Frame):
        return _on_frames(trace, op, left, right)
    if isinstance(left, Series) or isinstance(right, Series):
        return series.operate(trace, op, to_python(left), to_python(right))
    if isinstance(left, Scalar) or isinstance(right, Scalar):
        return scalars.operate(trace, op, left, right)
    if isinstance(right, DType):
        left, right = right, left
    return _on_constants(trace, op, left, right)


def in_place(trace: Trace, op: str, left: Any, right: Any) -> Any:
    """Model an augmented assignment such as `left += right`, which changes a column or a list in place."""
    result = binary(trace, op, left, right)
    if isinstance(left, Series):
        if not left.is_array and trace.compiled(left).type != trace.compiled(result).type:
            left.detach()
        left.overwrite(result.tree)
    elif isinstance(left, Frame):
        for name, column in left.columns.items():
            column.overwrite(result.columns[name].tree)
    elif isinstance(left, list):
        trace.check_mutable(left)
        left[:] = result
    elif isinstance(left, dict | set | np.ndarray):
        raise TranslationError(f"uses `{op}=` on a {type(left).__name__}, which is not translated")
    else:
        return result
    return left


def _on_frames(trace: Trace, op: str, left: Any, right: Any) -> Frame:
    frame = left if isinstance(left, Frame) else right
    for operand in (left, right):
        if isinstance(operand, Series) or (isinstance(operand, Frame) and list(operand.columns) != list(frame.columns)):
            raise TranslationError("combines a DataFrame with something that pandas aligns by labels")

    def operand_for(value: Any, name: str) -> Any:
        # A stored Series holds one statistic for each column.
        if isinstance(value, StoredLookup) and set(value.entries) == set(frame.columns):
            return value.entries[name]
        return value.columns[name] if isinstance(value, Frame) else value

    return frame.map_columns(lambda name, _: binary(trace, op, operand_for(left, name), operand_for(right, name)))


def _same_class(left: Any, right: Any) -> Any:
    if isinstance(right, RowType):
        left, right = right, left
    return left.is_among(right) if isinstance(left, RowType) else classes.are_same(left, right)


def _identical(left: Any, right: Any, expect_same: bool) -> Any:
    """Model `is` if `expect_same` is true, and `is not` otherwise."""
    if isinstance(right, Scalar):
        left, right = right, left
    if isinstance(left, Scalar) and right is None:
        is_none = nulls.is_none(left.trace, left.tree)
        return scalars.from_test(left.trace, is_none if expect_same else left.trace.negation(is_none))
    if isinstance(left, Scalar) or not any(operand is None or isinstance(operand, bool) for operand in (left, right)):
        raise TranslationError("uses `is` on something other than None")
    return (left is right) == expect_same


def _contains(trace: Trace, container: Any, member: Any) -> Any:
    """Model `member in container`."""
    if isinstance(member, RowType):
        return member.is_among(container)
    if (
        isinstance(member, Name)
        and isinstance(container, list | tuple | set)
        and all(isinstance(element, Name) for element in container)
    ):
        return any(classes.are_same(member, name) for name in container)
    if isinstance(container, StoredLookup) and container.factory is None:
        container = container.entries
    if isinstance(container, list | tuple) and any(isinstance(element, Scalar) for element in container):
        tests = [truth(binary(trace, "==", element, member)) for element in container]
        return scalars.from_test(trace, functools.reduce(trace.either, tests))
    if isinstance(container, Series):
        raise across_rows("`in` on a column")
    if isinstance(container, Scalar) or isinstance(member, Scalar):
        return scalars.contains(trace, container, member)
    if isinstance(container, Symbol) or (isinstance(container, range) and not isinstance(member, int)):
        container = constant_elements(container)
    return member in (container if isinstance(container, dict | set | frozenset) else trace.check_size(container))


def truth(value: Any) -> bool | Tree:
    """Model `bool(value)`. The result is an expression if it depends on the row."""
    if isinstance(value, Series | Frame):
        raise TranslationError("tests a whole column's truth, which pandas refuses too")
    return value.truth() if isinstance(value, Scalar) else bool(value)


def unary(trace: Trace, op: str, value: Any) -> Any:
    if op == "not":
        test = truth(value)
        return Scalar(trace, trace.make("not", test), 1) if isinstance(test, Tree) else not test
    if isinstance(value, Frame):
        return value.map_columns(lambda _, column: unary(trace, op, column))
    if isinstance(value, Series):
        if op == "~" and trace.compiled(value).null:
            # pandas holds such a test as objects, on which `~` counts or raises.
            trace.fail_where(trace.make("isna", value), "inverts a null")
        return value.with_tree(value.tree) if op == "+" else value.derive(MINUS if op == "-" else "not", value)
    if isinstance(value, Scalar):
        if op == "~":
            return scalars.invert(value)
        return scalars.negate_or_abs(value, MINUS) if op == "-" else value.number()
    if isinstance(value, Symbol):
        value.refuse()
    # `~True` is -2, but newer Pythons warn about it, so a bool is converted first.
    value = int(value) if isinstance(value, bool) else value
    with np.errstate(all="ignore"):
        return constant(trace, -value if op == "-" else +value if op == "+" else ~value)
