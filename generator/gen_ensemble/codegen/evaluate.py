"""What a graph computes, while it is still being built."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from gen_ensemble.codegen.graph import Graph, StepCall, Value
from gen_ensemble.codegen.subgraph import MappedConstant, reads
from gen_ensemble.data.columns import Array
from gen_ensemble.errors import Error, Refused
from gen_ensemble.repository.steps import Tensor
from gen_ensemble.repository.write import write_step
from gen_ensemble.runtime.ensemble import Model, Tensors
from gen_ensemble.runtime.runners.base import BadRequest
from gen_ensemble.runtime.runners.onnxruntime_runner import open_session, run_session


@dataclass(frozen=True)
class Stub:
    """Answers in the place of a call whose step needs a service, until the graph is told to forget it."""

    call: str
    answer: Callable[[Tensors], Tensors]


class _Scratch:
    """A graph's tables and calls, each written once however often it is evaluated."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="gen-ensemble-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
        self._tables: dict[str, onnx.TensorProto] = {}
        self._models: dict[tuple[str, ...], Model] = {}

    def store(self, name: str, table: MappedConstant) -> onnx.TensorProto:
        if name not in self._tables:
            self._tables[name] = table.append_to(self.path / f"{len(self._tables)}.bin", name)
        return self._tables[name]

    def model(self, call: StepCall) -> Model:
        tensors = (*call.node.input, *call.node.output)
        if tensors not in self._models:
            step, repository = call.step(), self.path / str(len(self._models))
            write_step(step, repository, 1)
            self._models[tensors] = Model(repository / step.name, "/")
        return self._models[tensors]


_SCRATCH: weakref.WeakKeyDictionary[Graph, _Scratch] = weakref.WeakKeyDictionary()


class RefusedAtBuild(Error):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the sample is refused: {reason}", "Give valid rows with `sample`.", key=("sample",))
        self.reason = reason


def evaluate(values: Sequence[Value], tensors: Tensors) -> list[Array]:
    """`tensors` are a request, and may stand in for values that would be computed."""
    return Computation(values, tensors)(tensors)


class Computation:
    """Calls on the way are run as their steps would be."""

    def __init__(self, values: Iterable[Value], given: Collection[str] = ()) -> None:
        values = list(values)
        graph = values[0].graph
        nodes = graph.live_nodes((value.name for value in values), given)
        stubs = {stub.call: stub.answer for stub in graph.annotations(Stub)}
        self._calls = [
            (
                call,
                Evaluator([graph.value(name) for name in node.input], given),
                stubs.get(node.name) or _scratch(graph).model(call).run,
            )
            for node in nodes
            if (call := graph.calls.get(node.name))
        ]
        self._last = Evaluator(values, given)
        self.inputs = {
            name for evaluator in (*(fed for _, fed, _ in self._calls), self._last) for name in evaluator.inputs
        }

    def __call__(self, tensors: Tensors) -> list[Array]:
        known = dict(tensors)
        for call, fed, run in self._calls:
            try:
                results = run(dict(zip(call.inputs, fed(known), strict=True)))
            except Refused as error:
                raise RefusedAtBuild(str(error)) from error
            known |= {name: results[own] for own, name in call.outputs.items() if own in results}
        return self._last(known)


def _scratch(graph: Graph) -> _Scratch:
    if graph not in _SCRATCH:
        _SCRATCH[graph] = _Scratch()
    return _SCRATCH[graph]


class Evaluator:
    """Computes values from the declared tensors that they need, as often as it is asked."""

    def __init__(self, values: Sequence[Value], given: Collection[str] = ()) -> None:
        graph = values[0].graph
        shown = [Tensor(f"shown:{number}", value.dtype, ()) for number, value in enumerate(values)]
        nodes = graph.live_nodes((value.name for value in values), {*graph.declared, *given})
        for value, tensor in zip(values, shown, strict=True):
            nodes.append(onnx.helper.make_node("Identity", [value.name], [tensor.name], tensor.name))
        read = {name for node in nodes for name in reads(node)}
        stand_ins = [
            Tensor(name, graph.dtype_of(name), ()) for name in given if name in read and name not in graph.declared
        ]
        piece, scratch = graph.piece(nodes, shown, stand_ins), _scratch(graph)
        (scratch.path / "model.onnx").write_bytes(piece.model(scratch.store).SerializeToString())
        self._session = open_session(str(scratch.path / "model.onnx"), threads=1)
        self.inputs, self._outputs = ([tensor.name for tensor in side] for side in (piece.inputs, shown))

    def __call__(self, tensors: Tensors) -> list[Array]:
        try:
            outputs = run_session(self._session, self._outputs, {name: tensors[name] for name in self.inputs})
        except BadRequest as error:
            raise RefusedAtBuild(str(error)) from error
        return list(outputs.values())
