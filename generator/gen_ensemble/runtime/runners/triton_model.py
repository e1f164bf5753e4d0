"""Presents a runner to Triton's Python backend."""

from __future__ import annotations

import gc
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import triton_python_backend_utils as triton

from . import open_runner
from .base import BadRequest, ModelLocation

if TYPE_CHECKING:
    from .base import Array, Tensors


def _decode(name: str, array: Array) -> Array:
    try:
        texts = [item.decode() for item in array.flat]
    except UnicodeDecodeError as error:
        raise BadRequest(f"{name} must hold UTF-8 text") from error
    if "\0" in "".join(texts):
        raise BadRequest(f"{name} must not hold a NUL character, at which Triton cuts strings short")
    return np.array(texts, object).reshape(array.shape)


def _encode(array: Array) -> Array:
    items = [item.encode() if isinstance(item, str) else item for item in array.flat]
    return np.array(items, object).reshape(array.shape)


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        """The `tensorflow` backend turns dynamic batching on unasked. The others leave a full config alone."""
        fields = config.as_dict()
        scheduled = "dynamic_batching" in fields or "sequence_batching" in fields
        if fields["backend"] == "tensorflow" and fields["max_batch_size"] > 1 and not scheduled:
            config.set_dynamic_batching()
        return config

    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(args["model_repository"], args["model_version"])
        location = ModelLocation(folder, os.environ.get("GEN_ENSEMBLE_ROOT"), served=True)
        # A framework's modules are never garbage. Searching them slows the start, the odd request and the stop.
        gc.disable()
        try:
            self._runner = runner = open_runner(json.loads(args["model_config"]), location)
        finally:
            gc.enable()
        gc.collect()
        gc.freeze()
        self._text_inputs = [name for name, tensor in runner.inputs.items() if tensor.dtype == object]
        self._text_outputs = [name for name, tensor in runner.outputs.items() if tensor.dtype == object]

    def execute(self, requests: list[Any]) -> list[Any]:
        inputs = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        if len(inputs) > 1 and self._runner.concatenates:
            return self._answer(inputs)
        return [response for tensors in inputs for response in self._answer([tensors])]

    def _answer(self, batch: list[Tensors]) -> list[Any]:
        """As in the native backends, a failure is that of every request in the batch."""
        try:
            return [
                triton.InferenceResponse([triton.Tensor(name, array) for name, array in outputs.items()])
                for outputs in self._run(batch)
            ]
        except BadRequest as error:
            # Servers before 23.09 have no error codes.
            code = [triton.TritonError.INVALID_ARG] if hasattr(triton.TritonError, "INVALID_ARG") else []
            failure = [f"Bad request: {error}", *code]
        except Exception as error:
            failure = [str(error)]
        return [triton.InferenceResponse([], triton.TritonError(*failure)) for _ in batch]

    def _run(self, batch: list[Tensors]) -> list[Tensors]:
        inputs = batch[0]
        if len(batch) > 1:
            inputs = {name: np.concatenate([request[name] for request in batch]) for name in inputs}
        for name in self._text_inputs:
            inputs[name] = _decode(name, inputs[name])
        outputs = self._runner.run(inputs)
        for name in self._text_outputs:
            outputs[name] = _encode(outputs[name])
        if len(batch) == 1:
            return [outputs]
        ends = np.cumsum([len(next(iter(request.values()))) for request in batch])[:-1]
        parts = {name: np.split(array, ends) for name, array in outputs.items()}
        if self._runner.repeats_strings:
            for name in self._text_outputs:
                parts[name] = [outputs[name][: len(part)] for part in parts[name]]
        return [{name: split[number] for name, split in parts.items()} for number in range(len(batch))]
