"""Defines what the operators of an expression compute, on columns and on constants."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import durations, lists, terms, texts, tokens
from gen_ensemble.codegen.expressions.functions import negative
from gen_ensemble.codegen.expressions.terms import truth
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import BOOL, STRING
from gen_ensemble.ir.expressions.tree import HEAD, ITEM, MINUS


def _not(term: Any) -> Column:
    return terms.column_of(term).computed(~truth(term))


def _logic(combine: Callable[[Value, Value], Value], left: Any, right: Any) -> Column:
    column = terms.column_of(left, right)
    sides = (terms.as_value(side, BOOL, column) if isinstance(side, bool) else truth(side) for side in (left, right))
    return column.computed(combine(*sides))


def _add(left: Any, right: Any) -> object:
    if durations.is_time_arithmetic(left, right):
        return durations.add(left, right)
    # This refuses operands that are not columns, numbers or text, or that do not line up.
    terms.column_of(left, right)
    if terms.common_type(left, right) == STRING:
        return texts.concatenate(left, right)
    return terms.arithmetic("Add", left, right)


def _subtract(left: Any, right: Any) -> object:
    return (
        durations.subtract(left, right)
        if durations.is_time_arithmetic(left, right)
        else terms.arithmetic("Sub", left, right)
    )


def _divide(left: Any, right: Any) -> Column:
    if durations.is_time_arithmetic(left, right):
        return durations.divide(left, right)
    return terms.real(operator.truediv, left, right)


def _floor_divide(left: Any, right: Any) -> Column:
    return (durations.floor_divide if durations.is_time_arithmetic(left, right) else terms.floor_divide)(left, right)


def _item(container: Any, position: int) -> Column:
    return (
        tokens.token(container, position)
        if isinstance(container, tokens.SplitText)
        else lists.element(container, position)
    )


def _head(container: Any, end: int) -> Column | tokens.SplitText:
    return (
        tokens.first_tokens(container, end)
        if isinstance(container, tokens.SplitText)
        else texts.substring(container, 0, end)
    )


def _power_of_numbers(base: float, exponent: float) -> float:
    """Raise a constant to a power. Integers stay exact only while that is cheap."""
    if type(exponent) is int and 0 <= exponent <= 64 and abs(base) < 2**63:
        return base**exponent
    return math.pow(base, exponent)


OPERATORS: dict[str, Callable[..., Any]] = {
    "+": _add,
    "-": _subtract,
    "*": functools.partial(terms.arithmetic, "Mul"),
    "/": _divide,
    "//": _floor_divide,
    "%": terms.modulo,
    "**": terms.power,
    MINUS: negative,
    "==": functools.partial(durations.compare, Value.equals),
    "!=": lambda left, right: _not(durations.compare(Value.equals, left, right)),
    "<": functools.partial(durations.compare, Value.__lt__),
    "<=": functools.partial(durations.compare, Value.__le__),
    ">": functools.partial(durations.compare, Value.__gt__),
    ">=": functools.partial(durations.compare, Value.__ge__),
    **dict.fromkeys(("&", "and"), functools.partial(_logic, operator.and_)),
    **dict.fromkeys(("|", "or"), functools.partial(_logic, operator.or_)),
    "not": _not,
    ITEM: _item,
    HEAD: _head,
}

# These take the place of `OPERATORS` where every operand is a constant number.
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _power_of_numbers,
    MINUS: operator.neg,
    "&": operator.and_,
    "|": operator.or_,
}
