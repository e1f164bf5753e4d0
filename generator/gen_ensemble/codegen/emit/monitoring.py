"""Adds the counts by which a recommender is monitored: each result's fallbacks and unknown keys."""

from __future__ import annotations

import functools

from gen_ensemble.codegen.column import KeyLookup, RowSpace
from gen_ensemble.codegen.emit.response import Response
from gen_ensemble.codegen.emit.top_k import RankedRows
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT32
from gen_ensemble.data.contract import FALLBACK_COUNT, UNKNOWN_KEY_COUNT, Output


def add_monitored(ranked: RankedRows, users: RowSpace, response: Response) -> None:
    """It comes last, so that it counts only the lookups that the answer needs anyway."""
    counts = {UNKNOWN_KEY_COUNT: _unknown_keys(users), FALLBACK_COUNT: _fallbacks(ranked)}
    for name, count in counts.items():
        if count:
            response.add_tensor(name, count, [-1, 1])
            response.monitored.append(Output(name, "int32", suffix=""))


def _unknown_keys(users: RowSpace) -> Value | None:
    graph = users.count.graph
    needed = {name for node in graph.live_nodes(tensor.name for tensor in graph.outputs) for name in node.output}
    misses = [
        lookup.is_unknown(lookup.ids.within(users).values).cast(INT32).reshape(-1, 1)
        for lookup in graph.annotations(KeyLookup)
        if lookup.ids.values.name in needed and lookup.ids.rows.is_at_or_above(users)
    ]
    return functools.reduce(Value.__add__, misses) if misses else None


def _fallbacks(ranked: RankedRows) -> Value | None:
    if not (ranked.places and ranked.node.fallbacks):
        return None
    is_fallback = ranked.places.falls_back(ranked.priority).cast(INT32)
    return ranked.best.pick(is_fallback, 0).reshape(-1, ranked.node.k).op("ReduceSum", [1], keepdims=1)
