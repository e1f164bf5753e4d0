"""`ps.json` against the configs of the HugeCTR models."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gen_ensemble.errors import Problem, listing
from gen_ensemble.repository.check.model import ModelFolder, type_name
from gen_ensemble.repository.write import PARAMETER_SERVER

_ALWAYS = ["sparse_files", "max_batch_size", "deployed_device_list", "default_value_for_each_table"]
_REQUIRED = {"hps": _ALWAYS, "hugectr": [*_ALWAYS, "dense_file", "network_file"]}
_SINCE_22_06 = ["maxnum_catfeature_query_per_table_per_sample", "embedding_vecsize_per_table"]

# HugeCTR has one set of layers for mixed precision and another for float32.
ONLY_MIXED = frozenset({"FusedInnerProduct"})
NEVER_MIXED = frozenset({"ReduceMean", "Scale", "Softmax", "Sub"})
_FIRST_WITH_MLP = "22.11"


def check_parameter_server(repository: Path, models: Sequence[ModelFolder], release: str) -> Iterator[Problem]:
    served = {model.folder.name: model for model in models if model.backend in _REQUIRED}
    if not served:
        return
    path = next(
        iter(sorted(repository.rglob(PARAMETER_SERVER), key=lambda p: len(p.parts))), repository / PARAMETER_SERVER
    )
    try:
        server = json.loads(path.read_bytes())
        entries = {entry["model"]: entry for entry in server["models"]}
        faults = list(_faults(server, entries, served, release))
    except FileNotFoundError:
        faults = [(f"this file is missing, and {listing(served)} cannot load without it", "Write it, or build again.")]
    except (ValueError, LookupError, TypeError) as error:
        faults = [(f"the backend cannot read it: {error!r}", "It needs valid JSON, with a list `models` of settings.")]
    for cause, remedy in faults:
        yield Problem(cause, remedy, str(path))


def _faults(
    server: Any, entries: dict[str, Any], served: dict[str, ModelFolder], release: str
) -> Iterator[tuple[str, str]]:
    if "supportlonglong" not in server:
        yield "supportlonglong is missing", "Set it to true for INT64 keys."
    if list(entries) != sorted(entries):
        yield "the models are not sorted by name, so the backend mixes up their files", "Sort them."
    for name in served.keys() - entries.keys():
        yield f"there is no entry for {name}", f"Add one. It has: {listing(entries)}."
    for name in sorted(served.keys() & entries.keys()):
        entry = entries[name]
        model = served[name]
        needed = list(_REQUIRED[model.backend])
        if release >= "22.06":
            needed += _SINCE_22_06
        if _true(entry.get("gpucache", True)):
            needed += ["gpucacheper", "hit_rate_threshold"]
        missing = [key for key in needed if key not in entry]
        if missing:
            yield f"{name} lacks {listing(missing)}, which release {release} requires", "Add each."
        for key in ("default_value_for_each_table", *_SINCE_22_06):
            if key in entry and "sparse_files" in entry and len(entry[key]) != len(entry["sparse_files"]):
                yield f"{name}: {key} differs in length from sparse_files", "Give one value for each table."
        if model.backend == "hugectr":
            long_keys = _true(server.get("supportlonglong", True))
            for cause, remedy in (*_disagreements(entry, model, long_keys), *_absent_layers(entry, model, release)):
                yield f"{name}: {cause}", remedy


def _true(value: object) -> bool:
    return str(value).lower() in ("true", "1")


def _layer_kinds(entry: dict[str, Any], model: ModelFolder) -> set[str]:
    """The result is empty if the graph is not among the model's files, since its path is one in the container."""
    name = Path(str(entry.get("network_file"))).name
    try:
        path = next(folder / name for folder in (*model.loaded, model.folder) if (folder / name).is_file())
        return {layer["type"] for layer in json.loads(path.read_bytes())["layers"]}
    except (StopIteration, ValueError, LookupError, TypeError):
        return set()


def _absent_layers(entry: dict[str, Any], model: ModelFolder, release: str) -> Iterator[tuple[str, str]]:
    kinds = _layer_kinds(entry, model)
    mixed = _true(model.parameters.get("mixed_precision", entry.get("use_mixed_precision")))
    for kind in sorted(kinds & (NEVER_MIXED if mixed else ONLY_MIXED)):
        yield (
            f"the backend has no {kind} layer {'with' if mixed else 'without'} mixed precision",
            f"Set use_mixed_precision, and mixed_precision in its config, to {'false' if mixed else 'true'}.",
        )
    if "MLP" in kinds and release < _FIRST_WITH_MLP:
        yield f"the backend has no MLP layer in release {release}", f"Use an image from {_FIRST_WITH_MLP} on."


def _disagreements(entry: dict[str, Any], model: ModelFolder, long_keys: bool) -> Iterator[tuple[str, str]]:
    config = model.config
    parameters = model.parameters
    equal = "Make them equal."
    types = {tensor.name: type_name(tensor) for tensor in config.input}
    wanted = {"DES": "TYPE_FP32", "CATCOLUMN": "TYPE_INT64" if long_keys else "TYPE_UINT32", "ROWINDEX": "TYPE_INT32"}
    if types != wanted or len(config.output) != 1:
        yield "its config's tensors are not the backend's", f"Give one output, and exactly the inputs {wanted}."
    if int(entry.get("max_batch_size", config.max_batch_size)) != config.max_batch_size:
        yield f"max_batch_size is {entry['max_batch_size']}, but {config.max_batch_size} in its config", equal
    if _true(parameters.get("embeddingkey_long_type", long_keys)) != long_keys:
        yield "supportlonglong differs from embeddingkey_long_type in its config", equal
    if "gpucache" in parameters and _true(parameters["gpucache"]) != _true(entry.get("gpucache", True)):
        yield "gpucache differs from its config", equal
    for key in ("gpucacheper", "hit_rate_threshold"):
        if key in parameters and key in entry and float(parameters[key]) > float(entry[key]):
            yield f"{key} is below the value in its config", equal
    for key, parameter in (("slot_num", "slots"), ("maxnum_des_feature_per_sample", "des_feature_num")):
        if key in entry and parameter in parameters and int(entry[key]) != int(parameters[parameter]):
            yield f"{key} differs from {parameter} in its config", equal
    for group in config.instance_group:
        if group.kind in (group.KIND_CPU, group.KIND_MODEL):
            yield "its config asks for the CPU, but the backend needs a GPU", "Use KIND_GPU."
        if group.count > int(entry.get("num_of_worker_buffer_in_pool", 1)):
            yield "its config has more instances than num_of_worker_buffer_in_pool", "Raise that setting."
        if set(group.gpus) - {int(device) for device in entry.get("deployed_device_list", group.gpus)}:
            yield "its config uses a GPU that is not in deployed_device_list", "Add it."
