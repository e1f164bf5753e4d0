"""Divides the items' vectors into the lists of an `ivf` index, by k-means.

A build must give the same lists on any number of threads. So the points and centres are whole numbers, small enough
that float32 adds their products exactly, in whatever order.
"""

from __future__ import annotations

import numpy as np

from gen_ensemble.codegen.indexes.index import Metric
from gen_ensemble.codegen.indexes.quantizing import median_point, squared_lengths
from gen_ensemble.data.columns import Array

# Points lie within this distance of the origin. Sums then stay below 2**24, even for a centre that a split has put a
# quarter further out.
_RADIUS = 2600
_ROUNDS = 12
_SAMPLE_PER_LIST = 128


def cluster(values: Array, metric: Metric, list_count: int) -> Array:
    """Return the number of each vector's list. Equal vectors share a list, and some lists may be empty."""
    rng = np.random.default_rng(0)
    points = _integer_points(values, metric)
    sample = points[rng.permutation(len(points))[: list_count * _SAMPLE_PER_LIST]]
    centres = sample[:list_count].astype(np.float32)
    for rounds_left in reversed(range(_ROUNDS)):
        labels = _nearest(sample, centres)
        sizes = np.bincount(labels, minlength=list_count)
        sums = np.column_stack([np.bincount(labels, column, list_count) for column in sample.T])
        centres = np.rint(sums / np.maximum(sizes, 1)[:, None]).astype(np.float32)
        if rounds_left > 2:
            _split_crowded(centres, sizes, sample, labels)
    return _nearest(points, centres)


def _split_crowded(centres: Array, sizes: Array, sample: Array, labels: Array) -> None:
    """Move the centres of the smallest lists into much larger lists, in place.

    Plain k-means would let two clusters go on sharing one centre.
    """
    order = np.argsort(sizes, kind="stable")
    smallest = order[: len(order) // 8]
    largest = order[::-1][: len(order) // 8]
    unequal = sizes[smallest] * 3 < sizes[largest]
    small = smallest[unequal]
    large = largest[unequal]
    # The two centres part along the line from the large list's centre to its first member.
    used_labels, first_members = np.unique(labels, return_index=True)
    shifts = np.rint((sample[first_members[np.searchsorted(used_labels, large)]] - centres[large]) / 8)
    centres[small] = centres[large] + shifts
    centres[large] -= shifts


def _chunks(values: Array, rows: int) -> list[Array]:
    return np.array_split(values, len(values) // rows + 1)


def _nearest(points: Array, centres: Array) -> Array:
    """Return the index of each point's nearest centre, which is the one with the largest `p @ c - c @ c / 2`."""
    weights = np.vstack([centres.T, -(squared_lengths(centres) // 2)]).astype(np.float32)
    extended = (np.pad(part, [(0, 0), (0, 1)], constant_values=1) for part in _chunks(points, 512))
    return np.concatenate([(part.astype(np.float32) @ weights).argmax(1) for part in extended])


def _features(values: Array, metric: Metric) -> Array:
    """Return the coordinates to cluster by.

    For `dot` these are the direction and the logarithm of the length. Otherwise the long vectors, which win most
    searches, would be spread thinly over the lists.
    """
    if metric != "dot":
        return values
    lengths = np.maximum(np.sqrt(squared_lengths(values)), 1e-30)[:, None]
    return np.hstack([values / lengths, np.log(lengths)]).astype(np.float32)


def _integer_points(values: Array, metric: Metric) -> Array:
    """Return the vectors as int16 points within `_RADIUS` of the origin.

    Outliers are drawn in, so that the other points keep their precision.
    """
    sample = _features(values[:: len(values) // 65536 + 1], metric)
    origin = median_point(sample)
    distances = np.sqrt(squared_lengths(sample - origin))
    quantiles = np.quantile(distances[distances > 0], [0.5, 0.999]) if distances.any() else (1, 1)
    outlier_distance = min(quantiles[0] * 32, quantiles[1])
    points = []
    for part in _chunks(values, 65536):
        moved = _features(part, metric) - origin
        points.append(
            np.rint(moved * (_RADIUS / np.maximum(np.sqrt(squared_lengths(moved)), outlier_distance))[:, None]).astype(
                np.int16
            )
        )
    return np.concatenate(points)
