"""The plan of an ensemble. The compiler produces it and the repository writer consumes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from gen_ensemble.data.columns import DType

# A file's bytes, a file or folder to copy, or a function that writes to the path it is given.
Content = bytes | Path | Callable[[Path], None]
# Which settings under `serving` apply to a step. A live table has its own.
Role = Literal["workflow", "model", "top_k", "live"]


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: DType
    # The whole shape, with any batch axis. -1 is a size that varies.
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Step:
    """One Triton model."""

    name: str
    backend: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    # By path within the version folder.
    files: Mapping[str, Content]
    max_batch_size: int = 0
    dynamic_batching: bool = False
    device: str = "cpu"
    instances: int = 1
    parameters: Mapping[str, str] = field(default_factory=dict)
    # Other config.pbtxt fields, in the protobuf's JSON form.
    config: Mapping[str, Any] = field(default_factory=dict)
    # Pinned requirements that the image must install for it.
    packages: tuple[str, ...] = ()
    # The only version of Python that can run it.
    python: str | None = None
    # This model's entry in ps.json.
    parameter_server: Mapping[str, Any] | None = None
    role: Role = "model"


@dataclass(frozen=True)
class Wired:
    """A step, with the ensemble tensor that each of its own is connected to."""

    step: Step
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


@dataclass(frozen=True)
class StepPlan:
    entry: str
    version: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    steps: tuple[Wired, ...]
    # At the repository's root.
    files: Mapping[str, Content] = field(default_factory=dict)
