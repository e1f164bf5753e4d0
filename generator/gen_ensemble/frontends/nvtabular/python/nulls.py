"""Works out whether a null is None or NaN, from how the value was made.

An expression has one kind of null, but pandas has both, and the user's function can see the difference.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gen_ensemble.codegen.expressions.terms import is_missing
from gen_ensemble.frontends.nvtabular.filled import FilledText
from gen_ensemble.frontends.nvtabular.python.objects import TranslationError
from gen_ensemble.frontends.nvtabular.python.tracing import Test, Trace
from gen_ensemble.ir.expressions.tree import HEAD, ITEM, Call, Constant, Entries, Items, Reference, Tree

# These functions pass on the null of their first argument. Any other function makes NaN.
_NULL_PRESERVING = (
    HEAD, ITEM, "contains", "endswith", "isdigit", "join", "lower", "lstrip", "replace_text", "require", "rstrip",
    "split", "startswith", "strip", "substring", "upper", "zfill",
)  # fmt: skip


def is_null(trace: Trace, tree: Tree) -> Test:
    """Test whether a row's value is null. The result is False if its type or the current branch rules that out."""
    if isinstance(tree, Constant):
        return is_missing(tree.value)
    column = trace.compiled(tree)
    if not getattr(column, "null", None) and trace.kind(tree) not in ("float", "duration"):
        return False
    test = trace.make("isna", tree)
    for tested, holds in trace.path:
        if tested is (trace.make("notna", tree) if holds else test):
            return False
    return test


def is_none(trace: Trace, tree: Tree) -> Test:
    """Test whether a row's value is None itself, and not NaN."""
    if isinstance(tree, Constant):
        return tree.value is None
    if trace.kind(tree) != "other" and is_null(trace, tree) is False:
        return False
    if isinstance(tree, Reference):
        return _input_is_none(trace, tree)
    match tree:
        case Call("where", (condition, then, otherwise)):
            return _choose_test(trace, condition, is_none(trace, then), is_none(trace, otherwise))
        case Call("fillna", (value, filler)):
            return trace.both(is_null(trace, value), is_none(trace, filler))
        case Call("full", (_, value)):
            return is_none(trace, value)
        case Call("map", (key, Entries() as table, *default)):
            return _lookup_is_none(trace, key, table, is_none(trace, default[0]) if default else False)
        case Call("replace", (key, Entries() as table)):
            return _lookup_is_none(trace, key, table, is_none(trace, key))
        case Call("select", (Items(conditions), Items(choices), last)):
            result = is_none(trace, last)
            for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
                result = _choose_test(trace, condition, is_none(trace, choice), result)
            return result
        case Call(function, (first, *_)) if function in _NULL_PRESERVING:
            return is_none(trace, first)
    return False


def _input_is_none(trace: Trace, column: Reference) -> Test:
    if trace.kind(column) not in ("text", "bool") or isinstance(trace.compiled(column), FilledText):
        return False
    # A request column is taken to be read as Parquet is, with None for a null.
    spelling = "None" if trace.compiled(column).source else trace.null_of(column)
    if spelling is None:
        raise TranslationError(
            "tells None from NaN in a column that an earlier operator made, whose nulls could be either; "
            "`pd.isna` and `fillna` are translated"
        )
    return spelling == "None" and is_null(trace, column)


def spelling_of(tree: Tree, column_spelling: Callable[[Reference], str | None]) -> str | None:
    """Return "None" or "nan" if a finished translation plainly has only that kind of null, and otherwise None."""
    match tree:
        case Reference():
            return column_spelling(tree)
        case Call("+" | "cut"):
            return "nan"
        case Call("map", (_, Entries(entries))) if all(value.value is not None for _, value in entries):
            return "nan"
        case Call(function, (first, *_)) if function in _NULL_PRESERVING and function != ITEM:
            return spelling_of(first, column_spelling)
    return None


def _lookup_is_none(trace: Trace, key: Tree, table: Entries, otherwise: Test) -> Test:
    """Test whether looking `key` up in a dict gives None. `otherwise` is the answer for a key that it lacks."""
    keys = [entry_key.value for entry_key, _ in table.entries]
    keys_to_none = [entry_key.value for entry_key, value in table.entries if value.value is None]
    maps_to_none = trace.make("isin", key, keys_to_none) if keys_to_none else False
    return trace.either(maps_to_none, trace.both(otherwise, trace.make("not", trace.make("isin", key, keys))))


def _choose_test(trace: Trace, condition: Tree, then: Test, otherwise: Test) -> Test:
    if then is otherwise:
        return then
    return trace.either(trace.both(condition, then), trace.both(trace.negation(condition), otherwise))


def is_nan(trace: Trace, tree: Tree) -> Test:
    return trace.both(is_null(trace, tree), trace.negation(is_none(trace, tree)))


def as_text(trace: Trace, tree: Tree) -> Tree:
    """Model `str(value)`, which spells a null out as "None" or "nan"."""
    kind = trace.kind(tree)
    if isinstance(filled := trace.compiled(tree), FilledText):
        return trace.make("fillna", tree, str(filled.number))
    if kind == "bool":
        text = trace.make("where", tree, "True", "False")
    else:
        text = tree if kind == "text" else trace.make("str", tree)
    trace.compiled(text)
    null_test = is_null(trace, tree)
    none_test = is_none(trace, tree)
    if null_test is False:
        return text
    spelled: Any = "None" if none_test is null_test or none_test is True else "nan"
    if isinstance(none_test, Tree) and none_test is not null_test:
        spelled = trace.make("where", none_test, "None", "nan")
    return trace.make("where", null_test, spelled, text) if kind == "bool" else trace.make("fillna", text, spelled)


def fail_on_filled_text(trace: Trace, tree: Tree) -> None:
    """Fail the rows in which a function would take the number that filled a text column for a null.

    The text methods give NaN for a number, and `str` spells it out, so those are right as they are.
    """
    for call in [
        node for node in tree.walk() if isinstance(node, Call) and node.function not in (*_NULL_PRESERVING, "len")
    ]:
        for argument in call.arguments:
            filled = trace.compiled(argument) if isinstance(argument, Reference) else None
            if isinstance(filled, FilledText) and call is not as_text(trace, argument):
                trace.location = trace.location_of(call)
                trace.fail_where(trace.make("isna", argument), f"gets the number {filled.number} for a null among text")
