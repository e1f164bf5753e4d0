"""Works out what the operators after an encoder make of its codes, by running them on every code."""

from __future__ import annotations

import numpy as np

from gen_ensemble.codegen.column import Codes
from gen_ensemble.codegen.evaluate import RefusedAtBuild, evaluate
from gen_ensemble.codegen.subgraph import reads
from gen_ensemble.data.columns import Array


def final_values(codes: Codes) -> Array | None:
    """Return what each code has become, or None if that depends on more than the code."""
    values = np.arange(codes.count)
    for before, after in codes.changes:
        graph = after.graph
        nodes = graph.live_nodes([after.name], [before.name])
        needed = {after.name, *(name for node in nodes for name in reads(node))} - {before.name}
        if needed & graph.declared.keys() or any(node.name in graph.calls for node in nodes):
            return None
        try:
            values = evaluate([after], {before.name: values.astype(before.dtype)})[0].ravel()
        except RefusedAtBuild:
            return None
    return values if len(values) == codes.count and np.isfinite(values).all() else None
