"""Decides at which depth each node runs. Depth d is the ONNX step before the calls that d others precede."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from onnx import NodeProto

from gen_ensemble.codegen.graph import REFUSAL, Graph
from gen_ensemble.codegen.subgraph import reads


class Placement:
    """Checks and outputs run as early as they can, and all else as late, so that little crosses between steps."""

    def __init__(self, graph: Graph, nodes: Sequence[NodeProto]) -> None:
        self._graph, self._nodes, self._outputs = graph, nodes, {tensor.name for tensor in graph.outputs}
        self._earliest: dict[str, int] = {}
        # Nodes that depend on constants alone. Each step that needs one computes it for itself.
        self.constant: set[str] = set()
        self.depths = self._find_depths()
        late = self._place({})
        # By node name.
        self.home = self._place(self._table_owners(late))

    def is_cut(self, node: NodeProto) -> bool:
        return node.name in self._graph.calls and not self._graph.calls[node.name].fused

    def _find_depths(self) -> list[int]:
        """There is a step only where a call, or the response, needs something computed."""
        graph, ready = self._graph, dict.fromkeys(self._graph.declared, 0)
        called = {name for call in graph.calls.values() for name in call.node.input}
        for node in self._nodes:
            varying = [ready[name] for name in reads(node) if name in ready]
            self._earliest[node.name] = depth = max(varying, default=0)
            if varying or node.output[0] in self._outputs or node.output[0] in called:
                ready.update(dict.fromkeys(node.output, depth + 1 if self.is_cut(node) else depth))
            else:
                self.constant.add(node.name)
        depths = {max(ready[name] for name in self._outputs)}
        for node in sorted(filter(self.is_cut, self._nodes), key=lambda node: self._earliest[node.name]):
            for name in node.input:
                span = range(ready[name], self._earliest[node.name] + 1)
                if name not in graph.declared and not depths.intersection(span):
                    depths.add(span[-1])
        return sorted(depths)

    def _soonest(self, node: NodeProto) -> int:
        return next(depth for depth in self.depths if depth >= self._earliest[node.name])

    def _place(self, owners: Mapping[str, int]) -> dict[str, int]:
        home: dict[str, int] = {}
        needed_by: dict[str, int] = defaultdict(lambda: self.depths[-1])
        for node in reversed(self._nodes):
            if self.is_cut(node):
                home[node.name] = self._earliest[node.name]
                deadline = max((depth for depth in self.depths if depth <= home[node.name]), default=0)
            else:
                wishes = [needed_by[name] for name in node.output]
                wishes += [max(owners[name], self._soonest(node)) for name in reads(node) if name in owners]
                if node.name.startswith(REFUSAL) or node.output[0] in self._outputs:
                    wishes.append(self._soonest(node))
                home[node.name] = deadline = min(wishes)
            for name in reads(node):
                needed_by[name] = min(needed_by[name], deadline)
        return home

    def _table_owners(self, home: Mapping[str, int]) -> dict[str, int]:
        """The first step that reads a table also does the others' reading, where it knows their index already."""
        owners: dict[str, int] = {}
        for node in self._nodes:
            for name in filter(self._graph.is_table, reads(node)):
                owners[name] = min(home[node.name], owners.get(name, home[node.name]))
        return owners
