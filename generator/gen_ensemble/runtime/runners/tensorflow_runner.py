"""Stands in for the `tensorflow` backend."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from typing import TYPE_CHECKING, Any, Iterator, Mapping

import numpy as np

from .base import ModelLocation, Runner, Unloadable, utf8

if TYPE_CHECKING:
    from .base import Tensors

# Read as TensorFlow is imported. Its failures still arrive as exceptions.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
tf: Any = importlib.import_module("tensorflow")
_AROUND_REASON = re.compile(r'Graph execution error|Detected at node|<stack traces|\s+File "|\s+\[\[')


def arguments(function: Any) -> dict[str, Any]:
    """Returns the input tensors by the signature's names, which the backend goes by.

    Only a private attribute has those.
    """
    return dict(zip(function._arg_keywords, function.inputs))


def python_spellings(function: Any) -> dict[str, str]:
    """Earlier specs and repositories have `item_id` for the signature's `item-id`."""
    return {re.sub(r"\W", "_", name): name for name in arguments(function)}


def signature(function: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the inputs and the outputs, each as (dtype, shape or None if unknown)."""

    def describe(tensor: Any) -> tuple[Any, tuple[int, ...] | None]:
        shape = None if tensor.shape.rank is None else tuple(-1 if size is None else size for size in tensor.shape)
        return np.dtype(tensor.dtype.as_numpy_dtype), shape

    inputs = arguments(function)
    outputs = function.structured_outputs
    return {name: describe(tensor) for name, tensor in inputs.items()}, {
        name: describe(tensor) for name, tensor in outputs.items()
    }


def scalars(function: Any) -> list[str]:
    return [name for name, spec in arguments(function).items() if spec.shape.rank == 0]


def call(function: Any, inputs: Tensors) -> Tensors:
    """Calls the model as its author would, with true scalars."""
    return feed(function, {**inputs, **{name: inputs[name].reshape(()) for name in scalars(function)}})


@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    """On some CPUs TensorFlow fuses a dense layer with its ReLU in oneDNN, where a NaN comes out as 0.

    The mean of an empty list is such a NaN. Without fusing, a model gives the same answer on every machine.
    """
    before = tf.config.optimizer.get_experimental_options().get("remapping")
    tf.config.optimizer.set_experimental_options({"remapping": False})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"remapping": before})


def reason(error: Exception) -> str:
    """Returns the reason on one line, without the heading, stack trace and node name that TensorFlow adds."""
    lines = [line for line in str(error).splitlines() if line.strip() and not _AROUND_REASON.match(line)]
    return " ".join(line.strip() for line in lines) or repr(error)


def feed(function: Any, inputs: Tensors) -> Tensors:
    specs = arguments(function)
    given = {name: tf.constant(array, specs[name].dtype) for name, array in inputs.items()}
    with _unfused():
        outputs = {name: np.asarray(tensor.numpy()) for name, tensor in function(**given).items()}
    decode = np.vectorize(bytes.decode, otypes=[object])
    return {name: decode(array) if array.dtype == object else array for name, array in outputs.items()}


class TensorFlowRunner(Runner):
    def __init__(self, config: Mapping[str, Any], location: ModelLocation) -> None:
        super().__init__(config)
        # TensorFlow has one pool for the process, which in a server is this step's own.
        if location.served:
            tf.config.threading.set_intra_op_parallelism_threads(self.threads("TF_NUM_INTRA_THREADS", location))
        try:
            self._model = tf.saved_model.load(
                utf8(location.folder / (config.get("default_model_filename") or "model.savedmodel"))
            )
            self._function = self._model.signatures[self.parameters.get("TF_SIGNATURE_DEF", "serving_default")]
        except Exception as error:  # its errors share no narrower base
            raise Unloadable(f"TensorFlow cannot load it: {error!r}") from error
        inputs, outputs = signature(self._function)
        self._own = {old: name for old, name in python_spellings(self._function).items() if old in self.inputs}
        configured = {name: old for old, name in self._own.items()}
        self.check_signature({configured.get(name, name): tensor for name, tensor in inputs.items()}, outputs)

    def run(self, inputs: Tensors) -> Tensors:
        inputs = {self._own.get(name, name): array for name, array in inputs.items()}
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
