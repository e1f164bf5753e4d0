"""Emits `pin` and `fallback`, which give a candidate its place by the source that proposed it, not by its score."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from gen_ensemble.codegen.emit.relation import Relation, Retrieval
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.pairs import ROWS_END, Pairs
from gen_ensemble.codegen.kernels.segments import sort_order
from gen_ensemble.codegen.kernels.topk import Best, Tiers
from gen_ensemble.data.columns import INT64
from gen_ensemble.ir import plan


@dataclass(frozen=True)
class Places:
    """Each of these is 1-D, with a value for every candidate."""

    # The position from 1 at which it is pinned, or 0.
    pinned_at: Value
    # Its order among the fallbacks, from 1, or 0 if no fallback source proposes it.
    fallback_order: Value
    # Whether a source that is no fallback proposes it.
    competes: Value

    @property
    def is_placed(self) -> Value:
        return (self.pinned_at > 0) | (self.fallback_order > 0)

    def falls_back(self, priority: Value) -> Value:
        """Returns which candidates, if they are returned, are so only as fallbacks."""
        return ~((self.competes & (priority > -math.inf)) | (self.pinned_at > 0))

    def tiers(self, priority: Value, k: int) -> Tiers:
        """The pins come first, so that they take their shares of the caps first. Then all that rank, then the rest."""
        ranks = self.competes & (priority > -math.inf)
        tiers = (self.fallback_order + (k + 1)).replace(ranks, k + 1).replace(self.pinned_at > 0, self.pinned_at)
        return Tiers(tiers, ranks | self.is_placed)


def places_of(node: plan.TopK, source: Relation, allowed: Value | None) -> Places | None:
    """`allowed` masks the candidates that meet the late conditions. No other is given a place."""
    if not (node.pins or node.fallbacks):
        return None
    assert source.pairs and isinstance(source.pairs.origin, Retrieval)
    rows = source.known_rows
    owners = source.pairs.owners.within(rows).values
    ranks = {}
    for name in source.pairs.origin.source_columns:
        rank = source.computed[f"{name}_rank"].within(rows).values.reshape(-1)
        ranks[name] = rank.replace(~allowed, 0) if allowed else rank

    nothing = owners * 0
    pinned_at = nothing
    for name, positions in node.pins.items():
        is_free = ranks[name] > 0 if pinned_at is nothing else (ranks[name] > 0) & pinned_at.equals(0)
        free = rows.count.arange().compress(is_free)
        free = free.take(sort_order((owners * ROWS_END + ranks[name]).take(free)))
        turns = Pairs(owners, owners).take(free).ranks.at_most(len(positions) + 1)
        pinned_at = pinned_at.op("ScatterElements", free, owners.like([0, *positions, 0]).take(turns))
    fallback_order = nothing
    for number, name in reversed(list(enumerate(node.fallbacks))):
        fallback_order = fallback_order.replace(ranks[name] > 0, ranks[name] + number * ROWS_END)
    competing = [rank for name, rank in ranks.items() if name not in node.fallbacks]
    return Places(pinned_at, fallback_order, functools.reduce(Value.__add__, competing or [nothing]) > 0)


def with_pins_in_place(best: Best, places: Places, k: int) -> Best:
    """Moves each result's pins, which stand first, to their positions. In a short result they move up."""
    graph = best.positions.graph
    slots = graph.constant([k]).arange()
    pinned_at = best.pick(places.pinned_at, 0)
    is_pin = pinned_at > 0
    # An item's key is twice the number of unpinned items that come before it, plus one if it is such an item itself.
    keys = (slots - is_pin.cast(INT64).sum(1, keep=True)) * 2 + 1
    keys = keys.replace(is_pin, (pinned_at - 1 - slots) * 2).replace(best.positions < 0, 4 * k)
    # One more row is added, because TopK on none kills the server up to ONNX Runtime 1.27.
    order = graph.ops("TopK", keys.op("Pad", [0, 0, 1, 0]), [k], dtypes=[None, INT64], largest=0)[1].slice(0, -1)
    positions, scores = (values.op("GatherElements", order, axis=1) for values in (best.positions, best.scores))
    return Best(positions, scores, best.count)
