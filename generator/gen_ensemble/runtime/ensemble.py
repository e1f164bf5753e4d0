"""Runs an ensemble in this process, doing the part of Triton's core."""

from __future__ import annotations

from pathlib import Path

from gen_ensemble import extras
from gen_ensemble.columns import Array
from gen_ensemble.errors import Error
from gen_ensemble.plan.contract import KEPT_ROWS
from gen_ensemble.repository.config import as_json, read_config, versions
from gen_ensemble.runtime.runners import RUNNER_PARAMETER, open_runner
from gen_ensemble.runtime.runners.base import BadRequest, Declared, Place, Unloadable, declared, fits

Tensors = dict[str, Array]
_EXTRAS = {"pytorch": "torch", "tensorflow": "tensorflow", "nvtabular": "nvtabular"}


class Refused(Error):
    """The rows of a request are at fault, so other rows may still succeed."""


class TooLarge(Refused):
    """Fewer rows may fit."""


class Model:
    def __init__(self, folder: Path, root: str) -> None:
        self.folder = folder
        config = as_json(read_config(folder))
        self._max_batch = int(config.get("max_batch_size", 0))
        self._inputs, self._outputs = (declared(config, side, reshaped=False) for side in ("input", "output"))
        if not versions(folder):
            raise Error("this model has no version folder", "Build again.", where=folder)
        runner = config.get("parameters", {}).get(RUNNER_PARAMETER, {}).get("string_value", config.get("backend"))
        if runner in _EXTRAS:
            extras.locate(_EXTRAS[runner], _EXTRAS[runner])
        try:
            self._runner = open_runner(config, Place(versions(folder)[-1], root))
        except Unloadable as error:
            raise Error(
                f"this model does not load: {error}", "Mend that, and build again.", where=folder.name
            ) from error

    def run(self, inputs: Tensors) -> Tensors:
        admitted = {name: self._admit(name, array) for name, array in inputs.items()}
        try:
            outputs = self._runner.run(admitted)
        except BadRequest as error:
            raise Refused(str(error)) from error
        except Exception as error:  # from a framework, about the user's model
            raise Refused(f"{self.folder.name} failed: {str(error).strip().splitlines()[-1]}") from error
        return {
            name: _reshape(array, self._runner.outputs[name], self._outputs[name]) for name, array in outputs.items()
        }

    def _admit(self, name: str, array: Array) -> Array:
        tensor = self._inputs[name]
        if array.dtype != tensor.dtype or not fits(array.shape, tensor.shape):
            raise Error(
                f"{name} is {array.dtype} {list(array.shape)}, but the config says {tensor.dtype} {list(tensor.shape)}",
                where=self.folder,
            )
        if self._max_batch and not 0 < len(array) <= self._max_batch:
            raise Error(f"a batch holds 1 to {self._max_batch} rows, not {len(array)}", where=self.folder)
        return _reshape(array, tensor, self._runner.inputs[name])


def _reshape(array: Array, source: Declared, target: Declared) -> Array:
    if source.shape == target.shape:
        return array if array.ndim else array.reshape(1)
    varying = (size for size, dim in zip(array.shape, source.shape, strict=True) if dim < 0)
    return array.reshape([next(varying) if dim < 0 else dim for dim in target.shape])


class Ensemble:
    def __init__(self, repository: Path, entry: str, root: str) -> None:
        config = read_config(repository / entry)
        self._outputs = [tensor.name for tensor in config.output]
        # A build writes the steps in running order.
        self._steps = [
            (Model(repository / step.model_name, root), dict(step.input_map), dict(step.output_map))
            for step in config.ensemble_scheduling.step
        ]

    def trace(self, inputs: Tensors) -> Tensors:
        """Every tensor of the ensemble, those between its steps included."""
        tensors = dict(inputs)
        for model, input_map, output_map in self._steps:
            outputs = model.run({own: tensors[shared] for own, shared in input_map.items()})
            tensors.update({shared: outputs[own] for own, shared in output_map.items()})
            if KEPT_ROWS in outputs:
                tensors[KEPT_ROWS] = outputs[KEPT_ROWS]
        return tensors

    def __call__(self, inputs: Tensors) -> Tensors:
        tensors = self.trace(inputs)
        return {name: tensors[name] for name in (*self._outputs, KEPT_ROWS) if name in tensors}
