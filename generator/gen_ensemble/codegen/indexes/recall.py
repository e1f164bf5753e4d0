"""Measures the recall of an `ivf` source as it is served, with each user's filters, and raises it if need be."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from gen_ensemble.codegen.evaluate import Computation
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.index import Index
from gen_ensemble.codegen.indexes.ivf import RECALL, Ivf
from gen_ensemble.codegen.indexes.pairs import Pairs
from gen_ensemble.data.columns import Array
from gen_ensemble.runtime.ensemble import Tensors

# Such a function searches an index for a request's users, and gives their pairs and similarities.
Find = Callable[[Index], tuple[Pairs, Value]]
# The number of probes grows by this factor until the recall is high enough.
_GROWTH = 1.25


def tune_under_filters(
    index: Ivf, exact: Index, find: Find, requests: Sequence[Tensors], may_probe_more: bool
) -> float | None:
    """Return the recall, after raising the index's `probes` until it is high enough.

    None means no user gets an item.
    """
    wanted = _similarities(find, exact, requests)
    if not wanted:
        return None
    while True:
        found = _similarities(find, index, requests)
        # An item that ties with the last of exact search's is as good.
        recall = float(np.mean([(found[user] >= best.min()).sum() / len(best) for user, best in wanted.items()]))
        if recall >= RECALL or not may_probe_more or index.probes >= index.lists:
            return recall
        index.probes = min(math.ceil(index.probes * _GROWTH), index.lists)


def _similarities(find: Find, index: Index, requests: Sequence[Tensors]) -> dict[tuple[int, int], Array]:
    """Return the similarities of each user who gets any item, by the request's number and the user's number in it."""
    pairs, similarities = find(index)
    compute = Computation([pairs.users, similarities])
    by_user: dict[tuple[int, int], Array] = {}
    for number, request in enumerate(requests):
        users, values = compute(request)
        by_user |= {(number, int(user)): values[users == user] for user in np.unique(users)}
    return by_user
