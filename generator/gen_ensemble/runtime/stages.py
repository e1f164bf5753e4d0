"""Runs a repository, and keeps the columns of each stage that its manifest lists."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from gen_ensemble.repository.config import read_config, versions
from gen_ensemble.repository.stages import Probe, Stage
from gen_ensemble.runtime.ensemble import Ensemble, Tensors


@dataclass(frozen=True)
class TracedRequest:
    # Every tensor of the ensemble.
    tensors: Tensors
    # By stage, column and part.
    stages: Mapping[str, Mapping[str, Tensors]]


class Tracer:
    """A step whose inner values are wanted is opened once more, from the files that are served."""

    def __init__(self, repository: Path, ensemble: Ensemble, stages: Sequence[Stage]) -> None:
        self._ensemble = ensemble
        self._stages = stages
        wanted: dict[str, set[str]] = defaultdict(set)
        for probe in (probe for stage in stages for parts in stage.columns.values() for probe in parts.values()):
            wanted[probe.step].add(probe.tensor)
        self._sessions = {}
        for step in filter(None, wanted):
            config = read_config(repository / step)
            if inner := sorted(wanted[step] - {tensor.name for tensor in (*config.input, *config.output)}):
                self._sessions[step] = _showing(versions(repository / step)[-1] / "model.onnx", inner)

    def __call__(self, request: Tensors) -> TracedRequest:
        seen = {Probe("", name): array for name, array in request.items()}

        def watch(step: str, inputs: Tensors, outputs: Tensors) -> None:
            own = inputs | outputs
            if session := self._sessions.get(step):
                own |= zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True)
            seen.update({Probe(step, name): array for name, array in own.items()})

        tensors = self._ensemble.trace(request, watch)
        stages = {
            stage.name: {
                column: {part: seen[probe] for part, probe in parts.items()} for column, parts in stage.columns.items()
            }
            for stage in self._stages
        }
        return TracedRequest(tensors, stages)


def _showing(path: Path, names: Sequence[str]) -> Any:
    model = onnx.load(path, load_external_data=False)
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent.resolve()))
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 21):
        return onnxruntime.InferenceSession(model.SerializeToString(), options)
    # Their optimizer cannot read the data files of a model that was given as bytes.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    here = os.getcwd()
    os.chdir(path.parent)  # before that setting, data files were looked for in the working folder
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options)
    finally:
        os.chdir(here)
