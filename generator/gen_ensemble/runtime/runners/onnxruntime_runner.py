"""Stands in for the `onnxruntime` backend."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, Mapping

import numpy as np
import onnxruntime

from .base import BadRequest, ModelLocation, Runner, Unloadable, utf8

if TYPE_CHECKING:
    from .base import Tensors

_REFUSAL = re.compile(r"Name:'Bad request: (.*?) *' Status Message", re.DOTALL)
_TYPES = {"float": "float32", "double": "float64", "string": "object"}


class _Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    def _validate_input(self, names: list[str]) -> None:
        """Its search for missing inputs takes 0.1 ms with 39 of them, and the C++ below refuses those too."""


def open_session(path: str, threads: int = 0, constants: Tensors | None = None, spins: bool = False) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures arrive as exceptions
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
    replaced = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in (constants or {}).items()}
    for name, value in replaced.items():
        options.add_initializer(name, value)
    try:
        session = _Session(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its exceptions share no narrower base
        raise Unloadable(f"ONNX Runtime cannot load it: {error}") from error
    session.replaced = replaced  # it only borrows their memory
    return session


def run_session(session: Any, names: list[str], inputs: Tensors) -> Tensors:
    try:
        return dict(zip(names, session.run(names, inputs)))
    except Exception as error:
        refusal = _REFUSAL.search(str(error))
        if refusal:
            raise BadRequest(refusal[1]) from error
        raise


def signature(arguments: list[Any]) -> dict[str, tuple[Any, list[int]]]:
    """Returns each tensor's dtype and shape. Other kinds of value have no Triton type, and are left out."""
    tensors = {}
    for argument in arguments:
        match = re.fullmatch(r"tensor\((bool|u?int(8|16|32|64)|float|float16|double|string)\)", argument.type)
        if match:
            shape = [size if isinstance(size, int) else -1 for size in argument.shape]
            tensors[argument.name] = np.dtype(_TYPES.get(match[1], match[1])), shape
    return tensors


class OnnxRunner(Runner):
    def __init__(self, config: Mapping[str, Any], location: ModelLocation) -> None:
        super().__init__(config)
        # In a Python step, Triton sets the file name to model.py.
        named = config.get("default_model_filename") if config["backend"] != "python" else None
        path = location.folder / (named or "model.onnx")
        if path.is_dir():
            path /= "model.onnx"
        threads = self.threads("intra_op_thread_count", location)
        # The native backend lets idle threads spin, and a server that stands in for it must show that cost.
        self._session = open_session(utf8(path), threads, location.constants, spins=location.served)
        self.check_signature(signature(self._session.get_inputs()), signature(self._session.get_outputs()))
        self._names = list(self.outputs)

    def run(self, inputs: Tensors) -> Tensors:
        return run_session(self._session, self._names, inputs)


load = OnnxRunner
