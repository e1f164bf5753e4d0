"""Decides how many lists of an `ivf` index each query probes.

A query that lies close to one list finds most of its items in a few lists, and a query that lies between the lists
needs many. Giving each what it needs reaches the same recall with fewer lists on average.

A list's standing tells the two apart. It is 1 for the query's most promising list, and 0 for a list of average promise.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT32, INT64, Array

# No query probes fewer or more lists than these multiples of the average number, however unlike the sample it is.
_FEWEST = 0.25
_MOST = 2


@dataclass(frozen=True)
class Probing:
    """A query probes the lists whose standing is above `cutoff`, but from `fewest` to `most` of them."""

    fewest: int
    most: int
    cutoff: float = 0

    @classmethod
    def fixed(cls, probes: int) -> Probing:
        return cls(probes, probes)

    @classmethod
    def fitted(cls, probes: int, least: int, sample_standings: Array) -> Probing:
        """Return the rule under which a sample of queries probes about `probes` lists each, and never under `least`.

        `sample_standings` is `[queries, lists]`, with each row in descending order.
        """
        most = min(probes * _MOST, sample_standings.shape[1])
        cutoff = np.quantile(sample_standings[:, :most], 1 - probes / most, method="lower")
        return cls(min(max(round(probes * _FEWEST), least), probes), most, float(cutoff))

    def count(self, promise: Value) -> Value:
        """Return how many lists a query probes, as `[1]`, from the promise that each list has for it."""
        if self.fewest == self.most:
            return promise.graph.constant([self.most])
        above = (standings(promise) > self.cutoff).cast(FLOAT32).sum(0, keep=True)
        return above.op("Clip", above.like(self.fewest), above.like(self.most)).cast(INT64)

    def counts(self, sample_standings: Array) -> Array:
        """Return what `count` gives for each query of a sample."""
        return (sample_standings > self.cutoff).sum(1).clip(self.fewest, self.most)


def standings(promise: Value) -> Value:
    """Return each list's standing. It is NaN if all the lists promise the same."""
    above_average = promise - promise.op("ReduceMean")
    return above_average / above_average.op("ReduceMax")
