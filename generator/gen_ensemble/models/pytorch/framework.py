"""Defines `framework: pytorch`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from gen_ensemble.models.framework import Drafting, Framework, Signs, TensorKeys, quoted

if TYPE_CHECKING:
    from gen_ensemble.codegen.model_interface import Connected, Context


def _connect(context: Context, keys: TensorKeys) -> Connected:
    from gen_ensemble.models.pytorch.connect import connect

    return connect(context, keys)


def _draft(drafting: Drafting) -> list[str]:
    from gen_ensemble.models.pytorch.exported_config import pytorch_inputs

    inputs = pytorch_inputs(drafting.path)
    if not inputs:
        return []
    lines = [f"  {quoted(tensor)}: {quoted(settings)}" for tensor, settings in inputs.items()]
    return ["inputs:  # as the model's config.pbtxt had them", *lines]


def _reads(path: Path) -> set[str]:
    from gen_ensemble.models.pytorch.exported_config import read_tensors

    return read_tensors(path) if path.suffix == ".pt" else set()


PYTORCH = Framework(
    name="pytorch",
    keys=TensorKeys,
    connect=_connect,
    found_by=Signs(suffixes=(".pt", ".pt2")),
    # Checkpoints and other files end like this too.
    named_by=Signs(suffixes=(".pth", ".ts", ".ckpt", ".bin", ".safetensors")),
    draft=_draft,
    drafted_backend="pytorch",
    reads=_reads,
    extras=("torch",),
)
