"""Stands in for the `tensorflow` backend."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any, Mapping

import numpy as np

from .base import Place, Runner, Unloadable, utf8

if TYPE_CHECKING:
    from .base import Tensors

# Read as TensorFlow is imported. Its failures still arrive as exceptions.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
tf: Any = importlib.import_module("tensorflow")


def signature(function: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs and the outputs, each as (dtype, shape or None if unknown)."""

    def describe(tensor: Any) -> tuple[Any, tuple[int, ...] | None]:
        shape = None if tensor.shape.rank is None else tuple(-1 if size is None else size for size in tensor.shape)
        return np.dtype(tensor.dtype.as_numpy_dtype), shape

    inputs, outputs = function.structured_input_signature[1], function.structured_outputs
    return {name: describe(one) for name, one in inputs.items()}, {name: describe(one) for name, one in outputs.items()}


def scalars(function: Any) -> list[str]:
    return [name for name, spec in function.structured_input_signature[1].items() if spec.shape.rank == 0]


def call(function: Any, inputs: Tensors) -> Tensors:
    """As the model's author would, with true scalars."""
    return feed(function, {**inputs, **{name: inputs[name].reshape(()) for name in scalars(function)}})


def feed(function: Any, inputs: Tensors) -> Tensors:
    specs = function.structured_input_signature[1]
    given = {name: tf.constant(array, specs[name].dtype) for name, array in inputs.items()}
    outputs = {name: np.asarray(tensor.numpy()) for name, tensor in function(**given).items()}
    decode = np.vectorize(bytes.decode, otypes=[object])
    return {name: decode(array) if array.dtype == object else array for name, array in outputs.items()}


class TensorFlowRunner(Runner):
    def __init__(self, config: Mapping[str, Any], place: Place) -> None:
        super().__init__(config)
        try:
            self._model = tf.saved_model.load(
                utf8(place.folder / (config.get("default_model_filename") or "model.savedmodel"))
            )
            self._function = self._model.signatures[self.parameters.get("TF_SIGNATURE_DEF", "serving_default")]
        except Exception as error:  # its errors share no narrower base
            raise Unloadable(f"TensorFlow cannot load it: {error!r}") from error
        self.check_signature(*signature(self._function))

    def run(self, inputs: Tensors) -> Tensors:
        # Triton has no scalars, and the backend hands the model the `[1]` that it gets.
        try:
            outputs = feed(self._function, inputs)
        except tf.errors.OpError as error:
            names = ", ".join(scalars(self._function))
            if not names:
                raise
            call(self._function, inputs)  # raises if the shape is not the cause
            raise ValueError(
                f"the tensorflow backend feeds the scalar {names} as [1], which this model cannot take. "
                "Give it the shape [1] in the signature, or use `runtime: onnx`."
            ) from error
        return {name: outputs[name] for name in self.outputs}


load = TensorFlowRunner
