"""One value from each row of a list column."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gen_ensemble.data.columns import BOOL, FLOAT64, INT64, Array
from gen_ensemble.tools.verify.formulas.cells import Cells, as_cells, common_type, compare
from gen_ensemble.tools.verify.formulas.numbers import divide


def _offsets(lists: Cells) -> Array:
    if lists.offsets is None:
        raise TypeError("a list column is expected")
    return lists.offsets


def lengths(lists: Cells) -> Cells:
    return Cells.of(np.diff(_offsets(lists)).astype(INT64))


def contains(lists: Cells, operand: Any) -> Cells:
    dtype = common_type(lists, operand)
    sought = as_cells(operand, dtype)
    sizes = lengths(lists).values
    if len(sizes) == 1 and sought.offsets is None:  # one user's list, for every item
        members = set(lists.cast(dtype).values[~lists.null].tolist())
        return Cells.of(np.fromiter(map(members.__contains__, sought.values.tolist()), BOOL) & ~sought.null)
    owners = np.repeat(np.arange(len(sizes)), sizes)
    if sought.offsets is None and len(sought.values) > 1:
        sought = sought.take(owners)
    return Cells.of(np.bincount(owners, compare(operator.eq, sought, lists).values, len(sizes)) > 0)


def element(lists: Cells, index: int) -> Cells:
    starts = _offsets(lists)[:-1]
    ends = _offsets(lists)[1:]
    at = (starts if index >= 0 else ends) + index
    padding = as_cells(None, lists.values.dtype)
    at = np.where((starts <= at) & (at < ends), at, -1)
    return Cells.of(np.append(lists.values, padding.values)[at], np.append(lists.null, True)[at])


def _reduce(function: Callable[[Array], Any], lists: Cells, empty: int | None = None) -> Cells:
    rows = [slice(start, end) for start, end in itertools.pairwise(_offsets(lists))]
    values = [function(lists.values[row]) if row.stop > row.start else 0 for row in rows]
    null = [lists.null[row].any() or (row.stop == row.start and empty is None) for row in rows]
    return Cells.of(np.array(values, lists.values.dtype), np.array(null, BOOL))


def _sum(lists: Cells) -> Cells:
    return _reduce(np.sum, lists.cast(FLOAT64 if lists.kind == "f" else INT64), empty=0)


LIST_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "list_sum": _sum,
    "list_mean": lambda lists: divide(_sum(lists.cast(FLOAT64)), lengths(lists)),
    "list_min": functools.partial(_reduce, np.min),
    "list_max": functools.partial(_reduce, np.max),
}
