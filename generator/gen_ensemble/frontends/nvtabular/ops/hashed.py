"""Compiles the operators that hash values into buckets, as cuDF does on a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.hashing import hash_column
from gen_ensemble.data.columns import INT32, INT64, storage
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.frontends.nvtabular.lower import Site
from gen_ensemble.frontends.nvtabular.registry import operator

_CPU_HASH = (
    "it was fitted on a CPU, where NVTabular's hash mixes in each row's position, so unless a GPU transformed the "
    "training data its buckets were noise"
)


def _as_fitted(op: Site, name: str, column: Column) -> Column:
    """Return an input in the integer width that it had in fitting, because the width changes the hash.

    A function that gave nulls to a narrow integer column has widened it since.
    """
    saved = op.node.inputs[name].type if name in op.node.inputs else None
    if column.null and column.dtype == INT64 and saved in ("int8", "int16", "uint8", "uint16", "uint32"):
        return column.computed(column.values.cast(storage(saved)), column.null)
    return column


def hash_to_buckets(op: Site, names: Sequence[str], buckets: int) -> Value:
    """Hash the named inputs together into one of `buckets` buckets."""
    variant = op.lowering.hash
    on_cpu = op.lowering.workflow.fitted_on_cpu
    if variant is None:
        remedy = "Set `murmur3` if a recent cuDF transformed the training data, or `murmur3-legacy` for an older one."
        raise SpecError(
            f"{op} hashes, and the workflow does not record with which function",
            f"{remedy}\nBeware: {_CPU_HASH}." if on_cpu else remedy,
            key=("workflow", "hash"),
        )
    if not isinstance(buckets, int) or buckets < 1:
        raise op.error(f"{buckets!r} is not a number of buckets")
    difference = f"buckets come from {variant}, as on a GPU"
    op.differs(f"{difference}; {_CPU_HASH}" if on_cpu else difference, reproduced=True)
    columns = (_as_fitted(op, name, column) for name, column in zip(names, op.inputs(names), strict=True))
    hashed, *others = (hash_column(column, variant == "murmur3-legacy") for column in columns)
    for other in others:
        hashed = hashed.op("BitwiseXor", other)
    return hashed % buckets


@operator("HashBucket", leaks=True)
def hash_bucket(op: Site, name: str) -> Column:
    """MurmurHash3 of the value's bytes, modulo the buckets. Needs `workflow.hash`."""
    column = op.input(name)
    buckets = op["num_buckets"]
    if isinstance(buckets, dict) and name not in buckets:
        return column
    return column.computed(
        hash_to_buckets(op, [name], buckets[name] if isinstance(buckets, dict) else buckets).cast(INT32)
    )


@operator("HashedCross")
def hashed_cross(op: Site, name: str) -> Column:
    """The XOR of the columns' hashes, modulo the buckets. Needs `workflow.hash`."""
    names = op.node.selected
    buckets = op["num_buckets"]
    if name != "_X_".join(names):
        raise op.error(f"{name} is not the cross of {listing(names)}")
    columns = op.scalars(names)
    return columns[0].computed(
        hash_to_buckets(op, names, buckets[names] if isinstance(buckets, dict) else buckets).cast(INT32)
    )
