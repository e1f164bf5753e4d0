"""The shapes of a piece's values, by ONNX's own inference."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
from onnx import helper

from gen_ensemble.codegen.subgraph import MappedConstant, Subgraph, declare
from gen_ensemble.data.columns import DType
from gen_ensemble.repository.steps import Tensor

Shape = tuple[int, ...]
# These keep their input's shape. ONNX does not know the first, and the second's table would be copied for nothing.
_ELEMENTWISE = ("MurmurHash3", "LabelEncoder")


def infer_shapes(piece: Subgraph, known: Mapping[str, Shape], dtypes: Mapping[str, DType]) -> dict[str, Shape]:
    """-1 is a size that varies. A value whose rank cannot be told is left out."""
    tables = {name: one for name, one in piece.constants.items() if isinstance(one, MappedConstant)}
    nodes = [_simplified(node, dtypes) for node in piece.nodes]
    inputs = (*piece.inputs, *(Tensor(name, one.dtype, one.shape) for name, one in tables.items()))
    small = {name: one for name, one in piece.constants.items() if name not in tables}
    model = Subgraph(nodes, small, inputs, ()).model(lambda name, table: onnx.TensorProto())
    made = {name for node in nodes for name in node.output}
    model.graph.value_info.extend(declare(Tensor(name, dtypes[name], known[name])) for name in made & set(known))
    return {
        one.name: tuple(size.dim_value if size.HasField("dim_value") else -1 for size in one.type.tensor_type.shape.dim)
        for one in onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
        if one.type.tensor_type.HasField("shape")
    }


def _simplified(node: onnx.NodeProto, dtypes: Mapping[str, DType]) -> onnx.NodeProto:
    if node.op_type not in _ELEMENTWISE:
        return node
    return helper.make_node("Cast", node.input, node.output, to=helper.np_dtype_to_tensor_dtype(dtypes[node.output[0]]))
