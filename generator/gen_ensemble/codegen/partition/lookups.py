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
            lookup.column,
            lookup.within,
            seen[lookup.ids],
            lookup.first,
            lookup.end,
            lookup.null_id,
            seen.get(lookup.null or ""),
            seen.get(lookup.values or ""),
            lookup.supplier,
        )
        for lookup in graph.annotations(Lookup)
        if lookup.ids in seen
    )
    return tuple(dict.fromkeys(found))
