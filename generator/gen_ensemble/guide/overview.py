"""What `inspect` shows, as plain values."""

from __future__ import annotations

import json
import math
import shlex
from pathlib import Path
from typing import Any

from gen_ensemble.errors import Error
from gen_ensemble.repository.check import read_models
from gen_ensemble.repository.check.model import Model, type_name
from gen_ensemble.repository.manifest import is_ours, read_manifest
from gen_ensemble.workflow.read import read_workflow
from gen_ensemble.workflow.summary import summarize

Overview = dict[str, Any]


def _tensors(model: Model, side: str) -> list[dict[str, Any]]:
    batch = [-1] if model.config.max_batch_size > 0 else []
    return [
        {
            "name": one.name,
            "type": type_name(one).removeprefix("TYPE_").replace("STRING", "BYTES"),
            "shape": [*batch, *one.dims],
        }
        for one in getattr(model.config, side)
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
    steps, inputs = models[entry].config.ensemble_scheduling.step, _tensors(models[entry], "input")
    sent, answered = {one["name"] for one in inputs}, {one.name for one in models[entry].config.output}
    makers = {"request": sent} | {step.model_name: set(step.output_map.values()) for step in steps}
    readers = {step.model_name: set(step.input_map.values()) for step in steps} | {"response": answered}
    edges = [[source, target] for source, made in makers.items() for target, read in readers.items() if made & read]
    names = [step.model_name for step in steps if step.model_name in models] or list(models)
    body = f"@{shown_as}/request.json" if manifest else json.dumps(_blank_request(inputs))
    return {
        "entry": entry,
        **({"image": manifest.image, "root": manifest.root, **manifest.summary} if manifest else {}),
        "inputs": inputs,
        "outputs": _tensors(models[entry], "output"),
        "steps": [
            {"name": name, "backend": models[name].backend, "max_batch_size": models[name].config.max_batch_size}
            for name in names
        ],
        "nodes": {
            "request": "request",
            **{name: f"{name} ({models[name].backend})" for name in names},
            "response": "response",
        },
        "edges": edges if steps else [["request", entry], [entry, "response"]],
        "curl": shlex.join(["curl", "--data-binary", body, f"http://127.0.0.1:8000/v2/models/{entry}/infer"]),
        "python": _snippet(entry, body),
    }


def _blank_request(inputs: list[dict[str, Any]]) -> dict[str, Any]:
    def tensor(one: dict[str, Any]) -> dict[str, Any]:
        ragged = one["name"].endswith("__offsets")
        shape, blank = (
            [2] if ragged else [abs(size) for size in one["shape"]],
            {"BYTES": "", "BOOL": False}.get(one["type"], 0),
        )
        return {
            "name": one["name"],
            "datatype": one["type"],
            "shape": shape,
            "data": [0, 1] if ragged else [blank] * math.prod(shape),
        }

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
    names = {node: f"node{number}" for number, node in enumerate(reversed(workflow.nodes))}

    def columns(declared: Any) -> list[dict[str, Any]]:
        return [
            {"name": name, "type": one.type, "shape": "list" if one.is_list else "value"}
            for name, one in declared.items()
        ]

    return {
        "nvtabular": workflow.versions.get("nvtabular"),
        **summarize(workflow, workflow.nodes),
        "inputs": columns(workflow.inputs),
        "outputs": columns(workflow.output.outputs),
        "nodes": {name: f"{node.operator} ({len(node.outputs)})" for node, name in names.items()},
        "edges": [
            [names[one], name] for node, name in names.items() for one in filter(None, (*node.upstream, node.subgraph))
        ],
    }


def mermaid(overview: Overview) -> str:
    ids = {name: f"n{number}" for number, name in enumerate(overview["nodes"])}
    lines = ["flowchart LR"]
    for name, label in overview["nodes"].items():
        text = "".join(one if one.isalnum() or one in " _.-()" else f"#{ord(one)};" for one in label)
        lines.append(f'  {ids[name]}["{text}"]')
    return "\n".join(lines + [f"  {ids[a]} --> {ids[b]}" for a, b in overview["edges"] if a in ids and b in ids])
