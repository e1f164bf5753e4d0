"""The models under test. Each function adds one to a Triton repository that they all share."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nvtabular as nvt
from google.protobuf import text_format
from merlin.systems.dag.ensemble import Ensemble
from merlin.systems.dag.ops.workflow import TransformWorkflow
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup

from benchmarks.common import build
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
    """An ensemble with the tensors of `like`, around one Python step that computes nothing."""
    entry = text_format.Parse((repository / like.model / "config.pbtxt").read_text(), ModelConfig())
    tensors = {"max_batch_size": entry.max_batch_size, "input": entry.input, "output": entry.output}

    step = ModelConfig(name=f"floor_{like.model}", backend="python", **tensors)
    step.instance_group.add(kind=ModelInstanceGroup.KIND_CPU, count=1)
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


def _write_model(repository: Path, config: ModelConfig) -> Path:
    version: Path = repository / config.name / "1"
    version.mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text(text_format.MessageToString(config))
    return version
