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
    if isinstance(operand, Cells) and operand.offsets is not None and operand.offsets is not lists.offsets:
        found = [
            [element is not None and element in members for element in own]
            for own, members in _side_by_side(operand, lists)
        ]
        offsets = np.cumsum([0, *map(len, found)])
        return Cells.of(np.array([element for row in found for element in row], BOOL), False, offsets)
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


def _python_rows(cells: Cells) -> list[Any]:
    """Returns each row's value or list, with None for null."""
    values = [None if null else value for value, null in zip(cells.values.tolist(), cells.null, strict=True)]
    return values if cells.offsets is None else [values[start:end] for start, end in itertools.pairwise(cells.offsets)]


def _side_by_side(left: Cells, right: Any, prepare: Callable[[Any], Any] = lambda row: row) -> list[tuple[Any, Any]]:
    """Returns the rows of both in their common type. A single row stands for all, and is prepared only once."""
    dtype = common_type(left, right)
    lefts, rights = (list(map(prepare, _python_rows(as_cells(side, dtype)))) for side in (left, right))
    count = len(rights) if len(lefts) == 1 else len(lefts)
    return list(zip(*(rows * count if len(rows) == 1 else rows for rows in (lefts, rights)), strict=True))


def _sets(left: Cells, right: Cells) -> list[tuple[set[Any], set[Any]]]:
    return _side_by_side(left, right, lambda row: set(row) - {None})


def _overlap(left: Cells, right: Cells) -> Cells:
    return Cells.of(np.array([len(first & second) for first, second in _sets(left, right)], INT64))


def _jaccard(left: Cells, right: Cells) -> Cells:
    shared = _overlap(left, right).values
    sizes = np.array([len(first) + len(second) for first, second in _sets(left, right)], INT64)
    return Cells.of(shared / np.maximum(sizes - shared, 1))


def _positions(lists: Cells, value: Any) -> list[list[int]]:
    """Returns, for each row, all the positions at which its list has its value."""

    def indexed(row: Any) -> Any:
        if not isinstance(row, list):
            return row
        positions: dict[Any, list[int]] = {}
        for position, element in enumerate(row):
            positions.setdefault(element, []).append(position)
        return positions

    rows = _side_by_side(lists, value, indexed)
    return [[] if sought is None else positions.get(sought, []) for positions, sought in rows]


def _list_index(lists: Cells, value: Any) -> Cells:
    firsts = np.array([found[0] if found else -1 for found in _positions(lists, value)], INT64)
    return Cells.of(firsts, firsts < 0)


def _of_vectors(function: Callable[[Array, Array], Any], left: Cells, right: Cells) -> Cells:
    rows = _side_by_side(left.cast(FLOAT64), right.cast(FLOAT64), lambda row: np.array(row, FLOAT64))
    # Vectors of unequal lengths make NumPy fail, as they do the request.
    return Cells.of(np.array([function(a, b) if len(a) and len(b) else np.nan for a, b in rows], FLOAT64))


def _cosine(left: Array, right: Array) -> Any:
    return np.dot(left, right) / (np.linalg.norm(left) * np.linalg.norm(right) or 1)


LIST_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "list_sum": _sum,
    "list_mean": lambda lists: divide(_sum(lists.cast(FLOAT64)), lengths(lists)),
    "list_min": functools.partial(_reduce, np.min),
    "list_max": functools.partial(_reduce, np.max),
    "list_count": lambda lists, value: Cells.of(np.array(list(map(len, _positions(lists, value))), INT64)),
    "list_index": _list_index,
    "overlap": _overlap,
    "jaccard": _jaccard,
    "dot": functools.partial(_of_vectors, np.dot),
    "cosine": functools.partial(_of_vectors, _cosine),
}
