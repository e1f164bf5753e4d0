"""Connects a TensorFlow SavedModel, from Keras 2 or 3 or written by hand, or a `.keras` file."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gen_ensemble import extras
from gen_ensemble.codegen.model_interface import Connected, Context
from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import Error, SpecError, listing, suggest
from gen_ensemble.models.onnx_file import package_converted
from gen_ensemble.models.signature import Argument, BatchLoop, Checks, Packaged, TensorModel, Tensors
from gen_ensemble.models.tensorflow import child, keras_file
from gen_ensemble.models.wiring import wire
from gen_ensemble.repository.steps import Step, Tensor

if TYPE_CHECKING:
    from gen_ensemble.models.tensorflow.keys import TensorFlowKeys

_WHY_UNLOADABLE = (
    "If a file is missing or damaged, copy the whole folder again. An operation that is not registered comes from\n"
    "a newer TensorFlow, or from an add-on such as TensorFlow Text, which a build does not load."
)


class SavedModel(TensorModel):
    def __init__(self, path: Path, scratch: Path, keys: TensorFlowKeys) -> None:
        self._scratch = scratch
        self._keys = keys
        extras.locate("tensorflow", "tensorflow")
        if path.suffix == ".keras" and path.is_file():
            path = keras_file.export(path, scratch / "exported")
        if not (path / "saved_model.pb").is_file():
            remedy = "Give a `.keras` file, or write a folder with `model.export(FOLDER)` or `tf.saved_model.save`."
            raise Error("this is not a SavedModel folder: it has no saved_model.pb", remedy, where=path)
        from gen_ensemble.runtime.runners import tensorflow_runner

        self._path = path
        self._runner = tensorflow_runner
        try:
            self._loaded = tensorflow_runner.tf.saved_model.load(str(path))
        except Exception as error:  # TensorFlow's errors share no narrower base
            cause = f"TensorFlow cannot load it: {tensorflow_runner.reason(error)}"
            raise Error(cause, _WHY_UNLOADABLE, where=path) from error
        if keys.signature not in self._loaded.signatures:
            remedy = suggest(keys.signature, self._loaded.signatures) or "Save it again with `signatures=`."
            raise SpecError(f"the model has no signature {keys.signature}", remedy, key=("model", "signature"))
        self._function = self._loaded.signatures[keys.signature]
        inputs, self._outputs = tensorflow_runner.signature(self._function)
        self.spellings = tensorflow_runner.python_spellings(self._function)
        self.arguments = {name: Argument(*inputs[name]) for name in sorted(inputs)}

    def run(self, inputs: Tensors) -> Tensors:
        try:
            return dict(sorted(self._runner.call(self._function, inputs).items()))
        except self._runner.tf.errors.OpError as error:
            raise RuntimeError(self._runner.reason(error)) from error

    def package(self, name: str, inputs: list[Tensor], outputs: list[Tensor], checks: Checks) -> Packaged:
        if self._keys.runtime == "onnx":
            return self._convert(name, inputs, outputs, checks)
        self._check_scalars(outputs, checks)
        # The backend wants outputs just as the signature gives them.
        step_outputs = tuple(
            Tensor(tensor.name, tensor.dtype, self._outputs[tensor.name][1] or tensor.shape) for tensor in outputs
        )
        files = {"model.savedmodel": self._path}
        # All instances share one session, and so one copy of the weights.
        parameters = {"TF_SIGNATURE_DEF": self._keys.signature, "MAX_SESSION_SHARE_COUNT": "1024"}
        step = Step(name, "tensorflow", tuple(inputs), step_outputs, files, parameters=parameters)
        return Packaged(
            step, {tensor.name: tensor.name for tensor in inputs}, {tensor.name: tensor.name for tensor in outputs}
        )

    def looped(self, step: Step, loop: BatchLoop) -> Step:
        def row_shapes(tensors: Sequence[Tensor]) -> dict[str, list[int | None]]:
            return {tensor.name: [None if size < 0 else size for size in tensor.shape[1:]] for tensor in tensors}

        settings = {
            "rows": loop.size.rows,
            "is_minimum": loop.size.is_minimum,
            "shared": sorted(loop.shared),
            "squeezed": sorted(loop.squeezed),
            "inputs": row_shapes(step.inputs),
            "outputs": row_shapes(step.outputs),
        }
        path = self._scratch / "looped"
        try:
            child.run("batch_loop", self._path, self._keys.signature, path, json.dumps(settings))
        except child.JobFailed as error:
            cause = (
                f"the model takes only some sizes of batch, and no loop fits around it: {self._runner.reason(error)}"
            )
            raise SpecError(cause, "Save it so that it takes any number of rows.", key=("model", "path")) from error
        return replace(step, files={"model.savedmodel": path})

    def _check_scalars(self, outputs: list[Tensor], checks: Checks) -> None:
        """Refuse a model that cannot take its scalar inputs in the shape `[1]`, as the backend feeds them."""
        scalars = self._runner.scalars(self._function)
        if not scalars:
            return
        for given, expected in checks:
            try:
                answers = self._runner.feed(self._function, given)
            except self._runner.tf.errors.OpError:
                outcome = "cannot take"
            else:
                if not any(differ(expected[tensor.name], answers[tensor.name]) for tensor in outputs):
                    continue
                outcome = "answers differently"
            raise SpecError(
                f"the tensorflow backend feeds the scalar {listing(scalars)} as [1], which this model {outcome}",
                "Give it the shape [1] in the signature, or use `runtime: onnx`.",
                key=("model", "runtime"),
            )

    def _convert(self, name: str, inputs: list[Tensor], outputs: list[Tensor], checks: Checks) -> Packaged:
        extras.locate("tf2onnx", "tensorflow")
        path = self._scratch / "model.onnx"
        try:
            child.run("convert", self._path, self._keys.signature, path)
        except child.JobFailed as error:
            raise SpecError(
                f"the model cannot be converted to ONNX: {self._runner.reason(error)}",
                "Use `runtime: native`, or move that work from the model into the workflow.",
                key=("model", "runtime"),
            ) from error
        onnx_names = {f"in:{tensor.name}": tensor.name for tensor in inputs}
        onnx_names |= {f"out:{tensor.name}": child.output_name(tensor.name, self.arguments) for tensor in outputs}
        return package_converted(path, name, inputs, outputs, checks, onnx_names)


def connect(context: Context, keys: TensorFlowKeys) -> Connected:
    model = SavedModel(context.path, context.scratch, keys)
    inputs = {model.spellings.get(name, name): options for name, options in keys.inputs.items()}
    return wire(context, keys.model_copy(update={"inputs": inputs}), model)
