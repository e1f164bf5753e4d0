"""Evaluates an expression straight from Python's syntax tree. Nothing in it is run as Python."""

from __future__ import annotations

import ast
import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from gen_ensemble.tools.verify.formulas import numbers
from gen_ensemble.tools.verify.formulas.cells import Cells, as_cells, compare, logic
from gen_ensemble.tools.verify.formulas.choices import CHOICE_FUNCTIONS, isin, where
from gen_ensemble.tools.verify.formulas.lists import LIST_FUNCTIONS
from gen_ensemble.tools.verify.formulas.numbers import NUMBER_FUNCTIONS
from gen_ensemble.tools.verify.formulas.texts import TEXT_FUNCTIONS, replace_text, subscript
from gen_ensemble.tools.verify.formulas.times import TIME_FUNCTIONS, TYPE_NAMES

# Gives a column by its name, or None if there is none.
Finder = Callable[[str], Cells | None]

FUNCTIONS = NUMBER_FUNCTIONS | CHOICE_FUNCTIONS | LIST_FUNCTIONS | TEXT_FUNCTIONS | TIME_FUNCTIONS
_CONSTANTS = {"pi": math.pi, "e": math.e, "nan": math.nan, "inf": math.inf} | {name: name for name in TYPE_NAMES}
_MODULES = ("np", "numpy", "pd", "math")
_TEXT_OR_BACKTICKS = re.compile(r"""(['"])(?:\\.|(?!\1)[^\\])*\1|`(?P<name>[^`]*)`""")
_and = functools.partial(logic, np.logical_and)
_or = functools.partial(logic, np.logical_or)
_not = functools.partial(logic, np.logical_not)
# What each sign does to two constants, and to anything else.
_SIGNS: dict[type, tuple[Callable[..., Any], Callable[..., Cells]]] = {
    ast.Add: (operator.add, numbers.add),
    ast.Sub: (operator.sub, numbers.subtract),
    ast.Mult: (operator.mul, numbers.multiply),
    ast.Div: (operator.truediv, numbers.divide),
    ast.FloorDiv: (operator.floordiv, numbers.floor_divide),
    ast.Mod: (operator.mod, numbers.modulo),
    ast.Pow: (operator.pow, numbers.power),
    ast.BitAnd: (operator.and_, _and),
    ast.BitOr: (operator.or_, _or),
}
_COMPARISONS: dict[type, Callable[[Any, Any], Cells]] = {
    ast.Eq: functools.partial(compare, operator.eq),
    ast.NotEq: lambda left, right: _not(compare(operator.eq, left, right)),
    ast.Lt: functools.partial(compare, operator.lt),
    ast.LtE: functools.partial(compare, operator.le),
    ast.Gt: functools.partial(compare, operator.gt),
    ast.GtE: functools.partial(compare, operator.ge),
    ast.In: isin,
    ast.NotIn: lambda left, right: _not(isin(left, right)),
}


class Unchecked(Exception):
    """An expression cannot be evaluated here, for the reason given."""


class Formula:
    def __init__(self, tree: ast.expr, fixed: Collection[str] = ()) -> None:
        """`fixed` columns are the same in every evaluation, so what reads only those is computed once."""
        self._tree = tree
        self._fixed = set(fixed)
        self._memo: dict[ast.expr, Any] = {}
        self._is_fixed: dict[ast.expr, bool] = {}

    @classmethod
    def parse(cls, text: str, fixed: Collection[str] = ()) -> Formula:
        source = _TEXT_OR_BACKTICKS.sub(
            lambda part: part[0] if part["name"] is None else f"df[{part['name']!r}]", text.strip()
        )
        return cls(ast.parse(source, mode="eval").body, fixed)

    @property
    def names(self) -> set[str]:
        return set(_names(self._tree))

    def with_fixed(self, fixed: Collection[str]) -> Formula:
        return Formula(self._tree, fixed)

    def can_read(self, find: Finder) -> bool:
        return all(name in _CONSTANTS or find(name) for name in self.names)

    def conjuncts(self) -> Iterator[Formula]:
        """Yields the conditions that must all hold."""
        match self._tree:
            case ast.BoolOp(op=ast.And(), values=parts):
                pass
            case ast.BinOp(op=ast.BitAnd(), left=left, right=right):
                parts = [left, right]
            case _:
                yield self
                return
        for part in parts:
            yield from Formula(part, self._fixed).conjuncts()

    def __call__(self, find: Finder) -> Cells:
        with _as_unchecked(), np.errstate(all="ignore"):
            return as_cells(self._value(self._tree, find))

    def _value(self, node: ast.expr, find: Finder) -> Any:
        if node in self._memo:
            return self._memo[node]
        value = _evaluate(node, lambda child: self._value(child, find), find)
        if node not in self._is_fixed:
            self._is_fixed[node] = bool(self._fixed) and self._fixed.issuperset(_names(node))
        if self._is_fixed[node]:
            self._memo[node] = value
        return value


@contextlib.contextmanager
def _as_unchecked() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, ValueError, TypeError, RecursionError, pa.ArrowException) as error:
        raise Unchecked(f"NumPy fails on it: {error}") from error


def _names(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Subscript(value=ast.Name(id="df"), slice=ast.Constant(value=str(name))) | ast.Name(id=name):
            yield name
        case ast.Attribute(value=ast.Name(id=module)) if module in _MODULES:
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                if not (isinstance(node, ast.Call) and child is node.func and isinstance(child, ast.Name)):
                    yield from _names(child)


def _evaluate(node: ast.expr, value: Callable[[ast.expr], Any], find: Finder) -> Any:
    match node:
        case ast.Constant(value=constant):
            return constant
        case ast.Subscript(value=ast.Name(id="df"), slice=ast.Constant(value=str(name))) | ast.Name(id=name):
            return find(name) or _constant(name)
        case ast.Attribute(value=ast.Name(id=module), attr=name) if module in _MODULES:
            return _constant(name)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(value, items))
        case ast.Dict(keys=keys, values=entries):
            return {value(key): value(entry) for key, entry in zip(keys, entries, strict=True) if key}
        case ast.Slice(lower=lower, upper=upper, step=None):
            return slice(lower and value(lower), upper and value(upper))
        case ast.Subscript(value=whole, slice=index):
            return subscript(value(whole), value(index))
        case ast.Attribute(value=owner, attr="str" | "dt"):
            return value(owner)
        case ast.Attribute(value=owner, attr=name):
            return _function(name)(value(owner))
        case ast.Call(func=ast.Name(id="known"), args=[column]):
            name = f"known({next(_names(column))})"
            return find(name) or _constant(name)
        case ast.Call(func=callee, args=arguments, keywords=keywords):
            named = {str(keyword.arg): value(keyword.value) for keyword in keywords}
            return _callable(callee, value)(*map(value, arguments), **named)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            inner = value(operand)
            return numbers.negative(inner) if isinstance(inner, Cells) else -inner
        case ast.UnaryOp(op=ast.Not() | ast.Invert(), operand=operand):
            return _not(value(operand))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _SIGNS:
            sides = [value(left), value(right)]
            of_constants, of_columns = _SIGNS[type(sign)]
            return (of_columns if any(isinstance(side, Cells) for side in sides) else of_constants)(*sides)
        case ast.BoolOp(op=word, values=conditions):
            return functools.reduce(_and if isinstance(word, ast.And) else _or, map(value, conditions))
        case ast.Compare(left=left, ops=signs, comparators=others):
            sides = [value(side) for side in (left, *others)]
            tests = [_COMPARISONS[type(sign)](*sides[at : at + 2]) for at, sign in enumerate(signs)]
            return functools.reduce(_and, tests)
        case ast.IfExp(test=test, body=then, orelse=otherwise):
            return where(value(test), value(then), value(otherwise))
    raise Unchecked(f"verify cannot evaluate `{ast.unparse(node)}`")


def _callable(callee: ast.expr, value: Callable[[ast.expr], Any]) -> Callable[..., Any]:
    match callee:
        case ast.Name(id=name):
            return _function(name)
        case ast.Attribute(value=ast.Name(id=module), attr=name) if module in _MODULES:
            return _function(name)
        case ast.Attribute(value=ast.Attribute(attr="str") as owner, attr="replace"):
            # pandas 1.5 reads a pattern, but never in a single character.
            return lambda old, new, regex=True: replace_text(value(owner), old, new, regex and len(old) != 1)
        case ast.Attribute(value=owner, attr="where"):
            return lambda condition, otherwise=math.nan: where(condition, value(owner), otherwise)
        case ast.Attribute(value=owner, attr=name):
            return functools.partial(_function(name), value(owner))
    raise Unchecked(f"verify cannot call `{ast.unparse(callee)}`")


def _function(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise Unchecked(f"verify has no function {name}")
    return FUNCTIONS[name]


def _constant(name: str) -> Any:
    if name not in _CONSTANTS:
        raise Unchecked(f"verify cannot read {name}")
    return _CONSTANTS[name]
