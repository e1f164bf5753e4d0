"""Emits operations on ragged lists, which are stored as flat values and int64 offsets.

Row i has the values from `offsets[i]` up to `offsets[i + 1]`, so there is one more offset than there are rows.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT64, Scalar

_ELEMENTS_AT_A_TIME = 1 << 17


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
    shift = (starts - offsets.slice(0, -1)).op("GatherElements", owners(offsets))
    return offsets.slice(-1).arange() + shift, offsets


def window(values: Value, starts: Value, lengths: Value, width: int | Value, pad: Scalar) -> Value:
    """Return a `[rows, width]` matrix with up to `lengths` elements from each of `starts`, followed by `pad`."""
    steps = width.arange() if isinstance(width, Value) else values.graph.constant(np.arange(width), INT64)
    index = (starts.unsqueeze(1) + steps).replace(steps >= lengths.unsqueeze(1), -1)
    return values.append([pad]).take(index)


def pad(values: Value, offsets: Value, width: int | Value, pad: Scalar) -> Value:
    """Return the lists as a `[rows, width]` matrix, each cut or padded on the right."""
    return window(values, offsets.slice(0, -1), lengths(offsets), width, pad)


def sums(values: Value, offsets: Value) -> Value:
    """Return the sum of each list of booleans or small integers, as int64."""
    return lengths(offsets_of(values.cast(INT64)).take(offsets))


def in_slices(sizes: Value, compute: Callable[[Callable[[Value], Value]], Value]) -> Value:
    """Return a value for each row, computed for so few rows at a time that their lists take little memory.

    `sizes` is how many elements each row needs. `compute` is given a function that cuts a value down to the slice.
    """
    total = sizes.op("ReduceSum", keepdims=1)

    def slice_by_slice() -> list[Value]:
        # Each row is charged the mean size on top of its own, so that a run of empty lists makes no huge slice.
        charge = total.op("Div", sizes.size()) + 1
        numbers = (sizes + charge).op("CumSum", 0, exclusive=1).op("Div", _ELEMENTS_AT_A_TIME)
        rounds = numbers.slice(-1) + 1
        bounds = offsets_of(scatter(rounds, numbers, numbers * 0 + 1, "add"))
        width = charge.like([_ELEMENTS_AT_A_TIME]).op("Div", charge) + 1

        def one_slice(number: Value) -> tuple[None, list[Value]]:
            start = bounds.take(number.unsqueeze(0))
            end = bounds.take(number.unsqueeze(0) + 1)
            results = compute(lambda values: values.slice(start, end))
            # Every round must give the same shape.
            return None, [results.append(results.like([0]).op("Expand", width - results.size()))]

        (stacked,) = sizes.graph.loop(rounds.op("Squeeze"), [], one_slice)
        return [stacked.reshape(-1).take(numbers * width + sizes.size().arange() - bounds.take(numbers))]

    is_small = (total <= _ELEMENTS_AT_A_TIME).op("Squeeze")
    return sizes.graph.choose(is_small, lambda: [compute(lambda values: values)], slice_by_slice)[0].shaped(-1)
