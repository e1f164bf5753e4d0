"""The smallest model that a server can load. No ensemble fits its tensors, so it can never answer for a step.

The follower publishes its status in such a model's config, and a switch loads one to clear a failed step from Triton.

This module also runs in the serving image, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

from gen_ensemble.deploy.releases import config_text

_INPUT = "gen_ensemble_stand_in"
_OUTPUT = "gen_ensemble_stood_in"
_CONFIG = """name: "{name}"
backend: "onnxruntime"
input {{ name: "{input}" data_type: TYPE_FP32 dims: 1 }}
output {{ name: "{output}" data_type: TYPE_FP32 dims: 1 }}
instance_group {{ count: 1 kind: KIND_CPU }}
"""


def write_placeholder(folder: Path, version: str = "1", parameters: Mapping[str, str] | None = None) -> None:
    """Writes the model that `folder` names."""
    (folder / version).mkdir(parents=True, exist_ok=True)
    (folder / version / "model.onnx").write_bytes(_identity_model())
    config = _CONFIG.format(name=folder.name, input=_INPUT, output=_OUTPUT)
    (folder / config_text.CONFIG).write_bytes(config_text.with_parameters(config, parameters or {}).encode())


def is_placeholder(config: bytes) -> bool:
    return _INPUT.encode() in config


def _identity_model() -> bytes:
    """Encodes an ONNX model by hand, since the serving image has no `onnx`. The field numbers are onnx.proto's."""
    shape = _field(1, _number(1, 1))
    one_float = _field(1, _number(1, 1) + _field(2, shape))
    node = _field(1, _INPUT.encode()) + _field(2, _OUTPUT.encode()) + _field(4, b"Identity")
    graph_input = _field(1, _INPUT.encode()) + _field(2, one_float)
    graph_output = _field(1, _OUTPUT.encode()) + _field(2, one_float)
    graph = _field(1, node) + _field(2, b"placeholder") + _field(11, graph_input) + _field(12, graph_output)
    ir_version = _number(1, 7)
    opset = _field(8, _number(2, 13))
    return ir_version + _field(7, graph) + opset


def _number(tag: int, value: int) -> bytes:
    return _varint(tag << 3) + _varint(value)


def _field(tag: int, content: bytes) -> bytes:
    return _varint(tag << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
