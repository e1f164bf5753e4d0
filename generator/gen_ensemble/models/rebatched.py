"""Serves a model that takes only batches of one size, or none below some size, as one that takes any number of rows.

A short batch is filled by repeating its own rows, which the model is sure to accept, and a long one is cut up. That is
right only if rows do not affect each other, which `stability` then checks as for any model.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gen_ensemble.models.onnx.batch_loop import looped
from gen_ensemble.models.signature import BatchLoop, BatchSize, Checks, Packaged, TensorModel, Tensors
from gen_ensemble.models.worker import Failed
from gen_ensemble.repository.steps import Tensor


def declared_batch_size(model: TensorModel) -> BatchSize | None:
    """Return the size with which all the inputs start, if the model's file fixes one."""
    sizes = {(argument.shape or (-1,))[0] for argument in model.arguments.values()}
    return BatchSize(sizes.pop()) if len(sizes) == 1 and min(sizes) > 0 else None


class Rebatched(TensorModel):
    def __init__(self, model: TensorModel, size: BatchSize) -> None:
        self._model = model
        self._size = size
        is_declared = declared_batch_size(model) is not None
        self.arguments = {
            name: replace(argument, shape=(-1, *argument.shape[1:])) if is_declared and argument.shape else argument
            for name, argument in model.arguments.items()
        }
        # Beside inputs that have rows, one of a fixed shape serves them all, and goes whole into each call.
        self._shared = [
            name
            for name, argument in self.arguments.items()
            if argument.shape is not None and argument.shape[:1] != (-1,)
        ]
        # The outputs that lack an axis for the rows, as after `squeeze()` in a model that takes one row.
        self._squeezed: set[str] = set()
        if size.is_minimum:
            note = f"The model needs at least {size.rows} rows, so a smaller batch is filled up by repeating its rows."
        else:
            note = f"The model takes only a batch of {size.rows}, so it runs in a loop. Any size would be faster."
        self.notes = (*model.notes, note)

    def _calls(self, inputs: Tensors) -> tuple[int, list[Tensors]]:
        """Return the number of rows, and the inputs of each call of the model."""
        rows = next(len(array) for name, array in inputs.items() if name not in self._shared)
        per_call = max(rows, self._size.rows) if self._size.is_minimum else self._size.rows
        indices = [np.arange(start, start + per_call) % rows for start in range(0, rows, per_call)]
        return rows, [
            {name: array if name in self._shared else array[index] for name, array in inputs.items()}
            for index in indices
        ]

    def run(self, inputs: Tensors) -> Tensors:
        rows, calls = self._calls(inputs)
        per_call, _ = self._calls(calls[0])
        answers = [self._model.run(call) for call in calls]
        outputs = {}
        for name, first in answers[0].items():
            parts = [answer[name] for answer in answers]
            if any(part.shape != first.shape for part in parts):
                raise Failed(f"the shape of its {name} differs from one batch of {per_call} to the next")
            if first.shape[:1] == (per_call,):
                outputs[name] = np.concatenate(parts)[:rows]
            elif per_call == 1:
                outputs[name] = np.stack(parts)
                self._squeezed.add(name)
        return outputs

    def learn(self, failure: Exception) -> bool:
        return self._model.learn(failure)

    def why_it_varies(self) -> str | None:
        return self._model.why_it_varies()

    def close(self) -> None:
        self._model.close()

    def package(self, name: str, inputs: list[Tensor], outputs: list[Tensor], checks: Checks) -> Packaged:
        def own(tensor: Tensor) -> Tensor:
            if self._size.is_minimum or tensor.name in self._shared:
                return tensor
            return replace(tensor, shape=(self._size.rows, *tensor.shape[1:]))

        own_outputs = [
            replace(tensor, shape=tensor.shape[1:]) if tensor.name in self._squeezed else own(tensor)
            for tensor in outputs
        ]
        own_checks = [(call, self._model.run(call)) for given, _ in checks for call in self._calls(given)[1]]
        packaged = self._model.package(name, list(map(own, inputs)), own_outputs, own_checks)
        fed = [
            replace(tensor, name=packaged.inputs[tensor.name]) for tensor in inputs if tensor.name in packaged.inputs
        ]
        step = replace(
            packaged.step,
            inputs=tuple(fed),
            outputs=tuple(replace(tensor, name=packaged.outputs[tensor.name]) for tensor in outputs),
        )
        shared = [packaged.inputs[key] for key in self._shared if key in packaged.inputs]
        squeezed = [packaged.outputs[key] for key in self._squeezed if key in packaged.outputs]
        loop = BatchLoop(self._size, frozenset(shared), frozenset(squeezed))
        if step.backend == "onnxruntime":
            return replace(packaged, step=looped(step, loop))
        return replace(packaged, step=self._model.looped(step, loop))
