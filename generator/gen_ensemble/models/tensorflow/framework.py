"""Defines `framework: tensorflow`."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from gen_ensemble import extras
from gen_ensemble.models.framework import Framework, Signs
from gen_ensemble.models.tensorflow.keys import TensorFlowKeys

if TYPE_CHECKING:
    from gen_ensemble.codegen.model_interface import Connected, Context


def _connect(context: Context, keys: TensorFlowKeys) -> Connected:
    from gen_ensemble.models.tensorflow.connect import connect

    return connect(context, keys)


def _reads(path: Path) -> list[str]:
    from google.protobuf.message import DecodeError

    extras.locate("tensorflow", "tensorflow")
    import_module("gen_ensemble.runtime.runners.tensorflow_runner")  # which imports TensorFlow quietly
    messages = import_module("tensorflow.core.protobuf.saved_model_pb2")
    try:
        saved = messages.SavedModel.FromString((path / "saved_model.pb").read_bytes())
    except (OSError, DecodeError):
        return []
    return [name for graph in saved.meta_graphs for name in graph.signature_def["serving_default"].inputs]


TENSORFLOW = Framework(
    name="tensorflow",
    keys=TensorFlowKeys,
    connect=_connect,
    found_by=Signs(suffixes=(".keras",), contents=("saved_model.pb",)),
    folder="a SavedModel folder",
    drafted_backend="tensorflow",
    reads=_reads,
    extras=("tensorflow",),
)
