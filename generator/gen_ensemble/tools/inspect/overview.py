"""What `inspect` shows, as plain values."""

from __future__ import annotations

import json
import math
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gen_ensemble.errors import Error
from gen_ensemble.frontends.nvtabular.read import read_workflow
from gen_ensemble.frontends.nvtabular.summary import summarize
from gen_ensemble.frontends.nvtabular.user_code import labels
from gen_ensemble.repository.check import read_models
from gen_ensemble.repository.check.model import ModelFolder, type_name
from gen_ensemble.repository.manifest import is_ours, read_manifest
from gen_ensemble.runtime.runners.feast_client import variable
from gen_ensemble.tools.inspect.diagram import draw
from gen_ensemble.tools.inspect.translations import lowered

Overview = dict[str, Any]
_BLANKS: dict[str, Any] = {"BYTES": "", "BOOL": False}


def _tensors(model: ModelFolder, side: str) -> list[dict[str, Any]]:
    batch = [-1] if model.config.max_batch_size > 0 else []
    return [
        {
            "name": tensor.name,
            "type": type_name(tensor).removeprefix("TYPE_").replace("STRING", "BYTES"),
            "shape": [*batch, *tensor.dims],
        }
        for tensor in getattr(model.config, side)
    ]


def of_repository(repository: Path, shown_as: str) -> Overview:
    models = {name: model for name, model in read_models(repository)[0].items() if model}
    if not models:
        raise Error(
            "this is no spec, saved workflow or Triton repository",
            "`check` says what is wrong with a repository.",
            where=repository,
        )
    manifest = read_manifest(repository) if is_ours(repository) else None
    inner = {step.model_name for model in models.values() for step in model.config.ensemble_scheduling.step}
    # merlin-systems writes no ensemble, but a Python model that calls the others.
    entry = max(models, key=lambda name: (name not in inner, models[name].is_ensemble, name == "executor_model"))
    inputs = _tensors(models[entry], "input")
    called = models[entry].config.ensemble_scheduling.step
    names = [step.model_name for step in called if step.model_name in models] or list(models)
    parts = manifest.lineage if manifest else ()
    live = [
        {"name": table.name, "columns": [field.name for field in table.fields], "variable": variable("URL", table.name)}
        for table in (manifest.contract.live if manifest else ())
    ]
    body = f"@{shown_as}/request.json" if manifest else json.dumps(blank_request(inputs))
    return {
        "entry": entry,
        **({"image": manifest.image, "root": manifest.root, **manifest.summary} if manifest else {}),
        **({"live": live} if live else {}),
        "inputs": inputs,
        "outputs": _tensors(models[entry], "output"),
        "steps": [
            {"name": name, "backend": models[name].backend, "max_batch_size": models[name].config.max_batch_size}
            for name in names
        ],
        **draw(models, entry, names, parts),
        "lineage": list(map(asdict, parts)),
        **({"plans": manifest.plans} if manifest and manifest.plans else {}),
        "curl": curl(entry, body),
        "python": _snippet(entry, body),
    }


def curl(entry: str, body: str) -> str:
    return shlex.join(["curl", "--data-binary", body, f"http://127.0.0.1:8000/v2/models/{entry}/infer"])


def blank_request(inputs: list[dict[str, Any]]) -> dict[str, Any]:
    def tensor(described: dict[str, Any]) -> dict[str, Any]:
        if described["name"].endswith("__offsets"):
            shape = [2]
            data = [0, 1]
        else:
            shape = [abs(size) for size in described["shape"]]
            data = [_BLANKS.get(described["type"], 0)] * math.prod(shape)
        return {"name": described["name"], "datatype": described["type"], "shape": shape, "data": data}

    return {"inputs": list(map(tensor, inputs))}


def _snippet(entry: str, body: str) -> str:
    request = f"json.load(open({body[1:]!r}, 'rb'))" if body.startswith("@") else f"json.loads({body!r})"
    return f"""\
import json
import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import triton_to_np_dtype

inputs = []
for one in {request}["inputs"]:
    array = np.array(one["data"], triton_to_np_dtype(one["datatype"])).reshape(one["shape"])
    inputs.append(triton.InferInput(one["name"], one["shape"], one["datatype"]).set_data_from_numpy(array))
answer = triton.InferenceServerClient("127.0.0.1:8001").infer({entry!r}, inputs)
print({{output.name: answer.as_numpy(output.name) for output in answer.get_response().outputs}})
"""


def of_workflow(folder: Path) -> Overview:
    workflow = read_workflow(folder)
    # Translating needs the columns' types, and so the vocabularies, which are otherwise not read.
    lowering = lowered(folder) if labels(workflow) else None
    workflow, missing = (lowering.workflow, lowering.missing) if lowering else (workflow, {})
    names = {node: f"node{number}" for number, node in enumerate(reversed(workflow.nodes))}

    def columns(declared: Any) -> list[dict[str, Any]]:
        return [
            {"name": name, "type": column.type, "shape": "list" if column.is_list else "value"}
            for name, column in declared.items()
        ]

    return {
        "nvtabular": workflow.versions.get("nvtabular"),
        **summarize(workflow, workflow.nodes, lowering.translations if lowering else {}),
        "untranslated": [f"{function.label}: {function}" for function in missing.values()],
        "inputs": columns(workflow.inputs),
        "outputs": columns(workflow.output.outputs),
        "nodes": {name: f"{node.operator} ({len(node.outputs)})" for node, name in names.items()},
        "edges": [
            [names[parent], name]
            for node, name in names.items()
            for parent in filter(None, (*node.upstream, node.subgraph))
        ],
    }
