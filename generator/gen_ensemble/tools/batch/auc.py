"""The exact area under the ROC curve, from rows that arrive in the order of their scores."""

from __future__ import annotations

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.tools.batch.bootstrap import BUCKETS, Mean


class Auc:
    """AUC is the share of misses that a click outscores, and equally the share of clicks that outscore a miss.

    A resample moves it by the sum of what it moves those two means by, as in DeLong's method. A tie counts as half.
    """

    def __init__(self) -> None:
        # For the clicks: how many misses score lower. For the misses: how many clicks do.
        self._lower = {True: Mean(), False: Mean()}
        # The highest score so far may go on in the next rows, so its clicks and misses are held back, by bucket.
        self._last_score = -np.inf
        self._held: dict[bool, Array] = {True: np.zeros(BUCKETS), False: np.zeros(BUCKETS)}

    def add(self, buckets: Array, scores: Array, clicked: Array) -> None:
        """No score may be lower than one of an earlier call."""
        distinct, levels = np.unique(np.append(self._last_score, scores), return_inverse=True)
        # Each bucket's held rows go first, as one entry with their number as its weight.
        levels = np.append(np.zeros(BUCKETS, int), levels[1:])
        buckets = np.append(np.arange(BUCKETS), buckets)
        is_settled = levels < len(distinct) - 1
        weights = {kind: np.append(held, clicked == kind) for kind, held in self._held.items()}
        settled_before = {kind: mean.counts.sum() for kind, mean in self._lower.items()}
        for kind, mean in self._lower.items():
            others = np.bincount(levels, weights[not kind])
            lower = settled_before[not kind] + np.cumsum(others) - others / 2
            settled = weights[kind] * is_settled
            mean.add(buckets, settled * lower[levels], settled)
            self._held[kind] = np.bincount(buckets, weights[kind] - settled, BUCKETS)
        self._last_score = distinct[-1]

    @property
    def counts(self) -> Array:
        return self._share_lower(True).counts + self._share_lower(False).counts

    def value(self) -> float:
        return self._share_lower(True).value()

    def resampled(self, draws: Array) -> Array:
        misses = self._share_lower(False)
        return np.clip(self._share_lower(True).resampled(draws) - (misses.resampled(draws) - misses.value()), 0, 1)

    def _share_lower(self, kind: bool) -> Mean:
        """Returns, over the clicks or the misses, the share of the other kind that scores lower."""
        settled_others = self._lower[not kind].counts.sum()
        held_others = self._held[not kind].sum()
        sums = self._lower[kind].sums + self._held[kind] * (settled_others + held_others / 2)
        with np.errstate(invalid="ignore"):
            return Mean(sums / (settled_others + held_others), self._lower[kind].counts + self._held[kind])
