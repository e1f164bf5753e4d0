"""What the signs of an expression compute, on columns and on constants."""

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
    if durations.involved(left, right):
        return durations.add(left, right)
    terms.column_of(left, right)
    return (
        texts.concatenate(left, right)
        if terms.common_type(left, right) == STRING
        else terms.arithmetic("Add", left, right)
    )


def _subtract(left: Any, right: Any) -> object:
    return durations.subtract(left, right) if durations.involved(left, right) else terms.arithmetic("Sub", left, right)


def _divide(left: Any, right: Any) -> Column:
    return (
        durations.divide(left, right) if durations.involved(left, right) else terms.real(operator.truediv, left, right)
    )


def _floor_divide(left: Any, right: Any) -> Column:
    return (durations.floor_divide if durations.involved(left, right) else terms.floor_divide)(left, right)


def _item(whole: Any, place: int) -> Column:
    return tokens.token(whole, place) if isinstance(whole, tokens.Split) else lists.element(whole, place)


def _head(whole: Any, end: int) -> Column | tokens.Split:
    return tokens.first_tokens(whole, end) if isinstance(whole, tokens.Split) else texts.substring(whole, 0, end)


def _power_of_numbers(base: float, exponent: float) -> float:
    """Exact only while that is cheap."""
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

# In their place, where every operand is a number.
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
