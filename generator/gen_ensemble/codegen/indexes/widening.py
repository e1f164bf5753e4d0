"""Emits an `ivf` search under filters, which probes more lists the more of the nearest items the filters remove.

`probes` is enough to find a query's nearest k items. If the kth item that passes the filters is the dth nearest of all,
the search must instead find the nearest d. So it goes on until it has probed enough lists for that depth.
"""

from __future__ import annotations

import math

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.index import Allows, Excluded
from gen_ensemble.codegen.indexes.lists import InvertedLists, shortlist_length, slots_of
from gen_ensemble.codegen.indexes.probing import Probing
from gen_ensemble.codegen.indexes.rescoring import pick, top
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT64

# A further round scans about so many items at most, which bounds the memory.
_ITEMS_IN_A_ROUND = 1 << 17
# The depth looks greater than it is until the right lists have been seen, so a round at most multiplies them by this.
_GROWTH = 4
# So many more items are scanned for each that a filter removed from among the nearest.
_SCANNED_PER_REMOVED = 16
# A few removed items cost little recall, and are not worth another round.
_TOLERANCE = 1.1
# Further down the scores lie closer together, and rounding to 8 bits reorders more of them. So the shortlist grows.
_REMOVED_PER_SPARE = 12
_MOST_SPARE = 8192


def nearest_passing(
    lists: InvertedLists, query: Value, k: int, probing: Probing, allows: Allows | None, excluded: Excluded | None
) -> tuple[Value, Value]:
    """Return the similarities and catalogue rows of one query's nearest items that pass the filters.

    There are fewer than k only if every list has been probed.
    """
    graph = query.graph
    k = min(k, lists.items)
    list_size = lists.items / lists.count
    lists_in_a_round = max(probing.most, math.ceil(_ITEMS_IN_A_ROUND / list_size))
    promise = lists.promise(query)
    probes = probing.count(promise)

    def probe(
        _: Value, start: Value, end: Value, shortlist: Value, slots: Value, removed: Value
    ) -> tuple[Value, list[Value]]:
        """Scan the lists ranked from `start` to `end`, and decide how far the next round must go.

        `shortlist` has the rough scores of `slots`. `removed` has those of the filtered items that beat its kth.
        """
        blocks, rough = lists.scan(query, top(promise, end)[1].slice(start))
        passing = lists.filtered(blocks, rough, allows, excluded)
        depth = removed.size() + excluded.longest if excluded else removed.size()
        length = depth.op("Div", _REMOVED_PER_SPARE).at_most(_MOST_SPARE) + shortlist_length(k)
        best, cells = graph.ops("TopK", passing, passing.size(1).at_most(length), dtypes=[None, INT64], sorted=0)
        shortlist = shortlist.append(best, axis=1)
        shortlist, order = top(shortlist, shortlist.size(1).at_most(length))
        slots = pick(slots.append(slots_of(blocks, cells), axis=1), order)

        kth_score = shortlist.slice(k - 1, k, axis=1).reshape(1)
        newly_removed = rough.reshape(-1).compress(((rough > kth_score) & (passing < rough)).reshape(-1))
        removed = removed.compress(removed > kth_score).append(newly_removed)
        needed = _lists_needed(removed.size(), k, probes, probing.most, list_size)
        needed = needed.replace(kth_score.equals(-math.inf), math.inf)
        goes_on = (end < lists.count) & (needed > end.cast(FLOAT64) * _TOLERANCE)
        limit = (end * _GROWTH).at_most(end + lists_in_a_round).at_most(lists.count)
        next_end = needed.at_most(limit).op("Ceil").cast(INT64)
        return goes_on.op("Squeeze"), [end, next_end, shortlist, slots, removed]

    state = [
        graph.constant([0]),
        probes,
        graph.constant(np.full((1, k), -math.inf), FLOAT32),
        graph.constant(np.zeros((1, k)), INT64),
        graph.constant([-math.inf], FLOAT32),
    ]
    _, _, shortlist, slots, _ = graph.loop(graph.constant(lists.count), state, probe)
    filled = (shortlist > -math.inf).cast(INT64).sum(1).at_least(1)
    return lists.rescored(query, shortlist.slice(0, filled, axis=1), slots.slice(0, filled, axis=1), filled, k)


def _lists_needed(removed: Value, k: int, probes: Value, most: int, list_size: float) -> Value:
    """Return how many lists hold the nearest `k + removed` items, if `probes` of them hold the nearest k.

    Where vectors cluster loosely, that grows more slowly than the square root of the depth. Where they cluster tightly,
    `probes` is small, and it grows with the depth itself. The sum covers both. A query that needs few lists for k items
    has no such luck further down, so its number grows as that of a query which starts with the `most` lists.
    """
    removed = removed.cast(FLOAT64)
    growth = (removed / k + 1).op("Sqrt") - 1
    return probes.cast(FLOAT64) + growth * most + removed * (_SCANNED_PER_REMOVED / list_size)
