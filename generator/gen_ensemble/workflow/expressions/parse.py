"""Reads an expression with Python's parser, and lowers the tree. None of it is ever run as Python."""

from __future__ import annotations

import ast
import functools
import inspect
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gen_ensemble.columns import BOOL, STRING
from gen_ensemble.errors import suggest
from gen_ensemble.graph.builder import Value
from gen_ensemble.graph.column import Column
from gen_ensemble.workflow.expressions import terms, texts
from gen_ensemble.workflow.expressions.functions import FUNCTIONS, TYPES, isin, negative
from gen_ensemble.workflow.expressions.terms import Duration, Invalid, is_time, truth

MAX_LENGTH = 2000
_MODULES = ("np", "numpy", "pd", "math")
_CONSTANTS = {"pi": math.pi, "e": math.e, "nan": math.nan, "inf": math.inf}
_TESTS = {
    ast.Eq: Value.equals,
    ast.Lt: Value.__lt__,
    ast.LtE: Value.__le__,
    ast.Gt: Value.__gt__,
    ast.GtE: Value.__ge__,
}


def _not(term: Any) -> Column:
    return terms.column_of(term).computed(~truth(term))


def _logic(combine: Callable[[Value, Value], Value], left: Any, right: Any) -> Column:
    column = terms.column_of(left, right)
    sides = (terms.as_value(side, BOOL, column) if isinstance(side, bool) else truth(side) for side in (left, right))
    return column.computed(combine(*sides))


def _add(left: Any, right: Any) -> Column:
    terms.column_of(left, right)
    return (
        texts.concatenate(left, right)
        if terms.common_type(left, right) == STRING
        else terms.arithmetic("Add", left, right)
    )


def _subtract(left: Any, right: Any) -> Column | Duration:
    if is_time(left) and is_time(right):
        return Duration(
            terms.column_of(left, right).computed(left.values - right.values, terms.either_null(left, right))
        )
    return terms.arithmetic("Sub", left, right)


# For two constants, and for columns.
_BINARY: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {
    ast.Add: (operator.add, _add),
    ast.Sub: (operator.sub, _subtract),
    ast.Mult: (operator.mul, functools.partial(terms.arithmetic, "Mul")),
    ast.Div: (operator.truediv, functools.partial(terms.real, operator.truediv)),
    ast.FloorDiv: (operator.floordiv, terms.floor_divide),
    ast.Mod: (operator.mod, terms.modulo),
    ast.Pow: (lambda a, b: a**b if type(b) is int and 0 <= b <= 64 and abs(a) < 2**63 else math.pow(a, b), terms.power),
    ast.BitAnd: (operator.and_, functools.partial(_logic, operator.and_)),
    ast.BitOr: (operator.or_, functools.partial(_logic, operator.or_)),
}


def lower_expression(
    text: str, column: Callable[[str, bool], Column | None], fitted_on_cpu: bool, observed: str | None = None
) -> Any:
    """`column` finds a column by name, and is told if that is bare: a bare `x` is the operator's own.

    `observed` is the type that the original function gave.
    """
    if len(text) > MAX_LENGTH:
        raise Invalid(f"it is longer than {MAX_LENGTH} characters")
    quoted = re.sub(r"""("[^"]*"|'[^']*')|`([^`]*)`""", lambda part: part[1] or f"df[{part[2]!r}]", text.strip())
    try:
        tree = ast.parse(quoted, mode="eval").body
        result = _Lowerer(column, fitted_on_cpu).visit(tree)
    except SyntaxError as error:
        raise Invalid(f"{error.msg}, at character {error.offset}") from error
    except (RecursionError, MemoryError) as error:
        raise Invalid("it is nested too deeply") from error
    except (ArithmeticError, ValueError, TypeError) as error:
        raise Invalid(f"its operands do not fit: {error}") from error
    if isinstance(result, Column) and observed not in (None, result.type) and _is_cramped(tree, result):
        raise Invalid(
            f"pandas computes this in {result.type}, but the function gave {observed}, and the answer depends on "
            f"whether it cast before or after; write that cast, as in {observed}(a) + b or {observed}(a + b)"
        )
    return result


def _is_cramped(tree: ast.expr, result: Column) -> bool:
    """Whether the last step would have given other values in a wider type."""
    sign = getattr(tree, "op", None)
    if result.dtype == BOOL:
        return isinstance(sign, ast.Add | ast.USub)
    return result.dtype == terms.FLOAT16 or (result.dtype.itemsize == 2 and isinstance(sign, ast.Mult | ast.Pow))


@dataclass(frozen=True)
class _Lowerer:
    column: Callable[[str, bool], Column | None]
    fitted_on_cpu: bool

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=bool() | int() | float() | str() | None as value):
                return value
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self.visit(item) for item in items]
            case ast.Name(id=name):
                return self._named(name, bare=True)
            case ast.Subscript(value=ast.Name(id="df"), slice=ast.Constant(value=str() as name)):
                return self._named(name)
            case ast.Attribute(value=ast.Name(id=module), attr=name) if module in _MODULES:
                return name if name in TYPES else _CONSTANTS.get(name) or self._named(name)
            case ast.Attribute(value=owner, attr="str" | "dt"):
                return self.visit(owner)
            case ast.Attribute(value=owner, attr=name):
                return self._call(name, [owner], [])
            case ast.Call(func=ast.Name(id=name), args=args, keywords=keywords):
                return self._call(name, args, keywords)
            case ast.Call(func=ast.Attribute(value=owner, attr=name), args=args, keywords=keywords):
                of_module = isinstance(owner, ast.Name) and owner.id in _MODULES
                if isinstance(owner, ast.Attribute) and owner.attr == "str" and args:
                    texts.refuse_pattern(name, self.visit(args[0]))
                if name == "where" and not of_module:  # pandas keeps the value where the condition holds
                    return self._call(name, [*args[:1], owner, *(args[1:] or [ast.Constant(math.nan)])], keywords)
                return self._call(name, args if of_module else [owner, *args], keywords)
            case ast.Subscript(
                value=owner, slice=ast.Slice(lower=None | ast.Constant(value=0), upper=ast.expr() as end, step=None)
            ):
                whole = self.visit(owner)
                return (texts.first_tokens if isinstance(whole, texts.Split) else texts.prefix)(whole, self.visit(end))
            case ast.Subscript(value=owner, slice=place) if isinstance(pieces := self.visit(owner), texts.Split):
                return texts.token(pieces, self.visit(place))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                value = self.visit(operand)
                return -value if isinstance(value, int | float) else negative(value)
            case ast.UnaryOp(op=ast.Not() | ast.Invert(), operand=operand):
                return _not(self.visit(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _BINARY:
                sides = self.visit(left), self.visit(right)
                return _BINARY[type(op)][not all(isinstance(side, int | float) for side in sides)](*sides)
            case ast.BoolOp(op=op, values=values):
                combine = operator.and_ if isinstance(op, ast.And) else operator.or_
                return functools.reduce(functools.partial(_logic, combine), map(self.visit, values))
            case ast.Compare(left=left, ops=ops, comparators=rest):
                operands = [self.visit(one) for one in (left, *rest)]
                tests = map(_compare, ops, operands, operands[1:])
                return functools.reduce(functools.partial(_logic, operator.and_), tests)
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return terms.where(self.visit(test), self.visit(body), self.visit(otherwise))
        raise Invalid(
            "write the expression in its place"
            if ast.unparse(node) == "..."
            else f"`{ast.unparse(node)}` is not in the language"
        )

    def _named(self, name: str, bare: bool = False) -> Any:
        found = self.column(name, bare) or _CONSTANTS.get(name) or (name if name in TYPES else None)
        if found is None:
            raise KeyError(name)
        return found

    def _call(self, name: str, args: list[ast.expr], keywords: list[ast.keyword]) -> Any:
        if name not in FUNCTIONS:
            raise Invalid(f"there is no function {name}. {suggest(name, FUNCTIONS)}")
        positional, named = [self.visit(one) for one in args], {str(one.arg): self.visit(one.value) for one in keywords}
        if len(positional) == 1 and isinstance(positional[0], int | float) and name in ("sqrt", "log", "exp"):
            return getattr(math, name)(positional[0])
        try:
            inspect.signature(FUNCTIONS[name]).bind(*positional, **named)
        except TypeError as error:
            raise Invalid(f"wrong arguments for {name}: {error}") from error
        result = FUNCTIONS[name](*positional, **named)
        # pandas 1.5 holds every time in nanoseconds. cuDF keeps the data's unit.
        cast = name in ("astype", *TYPES) and any(map(is_time, (*positional, *named.values())))
        if cast and not is_time(result) and not self.fitted_on_cpu:
            raise Invalid("a GPU fit may have counted this time in any unit; name it, as in epoch(x, 's')")
        return result


def _compare(op: ast.cmpop, left: Any, right: Any) -> Column:
    if isinstance(op, ast.In | ast.NotIn):
        found = isin(left, right)
    elif isinstance(op, ast.Is | ast.IsNot):
        raise Invalid("use ==, or isna(x) for null")
    else:
        found = terms.compare(_TESTS.get(type(op), Value.equals), left, right)
    return _not(found) if isinstance(op, ast.NotEq | ast.NotIn) else found
