"""Lowers TensorFlow's one-hot, multi-hot and count encodings."""

from __future__ import annotations

from dataclasses import dataclass

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT64
from gen_ensemble.models.tensorflow import indexing as ix
from gen_ensemble.models.tensorflow.site import Declined, TensorFlowOp, lowers


@dataclass(frozen=True)
class _Entries:
    """The values that an operation counts. Each has a row, a bin and a weight."""

    rows: Value
    bins: Value
    weights: Value
    # The number of rows. It is None for a vector, which is counted as a whole.
    height: Value | None


def _entries(op: TensorFlowOp, limit: Value | None) -> _Entries:
    """Return what is counted, from a ragged, sparse or dense input. Bins from `limit` on are dropped."""
    height: Value | None
    if op.kind.startswith("Ragged"):
        splits, bins = op.inputs[:2]
        rows = ix.owners(splits)
        height = splits.size() - 1
    elif op.kind.startswith("Sparse"):
        indices, bins, shape = op.inputs[:3]
        rows = indices.take(0, axis=1)
        height = shape.take([0]) if op.length(2) > 1 else None
    else:
        bins = op.inputs[0].reshape(-1)
        rows = bins.size().arange().op("Div", op.inputs[0].size(op.rank(0) - 1).at_least(1)) if op.rank(0) else bins
        height = op.inputs[0].size() if op.rank(0) == 2 and op.kind != "Bincount" else None
    if height is None:
        rows = rows * 0
    bins = bins.cast(INT64).unless(bins < 0, f"{op.layer} does not accept a value that is negative or unknown")
    weights = op.weights(-1) or ix.filled(bins.size(), 1, op.inputs[-1].dtype)
    if limit is None:
        return _Entries(rows, bins, weights, height)
    kept = bins < limit
    return _Entries(rows.compress(kept), bins.compress(kept), weights.compress(kept), height)


@lowers("Bincount", "DenseBincount", "SparseBincount", "RaggedBincount")
def count_densely(op: TensorFlowOp) -> list[Value]:
    width = op.inputs[-2].cast(INT64).reshape(1)
    entries = _entries(op, width)
    cells = entries.rows * width + entries.bins
    shape = entries.height.append(width) if entries.height else width
    size = entries.height * width if entries.height else width
    if op.attributes.get("binary_output"):
        return [ix.reshaped((ix.tally(cells, size) > 0).cast(op.output_types[0]), shape)]
    return [ix.reshaped(ix.tally(cells, size, entries.weights), shape)]


@lowers("DenseCountSparseOutput", "SparseCountSparseOutput", "RaggedCountSparseOutput")
def count_sparsely(op: TensorFlowOp) -> list[Value]:
    most = op.attributes.get("maxlength", -1)
    limit = op.inputs[0].graph.constant([most], INT64) if most >= 0 else None
    entries = _entries(op, limit)
    # Bins are numbered densely first, so that a huge one cannot overflow the key.
    bins, _, numbers = ix.distinct(entries.bins)
    cells, first, cell = ix.distinct(entries.rows * bins.size() + numbers)
    if op.attributes["binary_output"]:
        counts = ix.filled(cells.size(), 1, op.output_types[1])
    else:
        counts = ix.tally(cell, cells.size(), entries.weights)
    width = limit or (ix.largest(bins, 0) + 1).at_least(op.attributes.get("minlength", -1))
    if entries.height is None:
        return [entries.bins.take(first).unsqueeze(1), counts, width]
    return [ix.stacked([entries.rows, entries.bins]).take(first), counts, entries.height.append(width)]


@lowers("OneHot")
def one_hot(op: TensorFlowOp) -> list[Value]:
    """Compare each index with every bin.

    ONNX's OneHot counts a negative index from the end, and TensorFlow's does not.
    """
    indices, depth, on, off = op.inputs
    if on.dtype.kind not in "fiub":
        raise Declined
    axis = op.attributes.get("axis", -1)
    bins = depth.cast(INT64).arange()
    if axis >= 0:
        bins = bins.reshape(-1, *(1 for _ in range(axis, op.rank(0))))
    return [off.replace(indices.cast(INT64).unsqueeze(axis).equals(bins), on)]
