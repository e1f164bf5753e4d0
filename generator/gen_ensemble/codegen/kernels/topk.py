"""The best k. NaN and -inf never rank, and ties go to the earlier position."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.caps import Cap, contenders, within_caps
from gen_ensemble.codegen.kernels.membership import is_among
from gen_ensemble.codegen.kernels.segments import Groups, sort_order
from gen_ensemble.data.columns import INT64, Scalar

_TIERS_END = 2**39


@dataclass(frozen=True)
class Best:
    # Each is `[results, k]`. Filler has the position -1 and the lowest finite score.
    positions: Value
    scores: Value
    count: Value  # `[results]`

    def pick(self, values: Value, filler: Scalar) -> Value:
        return values.reshape(-1).append([filler]).take(self.positions)


@dataclass(frozen=True)
class Tiers:
    """A row of a lower tier comes first in its group, whatever its priority. Both values are 1-D."""

    # These are from 0 to below `_TIERS_END`.
    numbers: Value
    # Which rows may be taken. They need no priority.
    alive: Value


def _without_nan(scores: Value) -> Value:
    # Before ONNX Runtime 1.32, one NaN corrupts the whole ranking.
    return scores.replace(scores.is_nan(), -math.inf)


class Order:
    """The rows of each group, or all of them, by a 1-D priority."""

    def __init__(
        self,
        priority: Value,
        groups: Groups | None,
        caps: Sequence[Cap],
        k: int,
        width: int | None = None,
        tiers: Tiers | None = None,
    ) -> None:
        """`width` is given where every group is that many consecutive rows."""
        self._width = None if caps else width
        self._priority = priority = _without_nan(priority)
        self._plain = not groups and not caps
        order = sort_order(priority, descending=True)
        if groups and tiers:
            self._order = order.take(sort_order((groups.index * _TIERS_END + tiers.numbers).take(order)))
        else:
            self._order = groups.arrange(order) if groups else order
        self._has_tiers = tiers is not None
        self._groups, self._caps, self._k = groups or Groups.whole(priority.size()), caps, k
        self._alive = (tiers.alive if tiers else priority > -math.inf).take(self._order)

    def _chosen(self, mask: Value) -> tuple[Value, Value]:
        """The rows at some places of the order, and how many of them each group has."""
        return self._order.compress(mask), ragged.lengths(
            ragged.offsets_of(mask.cast(INT64)).take(self._groups.offsets)
        )

    def best(self, scores: Value) -> Best:
        if self._width:
            positions, count = self._first_of_equal_groups(self._width)
        else:
            positions, count = self._first_of_all() if self._plain else self._first_of_each_group()
        lowest = float(np.finfo(scores.dtype).min)
        if self._has_tiers:
            scores = scores.replace(~(scores > -math.inf), lowest)
        return Best(positions, scores.append([lowest]).take(positions), count)

    def _first_of_each_group(self) -> tuple[Value, Value]:
        taken = within_caps(self._order, self._alive, self._groups, self._caps, self._k)
        rows, sizes = self._chosen(taken)
        count = sizes.at_most(self._k)
        return ragged.window(rows, sizes.op("CumSum", 0, exclusive=1), count, self._k, -1), count

    def _first_of_equal_groups(self, width: int) -> tuple[Value, Value]:
        """The groups are then the rows of a matrix, which needs no full sort."""
        matrix = self._priority.reshape(-1, width)
        group_count = matrix.size()
        # One more row is added, because TopK on none kills the server up to ONNX Runtime 1.27.
        padded = matrix.op("Pad", [0, 0, 1, self._k], matrix.like(-math.inf))
        ranked = matrix.graph.ops("TopK", padded, [self._k], dtypes=[None, INT64], axis=1)
        best, columns = (result.slice(0, group_count) for result in ranked)
        is_real = best > -math.inf
        positions = columns + group_count.arange().unsqueeze(1) * width
        return positions.replace(~is_real, -1), is_real.cast(INT64).op("ReduceSum", [1], keepdims=0)

    def _first_of_all(self) -> tuple[Value, Value]:
        """The same for one group and no caps, in a third of the nodes and with no full sort."""
        priority, k = self._priority, self._k
        padded = priority.op("Pad", [0, k], priority.like(-math.inf)).reshape(1, -1)
        best, order = priority.graph.ops("TopK", padded, [k], dtypes=[None, INT64], axis=1)
        alive, rows = best > -math.inf, priority.size()
        # No rows give no result.
        return order.like(-1).replace(alive, order).slice(0, rows), alive.cast(INT64).sum(1).slice(0, rows)

    def contenders(self) -> tuple[Value, Value]:
        return self._chosen(contenders(self._order, self._alive, self._groups, self._caps, self._k))


def best_columns(scores: Value, k: int) -> tuple[Value, Value]:
    """The k best scores of each row, and their positions. There is at least one row, and k columns."""
    graph, dtypes = scores.graph, [scores.dtype, INT64]
    # Looking for NaN reads the scores once. Replacing it copies them, which few requests need.
    suspect = scores.sum(1).op("ReduceSum", keepdims=0).is_nan()
    best, positions = graph.choose(
        suspect,
        lambda: graph.ops("TopK", _without_nan(scores), [k], dtypes=dtypes, axis=1),
        lambda: graph.ops("TopK", scores, [k], dtypes=dtypes, axis=1),
    )
    return best, positions


def without(scores: Value, ids: Value, rows: Value, unwanted: Value, end: int) -> Value:
    """-inf for each candidate whose row and id are among the given pairs. Ids are below `end`."""
    cells = (ids.size().arange().unsqueeze(1) * (end + 1) + ids.at_least(0).at_most(end)).reshape(-1)
    hit = is_among(cells, rows * (end + 1) + unwanted)
    return scores.replace(hit.op("Reshape", ids.op("Shape")), -math.inf)
