"""Cuts the graph at its calls. Nothing before this knows of steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from onnx import NodeProto, helper

from gen_ensemble.codegen.calls import onnx_step
from gen_ensemble.codegen.evaluate import evaluate
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.partition.fuse import fused_step
from gen_ensemble.codegen.partition.join import joined
from gen_ensemble.codegen.partition.placement import Placement
from gen_ensemble.codegen.probes import exposed_columns
from gen_ensemble.codegen.subgraph import reads
from gen_ensemble.data.contract import ASIDE
from gen_ensemble.repository.stages import Probe, Stage
from gen_ensemble.repository.steps import Role, Tensor, Wired
from gen_ensemble.runtime.ensemble import Tensors


@dataclass(frozen=True)
class Names:
    """Of the ONNX steps. One that holds a fused model is named after that."""

    first: str
    last: str
    # A number is appended.
    between: str


@dataclass(frozen=True)
class Partition:
    # In running order.
    steps: tuple[Wired, ...]
    stages: tuple[Stage, ...]
    # By value: where it can be seen.
    probes: Mapping[str, Probe]
    # The names of the steps that hold the graph's own nodes.
    own_steps: tuple[str, ...]


def partition(graph: Graph, names: Names, sample: Callable[[], Tensors]) -> Partition:
    """`sample` gives a request, which checks a fused model that was changed, and shows ranks that inference misses."""
    cutter = _Cutter(graph, names, sample)
    steps = []
    own_steps = []
    for depth in range(cutter.placement.depths[-1] + 1):
        if depth in cutter.placement.depths:
            steps.append(cutter.onnx_at(depth))
            own_steps.append(steps[-1].step.name)
        steps += cutter.called_at(depth)
    # Triton refuses a mapped output that nobody reads.
    read = {name for wired in steps for name in wired.inputs.values()}
    read |= {tensor.name for tensor in graph.outputs if not tensor.name.startswith(ASIDE)}
    steps = [
        replace(wired, outputs={own: name for own, name in wired.outputs.items() if name in read}) for wired in steps
    ]
    return Partition(tuple(steps), cutter.stages(), cutter.probes, tuple(own_steps))


class _Cutter:
    def __init__(self, graph: Graph, names: Names, sample: Callable[[], Tensors]) -> None:
        self._graph, self._names, self._sample = graph, names, sample
        self._nodes = graph.live_nodes()
        self.placement = placement = Placement(graph, self._nodes)
        self._computed = [n for n in self._nodes if not placement.is_cut(n) and n.name not in placement.constant]
        self._made_at = {name: placement.home[node.name] for node in self._computed for name in node.output}
        passed = [
            name
            for node in self._computed
            for name in reads(node)
            if self._made_at.get(name, placement.home[node.name]) != placement.home[node.name]
        ]
        passed = list(dict.fromkeys(passed))
        shapes = graph.shapes(passed, rank_of=lambda value: evaluate([value], sample())[0].ndim)
        # By value: the tensor in which it goes to a later step.
        self._crossing = {
            name: Tensor(f"between:{number}", graph.dtype_of(name), shape or (1,))
            for number, (name, shape) in enumerate(zip(passed, shapes, strict=True))
        }
        # By value: where it can be seen while the repository runs.
        self.probes: dict[str, Probe] = {tensor.name: Probe("", tensor.name) for tensor in graph.whole().inputs}

    def called_at(self, depth: int) -> list[Wired]:
        cut = {n.name for n in self._nodes if self.placement.is_cut(n) and self.placement.home[n.name] == depth}
        steps = joined(
            [Wired(call.step(), call.inputs, call.outputs) for n, call in self._graph.calls.items() if n in cut]
        )
        self.probes |= {name: Probe(wired.step.name, own) for wired in steps for own, name in wired.outputs.items()}
        return steps

    def onnx_at(self, depth: int) -> Wired:
        graph = self._graph
        made = [name for name, at in self._made_at.items() if at == depth]
        nodes = graph.live_nodes(made, {*graph.declared, *self._made_at} - set(made))
        read = dict.fromkeys(name for node in nodes for name in reads(node))
        received = [name for name in read if name in self._crossing and self._made_at[name] != depth]
        sent = [name for name in made if name in self._crossing]
        fed = dict.fromkeys(name for node in self._nodes if self.placement.is_cut(node) for name in node.input)
        outputs = [
            *(Tensor(name, graph.dtype_of(name), graph.value(name).shape) for name in fed if name in made),
            *(self._crossing[name] for name in sent),
            *(tensor for tensor in graph.outputs if tensor.name in made),
        ]
        piece = graph.piece(
            [*map(self._receive, received), *nodes, *map(self._send, sent)],
            outputs,
            [self._crossing[name] for name in received],
        )
        inside = [call for name, call in graph.calls.items() if any(node.name == name for node in nodes)]
        if inside:
            step = fused_step(piece, inside, self._sample)
        else:
            name, role = self._name(depth)
            step = onnx_step(name, piece, role)
        self.probes |= {name: Probe(step.name, name) for name in made}
        return Wired(step, _unchanged(step.inputs), _unchanged(step.outputs))

    def _name(self, depth: int) -> tuple[str, Role]:
        place = self.placement.depths.index(depth)
        if place == 0:
            return self._names.first, "workflow"
        if depth == self.placement.depths[-1]:
            return self._names.last, "top_k"
        return f"{self._names.between}{place}", "workflow"

    def _send(self, name: str) -> NodeProto:
        tensor = self._crossing[name].name
        if self._graph.value(name).shape:
            return helper.make_node("Identity", [name], [tensor], f"send {tensor}")
        # Triton has no scalars.
        return helper.make_node("Unsqueeze", [name, self._graph.constant([0]).name], [tensor], f"send {tensor}")

    def _receive(self, name: str) -> NodeProto:
        tensor, kind = self._crossing[name].name, "Identity" if self._graph.value(name).shape else "Squeeze"
        return helper.make_node(kind, [tensor], [name], f"receive {tensor}")

    def stages(self) -> tuple[Stage, ...]:
        """The exposed columns that are computed, each with those of its parts that are."""
        return tuple(
            Stage(
                stage,
                {
                    column: {part: self.probes[name] for part, name in parts.items() if name in self.probes}
                    for column, parts in columns.items()
                    if parts["values"] in self.probes
                },
            )
            for stage, columns in exposed_columns(self._graph).items()
        )


def _unchanged(tensors: Sequence[Tensor]) -> dict[str, str]:
    """Our own steps name their tensors as the ensemble does."""
    return {tensor.name: tensor.name for tensor in tensors}
