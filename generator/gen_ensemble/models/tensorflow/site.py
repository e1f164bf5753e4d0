"""Defines what a lowering sees of a TensorFlow operation, and the registry of lowerings.

A lowering is a function that emits ONNX nodes for one kind of operation, and returns that operation's outputs. To add
one, decorate it with `@lowers` in a module that `splice.py` imports.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import Array, DType


class Declined(Exception):
    """This use of the operation is left to tf2onnx, which converts it or reports it."""


@dataclass(frozen=True)
class TensorFlowOp:
    """One use of an operation in a TensorFlow graph. Its methods raise `Declined` if the graph does not tell enough."""

    kind: str
    # The path of the Keras layer that it belongs to, for messages.
    layer: str
    inputs: Sequence[Value]
    # The inputs' shapes. None is an unknown rank, and -1 an unknown size.
    shapes: Sequence[Sequence[int] | None]
    # This returns an input's value if that is constant.
    constant: Callable[[int], Array | None]
    attributes: Mapping[str, Any]
    output_types: Sequence[DType]
    # The keys and values of the table that it reads.
    table: tuple[Array, Array] | None = None

    def rank(self, index: int) -> int:
        if (shape := self.shapes[index]) is None:
            raise Declined
        return len(shape)

    def length(self, index: int) -> int:
        """Return the length of a 1-D input, such as a shape."""
        shape = self.shapes[index]
        if not shape or shape[0] < 0:
            raise Declined
        return shape[0]

    def weights(self, index: int) -> Value | None:
        """Return an input that holds weights, or None if there are none. TensorFlow then writes an empty tensor."""
        return None if 0 in (self.shapes[index] or ()) else self.inputs[index].reshape(-1)

    def integers(self, *indices: int) -> list[Value]:
        if any(self.inputs[index].dtype.kind != "i" for index in indices):
            raise Declined
        return [self.inputs[index] for index in indices]


Lowering = Callable[[TensorFlowOp], Sequence[Value]]
LOWERINGS: dict[str, Lowering] = {}


def lowers(*kinds: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(kinds, lowering))
        return lowering

    return register
