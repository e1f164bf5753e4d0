"""A model that maps tensors to tensors, as the wiring sees it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from gen_ensemble.data.columns import Array, DType
from gen_ensemble.errors import SpecError
from gen_ensemble.repository.steps import Step, Tensor

Tensors = dict[str, Array]
# Inputs, with the original's answers to them.
Checks = list[tuple[Tensors, Tensors]]


@dataclass(frozen=True)
class Argument:
    """A model input. None is what the file does not tell."""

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
    """The step, with its own names for the model's inputs and outputs."""

    step: Step
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    # Whether the backend gives each request of a batch its own answers.
    joins: bool = True
    # Whether the step is a conversion to ONNX.
    converted: bool = False


class ConversionCrashed(SpecError):
    """The converted model crashed its runtime on an input that the original takes."""


class TensorModel(ABC):
    arguments: dict[str, Argument]
    notes: tuple[str, ...] = ()
    # The number of rows that it was traced with, where its file tells.
    example_rows: int | None = None

    @abstractmethod
    def run(self, inputs: Tensors) -> Tensors:
        """The original, in its own framework."""

    @abstractmethod
    def package(self, name: str, inputs: list[Tensor], outputs: list[Tensor], checks: Checks) -> Packaged:
        """The step that serves these of its tensors. It does not batch yet."""

    def learn(self, failure: Exception) -> bool:
        """Whether a failed run has revealed another argument."""
        return False

    def why_it_varies(self) -> str | None:
        """Return advice for a model that has just given two answers to one input, if the cause can be told."""
        return None

    def close(self) -> None:  # noqa: B027  (most models hold nothing)
        """End the process that runs the model, if there is one. A later run starts another."""
