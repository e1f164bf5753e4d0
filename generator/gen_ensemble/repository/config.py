"""`config.pbtxt`, through Triton's own protobuf."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from gen_ensemble.data.columns import STRING, DType
from gen_ensemble.errors import Error
from gen_ensemble.repository.steps import Step, StepPlan, Tensor

CONFIG = "config.pbtxt"
Config = Any  # model_config_pb2.ModelConfig, which has no type stubs
PLATFORMS = {
    "onnxruntime": "onnxruntime_onnx",
    "pytorch": "pytorch_libtorch",
    "tensorflow": "tensorflow_savedmodel",
}


def wire_type(dtype: DType) -> str:
    """Returns the name in the KServe protocol."""
    return "BYTES" if dtype == STRING else dtype.name.upper().replace("FLOAT", "FP")


def _tensor(tensor: Tensor, batched: bool) -> dict[str, Any]:
    described = {
        "name": tensor.name,
        "data_type": "TYPE_" + wire_type(tensor.dtype).replace("BYTES", "STRING"),
    }
    dims = list(tensor.shape[batched:])
    if dims or not batched:
        return {**described, "dims": dims or [1]}
    return {**described, "dims": [1], "reshape": {"shape": []}}


def parse_fields(fields: Mapping[str, Any]) -> Config:
    """Raises ValueError on an unknown field or a wrong type."""
    try:
        return json_format.ParseDict(fields, model_config_pb2.ModelConfig())
    except (json_format.ParseError, TypeError) as error:
        raise ValueError(str(error)) from error


def step_config(step: Step) -> Config:
    batched = step.max_batch_size > 0
    group = {"count": step.instances, "kind": f"KIND_{step.device.upper()}"}
    if step.parameter_server:
        group["gpus"] = step.parameter_server["deployed_device_list"]
    config = parse_fields(
        {
            "name": step.name,
            "backend": step.backend,
            "platform": PLATFORMS.get(step.backend, ""),
            "max_batch_size": step.max_batch_size,
            "input": [_tensor(tensor, batched) for tensor in step.inputs],
            "output": [_tensor(tensor, batched) for tensor in step.outputs],
            "instance_group": [group],
            "parameters": {name: {"string_value": value} for name, value in step.parameters.items()},
            **({"dynamic_batching": {}} if step.dynamic_batching else {}),
        }
    )
    extra = parse_fields(step.config)
    for name in ("instance_group", "model_warmup"):  # merging would append to these
        if getattr(extra, name):
            config.ClearField(name)
    config.MergeFrom(extra)
    # That backend adds dynamic batching to any model that has a batch axis and no scheduler.
    if step.backend == "tensorflow" and batched and not config.HasField("dynamic_batching"):
        _spell_out_batch_axis(config)
    return config


def _spell_out_batch_axis(config: Config) -> None:
    """Returns the same tensors, in a model that Triton cannot batch."""
    config.max_batch_size = 0
    for tensor in (*config.input, *config.output):
        tensor.dims.insert(0, -1)
        if tensor.HasField("reshape"):
            tensor.reshape.shape.insert(0, -1)
    for sample in config.model_warmup:
        sample.batch_size = min(sample.batch_size, 1)
        for given in sample.inputs.values():
            given.dims.insert(0, 1)


def ensemble_config(plan: StepPlan) -> Config:
    steps = [
        {
            "model_name": wired.step.name,
            "model_version": -1,
            "input_map": wired.inputs,
            "output_map": wired.outputs,
        }
        for wired in plan.steps
    ]
    # It does not batch: a list's values, and the results, have other lengths than the request's rows.
    return parse_fields(
        {
            "name": plan.entry,
            "platform": "ensemble",
            "input": [_tensor(tensor, False) for tensor in plan.inputs],
            "output": [_tensor(tensor, False) for tensor in plan.outputs],
            "ensemble_scheduling": {"step": steps},
        }
    )


def config_bytes(config: Config) -> bytes:
    return text_format.MessageToString(config, as_utf8=True, use_short_repeated_primitives=True).encode()


def write_config(config: Config, model: Path) -> None:
    (model / CONFIG).write_bytes(config_bytes(config))


def parse_config(data: bytes, where: object) -> Config:
    try:
        return copy.deepcopy(_parsed(data.decode()))
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise Error(f"Triton cannot parse this file: {error}", "Mend that line.", where=where) from error


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> Config:
    """The parser is pure Python, and a build reads each config several times."""
    return text_format.Parse(text, model_config_pb2.ModelConfig())


def read_config(model: Path) -> Config:
    path = model / CONFIG
    try:
        return parse_config(path.read_bytes(), path)
    except OSError as error:
        raise Error(f"cannot read this file: {error.strerror}", "Restore it, or build again.", where=path) from error


def as_json(config: Config) -> dict[str, Any]:
    """Returns the form in which Triton hands a config to a backend."""
    return dict(json_format.MessageToDict(config, preserving_proto_field_name=True))


def versions(model: Path) -> list[Path]:
    """Returns the version folders that Triton would see, oldest first."""
    found = (path for path in model.iterdir() if path.is_dir() and path.name.isdecimal())
    return sorted((path for path in found if path.name == str(int(path.name))), key=lambda path: int(path.name))
