"""k-means that gives the same lists on any number of threads.

Points and centres are whole numbers, small enough that float32 adds their products exactly, in whatever order.
"""

from __future__ import annotations

import numpy as np

from gen_ensemble.codegen.indexes.index import Metric
from gen_ensemble.codegen.indexes.quantizing import middle, squares
from gen_ensemble.data.columns import Array

# Sums stay below 2**24 even for a centre that a split has put a quarter further out.
_RADIUS = 2600
_ROUNDS, _SAMPLE_PER_LIST = 12, 128


def cluster(values: Array, metric: Metric, lists: int) -> Array:
    """Each vector's list. Equal vectors share one, and some lists may be empty."""
    rng, points = np.random.default_rng(0), _points(values, metric)
    sample = points[rng.permutation(len(points))[: lists * _SAMPLE_PER_LIST]]
    centres = sample[:lists].astype(np.float32)
    for left in reversed(range(_ROUNDS)):
        labels = _nearest(sample, centres)
        sizes = np.bincount(labels, minlength=lists)
        sums = np.column_stack([np.bincount(labels, column, lists) for column in sample.T])
        centres = np.rint(sums / np.maximum(sizes, 1)[:, None]).astype(np.float32)
        if left > 2:
            _split_crowded(centres, sizes, sample, labels)
    return _nearest(points, centres)


def _split_crowded(centres: Array, sizes: Array, sample: Array, labels: Array) -> None:
    """The smallest lists give their centres to much larger ones. Left alone, two clusters would go on sharing one."""
    order = np.argsort(sizes, kind="stable")
    small, large = order[: len(order) // 8], order[::-1][: len(order) // 8]
    unequal = sizes[small] * 3 < sizes[large]
    small, large = small[unequal], large[unequal]
    present, first = np.unique(labels, return_index=True)
    shifts = np.rint((sample[first[np.searchsorted(present, large)]] - centres[large]) / 8)
    centres[small], centres[large] = centres[large] + shifts, centres[large] - shifts


def _parts(values: Array, rows: int) -> list[Array]:
    return np.array_split(values, len(values) // rows + 1)


def _nearest(points: Array, centres: Array) -> Array:
    weights = np.vstack([centres.T, -(squares(centres) // 2)]).astype(np.float32)
    ones = (np.pad(part, [(0, 0), (0, 1)], constant_values=1) for part in _parts(points, 512))
    return np.concatenate([(part.astype(np.float32) @ weights).argmax(1) for part in ones])


def _features(values: Array, metric: Metric) -> Array:
    """For `dot`, direction and the logarithm of length: otherwise the long vectors, which win, are spread thinly."""
    if metric != "dot":
        return values
    lengths = np.maximum(np.sqrt(squares(values)), 1e-30)[:, None]
    return np.hstack([values / lengths, np.log(lengths)]).astype(np.float32)


def _points(values: Array, metric: Metric) -> Array:
    """int16, within _RADIUS of the origin. Outliers are drawn in, so that the others keep their precision."""
    some = _features(values[:: len(values) // 65536 + 1], metric)
    origin = middle(some)
    distances = np.sqrt(squares(some - origin))
    usual = np.quantile(distances[distances > 0], [0.5, 0.999]) if distances.any() else (1, 1)
    reach = min(usual[0] * 32, usual[1])
    points = []
    for part in _parts(values, 65536):
        moved = _features(part, metric) - origin
        points.append(np.rint(moved * (_RADIUS / np.maximum(np.sqrt(squares(moved)), reach))[:, None]).astype(np.int16))
    return np.concatenate(points)
