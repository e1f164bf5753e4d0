"""Integers that pandas holds as floats in some batches, since a step put a null or a fraction among them.

A translation keeps them exact beside a null mask. Where neither of pandas' answers can be given, the request fails.
"""

from __future__ import annotations

from gen_ensemble.codegen.expressions.terms import is_missing
from gen_ensemble.frontends.nvtabular.python.tracing import Trace
from gen_ensemble.ir.expressions.tree import Call, Constant, Entries, Tree

# Floats hold every integer up to the first. Past the second, one may have rounded down from beyond int64.
EXACT = 2**53
INT64_LIMIT = 9.223372036854e18


def type_varies(trace: Trace, tree: Tree) -> bool:
    """Whether pandas holds these numbers as integers in some batches, and as floats or objects in others."""

    def is_settled(node: Tree) -> bool:
        if not isinstance(node, Call) or (id(node) in trace.steady and id(node) not in trace.varying):
            return True
        return node.function == "astype" or trace.kind(node) not in ("int", "float")

    for node in tree.bottom_up(is_settled):
        assert isinstance(node, Call)
        if id(node) in trace.varying or _adds_fractions(trace, node) or _adds_nulls(trace, node):
            return True
        trace.steady.add(id(node))
    return False


def _adds_nulls(trace: Trace, call: Call) -> bool:
    """Whether the function itself put nulls among integers here, or fills such nulls."""
    if call.function == "where":
        return trace.kind(call) == "int" and mentions_null(call)
    if call.function not in ("fillna", "map", "cut", "replace"):
        return False
    integers = call.arguments[0] if call.function == "fillna" else call
    return isinstance(integers, Call) and trace.kind(integers) == "int" and bool(trace.examined(integers).null)


def mentions_null(call: Call) -> bool:
    """Whether None or NaN is an argument, or a value in a dict that is one."""
    values = [value for table in call.children if isinstance(table, Entries) for _, value in table.entries]
    return any(isinstance(value, Constant) and is_missing(value.value) for value in (*call.children, *values))


def _adds_fractions(trace: Trace, call: Call) -> bool:
    """Whether it puts floats among integers in only some rows."""
    if call.function not in ("where", "clip", "replace", "fillna") or trace.kind(call) != "float":
        return False
    return any(not isinstance(value, Constant) and trace.kind(value) == "int" for value in call.arguments)


def fail_if_wrapped(trace: Trace, sign: str, left: object, right: object) -> None:
    """Fails the rows in which this arithmetic on integers goes beyond 64 bits."""
    sides = [trace.tree(side) for side in (left, right)]
    floats = [float(side.value or 0) if isinstance(side, Constant) else trace.make("float64", side) for side in sides]
    size = trace.make("abs", trace.make(sign, *floats))
    trace.fails(trace.make(">=", size, INT64_LIMIT), "computes an integer beyond 64 bits")


def fail_if_rounded(trace: Trace, tree: Tree) -> None:
    """Fails the rows in which a large integer shares a float column with fractions."""
    for node in list(tree.walk()):
        if not isinstance(node, Call) or not _adds_fractions(trace, node):
            continue
        integers = [value for value in node.arguments if not isinstance(value, Constant) and trace.kind(value) == "int"]
        if any(trace.examined(value).dtype.itemsize == 8 for value in integers):
            trace.place = trace.place_of(node)
            is_large = trace.make("between", trace.make("abs", node), EXACT, 2.0**64)
            trace.fails(is_large, "mixes an integer beyond 2**53 with fractions")


def may_round(tree: Tree) -> bool:
    """Whether it makes nulls and casts to an integer, so that pandas may have taken integers through floats."""
    makes_nulls = any(isinstance(node, Call) and mentions_null(node) for node in tree.walk())
    return (makes_nulls or bool(tree.calls("map") or tree.calls("mask"))) and any(
        "int" in name for name in tree.casts()
    )
