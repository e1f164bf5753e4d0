"""Keeps integers exact where pandas may have held them as floats, which round beyond 2**53.

pandas widens an integer column only in a batch that needs it. What fitting saved tells whether that happened.
"""

from __future__ import annotations

import math

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT64, Array
from gen_ensemble.frontends.nvtabular.lower import Site
from gen_ensemble.frontends.nvtabular.saved import Node

# float64 holds every integer up to here.
_EXACT = 2**53
# How many low bits of a table's keys must be zero, in all, to rule out chance.
_CONVINCING_BITS = 32


def unrounded(op: Site, name: str, floats: Value) -> Value:
    """Returns the floats. If fitting saw integers in their place, a request fails where one may have been rounded."""
    if op.node.outputs[name].type not in ("int64", "uint64"):
        return floats
    size = floats.op("Abs")
    message = f"{op} mixes {name} with fractions, so it cannot hold an integer beyond 2**53"
    return floats.unless((size >= _EXACT) & (size < math.inf), message)


def refuse_rounded_keys(op: Site, column: Column, keys: Array) -> None:
    """Refuses to look floats up among fitted integers that no float can tell apart."""
    if column.dtype.kind != "f" or column.source or not _is_fitted(op):
        return
    large = _large(keys)
    if not _fit_floats(large):
        raise op.error(
            f"it was fitted on integers such as {large[0]}, but an earlier step mixes them with fractions, "
            "which rounds them",
            "Use whole numbers in that step and fit again, or give it an expression under `workflow.functions`.",
        )


def were_rounded(op: Site, keys: Array) -> bool:
    """Whether training made these integer keys of floats, as `col.where(c).fillna(0).astype(int)` can."""
    if not (op.lowering.workflow.fitted_on_cpu and _is_fitted(op) and _follows(op.node, op.lowering.may_round)):
        return False
    large = _large(keys)
    zero_bits = np.log2(np.spacing(np.abs(large.astype(FLOAT64)))).sum()
    return zero_bits >= _CONVINCING_BITS and _fit_floats(large)


def _is_fitted(op: Site) -> bool:
    """Whether the operator's keys are the values that its column had in training."""
    return op.node.operator != "JoinExternal" and not op.get("vocabs")


def _follows(node: Node, earlier: set[Node]) -> bool:
    waiting = list(node.upstream) if earlier else []
    for ancestor in waiting:
        waiting += [other for other in ancestor.upstream if other not in waiting]
    return not earlier.isdisjoint(waiting)


def _large(keys: Array) -> Array:
    return keys[(keys > _EXACT) | (keys < -_EXACT)] if keys.dtype.kind in "iu" else keys[:0]


def _fit_floats(integers: Array) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.all(integers.astype(FLOAT64).astype(integers.dtype) == integers))
