"""Guards the embedding tables of a user's own ONNX file against negative ids. See `models/lookups.py`.

The file no longer tells whether its original failed on such an id, as an embedding layer does, or counted from the end.
Counting from the end would serve the id -1 as the last user, so the guard is the default.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gen_ensemble.codegen.subgraph import reads
from gen_ensemble.models.lookups import BEYOND_ANY_TABLE, SELECTIONS, constants_of

# The first in which Where exists, and Less takes integers.
_LEAST_OPSET = 9
# None of these gives a negative number unless it is given one.
_KEEPING_THE_SIGN = ("Add", "Concat")


def guard_embeddings(model: onnx.ModelProto, inputs: Collection[str]) -> bool:
    """Make each lookup in a constant table fail on a negative id from `inputs`, and return whether there was one.

    An id that the model computes, such as `ids - 1`, is left alone, since it may be meant to count from the end.
    """
    if any(entry.domain in ("", "ai.onnx") and entry.version < _LEAST_OPSET for entry in model.opset_import):
        return False
    guarding = _Guarding(model.graph, inputs)
    guarding.visit(model.graph)
    return guarding.count > 0


class _Guarding:
    def __init__(self, graph: onnx.GraphProto, inputs: Collection[str]) -> None:
        self.count = 0
        self._constants = constants_of(graph)
        # The values that can be negative only if one of the inputs is.
        self._ids = set(inputs)
        # The values that differ between requests, and so are no embedding table.
        self._variables: set[str] = set()

    def visit(self, graph: onnx.GraphProto) -> None:
        self._variables.update(value.name for value in graph.input if value.name not in self._constants)
        position = 0
        for node in list(graph.node):
            for attribute in node.attribute:
                self.visit(attribute.g)
            if node.op_type == "Gather" and node.input[0] not in self._variables and node.input[1] in self._ids:
                for guard in self._guard(node):
                    graph.node.insert(position, guard)
                    position += 1
            position += 1
            if self._passes_ids_on(node):
                self._ids.update(node.output)
            if self._variables.intersection(reads(node)):
                self._variables.update(node.output)

    def _passes_ids_on(self, node: onnx.NodeProto) -> bool:
        if node.op_type in (*SELECTIONS, "Cast"):
            return node.input[0] in self._ids
        if node.op_type not in _KEEPING_THE_SIGN or self._ids.isdisjoint(node.input):
            return False
        return all(name in self._ids or self._is_never_negative(name) for name in node.input)

    def _is_never_negative(self, name: str) -> bool:
        tensor = self._constants.get(name)
        if tensor is None or tensor.external_data or tensor.data_type == onnx.TensorProto.STRING:
            return False
        return bool((numpy_helper.to_array(tensor) >= 0).all())

    def _guard(self, lookup: onnx.NodeProto) -> list[onnx.NodeProto]:
        """Return the nodes that replace the lookup's negative ids, and make it read their result."""
        self.count += 1
        zero, beyond, wide, negative, guarded = (
            f"guard{self.count}/{name}" for name in ("zero", "beyond", "wide", "negative", "ids")
        )
        ids = lookup.input[1]
        lookup.input[1] = guarded
        self._variables.add(guarded)
        return [
            helper.make_node("Constant", [], [zero], value=numpy_helper.from_array(np.array(0))),
            helper.make_node("Constant", [], [beyond], value=numpy_helper.from_array(np.array(BEYOND_ANY_TABLE))),
            helper.make_node("Cast", [ids], [wide], to=onnx.TensorProto.INT64),
            helper.make_node("Less", [wide, zero], [negative]),
            helper.make_node("Where", [negative, beyond, wide], [guarded]),
        ]
