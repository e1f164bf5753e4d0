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


@dataclass(frozen=True)
class Best:
    # Each is `[results, k]`. Filler has the position -1 and the lowest finite score.
    positions: Value
    scores: Value
    count: Value  # `[results]`

    def pick(self, values: Value, filler: Scalar) -> Value:
        return values.reshape(-1).append([filler]).take(self.positions)


def _without_nan(scores: Value) -> Value:
    # Before ONNX Runtime 1.32, one NaN corrupts the whole ranking.
    return scores.replace(scores.is_nan(), -math.inf)


class Order:
    """The rows of each group, or all of them, by a 1-D priority."""

    def __init__(self, priority: Value, groups: Groups | None, caps: Sequence[Cap], k: int) -> None:
        self._priority = priority = _without_nan(priority)
        self._plain = not groups and not caps
        order = sort_order(priority, descending=True)
        self._order = groups.arrange(order) if groups else order
        self._groups, self._caps, self._k = groups or Groups.whole(priority.size()), caps, k
        self._alive = priority.take(self._order) > -math.inf

    def _chosen(self, mask: Value) -> tuple[Value, Value]:
        """The rows at some places of the order, and how many of them each group has."""
        return self._order.compress(mask), ragged.lengths(
            ragged.offsets_of(mask.cast(INT64)).take(self._groups.offsets)
        )

    def best(self, scores: Value) -> Best:
        positions, count = self._first_of_all() if self._plain else self._first_of_each_group()
        return Best(positions, scores.append([float(np.finfo(scores.dtype).min)]).take(positions), count)

    def _first_of_each_group(self) -> tuple[Value, Value]:
        taken = within_caps(self._order, self._alive, self._groups, self._caps, self._k)
        rows, sizes = self._chosen(taken)
        count = sizes.at_most(self._k)
        return ragged.window(rows, sizes.op("CumSum", 0, exclusive=1), count, self._k, -1), count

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


def rerank(scores: Value, positions: Value, k: int) -> Best:
    """The best k of a few candidates for each row. There may be no rows, and fewer than k columns."""
    rows = scores.size()
    # One more row, because TopK on none kills the server up to ONNX Runtime 1.27.
    scores = _without_nan(scores).op("Pad", [0, 0, 1, k], scores.like(-math.inf))
    best, order = scores.graph.ops("TopK", scores, [k], dtypes=[None, INT64], axis=1)
    positions = positions.op("Pad", [0, 0, 1, k]).op("GatherElements", order, axis=1)
    filler = best.equals(-math.inf)
    best, count = best.replace(filler, float(np.finfo(scores.dtype).min)), (~filler).cast(INT64).sum(1)
    return Best(*(one.slice(0, rows) for one in (positions.replace(filler, -1), best, count)))


def without(scores: Value, ids: Value, rows: Value, unwanted: Value, end: int) -> Value:
    """-inf for each candidate whose row and id are among the given pairs. Ids are below `end`."""
    cells = (ids.size().arange().unsqueeze(1) * (end + 1) + ids.at_least(0).at_most(end)).reshape(-1)
    hit = is_among(cells, rows * (end + 1) + unwanted)
    return scores.replace(hit.op("Reshape", ids.op("Shape")), -math.inf)
