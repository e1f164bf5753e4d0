"""Runs an ensemble in this process, doing the part of Triton's core."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from pathlib import Path

from gen_ensemble import extras
from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import KEPT_ROWS, PLACES
from gen_ensemble.errors import Crashed, Error
from gen_ensemble.repository.config import as_json, read_config, versions
from gen_ensemble.runtime.refusals import refusal_from
from gen_ensemble.runtime.runners import open_runner, runner_name
from gen_ensemble.runtime.runners.base import (
    BadRequest,
    ConfiguredTensor,
    ModelLocation,
    Unavailable,
    Unloadable,
    declared,
    fits,
)
from gen_ensemble.runtime.runners.feast_client import OutOfReach

Tensors = dict[str, Array]
Reshapes = dict[str, tuple[tuple[int, ...], tuple[int, ...]]]
EXTRAS = {"pytorch": "torch", "tensorflow": "tensorflow", "nvtabular": "nvtabular"}
_STORE_ANSWERS = contextvars.ContextVar[dict[object, Tensors]]("answers of stores")


class StoreOutOfReach(Error):
    """A live table's store cannot be asked from here."""


@contextlib.contextmanager
def stores_held() -> Iterator[None]:
    """A live step that is asked for the same keys again gives the same answer, in whichever repository."""
    token = _STORE_ANSWERS.set({})
    try:
        yield
    finally:
        _STORE_ANSWERS.reset(token)


def runners(repository: Path, entry: str) -> set[str]:
    steps = read_config(repository / entry).ensemble_scheduling.step
    return {runner_name(as_json(read_config(repository / step.model_name))) for step in steps}


class Model:
    """One model folder with its runner. It checks and reshapes tensors as Triton's core would."""

    def __init__(self, folder: Path, root: str, constants: Tensors | None = None) -> None:
        self.folder = folder
        config = as_json(read_config(folder))
        self._max_batch = int(config.get("max_batch_size", 0))
        self._inputs = declared(config, "input", reshaped=False)
        self._outputs = declared(config, "output", reshaped=False)
        if not versions(folder):
            raise Error("this model has no version folder", "Build again.", where=folder)
        if (runner := runner_name(config)) in EXTRAS:
            extras.locate(EXTRAS[runner], EXTRAS[runner])
        try:
            self._runner = open_runner(config, ModelLocation(versions(folder)[-1], root, constants))
        except Unloadable as error:
            raise Error(
                f"this model does not load: {error}", "Mend that, and build again.", where=folder.name
            ) from error
        self.live_tables = self._runner.live_tables
        self._reshaped_inputs = _reshapes(self._inputs, self._runner.inputs)
        self._reshaped_outputs = _reshapes(self._runner.outputs, self._outputs)
        self._checked_signature: list[object] = []

    def run(self, inputs: Tensors) -> Tensors:
        store_answers = _STORE_ANSWERS.get(None) if self.live_tables else None
        if store_answers is None:
            return self._run(inputs)
        keys = {name: inputs[name].tolist() for name in sorted(inputs)}
        question = (self.folder.name, repr(self._outputs), repr(keys))
        if question not in store_answers:
            store_answers[question] = self._run(inputs)
        return store_answers[question]

    def _run(self, inputs: Tensors) -> Tensors:
        # Most requests of a job look like the one before, and checking each tensor costs a fifth of preprocessing.
        signature: list[object] = [(name, array.dtype, array.shape) for name, array in inputs.items()]
        if signature != self._checked_signature:
            for name, array in inputs.items():
                self._check_input(name, array)
            self._checked_signature = signature
        reshaped = _reshape(inputs, self._reshaped_inputs)
        try:
            outputs = self._runner.run(reshaped)
        except BadRequest as error:
            raise refusal_from(str(error)) from error
        except Unavailable as error:
            error_type = StoreOutOfReach if isinstance(error.__cause__, OutOfReach) else Error
            raise error_type(str(error), "Check the store, and the table's `url`, `types` and `timeout_ms`.") from error
        except Exception as error:  # from a framework, about the user's model
            reason = (str(error).strip() or type(error).__name__).splitlines()[-1]
            cause = f"{self.folder.name} failed: {reason}"
            if self.live_tables:  # No row is to blame for what a store does.
                raise Error(cause) from error
            crash = Crashed(cause)
            crash.step = self.folder.name
            raise crash from error
        return _reshape(outputs, self._reshaped_outputs)

    def _check_input(self, name: str, array: Array) -> None:
        tensor = self._inputs[name]
        if array.dtype != tensor.dtype or not fits(array.shape, tensor.shape):
            raise Error(
                f"{name} is {array.dtype} {list(array.shape)}, but the config says {tensor.dtype} {list(tensor.shape)}",
                where=self.folder,
            )
        if self._max_batch and not 0 < len(array) <= self._max_batch:
            raise Error(f"a batch holds 1 to {self._max_batch} rows, not {len(array)}", where=self.folder)


def _reshapes(sources: dict[str, ConfiguredTensor], targets: dict[str, ConfiguredTensor]) -> Reshapes:
    return {name: (source.shape, targets[name].shape) for name, source in sources.items() if source != targets[name]}


def _reshape(tensors: Tensors, reshapes: Reshapes) -> Tensors:
    """Triton has no scalars, so one becomes `[1]` unless the config asks for it."""
    tensors = {name: array if array.ndim else array.reshape(1) for name, array in tensors.items()}
    for name, (source, target) in reshapes.items():
        varying = (size for size, dim in zip(tensors[name].shape, source, strict=False) if dim < 0)
        tensors[name] = tensors[name].reshape([next(varying) if dim < 0 else dim for dim in target])
    return tensors


class Ensemble:
    def __init__(self, repository: Path, entry: str, root: str, constants: Tensors | None = None) -> None:
        """`constants` replace those of the same name in every ONNX step."""
        config = read_config(repository / entry)
        self._outputs = [tensor.name for tensor in config.output]
        # By a live table's first input: what answers in the store's place.
        self.stand_ins: dict[str, Callable[[Tensors], Tensors]] = {}
        # A build writes the steps in running order.
        self._steps = [
            (Model(repository / step.model_name, root, constants), dict(step.input_map), dict(step.output_map))
            for step in config.ensemble_scheduling.step
        ]

    def trace(self, inputs: Tensors, watch: Callable[[str, Tensors, Tensors], None] | None = None) -> Tensors:
        """Returns every tensor of the ensemble. `watch` is shown each step's name, inputs and outputs."""
        tensors = dict(inputs)
        for model, input_map, output_map in self._steps:
            step_inputs = {name: tensors[ensemble_name] for name, ensemble_name in input_map.items()}
            outputs = self._read_live(model, step_inputs, inputs) if model.live_tables else model.run(step_inputs)
            if watch:
                watch(model.folder.name, step_inputs, outputs)
            tensors.update({ensemble_name: outputs[name] for name, ensemble_name in output_map.items()})
            tensors.update({name: outputs[name] for name in (KEPT_ROWS, PLACES) if name in outputs})
        return tensors

    def _read_live(self, model: Model, step_inputs: Tensors, request: Tensors) -> Tensors:
        """The store is asked only for the tables whose columns the rows do not bring."""
        outputs = Tensors()
        keys = Tensors()
        for table in model.live_tables:
            if request.keys() >= set(table.outputs):
                outputs |= {name: request[name] for name in table.outputs}
            elif stand_in := self.stand_ins.get(table.inputs[0]):
                outputs |= stand_in(step_inputs)
            else:
                keys |= {name: step_inputs[name] for name in table.inputs}
        return outputs | model.run(keys)

    def __call__(self, inputs: Tensors) -> Tensors:
        tensors = self.trace(inputs)
        return {name: tensors[name] for name in (*self._outputs, KEPT_ROWS) if name in tensors}
