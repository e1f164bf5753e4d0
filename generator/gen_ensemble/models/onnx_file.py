"""Loads, runs and packages an ONNX file, which is either the user's own or the conversion of another model."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from gen_ensemble.codegen.subgraph import IR_VERSION, walk
from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.models.onnx.mapped_tables import with_mapped_tables
from gen_ensemble.models.onnx.zipmap import remove_zipmaps
from gen_ensemble.models.other_formats import refuse_other_format
from gen_ensemble.models.signature import Argument, Checks, ConversionCrashed, Packaged, TensorModel, Tensors
from gen_ensemble.models.squeezed import RowAxes
from gen_ensemble.models.stability import DRAWS_NUMBERS, TRAINING_MODE
from gen_ensemble.models.worker import ModelCrashed, Worker
from gen_ensemble.repository.check.backends import external_files
from gen_ensemble.repository.steps import Content, Step, Tensor
from gen_ensemble.repository.write import write_content
from gen_ensemble.runtime.runners.base import Unloadable
from gen_ensemble.runtime.runners.onnxruntime_runner import open_session, run_session, signature

_USE_NATIVE = "Use `runtime: native`, or export an ONNX file yourself and give `framework: onnx`."
_RANDOM_PREFIXES = ("Random", "Bernoulli", "Multinomial")
_EXPORT = "Export the model to ONNX, as skl2onnx does for scikit-learn, or name its own library in `model.framework`."


class OnnxModel(TensorModel):
    """An ONNX file, with the small repairs that Triton needs. It runs in a child process, since it may crash."""

    is_original = False

    def __init__(self, path: Path, scratch: Path) -> None:
        path = path / "model.onnx" if path.is_dir() else path
        try:
            model = onnx.ModelProto.FromString(path.read_bytes())
        except DecodeError:
            model = onnx.ModelProto()
        if not model.graph.output:
            refuse_other_format(path, _EXPORT)
            raise Error("this is not a whole ONNX model", "Export or copy it again.", where=path)
        self.files: dict[str, Content] = {"model.onnx": path}
        for name in sorted(external_files(model)):
            if name.startswith("/") or ".." in name.split("/") or not (path.parent / name).is_file():
                raise Error(f"its data file {name} is not beside it", "Copy it there.", where=path)
            self.files[name] = path.parent / name
        # For each output that was a ZipMap, this has the class that each of its columns is the probability of.
        self.classes = remove_zipmaps(model)
        loadable = path
        if self.classes or model.ir_version > IR_VERSION:
            # The onnx package stamps its newest version on every file, which the images then refuse.
            model.ir_version = min(model.ir_version, IR_VERSION)
            self.files["model.onnx"] = model.SerializeToString()
            loadable = scratch / "restamped" / "model.onnx"
            for name, content in self.files.items():
                write_content(content, loadable.parent / name)
        try:
            self._session = open_session(str(loadable.resolve()), threads=1)
        except Unloadable as error:
            raise Error(str(error), "Export it again, with opset 21 or lower.", where=path) from error
        self._inputs = signature(self._session.get_inputs())
        self._outputs = signature(self._session.get_outputs())
        tensor_names = {*self._inputs, *self._outputs}
        declared = (*self._session.get_inputs(), *self._session.get_outputs())
        if others := [f"{value.name} is a {value.type}" for value in declared if value.name not in tensor_names]:
            cause = f"Triton has no type for what it takes or gives: {listing(others)}"
            raise Error(cause, "Export it with tensors only.", where=path)
        self.arguments = {name: Argument(dtype, tuple(shape) or None) for name, (dtype, shape) in self._inputs.items()}
        self._loadable = loadable
        self._scratch = scratch
        self._axes = RowAxes()
        self._worker = Worker(functools.partial(run_session, self._session, list(self._outputs)))
        self._operators = {node.op_type for node in walk(model.graph.node)}

    def run(self, inputs: Tensors) -> Tensors:
        fed = {name: inputs[name] for name in self._inputs}
        return self._axes.restore(fed, self._worker(fed))

    def close(self) -> None:
        self._worker.stop()

    def why_it_varies(self) -> str | None:
        if draws := sorted(name for name in self._operators if name.startswith(_RANDOM_PREFIXES)):
            return DRAWS_NUMBERS.format(listing(draws))
        return TRAINING_MODE if "Dropout" in self._operators else None

    def package(self, name: str, inputs: list[Tensor], outputs: list[Tensor], checks: Checks) -> Packaged:
        step_inputs = tuple(tensor for tensor in inputs if tensor.name in self._inputs)
        # The backend wants outputs just as the runtime reports them.
        step_outputs = {
            tensor.name: Tensor(tensor.name, tensor.dtype, tuple(self._outputs[tensor.name][1]) or tensor.shape)
            for tensor in outputs
        }
        files = dict(self.files)
        reshapes = self._axes.reshapes(outputs)
        misdeclared = [name for name in step_outputs if name not in reshapes and self._claims_one_row(name)]
        if reshapes or misdeclared:
            model = onnx.ModelProto.FromString(self._loadable.read_bytes())
            for key, shape in reshapes.items():
                step_outputs[key] = Tensor(
                    _reshape_output(model.graph, key, shape), step_outputs[key].dtype, tuple(shape)
                )
            for key in misdeclared:
                _open_first_axis(model.graph, key)
                step_outputs[key] = Tensor(key, step_outputs[key].dtype, (-1, *step_outputs[key].shape[1:]))
            files["model.onnx"] = model.SerializeToString()
        mapped = with_mapped_tables(files, Path(tempfile.mkdtemp(dir=self._scratch)))
        step = Step(name, "onnxruntime", step_inputs, tuple(step_outputs.values()), mapped)
        return Packaged(
            step,
            {tensor.name: tensor.name for tensor in step_inputs},
            {key: tensor.name for key, tensor in step_outputs.items()},
        )

    def _claims_one_row(self, output: str) -> bool:
        """Return whether an output is declared with one row although the inputs take any number.

        onnxmltools declares the labels of a LightGBM classifier in that way.
        """
        takes_many = all(shape[:1] == [-1] for _, shape in self._inputs.values())
        return takes_many and self._outputs[output][1][:1] == [1]


def _open_first_axis(graph: onnx.GraphProto, name: str) -> None:
    """Declare that an output's first size varies."""
    output = next(output for output in graph.output if output.name == name)
    sizes = output.type.tensor_type.shape.dim
    if sizes:
        sizes[0].Clear()
    # The runtime would infer the wrong size again from these hints.
    graph.ClearField("value_info")


def _reshape_output(graph: onnx.GraphProto, name: str, shape: list[int]) -> str:
    """Replace an output of the graph by a reshaped one, and return the new output's name."""
    output = next(candidate for candidate in graph.output if candidate.name == name)
    shape_name = f"{name}:shape"
    reshaped_name = f"{name}:rows"
    graph.initializer.append(helper.make_tensor(shape_name, onnx.TensorProto.INT64, [len(shape)], shape))
    graph.node.append(helper.make_node("Reshape", [name, shape_name], [reshaped_name], reshaped_name))
    output.CopyFrom(helper.make_tensor_value_info(reshaped_name, output.type.tensor_type.elem_type, [None, *shape[1:]]))
    return reshaped_name


def package_converted(
    path: Path,
    name: str,
    inputs: list[Tensor],
    outputs: list[Tensor],
    checks: Checks,
    onnx_names: Mapping[str, str],
    remedy: str = _USE_NATIVE,
) -> Packaged:
    """Package a model's conversion to ONNX, after checking that it gives the original's answers.

    `onnx_names` maps `in:NAME` and `out:NAME`, for each tensor of the original, to that tensor's name in the
    conversion.
    """
    converted = OnnxModel(path, path.parent)
    with contextlib.closing(converted):
        for given, expected in checks:
            try:
                answers = converted.run({onnx_names[f"in:{key}"]: array for key, array in given.items()})
                differing = [
                    tensor.name
                    for tensor in outputs
                    if differ(expected[tensor.name], answers[onnx_names[f"out:{tensor.name}"]])
                ]
            except Exception as error:  # from the runtime
                refusal = unconvertible(f"the result fails on {_describe_shapes(given)}: {error}", remedy)
                raise (
                    ConversionCrashed.of(refusal.problems) if isinstance(error, ModelCrashed) else refusal
                ) from error
            if differing:
                cause = f"the result's {differing[0]} differs from the original's on {_describe_shapes(given)}"
                raise unconvertible(cause, remedy)
    onnx_inputs = [Tensor(onnx_names[f"in:{tensor.name}"], tensor.dtype, tensor.shape) for tensor in inputs]
    onnx_outputs = [Tensor(onnx_names[f"out:{tensor.name}"], tensor.dtype, tensor.shape) for tensor in outputs]
    packaged = converted.package(name, onnx_inputs, onnx_outputs, checks)
    input_names = {
        tensor.name: onnx_names[f"in:{tensor.name}"]
        for tensor in inputs
        if onnx_names[f"in:{tensor.name}"] in packaged.inputs
    }
    output_names = {tensor.name: packaged.outputs[onnx_names[f"out:{tensor.name}"]] for tensor in outputs}
    return Packaged(packaged.step, input_names, output_names, converted=True)


def _describe_shapes(inputs: Tensors) -> str:
    return "the sample, as " + listing((f"{name} {list(array.shape)}" for name, array in inputs.items()), 3)


def unconvertible(cause: str, remedy: str = _USE_NATIVE) -> Error:
    return SpecError(
        f"the model cannot be converted to ONNX: {cause.strip().splitlines()[0][:400]}",
        remedy,
        key=("model", "runtime"),
    )
