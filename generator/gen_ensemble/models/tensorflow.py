"""TensorFlow SavedModels, from Keras 2 or 3 or written by hand."""

from __future__ import annotations

import os
import subprocess
import sys

from gen_ensemble import extras
from gen_ensemble.errors import Error, SpecError, suggest
from gen_ensemble.models.base import Connected, Context
from gen_ensemble.models.onnx_file import package_converted, unconvertible
from gen_ensemble.models.signature import Argument, Checks, Packaged, TensorModel, Tensors
from gen_ensemble.models.wiring import wire
from gen_ensemble.plan.steps import Step, Tensor
from gen_ensemble.spec.schema import ModelSpec

_OPSET = 18


class SavedModel(TensorModel):
    def __init__(self, context: Context, spec: ModelSpec) -> None:
        self._context, self._spec, path = context, spec, context.path
        if not (path / "saved_model.pb").is_file():
            remedy = "Write one with `model.export(FOLDER)` in Keras, or with `tf.saved_model.save`."
            raise Error("this is not a SavedModel folder: it has no saved_model.pb", remedy, where=path)
        extras.locate("tensorflow", "tensorflow")
        from gen_ensemble.runtime.runners import tensorflow_runner

        self._runner = tensorflow_runner
        try:
            self._loaded = tensorflow_runner.tf.saved_model.load(str(path))
        except Exception as error:  # TensorFlow's errors share no narrower base
            cause = f"TensorFlow cannot load it: {str(error).strip().splitlines()[0]}"
            raise Error(cause, "Copy the whole folder again.", where=path) from error
        if spec.signature not in self._loaded.signatures:
            remedy = suggest(spec.signature, self._loaded.signatures) or "Save it again with `signatures=`."
            raise SpecError(f"the model has no signature {spec.signature}", remedy, key=("model", "signature"))
        self._function = self._loaded.signatures[spec.signature]
        inputs, self._outputs = tensorflow_runner.signature(self._function)
        self.arguments = {name: Argument(*inputs[name]) for name in sorted(inputs)}

    def run(self, inputs: Tensors) -> Tensors:
        return dict(sorted(self._runner.call(self._function, inputs).items()))

    def package(self, name: str, inputs: list[Tensor], outputs: list[Tensor], checks: Checks) -> Packaged:
        if self._spec.runtime == "onnx":
            return self._convert(name, inputs, outputs, checks)
        # The backend wants outputs just as the signature gives them.
        given = tuple(Tensor(t.name, t.dtype, self._outputs[t.name][1] or t.shape) for t in outputs)
        files, parameters = {"model.savedmodel": self._context.path}, {"TF_SIGNATURE_DEF": self._spec.signature}
        step = Step(name, "tensorflow", tuple(inputs), given, files, parameters=parameters)
        return Packaged(step, {t.name: t.name for t in inputs}, {t.name: t.name for t in outputs})

    def _convert(self, name: str, inputs: list[Tensor], outputs: list[Tensor], checks: Checks) -> Packaged:
        extras.locate("tf2onnx", "tensorflow")
        path = self._context.scratch / "model.onnx"
        command = [sys.executable, "-m", "tf2onnx.convert", "--saved-model=.", f"--output={path}", f"--opset={_OPSET}"]
        # In a process and folder of its own, since the names that it writes depend on both, and on the hash seed.
        converted = subprocess.run(
            [*command, f"--signature_def={self._spec.signature}"],
            cwd=self._context.path,
            env={**os.environ, "PYTHONHASHSEED": "0", "PYTHONSAFEPATH": "1"},
            capture_output=True,
            text=True,
        )
        lines = converted.stderr.strip().splitlines()
        unsupported = [line.rpartition(" - ")[2] for line in lines if "Unsupported ops" in line]
        if converted.returncode or unsupported:
            raise unconvertible((unsupported or lines or ["tf2onnx was killed"])[-1])
        own = {f"{side}:{t.name}": t.name for side, tensors in (("in", inputs), ("out", outputs)) for t in tensors}
        return package_converted(path, name, inputs, outputs, checks, own)


def connect(context: Context, spec: ModelSpec) -> Connected:
    return wire(context, spec, SavedModel(context, spec))
