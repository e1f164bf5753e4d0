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
from gen_ensemble.models.tensorflow.child import JobFailed, output_name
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
        """Raise one error that names every operation that failed, with its layers.

        `kinds` has each node's operation.
        """
        layers: dict[str, set[str]] = {}
        for name in self.nodes:
            layers.setdefault(kinds.get(name, "an operation"), set()).add(layer_of(name))
        if layers:
            named = (f"{kind} in {', '.join(sorted(layers[kind]))}" for kind in sorted(layers))
            raise JobFailed("these operations have no conversion: " + "; ".join(named))


def _shape_lookups(definition: Any) -> None:
    """Restore the shapes of table lookups, which are those of their keys. Freezing the graph forgets them.

    One lookup's result may be the next one's keys, so this can take several rounds.
    """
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
    """Return a message for each of Keras's input checks that can be converted, by its condition's name.

    tf2onnx would drop these checks.
    """
    known = {*handler.tf_op.create_mapping(_OPSET, []), *LOWERINGS}
    convertible = set()
    found = {}
    for op in graph.get_operations():
        if all(tensor.op in convertible for tensor in op.inputs) and op.type in known:
            convertible.add(op)
        if op.type == "Assert" and op.inputs[0].op in convertible and not tf.get_static_value(op.inputs[0]):
            layer = layer_of(op.name).rpartition("/Assert")[0] or layer_of(op.name)
            found[tf.identity(op.inputs[0], "asserted").name] = f"{layer} does not accept one of the values"
    return found


def _optimized(graph: Any) -> Any:
    """Optimize the graph, first without tf2onnx's guard against a pass that fails.

    That guard copies the graph before each pass, which takes longer than the passes do.
    """
    try:
        return optimizer.optimize_graph(copy.deepcopy(graph), catch_errors=False)
    except Exception:  # whatever it would have caught
        return optimizer.optimize_graph(graph)


def job(source: str, signature: str, target: str) -> None:
    """Convert a signature of the SavedModel at `source`, and write the ONNX file `target`."""
    # tf2onnx keeps nodes in sets, so their addresses would decide which of two equal constants survives.
    Node.__hash__ = lambda node: hash(node.name)
    loaded = tf.saved_model.load(source)
    function = loaded.signatures[signature]
    # A function's outputs are in the order of their sorted names.
    input_names = list(arguments(function))
    output_names = sorted(function.structured_outputs)
    inputs = [tensor.name for tensor in arguments(function).values()]
    outputs = [tensor.name for tensor in function.outputs]
    names = dict(
        zip(inputs + outputs, input_names + [output_name(name, input_names) for name in output_names], strict=True)
    )
    definition, tables = tf_loader.from_trackable(loaded, function, inputs, outputs, False)
    # The optimizer does not promise an order.
    definition.node.sort(key=lambda node: node.name)
    _shape_lookups(definition)
    wide.fix_widths(definition)
    definition = wide.sparsify(definition)

    splicer = Splicer(tables, Path(target).parent)
    failures = _Failures()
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
