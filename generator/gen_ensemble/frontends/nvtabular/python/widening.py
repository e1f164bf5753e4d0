"""Handles integers that pandas holds as floats in some batches, because a step put a null or a fraction among them.

A translation keeps them exact, beside a null mask. If it can give neither of pandas' answers, the request fails.
"""

from __future__ import annotations

from gen_ensemble.codegen.expressions.terms import is_missing
from gen_ensemble.frontends.nvtabular.python.tracing import Trace
from gen_ensemble.ir.expressions.tree import Call, Constant, Entries, Tree

# float64 holds every integer up to this one.
EXACT_FLOAT_LIMIT = 2**53
# A float above this limit may have been rounded down from beyond int64.
INT64_LIMIT = 9.223372036854e18


def type_varies(trace: Trace, tree: Tree) -> bool:
    """Return whether pandas holds these numbers as integers in some batches, and as floats or objects in others."""

    def is_settled(node: Tree) -> bool:
        if not isinstance(node, Call) or (id(node) in trace.type_fixed_ids and id(node) not in trace.type_varies_ids):
            return True
        return node.function == "astype" or trace.kind(node) not in ("int", "float")

    for node in tree.bottom_up(is_settled):
        assert isinstance(node, Call)
        if id(node) in trace.type_varies_ids or _adds_fractions(trace, node) or _adds_nulls(trace, node):
            return True
        trace.type_fixed_ids.add(id(node))
    return False


def _adds_nulls(trace: Trace, call: Call) -> bool:
    """Return whether this call puts nulls among integers, or fills nulls that the function put there."""
    if call.function == "where":
        return trace.kind(call) == "int" and mentions_null(call)
    if call.function not in ("fillna", "map", "cut", "replace"):
        return False
    integers = call.arguments[0] if call.function == "fillna" else call
    return isinstance(integers, Call) and trace.kind(integers) == "int" and bool(trace.compiled(integers).null)


def mentions_null(call: Call) -> bool:
    """Return whether None or NaN is an argument of the call, or a value in a dict that is an argument."""
    values = [value for table in call.children if isinstance(table, Entries) for _, value in table.entries]
    return any(isinstance(value, Constant) and is_missing(value.value) for value in (*call.children, *values))


def _adds_fractions(trace: Trace, call: Call) -> bool:
    """Return whether this call puts floats among integers in only some rows."""
    if call.function not in ("where", "clip", "replace", "fillna") or trace.kind(call) != "float":
        return False
    return any(not isinstance(value, Constant) and trace.kind(value) == "int" for value in call.arguments)


def fail_if_wrapped(trace: Trace, op: str, left: object, right: object) -> None:
    """Fail the rows in which this arithmetic on integers goes beyond 64 bits."""
    operands = [trace.tree(operand) for operand in (left, right)]
    floats = [
        float(operand.value or 0) if isinstance(operand, Constant) else trace.make("float64", operand)
        for operand in operands
    ]
    magnitude = trace.make("abs", trace.make(op, *floats))
    trace.fail_where(trace.make(">=", magnitude, INT64_LIMIT), "computes an integer beyond 64 bits")


def fail_if_rounded(trace: Trace, tree: Tree) -> None:
    """Fail the rows in which a large integer shares a float column with fractions."""
    for node in list(tree.walk()):
        if not isinstance(node, Call) or not _adds_fractions(trace, node):
            continue
        integers = [value for value in node.arguments if not isinstance(value, Constant) and trace.kind(value) == "int"]
        if any(trace.compiled(value).dtype.itemsize == 8 for value in integers):
            trace.location = trace.location_of(node)
            is_large = trace.make("between", trace.make("abs", node), EXACT_FLOAT_LIMIT, 2.0**64)
            trace.fail_where(is_large, "mixes an integer beyond 2**53 with fractions")


def may_round(tree: Tree) -> bool:
    """Return whether pandas may have taken integers through floats, because the tree makes nulls and then casts."""
    has_null_constant = any(isinstance(node, Call) and mentions_null(node) for node in tree.walk())
    makes_nulls = has_null_constant or bool(tree.calls("map") or tree.calls("mask"))
    return makes_nulls and any("int" in name for name in tree.casts())
