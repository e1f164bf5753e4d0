"""What a lowering sees of a TensorFlow operation, and the register of lowerings."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import Array, DType


class Declined(Exception):
    """This use of the operation is left to tf2onnx, which converts it or reports it."""


@dataclass(frozen=True)
class Site:
    kind: str
    layer: str
    inputs: Sequence[Value]
    # Of the inputs. None is an unknown rank, and -1 an unknown size.
    shapes: Sequence[Sequence[int] | None]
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
        """Of an input that is a shape."""
        shape = self.shapes[index]
        if not shape or shape[0] < 0:
            raise Declined
        return shape[0]

    def weights(self, index: int) -> Value | None:
        """TensorFlow writes no weights as an empty tensor."""
        return None if 0 in (self.shapes[index] or ()) else self.inputs[index].reshape(-1)

    def integers(self, *indices: int) -> list[Value]:
        if any(self.inputs[index].dtype.kind != "i" for index in indices):
            raise Declined
        return [self.inputs[index] for index in indices]


Lowering = Callable[[Site], Sequence[Value]]
LOWERINGS: dict[str, Lowering] = {}


def lowers(*kinds: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(kinds, lowering))
        return lowering

    return register
