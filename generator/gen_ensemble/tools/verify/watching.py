"""Columns of a graph that has not been written out."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from gen_ensemble.codegen.evaluate import Computation
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.runtime.ensemble import Tensors


class Watching:
    def __init__(
        self, graph: Graph, stages: Mapping[str, Mapping[str, Mapping[str, str]]], given: Collection[str] = ()
    ) -> None:
        """`stages` come from `exposed_columns`. `given` are values that the caller supplies beside the request."""
        self._stages = stages
        self._names = [name for columns in stages.values() for parts in columns.values() for name in parts.values()]
        self._compute = Computation(map(graph.value, self._names), given)

    def __call__(self, tensors: Tensors) -> dict[str, dict[str, Tensors]]:
        found = dict(zip(self._names, self._compute(tensors), strict=True))
        return {
            stage: {column: {part: found[name] for part, name in parts.items()} for column, parts in columns.items()}
            for stage, columns in self._stages.items()
        }
