"""The least model that a server can load. No ensemble fits its tensors, so it can never answer for a step."""

from __future__ import annotations

import onnx

_IN, _OUT = "gen_ensemble_stand_in", "gen_ensemble_stood_in"
_CONFIG = """name: "{name}"
backend: "onnxruntime"
input {{ name: "{given}" data_type: TYPE_FP32 dims: 1 }}
output {{ name: "{made}" data_type: TYPE_FP32 dims: 1 }}
instance_group {{ count: 1 kind: KIND_CPU }}
"""


def stand_in(name: str) -> tuple[bytes, bytes]:
    """Its graph and its config."""
    given, made = ([onnx.helper.make_tensor_value_info(one, onnx.TensorProto.FLOAT, [1])] for one in (_IN, _OUT))
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", [_IN], [_OUT])], "stand-in", given, made)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 13)], ir_version=7)
    return model.SerializeToString(), _CONFIG.format(name=name, given=_IN, made=_OUT).encode()


def is_stand_in(config: bytes) -> bool:
    return _IN.encode() in config
