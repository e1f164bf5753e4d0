"""Keeps the operations that have a lowering away from tf2onnx, and writes their lowerings into its result.

`Splicer.claim` lowers each such operation to a small ONNX graph, called a fragment, and leaves a placeholder node that
tf2onnx passes through. Afterwards `Splicer.expand` replaces each placeholder by its fragment.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gen_ensemble.codegen.graph import REFUSAL, Graph, Value
from gen_ensemble.data.columns import INT64, Array, DType
from gen_ensemble.models.tensorflow import corrections, counting, encoding, ragged, sparse  # noqa: F401 (they register)
from gen_ensemble.models.tensorflow.site import LOWERINGS, Declined, TensorFlowOp
from gen_ensemble.repository.instances import TABLES_FILE

DOMAIN = "gen_ensemble"


def layer_of(name: str) -> str:
    """Return the path of the layers that a node belongs to. Its name has that path, mixed with inlined calls."""
    scopes = [scope for scope in name.split("/") if "PartitionedCall" not in scope]
    return "/".join(scopes[:-1] or scopes)


def _source(node: Any) -> Any:
    while node is not None and node.type == "Identity":
        node = node.inputs[0]
    return node


def _dtype(graph: Any, name: str) -> DType:
    """Return a tensor's type. Resources and variants have none, and get int64 since no lowering reads them."""
    code = graph.get_dtype(name)
    return np.dtype(helper.tensor_dtype_to_np_dtype(code)) if code else INT64


class Splicer:
    def __init__(self, tables: Mapping[bytes, tuple[Array, Array]], scratch: Path) -> None:
        self._tables = tables
        self._scratch = scratch
        self._fragments: list[onnx.GraphProto] = []
        self._names: set[str] = set()
        # What each node was in TensorFlow, by name.
        self.kinds: dict[str, str] = {}

    def claim(self, graph: Any, nodes: list[Any]) -> list[Any]:
        """Replace each node that can be lowered by a placeholder with its fragment's number.

        This is a tf2onnx rewriter.
        """
        self.kinds.update({node.name: node.type for node in nodes})
        for node in nodes:
            if node.type not in LOWERINGS or node.need_skip():
                continue
            self._bypass_as_string(graph, node)
            op = self._describe_op(graph, node)
            try:
                results = LOWERINGS[node.type](op)
            except Declined:
                continue
            fragment = self._fragment(
                [result.cast(dtype) for result, dtype in zip(results, op.output_types, strict=True)]
            )
            graph.replace_inputs(
                node, [node.input[int(declared.name.removeprefix("in"))] for declared in fragment.input]
            )
            node.attr.clear()
            node.set_attr("fragment", len(self._fragments))
            node.type = "Lowered"
            node.domain = DOMAIN
            node.skip_conversion = True
            self._fragments.append(fragment)
        return nodes

    def _bypass_as_string(self, graph: Any, node: Any) -> None:
        """Make a node that hashes an integer's text read the integer itself.

        ONNX cannot read the bytes of a string, but those of an integer's text can be worked out.
        """
        text = _source(node.inputs[0]) if node.type.startswith("StringToHashBucket") else None
        plain = text is not None and text.type == "AsString" and text.get_attr_value("width", -1) < 0
        if plain and text is not None and _dtype(graph, text.input[0]).kind == "i":
            graph.replace_inputs(node, [text.input[0]])

    def _describe_op(self, graph: Any, node: Any) -> TensorFlowOp:
        def constant(index: int) -> Array | None:
            source = _source(node.inputs[index])
            return np.asarray(source.get_tensor_value(as_list=False)) if source and source.is_const() else None

        fragment = Graph()
        first = _source(node.inputs[0])
        return TensorFlowOp(
            node.type,
            layer_of(node.name),
            [fragment.input(f"in{number}", _dtype(graph, name), ()) for number, name in enumerate(node.input)],
            [graph.get_shape(name) for name in node.input],
            constant,
            {name: helper.get_attribute_value(attribute) for name, attribute in node.attr.items()},
            [_dtype(graph, name) for name in node.output],
            self._tables.get(first.get_attr_value("shared_name")) if first else None,
        )

    def _fragment(self, results: Sequence[Value]) -> onnx.GraphProto:
        for number, value in enumerate(results):
            value.graph.output(f"out{number}", value, ())
        results[0].graph.whole().save(self._scratch / "fragment.onnx")
        fragment = onnx.load(self._scratch / "fragment.onnx").graph
        (self._scratch / TABLES_FILE).unlink(missing_ok=True)
        return fragment

    def expand(self, graph: onnx.GraphProto) -> None:
        """Replace each placeholder by its fragment, in the graph and in its branches and loop bodies."""
        nodes = []
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self.expand(attribute.g)
            if node.domain == DOMAIN:
                nodes += self._inlined_nodes(self._fragments[node.attribute[0].i], node, graph)
            else:
                nodes.append(node)
        graph.ClearField("node")
        graph.node.extend(nodes)

    def enforce(self, graph: onnx.GraphProto, checks: Mapping[str, str]) -> None:
        """Turn the outputs that `checks` names, which are conditions, into refusals with those messages."""
        outputs = [output for output in graph.output if output.name not in checks]
        graph.ClearField("output")
        graph.output.extend(outputs)
        if not checks:
            return
        # The runtime runs every node that an output needs, so one output can carry all the checks.
        carrier = outputs[0]
        fragment = Graph()
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [f"{name} unchecked" if name == carrier.name else name for name in names]
        value = fragment.input("in", np.dtype(helper.tensor_dtype_to_np_dtype(carrier.type.tensor_type.elem_type)), ())
        for number, message in enumerate(checks.values()):
            value = value.unless(~fragment.input(f"in{number}", np.dtype(bool), ()), message)
        call = helper.make_node("Lowered", [f"{carrier.name} unchecked", *checks], [carrier.name], "checks")
        graph.node.extend(self._inlined_nodes(self._fragment([value]), call, graph))

    def _inlined_nodes(
        self, fragment: onnx.GraphProto, call: onnx.NodeProto, graph: onnx.GraphProto
    ) -> list[onnx.NodeProto]:
        """Return the fragment's nodes, under names that are unique in the model. Its constants are added to `graph`."""
        copy = onnx.GraphProto()
        prefix = f"lowered{len(self._names)}"
        copy.CopyFrom(fragment)
        outer_names = dict(
            zip((declared.name for declared in (*copy.input, *copy.output)), (*call.input, *call.output), strict=True)
        )
        for constant in copy.initializer:
            constant.name = prefix + constant.name
        graph.initializer.extend(copy.initializer)
        for node in copy.node:
            for names in (node.input, node.output):
                names[:] = [outer_names.get(name, prefix + name) for name in names]
            if not node.name.startswith(REFUSAL):
                node.name = f"{call.name} {prefix}{node.name}"
            while node.name in self._names:
                node.name += " "
            self._names.add(node.name)
        return list(copy.node)
