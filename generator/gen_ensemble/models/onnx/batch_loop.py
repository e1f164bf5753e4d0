"""Puts an ONNX model inside a loop that gives it batches of the size that it takes. See `models/rebatched.py`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from gen_ensemble.codegen.subgraph import declare, stored_model, walk
from gen_ensemble.errors import SpecError
from gen_ensemble.models.signature import BatchLoop
from gen_ensemble.repository.steps import Step

# The first with Range.
_LEAST_OPSET = 11
# Each name that the loop adds starts with this.
_OWN = "batches/"


class _Nodes(list[onnx.NodeProto]):
    """Nodes in the order in which they run. `Graph` is of no use here, since these keep the model's own opset."""

    def __init__(self, label: str) -> None:
        self._label = label

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: object) -> str:
        name = f"{_OWN}{self._label}{len(self)}"
        self.append(helper.make_node(operator, inputs, [output or name], name, **attributes))  # type: ignore[arg-type]
        return output or name

    def constant(self, value: int | list[int]) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))


def looped(step: Step, loop: BatchLoop) -> Step:
    """Return the step with a model that has the step's own inputs and outputs, which take any number of rows."""
    model = stored_model(step.files)
    if any(entry.domain in ("", "ai.onnx") and entry.version < _LEAST_OPSET for entry in model.opset_import):
        cause = "the model takes only batches of one size, and its opset is too old for a loop over those"
        raise SpecError(cause, f"Export it with opset {_LEAST_OPSET} or later.", key=("model", "path"))
    if not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", _LEAST_OPSET))
    graph = model.graph
    by_row = [tensor.name for tensor in step.inputs if tensor.name not in loop.shared]
    inner = {name: f"{_OWN}one/{name}" for name in (*by_row, *(tensor.name for tensor in step.outputs))}
    for node in walk(graph.node):
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]

    nodes = _Nodes("outer")
    zero = nodes.constant(0)
    one = nodes.constant(1)
    rows = nodes.add("Gather", nodes.add("Shape", by_row[0]), zero)
    per_call = nodes.constant(loop.size.rows)
    if loop.size.is_minimum:
        per_call = nodes.add("Where", nodes.add("Less", rows, per_call), per_call, rows)
    positions = nodes.add("Range", zero, per_call, one)

    if loop.size.is_minimum:
        _add_call(nodes, graph, nodes.add("Mod", positions, rows), {name: inner[name] for name in by_row})
        results = [inner[tensor.name] for tensor in step.outputs]
    else:
        body = _Nodes("body")
        start = body.add("Mul", f"{_OWN}call", per_call)
        index = body.add("Mod", body.add("Add", start, positions), rows)
        _add_call(body, graph, index, {name: inner[name] for name in by_row})
        calls = nodes.add("Div", nodes.add("Add", rows, nodes.constant(loop.size.rows - 1)), per_call)
        stacks = [f"{_OWN}all/{tensor.name}" for tensor in step.outputs]
        body_graph = _loop_body(body, step, inner)
        nodes.append(helper.make_node("Loop", [calls, ""], stacks, f"{_OWN}loop", body=body_graph))
        results = [
            stack if tensor.name in loop.squeezed else _merge_first_axes(nodes, stack, len(tensor.shape) + 1)
            for tensor, stack in zip(step.outputs, stacks, strict=True)
        ]
    end = nodes.add("Reshape", rows, nodes.constant([1]))
    for tensor, result in zip(step.outputs, results, strict=True):
        nodes.add("Slice", result, nodes.constant([0]), end, nodes.constant([0]), output=tensor.name)

    whole = helper.make_graph(
        nodes,
        graph.name,
        [declare(tensor) for tensor in step.inputs],
        [declare(tensor) for tensor in step.outputs],
        graph.initializer,
        sparse_initializer=graph.sparse_initializer,
    )
    graph.CopyFrom(whole)
    # Before this version, every constant had to be listed among the inputs too.
    model.ir_version = max(model.ir_version, 4)
    return replace(step, files={**step.files, "model.onnx": model.SerializeToString()})


def _add_call(nodes: _Nodes, graph: onnx.GraphProto, index: str, inner_names: dict[str, str]) -> None:
    """Add the model's own nodes, fed with the rows at `index`."""
    for name, inner_name in inner_names.items():
        nodes.add("Gather", name, index, output=inner_name)
    nodes.extend(graph.node)


def _loop_body(nodes: _Nodes, step: Step, inner: dict[str, str]) -> onnx.GraphProto:
    goes_on = f"{_OWN}goes_on"
    inputs = [
        helper.make_tensor_value_info(f"{_OWN}call", TensorProto.INT64, []),
        helper.make_tensor_value_info(goes_on, TensorProto.BOOL, []),
    ]
    outputs = [helper.make_tensor_value_info(nodes.add("Identity", goes_on), TensorProto.BOOL, [])]
    outputs += [
        declare(replace(tensor, name=nodes.add("Identity", inner[tensor.name]), shape=())) for tensor in step.outputs
    ]
    return helper.make_graph(nodes, "one batch", inputs, outputs)


def _merge_first_axes(nodes: _Nodes, stack: str, rank: int) -> str:
    """Turn `[calls, rows of a call, ...]` into `[rows, ...]`."""
    inner_sizes = nodes.add("Slice", nodes.add("Shape", stack), nodes.constant([2]), nodes.constant([rank]))
    return nodes.add("Reshape", stack, nodes.add("Concat", nodes.constant([-1]), inner_sizes, axis=0))
