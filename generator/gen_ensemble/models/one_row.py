"""Wraps a model that was exported with a batch size of one, so that the build can try it on several rows."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gen_ensemble.models.signature import Checks, Packaged, TensorModel, Tensors
from gen_ensemble.repository.steps import Tensor


def takes_one_row(model: TensorModel) -> bool:
    return all((argument.shape or ())[:1] == (1,) for argument in model.arguments.values())


def _split_rows(tensors: Tensors) -> list[Tensors]:
    rows = len(next(iter(tensors.values())))
    return [{name: array[row : row + 1] for name, array in tensors.items()} for row in range(rows)]


class OneRow(TensorModel):
    """Runs the wrapped model once for each row, and joins its answers."""

    def __init__(self, model: TensorModel) -> None:
        self._model = model
        self.arguments = {
            name: replace(argument, shape=(-1, *(argument.shape or ())[1:]))
            for name, argument in model.arguments.items()
        }
        self.notes = (*model.notes, "The model takes one row for each call. A dynamic first axis would lift that.")

    def run(self, inputs: Tensors) -> Tensors:
        answers = [self._model.run(row) for row in _split_rows(inputs)]
        return {name: np.concatenate([np.atleast_1d(answer[name]) for answer in answers]) for name in answers[0]}

    def why_it_varies(self) -> str | None:
        return self._model.why_it_varies()

    def package(self, name: str, inputs: list[Tensor], outputs: list[Tensor], checks: Checks) -> Packaged:
        inputs = [replace(tensor, shape=(1, *tensor.shape[1:])) for tensor in inputs]
        outputs = [replace(tensor, shape=(1, *tensor.shape[1:])) for tensor in outputs]
        row_checks = [
            pair for given, expected in checks for pair in zip(_split_rows(given), _split_rows(expected), strict=True)
        ]
        return self._model.package(name, inputs, outputs, row_checks)
