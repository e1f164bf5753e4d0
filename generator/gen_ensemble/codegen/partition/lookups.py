"""Finds the graph's lookups in the steps. They are only noted, so they keep nothing from being pruned or stacked."""

from __future__ import annotations

from collections.abc import Mapping

from gen_ensemble.codegen.graph import Graph
from gen_ensemble.repository.lookups import Lookup
from gen_ensemble.repository.stages import Probe


def visible_lookups(graph: Graph, probes: Mapping[str, Probe]) -> tuple[Lookup[Probe], ...]:
    seen = {graph.original(name): probe for name, probe in probes.items()}
    found = (
        Lookup(
            one.column,
            one.within,
            seen[one.ids],
            one.first,
            one.end,
            one.null_id,
            seen.get(one.null or ""),
            seen.get(one.values or ""),
            one.supplier,
        )
        for one in graph.annotations(Lookup)
        if one.ids in seen
    )
    return tuple(dict.fromkeys(found))
