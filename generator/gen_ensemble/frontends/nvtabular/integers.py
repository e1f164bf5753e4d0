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

# float64 holds every integer up to this one.
_EXACT_FLOAT_LIMIT = 2**53
# At least this many low bits must be zero, summed over a table's keys, to rule out chance.
_CONVINCING_BITS = 32


def fail_if_rounded(op: Site, name: str, floats: Value) -> Value:
    """Return the floats, with a check that fails a request in which an integer may have been rounded.

    The check is added only if fitting saw integers in this column.
    """
    if op.node.outputs[name].type not in ("int64", "uint64"):
        return floats
    magnitude = floats.op("Abs")
    message = f"{op} mixes {name} with fractions, so it cannot hold an integer beyond 2**53"
    return floats.unless((magnitude >= _EXACT_FLOAT_LIMIT) & (magnitude < math.inf), message)


def refuse_rounded_keys(op: Site, column: Column, keys: Array) -> None:
    """Refuse to look floats up among fitted integer keys that floats cannot tell apart."""
    if column.dtype.kind != "f" or column.source or not _is_fitted(op):
        return
    large = _large_keys(keys)
    if not _exact_as_floats(large):
        raise op.error(
            f"it was fitted on integers such as {large[0]}, but an earlier step mixes them with fractions, "
            "which rounds them",
            "Use whole numbers in that step and fit again, or give it an expression under `workflow.functions`.",
        )


def were_rounded(op: Site, keys: Array) -> bool:
    """Return whether these integer keys passed through floats in training.

    A function such as `col.where(c).fillna(0).astype(int)` can have that effect.
    """
    if not (op.lowering.workflow.fitted_on_cpu and _is_fitted(op) and _follows(op.node, op.lowering.may_round)):
        return False
    large = _large_keys(keys)
    zero_bits = np.log2(np.spacing(np.abs(large.astype(FLOAT64)))).sum()
    return zero_bits >= _CONVINCING_BITS and _exact_as_floats(large)


def _is_fitted(op: Site) -> bool:
    """Return whether the operator's keys are the values that its column had in training."""
    return op.node.operator != "JoinExternal" and not op.get("vocabs")


def _follows(node: Node, earlier: set[Node]) -> bool:
    """Return whether any of the `earlier` nodes is upstream of the node."""
    ancestors = list(node.upstream) if earlier else []
    for ancestor in ancestors:
        ancestors += [other for other in ancestor.upstream if other not in ancestors]
    return not earlier.isdisjoint(ancestors)


def _large_keys(keys: Array) -> Array:
    return keys[(keys > _EXACT_FLOAT_LIMIT) | (keys < -_EXACT_FLOAT_LIMIT)] if keys.dtype.kind in "iu" else keys[:0]


def _exact_as_floats(integers: Array) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.all(integers.astype(FLOAT64).astype(integers.dtype) == integers))
