"""Restores the row axis that a model which ends in `squeeze()` loses when it gets one row."""

from __future__ import annotations

from gen_ensemble.models.signature import Tensors
from gen_ensemble.repository.steps import Tensor


class RowAxes:
    """Learns each output's shape from calls with several rows, and restores it in calls with one."""

    def __init__(self) -> None:
        self._shapes: dict[object, tuple[int, ...]] = {}
        self._lost: set[str] = set()

    def restore(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        ranks = tuple(array.ndim for array in inputs.values())
        restored = dict(outputs)
        for name, array in outputs.items():
            known = self._shapes.get((ranks, name), ())
            if array.ndim >= len(known):
                self._shapes[ranks, name] = array.shape
            elif array.shape == known[1:]:
                restored[name] = array[None]
                self._lost.add(name)
        return restored

    def reshapes(self, outputs: list[Tensor]) -> dict[str, list[int]]:
        """Return the shape that the served model must give each output that can lose its row axis."""
        return {
            tensor.name: list(tensor.shape)
            for tensor in outputs
            if tensor.name in self._lost and -1 not in tensor.shape[1:]
        }
