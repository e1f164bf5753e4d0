"""Defines `TensorModel`, the interface through which `wiring` tries and packages a model of any framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from gen_ensemble.data.columns import Array, DType
from gen_ensemble.errors import SpecError
from gen_ensemble.repository.steps import Step, Tensor

Tensors = dict[str, Array]
# Each check is a set of inputs, with the original model's answers to them.
Checks = list[tuple[Tensors, Tensors]]


@dataclass(frozen=True)
class Argument:
    """One input of a model. Its type or shape is None where the model's file does not tell it."""

    dtype: DType | None = None
    shape: tuple[int, ...] | None = None
    # The sizes are only those of the example that it was traced with.
    traced: bool = False
    # It is fed only if there is such a column.
    optional: bool = False
    # It may come straight from the request where the workflow has no such column.
    bypasses: bool = False


@dataclass(frozen=True)
class Packaged:
    """The step that serves a model. `inputs` and `outputs` map the model's names for its tensors to the step's."""

    step: Step
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    # Whether the backend gives each request of a batch its own answers.
    can_batch_requests: bool = True
    # Whether the step is a conversion to ONNX.
    converted: bool = False


@dataclass(frozen=True)
class BatchSize:
    """The number of rows that a model must be given in each call, or the least number."""

    rows: int
    is_minimum: bool = False


@dataclass(frozen=True)
class BatchLoop:
    """How a step cuts its rows into calls of its model. The names are those of the step's tensors."""

    size: BatchSize
    # The inputs that serve all rows, and go whole into each call.
    shared: frozenset[str]
    # The outputs of a model that takes one row, for which it gives no axis.
    squeezed: frozenset[str]


class ConversionCrashed(SpecError):
    """The converted model crashed its runtime on an input that the original takes."""


class TensorModel(ABC):
    """A model that maps named tensors to named tensors."""

    arguments: dict[str, Argument]
    notes: tuple[str, ...] = ()
    # The number of rows that it was traced with, where its file tells.
    example_rows: int | None = None
    # Whether it fails on a negative id just where training would have. ONNX counts from the end in every lookup.
    is_original: bool = True

    @abstractmethod
    def run(self, inputs: Tensors) -> Tensors:
        """Run the original model in its own framework, and return its outputs."""

    @abstractmethod
    def package(self, name: str, inputs: list[Tensor], outputs: list[Tensor], checks: Checks) -> Packaged:
        """Return the step that serves these of the model's tensors. The caller sets up its batching."""

    def looped(self, step: Step, loop: BatchLoop) -> Step:
        """Return the native step that `package` gave, with a loop around its model. See `rebatched.py`."""
        cause = f"the model takes only some sizes of batch, such as {loop.size.rows}"
        raise SpecError(cause, "Export it with a dynamic first axis.", key=("model", "path"))

    def learn(self, failure: Exception) -> bool:
        """Return whether a failed run has revealed another input, which is then added to `arguments`."""
        return False

    def why_it_varies(self) -> str | None:
        """Return advice for a model that has just given two answers to one input, if the cause can be told."""
        return None

    def close(self) -> None:  # noqa: B027  (most models hold nothing)
        """End the process that runs the model, if there is one. A later run starts another."""
