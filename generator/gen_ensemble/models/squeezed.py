"""A model that ends in `squeeze()` loses its row axis when it gets one row."""

from __future__ import annotations

from gen_ensemble.models.signature import Tensors
from gen_ensemble.repository.steps import Tensor


class RowAxes:
    """Learns each output's shape from calls with several rows, and restores it in calls with one."""

    def __init__(self) -> None:
        self._shapes: dict[object, tuple[int, ...]] = {}
        self._lost: set[str] = set()

    def restore(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        ranks, restored = tuple(array.ndim for array in inputs.values()), dict(outputs)
        for name, array in outputs.items():
            known = self._shapes.get((ranks, name), ())
            if array.ndim >= len(known):
                self._shapes[ranks, name] = array.shape
            elif array.shape == known[1:]:
                restored[name] = array[None]
                self._lost.add(name)
        return restored

    def reshapes(self, outputs: list[Tensor]) -> dict[str, list[int]]:
        """The shapes that the served model must give these outputs."""
        return {one.name: list(one.shape) for one in outputs if one.name in self._lost and -1 not in one.shape[1:]}
