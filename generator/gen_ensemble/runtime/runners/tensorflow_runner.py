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


def call(function: Any, inputs: Tensors) -> Tensors:
    specs = function.structured_input_signature[1]
    given = {
        name: tf.constant(a.reshape(()) if specs[name].shape.rank == 0 else a, specs[name].dtype)
        for name, a in inputs.items()
    }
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
        outputs = call(self._function, inputs)
        return {name: outputs[name] for name in self.outputs}


load = TensorFlowRunner
