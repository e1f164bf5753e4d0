"""Defines `framework: onnx`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from gen_ensemble.models.framework import Download, Framework, Signs, TensorKeys

if TYPE_CHECKING:
    from gen_ensemble.codegen.model_interface import Connected, Context


def _connect(context: Context, keys: TensorKeys) -> Connected:
    from gen_ensemble.models.onnx.connect import connect

    return connect(context, keys)


def _download(download: Download, keys: TensorKeys) -> None:
    from gen_ensemble.models.onnx.download import download_with_weights

    download_with_weights(download)


def _reads(path: Path) -> list[str]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.ModelProto.FromString((path / "model.onnx" if path.is_dir() else path).read_bytes())
    except (OSError, DecodeError):
        return []
    return [declared.name for declared in model.graph.input]


ONNX = Framework(
    name="onnx",
    keys=TensorKeys,
    connect=_connect,
    found_by=Signs(suffixes=(".onnx",)),
    named_by=Signs(contents=("model.onnx",)),
    reads=_reads,
    download=_download,
)
