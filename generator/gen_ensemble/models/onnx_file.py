"""ONNX files: the user's own, and those that other models are converted to."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from gen_ensemble.codegen.subgraph import IR_VERSION, walk
from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.models.onnx.zipmap import remove_zipmaps
from gen_ensemble.models.other_formats import refuse_other_format
from gen_ensemble.models.signature import Argument, Checks, ConversionCrashed, Packaged, TensorModel, Tensors
from gen_ensemble.models.squeezed import RowAxes
from gen_ensemble.models.stability import DRAWS_NUMBERS, TRAINING_MODE
from gen_ensemble.models.worker import Crashed, Worker
from gen_ensemble.repository.check.backends import external_files
from gen_ensemble.repository.steps import Content, Step, Tensor
from gen_ensemble.repository.write import write_content
from gen_ensemble.runtime.runners.base import Unloadable
from gen_ensemble.runtime.runners.onnxruntime_runner import open_session, run_session, signature

_USE_NATIVE = "Use `runtime: native`, or export an ONNX file yourself and give `framework: onnx`."
_RANDOM_PREFIXES = ("Random", "Bernoulli", "Multinomial")
_EXPORT = "Export the model to ONNX, as skl2onnx does for scikit-learn, or name its own library in `model.framework`."


class OnnxModel(TensorModel):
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
        # By output, the class that each of its columns is the probability of.
        self.classes = remove_zipmaps(model)
        loadable = path
        if self.classes or model.ir_version > IR_VERSION:
            # The onnx package stamps its newest version on every file, which the images then refuse.
            model.ir_version = min(model.ir_version, IR_VERSION)
            self.files["model.onnx"], loadable = model.SerializeToString(), scratch / "restamped" / "model.onnx"
            for name, content in self.files.items():
                write_content(content, loadable.parent / name)
        try:
            self._session = open_session(str(loadable.resolve()), threads=1)
        except Unloadable as error:
            raise Error(str(error), "Export it again, with opset 21 or lower.", where=path) from error
        self._inputs, self._outputs = signature(self._session.get_inputs()), signature(self._session.get_outputs())
        tensors = {*self._inputs, *self._outputs}
        ends = (*self._session.get_inputs(), *self._session.get_outputs())
        if others := [f"{end.name} is a {end.type}" for end in ends if end.name not in tensors]:
            cause = f"Triton has no type for what it takes or gives: {listing(others)}"
            raise Error(cause, "Export it with tensors only.", where=path)
        self.arguments = {name: Argument(dtype, tuple(shape) or None) for name, (dtype, shape) in self._inputs.items()}
        self._loadable, self._axes = loadable, RowAxes()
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
        taken = tuple(tensor for tensor in inputs if tensor.name in self._inputs)
        # The backend wants outputs just as the runtime reports them.
        given = {t.name: Tensor(t.name, t.dtype, tuple(self._outputs[t.name][1]) or t.shape) for t in outputs}
        files = dict(self.files)
        reshapes = self._axes.reshapes(outputs)
        misdeclared = [name for name in given if name not in reshapes and self._claims_one_row(name)]
        if reshapes or misdeclared:
            model = onnx.ModelProto.FromString(self._loadable.read_bytes())
            for key, shape in reshapes.items():
                given[key] = Tensor(_reshape_output(model.graph, key, shape), given[key].dtype, tuple(shape))
            for key in misdeclared:
                _open_first_axis(model.graph, key)
                given[key] = Tensor(key, given[key].dtype, (-1, *given[key].shape[1:]))
            files["model.onnx"] = model.SerializeToString()
        step = Step(name, "onnxruntime", taken, tuple(given.values()), files)
        return Packaged(step, {t.name: t.name for t in taken}, {key: t.name for key, t in given.items()})

    def _claims_one_row(self, output: str) -> bool:
        """onnxmltools declares one label for a LightGBM classifier, however many rows it takes and answers."""
        takes_many = all(shape[:1] == [-1] for _, shape in self._inputs.values())
        return takes_many and self._outputs[output][1][:1] == [1]


def _open_first_axis(graph: onnx.GraphProto, name: str) -> None:
    output = next(output for output in graph.output if output.name == name)
    for size in output.type.tensor_type.shape.dim[:1]:
        size.Clear()
    # The runtime would infer the wrong size again from these hints.
    graph.ClearField("value_info")


def _reshape_output(graph: onnx.GraphProto, name: str, shape: list[int]) -> str:
    """Returns the name of the output that takes its place."""
    output, sizes, reshaped = next(one for one in graph.output if one.name == name), f"{name}:shape", f"{name}:rows"
    graph.initializer.append(helper.make_tensor(sizes, onnx.TensorProto.INT64, [len(shape)], shape))
    graph.node.append(helper.make_node("Reshape", [name, sizes], [reshaped], reshaped))
    output.CopyFrom(helper.make_tensor_value_info(reshaped, output.type.tensor_type.elem_type, [None, *shape[1:]]))
    return reshaped


def package_converted(
    path: Path,
    name: str,
    inputs: list[Tensor],
    outputs: list[Tensor],
    checks: Checks,
    own: Mapping[str, str],
    remedy: str = _USE_NATIVE,
) -> Packaged:
    """A conversion, once it has given the original's answers. `own` maps `in:NAME` and `out:NAME` to its names."""
    converted = OnnxModel(path, path.parent)
    with contextlib.closing(converted):
        for given, expected in checks:
            try:
                answers = converted.run({own[f"in:{key}"]: array for key, array in given.items()})
                wrong = [t.name for t in outputs if differ(expected[t.name], answers[own[f"out:{t.name}"]])]
            except Exception as error:  # from the runtime
                refusal = unconvertible(f"the result fails on {_looks(given)}: {error}", remedy)
                raise (ConversionCrashed.of(refusal.problems) if isinstance(error, Crashed) else refusal) from error
            if wrong:
                cause = f"the result's {wrong[0]} differs from the original's on {_looks(given)}"
                raise unconvertible(cause, remedy)
    renamed = [
        [Tensor(own[f"{side}:{t.name}"], t.dtype, t.shape) for t in tensors]
        for side, tensors in (("in", inputs), ("out", outputs))
    ]
    packaged = converted.package(name, renamed[0], renamed[1], checks)
    taken = {t.name: own[f"in:{t.name}"] for t in inputs if own[f"in:{t.name}"] in packaged.inputs}
    results = {t.name: packaged.outputs[own[f"out:{t.name}"]] for t in outputs}
    return Packaged(packaged.step, taken, results, converted=True)


def _looks(inputs: Tensors) -> str:
    return "the sample, as " + listing((f"{name} {list(array.shape)}" for name, array in inputs.items()), 3)


def unconvertible(cause: str, remedy: str = _USE_NATIVE) -> Error:
    return SpecError(
        f"the model cannot be converted to ONNX: {cause.strip().splitlines()[0][:400]}",
        remedy,
        key=("model", "runtime"),
    )
