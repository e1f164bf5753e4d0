"""The models under test. Each function adds one to a Triton repository that they all share."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import nvtabular as nvt
import onnx
from google.protobuf import text_format
from merlin.systems.dag.ensemble import Ensemble
from merlin.systems.dag.ops.workflow import TransformWorkflow
from onnx import helper, numpy_helper
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig, ModelInstanceGroup
from tritonclient.utils import triton_to_np_dtype

from benchmarks.common import build, onnx_is_native
from benchmarks.criteo import Columns
from benchmarks.load import Request, prepare


@dataclass(frozen=True)
class Contender:
    label: str
    model: str
    column_shape: tuple[int, ...]
    output_suffix: str

    def request(self, columns: Columns) -> Request:
        return prepare(self.model, {name: v.reshape(self.column_shape) for name, v in columns.items()})

    def columns(self, outputs: Columns) -> Columns:
        return {name.removesuffix(self.output_suffix): values.ravel() for name, values in outputs.items()}


def add_ours(repository: Path, spec: dict[str, Any], scratch: Path, label: str = "gen-ensemble") -> Contender:
    repository.mkdir(exist_ok=True)
    for model in build(spec, scratch).iterdir():
        if model.is_dir():
            shutil.move(model, repository / model.name)
    return Contender(label, f"{spec['name']}_ens", (-1, 1), "__out")


def add_merlin(repository: Path, workflow: nvt.Workflow, columns: list[str]) -> Contender:
    """Removes the unserved columns from `workflow` in place, as Merlin's own examples do."""
    workflow.remove_inputs([name for name in workflow.input_schema.column_names if name not in columns])
    graph = workflow.input_schema.column_names >> TransformWorkflow(workflow)
    config, _ = Ensemble(graph, workflow.input_schema).export(str(repository))
    return Contender("merlin-systems 23.8", config.name, (-1,), "")


def add_merlin_cpp(repository: Path, released: Contender) -> Contender:
    """A copy of its workflow step, called directly, with Categorify switched to NVTabular's C++."""
    (step,) = repository.glob("*transformworkflow*")
    copy = Path(shutil.copytree(step, repository / "merlin_cpp"))
    (copy / "config.pbtxt").write_text((step / "config.pbtxt").read_text().replace(step.name, copy.name))
    shutil.copy(Path(__file__).with_name("merlin_cpp_model.py"), copy / "1" / "model.py")
    return replace(released, label="merlin-systems, C++ Categorify", model=copy.name)


def add_floor(repository: Path, like: Contender) -> Contender:
    """An ensemble with the tensors of `like`, around one step that computes nothing.

    The step is native if ours are, because a Python one takes longer than their real work.
    """
    entry = text_format.Parse((repository / like.model / "config.pbtxt").read_text(), ModelConfig())
    tensors = {"max_batch_size": entry.max_batch_size, "input": entry.input, "output": entry.output}

    step = ModelConfig(name=f"floor_{like.model}", **tensors)
    step.instance_group.add(kind=ModelInstanceGroup.KIND_CPU, count=1)
    if onnx_is_native():
        step.backend = "onnxruntime"
        step.parameters["intra_op_thread_count"].string_value = "1"
        onnx.save(_noop_graph(step), _write_model(repository, step) / "model.onnx")
    else:
        step.backend = "python"
        shutil.copy(Path(__file__).with_name("noop_model.py"), _write_model(repository, step) / "model.py")

    ensemble = ModelConfig(name=f"floor_{like.model}_ens", platform="ensemble", **tensors)
    ensemble.ensemble_scheduling.step.add(
        model_name=step.name,
        model_version=-1,
        input_map={tensor.name: tensor.name for tensor in entry.input},
        output_map={tensor.name: tensor.name for tensor in entry.output},
    )
    _write_model(repository, ensemble)
    return Contender("no-op floor", ensemble.name, like.column_shape, like.output_suffix)


def _noop_graph(step: ModelConfig) -> onnx.ModelProto:
    """Answers as `noop_model.py` does: with one row of zeros for a ranking, or else one for each row of the request."""
    ranked = any(tensor.name == "scores" for tensor in step.output)
    constants = [numpy_helper.from_array(np.array([1]), "one")]
    nodes = [
        helper.make_node("Shape", [step.input[0].name], ["rows"], end=1),
        # A constant would fix the outputs' shapes, and the backend would refuse the config's open ones.
        helper.make_node("Min", ["rows", "one" if ranked else "rows"], ["results"]),
        helper.make_node("Concat", ["results", "one"], ["repeats"], axis=0),
    ]
    for tensor in step.output:
        dtype = _dtype(tensor)
        row = np.full((1, tensor.dims[-1]), "" if dtype.kind == "O" else 0, dtype)
        constants.append(numpy_helper.from_array(row, f"{tensor.name} row"))
        nodes.append(helper.make_node("Expand", [f"{tensor.name} row", "repeats"], [tensor.name]))
    graph = helper.make_graph(nodes, "noop", [*map(_declared, step.input)], [*map(_declared, step.output)], constants)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])


def _dtype(tensor: Any) -> np.dtype:
    return np.dtype(
        triton_to_np_dtype(DataType.Name(tensor.data_type).removeprefix("TYPE_").replace("STRING", "BYTES"))
    )


def _declared(tensor: Any) -> onnx.ValueInfoProto:
    shape = [None if size < 0 else size for size in tensor.dims]
    return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(_dtype(tensor)), shape)


def _write_model(repository: Path, config: ModelConfig) -> Path:
    version: Path = repository / config.name / "1"
    version.mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text(text_format.MessageToString(config))
    return version
