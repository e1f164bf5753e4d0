"""Converts a SavedModel with tf2onnx. It runs as a child process: see `child.py`."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnx import helper
from tf2onnx import handler, optimizer, tf_loader, tfonnx
from tf2onnx.graph import Node

from gen_ensemble.models.tensorflow import wide
from gen_ensemble.models.tensorflow.child import Refused, output_name
from gen_ensemble.models.tensorflow.site import LOWERINGS
from gen_ensemble.models.tensorflow.splice import DOMAIN, Splicer, layer_of
from gen_ensemble.runtime.runners.tensorflow_runner import arguments, tf

_OPSET = 18


class _Failures(logging.Handler):
    """tf2onnx logs each node that it cannot convert, but raises for one at most."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.nodes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if str(record.msg).startswith(("Tensorflow op [", "Failed to convert node")) and isinstance(record.args, tuple):
            self.nodes.append(str(record.args[0]))

    def refuse(self, kinds: Mapping[str, str]) -> None:
        layers: dict[str, set[str]] = {}
        for name in self.nodes:
            layers.setdefault(kinds.get(name, "an operation"), set()).add(layer_of(name))
        if layers:
            named = (f"{kind} in {', '.join(sorted(layers[kind]))}" for kind in sorted(layers))
            raise Refused("these operations have no conversion: " + "; ".join(named))


def _shape_lookups(definition: Any) -> None:
    """Freezing forgets that a lookup's result has the shape of its keys. Each one's may tell the next one's."""
    pending = [node for node in definition.node if node.op == "LookupTableFindV2"]
    while pending:
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(definition, name="")
        inputs = {node.name: graph.get_operation_by_name(node.name).inputs for node in pending}
        known = {name: keys.shape for name, (_, keys, default) in inputs.items() if default.shape.rank == 0}
        ready = [node for node in pending if node.name in known and known[node.name].rank is not None]
        for node in ready:
            node.attr["_output_shapes"].list.Clear()
            node.attr["_output_shapes"].list.shape.append(known[node.name].as_proto())
        pending = [node for node in pending if node not in ready] if ready else []


def _assertions(graph: Any) -> dict[str, str]:
    """Keras's checks of its inputs, which tf2onnx would drop: a message for each condition that can be converted."""
    known = {*handler.tf_op.create_mapping(_OPSET, []), *LOWERINGS}
    convertible, found = set(), {}
    for op in graph.get_operations():
        if all(tensor.op in convertible for tensor in op.inputs) and op.type in known:
            convertible.add(op)
        if op.type == "Assert" and op.inputs[0].op in convertible and not tf.get_static_value(op.inputs[0]):
            layer = layer_of(op.name).rpartition("/Assert")[0] or layer_of(op.name)
            found[tf.identity(op.inputs[0], "asserted").name] = f"{layer} does not accept one of the values"
    return found


def _optimized(graph: Any) -> Any:
    """To survive a pass that fails, tf2onnx copies the graph before each, which takes longer than the passes."""
    try:
        return optimizer.optimize_graph(copy.deepcopy(graph), catch_errors=False)
    except Exception:  # whatever it would have caught
        return optimizer.optimize_graph(graph)


def job(source: str, signature: str, target: str) -> None:
    # tf2onnx keeps nodes in sets, so their addresses would decide which of two equal constants survives.
    Node.__hash__ = lambda node: hash(node.name)
    loaded = tf.saved_model.load(source)
    function = loaded.signatures[signature]
    # A function's outputs are in the order of their sorted names.
    taken, given = list(arguments(function)), sorted(function.structured_outputs)
    inputs, outputs = [one.name for one in arguments(function).values()], [one.name for one in function.outputs]
    names = dict(zip(inputs + outputs, taken + [output_name(name, taken) for name in given], strict=True))
    definition, tables = tf_loader.from_trackable(loaded, function, inputs, outputs, False)
    # The optimizer does not promise an order.
    definition.node.sort(key=lambda node: node.name)
    _shape_lookups(definition)
    wide.fix_widths(definition)
    definition = wide.sparsify(definition)

    splicer, failures = Splicer(tables, Path(target).parent), _Failures()
    logging.getLogger("tf2onnx").addHandler(failures)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(definition, name="")
        checks = _assertions(graph)
        try:
            converted = tfonnx.process_tf_graph(
                graph,
                opset=_OPSET,
                extra_opset=[helper.make_opsetid(DOMAIN, 1)],
                custom_rewriter=[splicer.claim],
                input_names=inputs,
                output_names=[*outputs, *checks],
                tensors_to_rename=names,
                initialized_tables=tables,
            )
        finally:
            failures.refuse(splicer.kinds)
    model = _optimized(converted).make_model("converted from TensorFlow")
    splicer.expand(model.graph)
    splicer.enforce(model.graph, checks)
    model.opset_import.remove(helper.make_opsetid(DOMAIN, 1))
    Path(target).write_bytes(model.SerializeToString())
