"""Infers the shapes of a subgraph's values, with ONNX's own inference."""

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


def infer_shapes(subgraph: Subgraph, known: Mapping[str, Shape], dtypes: Mapping[str, DType]) -> dict[str, Shape]:
    """Return each value's shape, in which -1 is a size that varies. A value of unknown rank is left out."""
    tables = {name: constant for name, constant in subgraph.constants.items() if isinstance(constant, MappedConstant)}
    nodes = [_simplified(node, dtypes) for node in subgraph.nodes]
    # Inference needs only the tables' shapes, so they are declared as inputs and never read.
    inputs = (*subgraph.inputs, *(Tensor(name, constant.dtype, constant.shape) for name, constant in tables.items()))
    small_constants = {name: constant for name, constant in subgraph.constants.items() if name not in tables}
    model = Subgraph(nodes, small_constants, inputs, ()).model(lambda name, table: onnx.TensorProto())
    made = {name for node in nodes for name in node.output}
    model.graph.value_info.extend(declare(Tensor(name, dtypes[name], known[name])) for name in made & set(known))
    return {
        value.name: tuple(
            size.dim_value if size.HasField("dim_value") else -1 for size in value.type.tensor_type.shape.dim
        )
        for value in onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
        if value.type.tensor_type.HasField("shape")
    }


def _simplified(node: onnx.NodeProto, dtypes: Mapping[str, DType]) -> onnx.NodeProto:
    if node.op_type not in _ELEMENTWISE:
        return node
    return helper.make_node("Cast", node.input, node.output, to=helper.np_dtype_to_tensor_dtype(dtypes[node.output[0]]))
