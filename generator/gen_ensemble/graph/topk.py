"""The best k. NaN and -inf never rank, and ties go to the earlier position."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gen_ensemble.columns import INT64, Scalar
from gen_ensemble.graph import ragged
from gen_ensemble.graph.builder import Value
from gen_ensemble.graph.segments import Groups, sort_order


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


def best_rows(scores: Value, groups: Groups | None, k: int) -> Best:
    """Rank a 1-D value within groups, or as a whole."""
    scores = _without_nan(scores)
    order = sort_order(scores, descending=True)
    order = groups.arrange(order) if groups else order
    groups = groups or Groups.whole(scores.size())
    count = groups.reduce((scores > -math.inf).cast(INT64), "add").at_most(k)
    positions = ragged.window(order, groups.offsets.slice(0, -1), count, k, -1)
    lowest = float(np.finfo(scores.dtype).min)
    return Best(positions, scores.append([lowest]).take(positions), count)
