"""The text of `df.query` and `df.eval`, which is parsed and never evaluated."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable
from typing import Any

from gen_ensemble.frontends.nvtabular.python.objects import Refusal
from gen_ensemble.frontends.nvtabular.python.series import Series, operate

_SIGNS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.And: "&", ast.Or: "|",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
}  # fmt: skip
_SPECIAL = re.compile(r"""'[^'\\]*'|"[^"\\]*"|`[^`]*`|[&|]""")


def evaluated(text: str, column: Callable[[str], Any]) -> Series:
    quoted: dict[str, str] = {}

    def respelled(found: re.Match[str]) -> str:
        if found[0][0] == "`":
            quoted[name := f"_quoted_{len(quoted)}"] = found[0][1:-1]
            return name
        # pandas gives these the precedence of the words.
        return {"&": " and ", "|": " or "}.get(found[0], found[0])

    try:
        if "\\" in text:
            raise SyntaxError
        tree = ast.parse(_SPECIAL.sub(respelled, text).strip(), mode="eval")
        return _value(tree.body, lambda name: column(quoted.get(name, name)))
    except SyntaxError:
        raise Refusal(
            f"has the query {text!r}; only columns, constants, + - * / and conditions are translated"
        ) from None


def _value(node: ast.expr, column: Callable[[str], Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
            return -value
        case ast.Name(name):
            return column(name)
        case ast.List(items) | ast.Tuple(items):
            return [_value(one, column) for one in items]
        case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
            test = _value(operand, column)
            return test.made("not", test)
        case ast.BinOp(left, sign, right):
            return _operated(sign, _value(left, column), _value(right, column))
        case ast.BoolOp(word, operands):
            return functools.reduce(functools.partial(_operated, word), [_value(one, column) for one in operands])
        case ast.Compare(first, signs, others):
            values = [_value(one, column) for one in (first, *others)]
            return functools.reduce(functools.partial(_operated, ast.And()), map(_operated, signs, values, values[1:]))
    raise SyntaxError


def _operated(sign: ast.AST, left: Any, right: Any) -> Series:
    if isinstance(sign, ast.In | ast.NotIn) and isinstance(left, Series) and isinstance(right, list):
        found = left.call("isin", right)
        return found if isinstance(sign, ast.In) else found.made("not", found)
    columns = [one for one in (left, right) if isinstance(one, Series)]
    if type(sign) not in _SIGNS or not columns or isinstance(right, list):
        raise SyntaxError
    return operate(columns[0].trace, _SIGNS[type(sign)], left, right)
