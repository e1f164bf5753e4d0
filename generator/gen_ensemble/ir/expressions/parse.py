"""Reads text into a tree, with Python's parser. None of it is ever run as Python."""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Iterable

from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.steps import substituted
from gen_ensemble.ir.expressions.tree import (
    BUILT_IN,
    HEAD,
    ITEM,
    MINUS,
    OWN,
    Call,
    Constant,
    Entries,
    Items,
    Reference,
    Tree,
    known_name,
)

MAX_LENGTH = 1_000_000
_QUOTED = r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|`([^`]*)`"""
_MODULES = ("np", "numpy", "pd", "math")
_SIGNS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.And: "and",
    ast.Or: "or",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.In: "isin",
}


def parse(text: str, steps: bool = False) -> Tree:
    """Checks only the syntax. Whether its columns and functions exist is for the compiler to say.

    With `steps`, assignments to names may come first.
    """
    if len(text) > MAX_LENGTH:
        raise Invalid(f"it is longer than {MAX_LENGTH:,} characters")
    quoted = re.sub(_QUOTED, lambda part: part[1] or f"df[{part[2]!r}]", text.strip())
    try:
        return _last(ast.parse(quoted).body) if steps and quoted else _tree(ast.parse(quoted, mode="eval").body)
    except SyntaxError as error:
        raise Invalid(f"{error.msg}, at character {error.offset}") from error
    except (RecursionError, MemoryError) as error:
        raise Invalid("it is nested too deeply") from error
    except ValueError as error:  # a character that source code cannot hold
        raise Invalid(f"its operands do not fit: {error}") from error


def _last(statements: list[ast.stmt]) -> Tree:
    named: dict[str, Tree] = {}
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                named[name] = substituted(_tree(value), named)
            case ast.Expr(value=value) if statement is statements[-1]:
                return substituted(_tree(value), named) if named else _tree(value)
            case _:
                break
    raise Invalid("steps are written as in `a = x + 1; a * a`")


def _tree(node: ast.expr) -> Tree:
    match node:
        case ast.Constant(value=bool() | int() | float() | str() | None as value):
            return Constant(value)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return Items(tuple(map(_tree, items)))
        case ast.Dict(keys=keys, values=values) if all(keys):
            return Entries(tuple((_entry(key), _entry(value)) for key, value in zip(keys, values, strict=True) if key))
        case ast.Name(id=name):
            return OWN if name == "x" else Reference(name)
        case ast.Subscript(value=ast.Name(id="df"), slice=ast.Constant(value=str() as name)):
            return Reference(name)
        case ast.Attribute(value=ast.Name(id=module), attr=name) if module in _MODULES:
            return Constant(BUILT_IN[name]) if name in BUILT_IN else Reference(name)
        case ast.Attribute(value=owner, attr="str" | "dt"):
            return _tree(owner)
        case ast.Attribute(value=owner, attr=name):
            return _call(name, [owner])
        case ast.Call(func=ast.Name(id="known"), args=args, keywords=keywords):
            column = _tree(args[0]) if len(args) == 1 and not keywords else None
            if not isinstance(column, Reference):
                raise Invalid("known takes the name of one column, as in known(user_id)")
            return Reference(known_name(column.name))
        case ast.Call(func=ast.Name(id=name), args=args, keywords=keywords):
            return _call(name, args, keywords)
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=args, keywords=keywords):
            return _method(owner, name, args, keywords)
        case ast.Subscript(
            value=owner, slice=ast.Slice(lower=None | ast.Constant(value=0), upper=ast.expr() as end, step=None)
        ):
            return _call(HEAD, [owner, end])
        case ast.Subscript(value=owner, slice=ast.Slice(lower=start, upper=stop, step=None)) if not _is_split(
            _tree(owner)
        ):
            return _call("substring", [owner, start or ast.Constant(0), *([stop] if stop else [])])
        # Split text can be indexed, so there the fault in any other slice is the slice alone.
        case ast.Subscript(value=owner, slice=place) if not isinstance(place, ast.Slice) or _is_split(_tree(owner)):
            return Call(ITEM, (_tree(owner), _tree(place)), written=ast.unparse(node))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            inner, bracketed = _tree(operand), operand.end_col_offset != node.end_col_offset
            if isinstance(inner, Constant) and isinstance(inner.value, int | float) and not bracketed:
                return Constant(-inner.value)
            return Call(MINUS, (inner,))
        case ast.UnaryOp(op=ast.Not() | ast.Invert(), operand=operand):
            return _call("not", [operand])
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _SIGNS:
            return Call(_SIGNS[type(op)], (_tree(left), _tree(right)))
        case ast.BoolOp(op=op, values=values):
            return _chain(_SIGNS[type(op)], map(_tree, values))
        case ast.Compare(left=left, ops=ops, comparators=rest):
            operands = [_tree(operand) for operand in (left, *rest)]
            return _chain("and", map(_comparison, ops, operands, operands[1:]))
        case ast.IfExp(test=test, body=body, orelse=otherwise):
            return _call("where", [test, body, otherwise])
    if ast.unparse(node) == "...":
        raise Invalid("write the expression in its place")
    raise Invalid(f"`{ast.unparse(node)}` is not in the language")


def _entry(node: ast.expr) -> Constant:
    match node:  # no column can stand here, so these need no `np.`
        case ast.Name(id="nan" | "inf" as name):
            return Constant(float(name))
        case ast.UnaryOp(op=ast.USub(), operand=ast.Name(id="inf")):
            return Constant(-math.inf)
    if not isinstance(entry := _tree(node), Constant):
        raise Invalid(f"a dict holds only constants, not `{ast.unparse(node)}`")
    return entry


def _is_split(tree: Tree) -> bool:
    return isinstance(tree, Call) and tree.function == "split"


def _call(name: str, args: Iterable[ast.expr], keywords: Iterable[ast.keyword] = ()) -> Call:
    return Call(name, tuple(map(_tree, args)), tuple((str(keyword.arg), _tree(keyword.value)) for keyword in keywords))


def _method(owner: ast.expr, name: str, args: list[ast.expr], keywords: list[ast.keyword]) -> Call:
    match owner, args:
        case ast.Name(id=module), _ if module in _MODULES:
            return _call(name, args, keywords)
        case ast.Attribute(attr="str"), [ast.Constant(value=first), *_]:
            _refuse_pattern(name, first)
    if name == "replace" and isinstance(owner, ast.Attribute) and owner.attr == "str":
        return _replace_text(owner, args, keywords)
    if name == "where":  # pandas keeps the value where the condition holds
        return _call(name, [*args[:1], owner, *(args[1:] or [ast.Constant(math.nan)])], keywords)
    return _call(name, [owner, *args], keywords)


def _replace_text(owner: ast.expr, args: list[ast.expr], keywords: list[ast.keyword]) -> Call:
    """pandas 1.5 reads a pattern unless told not to, but never in a single character."""
    match args:
        case [ast.Constant(value=str() as old), _]:
            keywords = [keyword for keyword in keywords if keyword.arg != "regex" or len(old) != 1]
            if not any(keyword.arg == "regex" for keyword in keywords):
                keywords = [*keywords, ast.keyword("regex", ast.Constant(len(old) != 1))]
            return _call("replace_text", [owner, *args], keywords)
    raise Invalid("str.replace takes the old and the new text, as in x.str.replace('a', 'b', regex=False)")


def _refuse_pattern(method: str, text: object) -> None:
    """pandas reads these arguments as regular expressions."""
    if not isinstance(text, str) or not (method == "count" or (method == "split" and len(text) > 1)):
        return
    if set(text) & set("\\.^$*+?{}[]|()"):
        raise Invalid(f"pandas takes {text!r} as a pattern; for plain text, leave out `.str`, as in x.{method}('|')")


def _chain(sign: str, operands: Iterable[Tree]) -> Tree:
    return functools.reduce(lambda left, right: Call(sign, (left, right)), operands)


def _comparison(op: ast.cmpop, left: Tree, right: Tree) -> Tree:
    if isinstance(op, ast.Is | ast.IsNot):
        raise Invalid("use ==, or isna(x) for null")
    if isinstance(op, ast.NotIn):
        return Call("not", (Call("isin", (left, right)),))
    return Call(_SIGNS[type(op)], (left, right))
