"""Takes ZipMap off a classifier's probabilities, since Triton has no type for a list of maps.

skl2onnx, onnxmltools and CatBoost add that operator by default. It only pairs each column with its class.
"""

from __future__ import annotations

import onnx
from onnx import helper

Classes = list[int] | list[str]
_OPSET = 13


def remove_zipmaps(model: onnx.ModelProto) -> dict[str, Classes]:
    """Make each ZipMap output a `[rows, classes]` tensor of the same name, and return its classes in column order."""
    graph = model.graph
    producers = {name: node for node in graph.node for name in node.output}
    zipped = {}
    for output in graph.output:
        node = producers.get(output.name)
        while node is not None and node.op_type == "Identity":
            node = producers.get(node.input[0])
        if node is not None and node.op_type == "ZipMap":
            zipped[output.name] = node
    classes = {name: _classes(node) for name, node in zipped.items()}

    for node in zipped.values():
        # ZipMap gives float32, although skl2onnx feeds it float64 for a model of that type.
        node.CopyFrom(helper.make_node("Cast", node.input, node.output, node.name, to=onnx.TensorProto.FLOAT))
    for output in graph.output:
        if output.name in classes:
            shape = [None, len(classes[output.name])]
            output.CopyFrom(helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, shape))
    if zipped:
        # These hints may still call a value a list of maps. The runtime infers them again.
        graph.ClearField("value_info")
        # CatBoost uses no standard operator, and so does not import them.
        if not any(opset.domain in ("", "ai.onnx") for opset in model.opset_import):
            model.opset_import.append(helper.make_opsetid("", _OPSET))
    return classes


def _classes(zipmap: onnx.NodeProto) -> Classes:
    attributes = {attribute.name: attribute for attribute in zipmap.attribute}
    if "classlabels_strings" in attributes:
        return [label.decode(errors="replace") for label in attributes["classlabels_strings"].strings]
    return list(attributes["classlabels_int64s"].ints)
