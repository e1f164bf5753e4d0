"""Emits operations on ragged lists, which are stored as flat values and int64 offsets.

Row i has the values from `offsets[i]` up to `offsets[i + 1]`, so there is one more offset than there are rows.
"""

from __future__ import annotations

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT64, Scalar


def lengths(offsets: Value) -> Value:
    return offsets.slice(1) - offsets.slice(0, -1)


def offsets_of(lengths: Value) -> Value:
    return lengths.like([0]).append(lengths).op("CumSum", 0)


def scatter(size: Value, index: Value, updates: Value, reduction: str, start: Scalar = 0) -> Value:
    """Return `size` cells, each the reduction of `start` and the updates that `index` sends to it."""
    cells = updates.like([start]).op("Expand", size)
    return cells.op("ScatterElements", index, updates, reduction=reduction).shaped(-1)


def owners(offsets: Value) -> Value:
    """Return the row that each element belongs to."""
    ends = offsets.slice(1)
    total = offsets.slice(-1)
    rows_ending = scatter(total + 1, ends, ends.like([1]).op("Expand", ends.size()), "add")
    return rows_ending.op("CumSum", 0).slice(0, -1)


def spans(starts: Value, lengths: Value) -> tuple[Value, Value]:
    """Return the positions of `lengths` elements from each of `starts`, and the offsets that make those into lists."""
    offsets = offsets_of(lengths)
    shift = (starts - offsets.slice(0, -1)).take(owners(offsets))
    return offsets.slice(-1).arange() + shift, offsets


def window(values: Value, starts: Value, lengths: Value, width: int | Value, pad: Scalar) -> Value:
    """Return a `[rows, width]` matrix with up to `lengths` elements from each of `starts`, followed by `pad`."""
    steps = width.arange() if isinstance(width, Value) else values.graph.constant(np.arange(width), INT64)
    index = (starts.unsqueeze(1) + steps).replace(steps >= lengths.unsqueeze(1), -1)
    return values.append([pad]).take(index)


def pad(values: Value, offsets: Value, width: int | Value, pad: Scalar) -> Value:
    """Return the lists as a `[rows, width]` matrix, each cut or padded on the right."""
    return window(values, offsets.slice(0, -1), lengths(offsets), width, pad)
