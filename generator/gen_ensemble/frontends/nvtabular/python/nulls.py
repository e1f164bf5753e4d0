"""An expression has one null, where pandas has None and NaN.

A function can see the difference, so it is worked out here from how a value was made.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gen_ensemble.codegen.expressions.terms import is_missing
from gen_ensemble.frontends.nvtabular.filled import FilledText
from gen_ensemble.frontends.nvtabular.python.objects import Refusal
from gen_ensemble.frontends.nvtabular.python.tracing import Test, Trace
from gen_ensemble.ir.expressions.tree import HEAD, ITEM, Call, Constant, Entries, Items, Reference, Tree

# These hand on the null of their first argument. Any other makes NaN.
_KEEPING = (
    HEAD, ITEM, "contains", "endswith", "isdigit", "join", "lower", "lstrip", "replace_text", "require", "rstrip",
    "split", "startswith", "strip", "substring", "upper", "zfill",
)  # fmt: skip


def is_null(trace: Trace, tree: Tree) -> Test:
    if isinstance(tree, Constant):
        return is_missing(tree.value)
    column = trace.examined(tree)
    if not getattr(column, "null", None) and trace.kind(tree) not in ("float", "duration"):
        return False
    test = trace.make("isna", tree)
    for tested, holds in trace.path:
        if tested is (trace.make("notna", tree) if holds else test):
            return False
    return test


def is_none(trace: Trace, tree: Tree) -> Test:
    """Whether a row's value is None itself."""
    if isinstance(tree, Constant):
        return tree.value is None
    if trace.kind(tree) != "other" and is_null(trace, tree) is False:
        return False
    if isinstance(tree, Reference):
        return _of_input(trace, tree)
    match tree:
        case Call("where", (condition, then, otherwise)):
            return _either(trace, condition, is_none(trace, then), is_none(trace, otherwise))
        case Call("fillna", (value, filler)):
            return trace.both(is_null(trace, value), is_none(trace, filler))
        case Call("full", (_, value)):
            return is_none(trace, value)
        case Call("map", (key, Entries() as table, *default)):
            return _of_table(trace, key, table, is_none(trace, default[0]) if default else False)
        case Call("replace", (key, Entries() as table)):
            return _of_table(trace, key, table, is_none(trace, key))
        case Call("select", (Items(conditions), Items(choices), last)):
            found = is_none(trace, last)
            for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
                found = _either(trace, condition, is_none(trace, choice), found)
            return found
        case Call(function, (first, *_)) if function in _KEEPING:
            return is_none(trace, first)
    return False


def _of_input(trace: Trace, column: Reference) -> Test:
    if trace.kind(column) not in ("text", "bool") or isinstance(trace.examined(column), FilledText):
        return False
    spelling = "None" if trace.examined(column).source else trace.null_of(column)  # as Parquet is read
    if spelling is None:
        raise Refusal(
            "tells None from NaN in a column that an earlier operator made, whose nulls could be either; "
            "`pd.isna` and `fillna` are translated"
        )
    return spelling == "None" and is_null(trace, column)


def spelling_of(tree: Tree, of_column: Callable[[Reference], str | None]) -> str | None:
    """Either "None" or "nan", where a finished translation plainly has only that null."""
    match tree:
        case Reference():
            return of_column(tree)
        case Call("+" | "cut"):
            return "nan"
        case Call("map", (_, Entries(entries))) if all(value.value is not None for _, value in entries):
            return "nan"
        case Call(function, (first, *_)) if function in _KEEPING and function != ITEM:
            return spelling_of(first, of_column)
    return None


def _of_table(trace: Trace, key: Tree, table: Entries, otherwise: Test) -> Test:
    keys = [one.value for one, _ in table.entries]
    to_none = [one.value for one, value in table.entries if value.value is None]
    hit = trace.make("isin", key, to_none) if to_none else False
    return trace.either(hit, trace.both(otherwise, trace.make("not", trace.make("isin", key, keys))))


def _either(trace: Trace, condition: Tree, then: Test, otherwise: Test) -> Test:
    if then is otherwise:
        return then
    return trace.either(trace.both(condition, then), trace.both(trace.negation(condition), otherwise))


def is_nan(trace: Trace, tree: Tree) -> Test:
    return trace.both(is_null(trace, tree), trace.negation(is_none(trace, tree)))


def as_text(trace: Trace, tree: Tree) -> Tree:
    """`str` of it, which spells a null out."""
    kind = trace.kind(tree)
    if isinstance(filled := trace.examined(tree), FilledText):
        return trace.make("fillna", tree, str(filled.number))
    if kind == "bool":
        text = trace.make("where", tree, "True", "False")
    else:
        text = tree if kind == "text" else trace.make("str", tree)
    trace.examined(text)
    null = is_null(trace, tree)
    none = is_none(trace, tree)
    if null is False:
        return text
    spelled: Any = "None" if none is null or none is True else "nan"
    if isinstance(none, Tree) and none is not null:
        spelled = trace.make("where", none, "None", "nan")
    return trace.make("where", null, spelled, text) if kind == "bool" else trace.make("fillna", text, spelled)


def fail_on_filled_text(trace: Trace, tree: Tree) -> None:
    """Fails the rows in which a function would take the number that filled a text for a null.

    The text methods give NaN for a number, and `str` spells it out, so those are right as they are.
    """
    for call in [node for node in tree.walk() if isinstance(node, Call) and node.function not in (*_KEEPING, "len")]:
        for argument in call.arguments:
            filled = trace.examined(argument) if isinstance(argument, Reference) else None
            if isinstance(filled, FilledText) and call is not as_text(trace, argument):
                trace.place = trace.place_of(call)
                trace.fails(trace.make("isna", argument), f"gets the number {filled.number} for a null among text")
