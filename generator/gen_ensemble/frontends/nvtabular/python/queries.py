"""Translates the text of `df.query` and `df.eval`, which is parsed and never evaluated."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable
from typing import Any

from gen_ensemble.frontends.nvtabular.python.objects import TranslationError
from gen_ensemble.frontends.nvtabular.python.series import Series, operate

_OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.And: "&", ast.Or: "|",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
}  # fmt: skip
_SPECIAL = re.compile(r"""'[^'\\]*'|"[^"\\]*"|`[^`]*`|[&|]""")


def translate_query(text: str, column: Callable[[str], Any]) -> Series:
    """Return the column that a query computes. `column` looks up the names in it."""
    quoted: dict[str, str] = {}

    def as_python(match: re.Match[str]) -> str:
        if match[0][0] == "`":
            quoted[name := f"_quoted_{len(quoted)}"] = match[0][1:-1]
            return name
        # pandas gives `&` and `|` the precedence of `and` and `or`.
        return {"&": " and ", "|": " or "}.get(match[0], match[0])

    try:
        if "\\" in text:
            raise SyntaxError
        tree = ast.parse(_SPECIAL.sub(as_python, text).strip(), mode="eval")
        return _translate_node(tree.body, lambda name: column(quoted.get(name, name)))
    except SyntaxError:
        raise TranslationError(
            f"has the query {text!r}; only columns, constants, + - * / and conditions are translated"
        ) from None


def _translate_node(node: ast.expr, column: Callable[[str], Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
            return -value
        case ast.Name(name):
            return column(name)
        case ast.List(items) | ast.Tuple(items):
            return [_translate_node(item, column) for item in items]
        case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
            test = _translate_node(operand, column)
            return test.derive("not", test)
        case ast.BinOp(left, operator, right):
            return _apply_operator(operator, _translate_node(left, column), _translate_node(right, column))
        case ast.BoolOp(connective, operands):
            return functools.reduce(
                functools.partial(_apply_operator, connective), [_translate_node(term, column) for term in operands]
            )
        case ast.Compare(first, operators, others):
            values = [_translate_node(term, column) for term in (first, *others)]
            return functools.reduce(
                functools.partial(_apply_operator, ast.And()), map(_apply_operator, operators, values, values[1:])
            )
    raise SyntaxError


def _apply_operator(operator: ast.AST, left: Any, right: Any) -> Series:
    if isinstance(operator, ast.In | ast.NotIn) and isinstance(left, Series) and isinstance(right, list):
        matches = left.call("isin", right)
        return matches if isinstance(operator, ast.In) else matches.derive("not", matches)
    columns = [operand for operand in (left, right) if isinstance(operand, Series)]
    if type(operator) not in _OPERATORS or not columns or isinstance(right, list):
        raise SyntaxError
    return operate(columns[0].trace, _OPERATORS[type(operator)], left, right)
