"""Finishes the lookups of a converted model, whose ids may come straight from a request.

ONNX reads a negative id from the end of a table. Where the original would fail instead, its converter has put in a
guard, `Where(Less(ids, 0), BEYOND_ANY_TABLE, ids)`, so that the lookup fails too.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx
from onnx import helper, numpy_helper

from gen_ensemble.codegen.graph import REFUSAL
from gen_ensemble.codegen.subgraph import reads, stored_model, walk
from gen_ensemble.errors import listing
from gen_ensemble.repository.steps import Step

# It fits an int32, as ids often must.
BEYOND_ANY_TABLE = 2**31 - 1
# A trace that `export` made looks this up where the live model would have taken a path that the trace lacks.
OFF_THE_TRACE = BEYOND_ANY_TABLE - 1
_OFF_THE_TRACE_MESSAGE = "the model's Python code would take a path that was not saved; write that branch with tensors"

# Each takes its ids second, and fails if one is out of range.
_LOOKUPS = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
# Each gives only elements of its first input.
_SELECTIONS = (
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


def finish_lookups(step: Step, input_names: Mapping[str, str], never_negative: Collection[str]) -> Step:
    """Make a failed lookup a bad request, and drop the guards of inputs that are `never_negative`.

    `input_names` maps the step's name for each input to the user's.
    """
    model = stored_model(step.files)
    _drop_needless_guards(model.graph, set(never_negative))
    _name_lookups(model.graph, input_names)
    return replace(step, files={**step.files, "model.onnx": model.SerializeToString()})


def _name_lookups(graph: onnx.GraphProto, input_names: Mapping[str, str]) -> None:
    """Name each lookup node for the inputs that its ids come from.

    A runtime's error quotes the name of the node that failed, which is how a refusal reaches the client.
    """
    origins = {step_name: {name} for step_name, name in input_names.items()}
    taken = {node.name for node in walk(graph.node)}
    off_the_trace = {name for name, value in _integer_scalars(graph).items() if value == OFF_THE_TRACE}
    for node in walk(graph.node):
        if node.op_type in _LOOKUPS and origins.get(node.input[1]) and not node.name.startswith(REFUSAL):
            inputs = listing(sorted(origins[node.input[1]]), 4)
            unknown_id = f"an id in {inputs} is outside the model's table"
            node.name = REFUSAL + (_OFF_THE_TRACE_MESSAGE if node.input[1] in off_the_trace else unknown_id)
            while node.name in taken:
                node.name += " "
            taken.add(node.name)
        elif off_the_trace.intersection(node.input):
            off_the_trace.update(node.output)
        if node.op_type not in ("Shape", "Size"):
            sources = set().union(*(origins.get(name, ()) for name in reads(node)))
            origins.update(dict.fromkeys(node.output, sources))


def _drop_needless_guards(graph: onnx.GraphProto, never_negative: set[str]) -> None:
    """Remove the guards against negative ids where the ids cannot be negative, since each costs time."""
    scalars = _integer_scalars(graph)
    # The comparisons that are never true, each with the ids that it tests.
    tested_ids: dict[str, str] = {}
    for node in graph.node:
        if node.op_type == "Less" and node.input[0] in never_negative and scalars.get(node.input[1]) == 0:
            tested_ids[node.output[0]] = node.input[0]
        if node.op_type == "Where" and tested_ids.get(node.input[0]) == node.input[2] and node.input[1] in scalars:
            node.CopyFrom(helper.make_node("Identity", [node.input[2]], node.output, node.name))
        widens = node.op_type == "Cast" and helper.get_node_attr_value(node, "to") == onnx.TensorProto.INT64
        if (node.op_type in _SELECTIONS or widens) and node.input[0] in never_negative:
            never_negative.update(node.output)
    used = {name for node in graph.node for name in reads(node)} | {output.name for output in graph.output}
    unused = tested_ids.keys() - used
    for position in reversed(range(len(graph.node))):
        if unused.intersection(graph.node[position].output):
            del graph.node[position]


def _integer_scalars(graph: onnx.GraphProto) -> dict[str, int]:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {node.output[0]: node.attribute[0].t for node in walk(graph.node) if node.op_type == "Constant"}
    return {
        name: int(numpy_helper.to_array(tensor))
        for name, tensor in tensors.items()
        if tensor.data_type == onnx.TensorProto.INT64 and not tensor.dims and not tensor.external_data
    }
