"""Means over users, with bootstrap intervals, in memory that does not grow with the users.

Each user falls into one of a fixed number of buckets, and the bootstrap draws buckets. A user falls into the same
bucket whichever build is measured, so two builds that are resampled with the same draws are paired.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from gen_ensemble.data.columns import Array

BUCKETS = 2048
CONFIDENCE = 0.95
# With fewer users than this, the resamples are too alike to show the uncertainty.
FEWEST_USERS = 10
_RESAMPLES = 1000
_SEED = 0

Interval = tuple[float, float]


def buckets_of(numbers: Array) -> Array:
    """Takes a row number for each user. It is hashed (SplitMix64), since users may lie at regular steps in a file."""
    bits = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> np.uint64(31))) % np.uint64(BUCKETS)).astype(np.int64)


class Statistic(Protocol):
    @property
    def counts(self) -> Array:
        """How many observations each bucket holds."""

    def value(self) -> float:
        """Returns NaN if it is not defined."""

    def resampled(self, draws: Array) -> Array:
        """Returns the value for each row of `draws`, which says how often each bucket was drawn."""


@dataclass
class Mean:
    sums: Array = field(default_factory=lambda: np.zeros(BUCKETS))
    counts: Array = field(default_factory=lambda: np.zeros(BUCKETS))

    def add(self, buckets: Array, sums: Array, counts: Array | None = None) -> None:
        """Each of `sums` is one observation, or the sum of as many as `counts` says."""
        self.sums += np.bincount(buckets, sums, BUCKETS)
        self.counts += np.bincount(buckets, counts, BUCKETS)

    def value(self) -> float:
        return float(self.resampled(np.ones(BUCKETS)))

    def resampled(self, draws: Array) -> Array:
        with np.errstate(invalid="ignore", divide="ignore"):
            return (draws @ self.sums) / (draws @ self.counts)


class Bootstrap:
    """Draws once for all the statistics of one set of users."""

    def __init__(self, statistics: Iterable[Statistic]) -> None:
        occupied = np.flatnonzero(sum(statistic.counts for statistic in statistics))
        random = np.random.default_rng(_SEED)
        self._draws = np.zeros((_RESAMPLES, BUCKETS))
        for draw in self._draws:
            draw += np.bincount(random.choice(occupied, len(occupied)), minlength=BUCKETS)

    def interval(self, statistic: Statistic, minus: Statistic | None = None) -> Interval | None:
        """Returns the percentile interval of a statistic, or of its difference from another."""
        values = statistic.resampled(self._draws)
        if minus:
            values = values - minus.resampled(self._draws)
        values = values[np.isfinite(values)]
        if np.count_nonzero(statistic.counts) < FEWEST_USERS or not len(values):
            return None
        tail = (1 - CONFIDENCE) / 2
        low, high = np.quantile(values, [tail, 1 - tail])
        return float(low), float(high)
