"""The rules that Triton's core applies to each model."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gen_ensemble.errors import Error, Problem, suggest
from gen_ensemble.repository.config import CONFIG, PLATFORMS, Config, parse_fields, read_config, versions

BACKEND_OF = {platform: backend for backend, platform in PLATFORMS.items()} | {
    "tensorflow_graphdef": "tensorflow",
    "tensorrt_plan": "tensorrt",
    "torch_aoti": "pytorch",
}
# The default file names, by which Triton also recognises a backend that the config leaves out.
MODEL_FILES = {
    "model.savedmodel": "tensorflow", "model.graphdef": "tensorflow", "model.plan": "tensorrt",
    "model.onnx": "onnxruntime", "model.xml": "openvino", "model.pt": "pytorch", "model.pt2": "pytorch",
    "model.py": "python",
}  # fmt: skip


@dataclass(frozen=True)
class ModelFolder:
    folder: Path
    config: Config
    backend: str

    @property
    def is_ensemble(self) -> bool:
        return bool(self.config.platform == "ensemble")

    @property
    def parameters(self) -> dict[str, str]:
        return {name: value.string_value for name, value in self.config.parameters.items()}

    @property
    def loaded(self) -> list[Path]:
        """Returns the version folders that its policy selects."""
        policy = self.config.version_policy
        present = versions(self.folder)
        if policy.HasField("specific"):
            return [folder for folder in present if int(folder.name) in policy.specific.versions]
        count = policy.latest.num_versions if policy.HasField("latest") else 1
        return present if policy.HasField("all") else present[::-1][:count]

    def problem(self, cause: str, remedy: str) -> Problem:
        return Problem(cause, remedy, str(self.folder / CONFIG))


def read_model(folder: Path) -> ModelFolder:
    config = read_config(folder) if (folder / CONFIG).exists() else parse_fields({})
    present = [
        config.default_model_filename,
        *(path.name for version in versions(folder) for path in version.iterdir()),
    ]
    guess = next((backend for name, backend in MODEL_FILES.items() if name in present), "")
    if not (folder / CONFIG).exists() and guess in ("", "pytorch"):
        raise Error(
            f"Triton takes every folder for a model, and this one has no {CONFIG}",
            "Write one, or move the folder out of the repository.",
            where=folder,
        )
    return ModelFolder(folder, config, config.backend or BACKEND_OF.get(config.platform) or guess)


def check_model(model: ModelFolder) -> Iterator[Problem]:
    config = model.config
    folder = model.folder
    if config.name not in ("", folder.name):
        yield model.problem(f"name is {config.name!r}, but the folder is {folder.name!r}", "Make them equal.")
    if not model.loaded:
        yield Problem(
            "there is no version folder to load",
            "Add one named 1, with a file in it: git and object stores drop empty folders.",
            str(folder),
        )
    for number in set(config.version_policy.specific.versions) - {int(path.name) for path in model.loaded}:
        yield model.problem(
            f"version_policy names version {number}, which has no folder", "Add it, or change the policy."
        )
    if config.max_batch_size < 0:
        yield model.problem("max_batch_size is negative", "Use 0 for a model that does not batch.")
    if not model.is_ensemble:
        yield from _backend_and_platform(model)
    for side in ("input", "output"):
        for name, count in Counter(tensor.name for tensor in getattr(config, side)).items():
            if count > 1:
                yield model.problem(f"the {side} {name} is listed {count} times", "Keep one.")
        for tensor in getattr(config, side):
            for cause, remedy in _tensor_faults(tensor, config.max_batch_size, folder):
                yield model.problem(f"{side} {tensor.name or '(unnamed)'}: {cause}", remedy)
    yield from _scheduling(model)
    for sample in config.model_warmup:
        for cause in _warmup_faults(sample, model) if sample.batch_size else ():
            yield model.problem(f"warm-up {sample.name!r}: {cause}", "Make the sample a valid request, or remove it.")


def _backend_and_platform(model: ModelFolder) -> Iterator[Problem]:
    platform = model.config.platform
    built_in = model.backend in BACKEND_OF.values()
    if model.config.HasField("ensemble_scheduling"):
        yield model.problem("it has ensemble_scheduling, but is no ensemble", 'Set `platform: "ensemble"`.')
    elif not model.backend:
        yield model.problem(
            "it names no backend", f"Set `backend`. {suggest(platform, BACKEND_OF) if platform else ''}"
        )
    elif platform and built_in and BACKEND_OF.get(platform) != model.backend:
        yield model.problem(
            f"the platform {platform} does not go with the backend {model.backend}", "Remove `platform`."
        )


def _runs(dims: Sequence[int]) -> list[int]:
    """Returns the number of elements before, between and after the sizes that vary."""
    ends = [index for index, size in enumerate(dims) if size == -1]
    return [math.prod(dims[start + 1 : end]) for start, end in zip([-1, *ends], [*ends, len(dims)], strict=True)]


def _tensor_faults(tensor: Any, max_batch_size: int, folder: Path) -> Iterator[tuple[str, str]]:
    dims = list(tensor.dims)
    reshape = list(tensor.reshape.shape)
    if not tensor.name or not tensor.data_type or not dims:
        yield "it lacks a name, a data_type or dims", "Give all three. A scalar has `dims: [1]`."
    if any(size < 1 and size != -1 for size in dims + reshape):
        yield "a size is 0 or below -1", "Use -1 for a size that varies."
    elif tensor.HasField("reshape") and _runs(dims) != _runs(reshape):
        yield f"dims {dims} cannot be reshaped to {reshape}", "Give both the same elements, with -1 in the same places."
    elif tensor.HasField("reshape") and not reshape and not max_batch_size:
        yield "an empty reshape needs a batch axis", "Remove `reshape`, or set max_batch_size."
    if getattr(tensor, "format", 0) and len(dims) != 3:
        yield "an image format needs three dims", "Remove `format`."
    if getattr(tensor, "label_filename", "") and not (folder / tensor.label_filename).is_file():
        yield f"the label file {tensor.label_filename} is missing", "Put it beside the config."


def _scheduling(model: ModelFolder) -> Iterator[Problem]:
    config = model.config
    batching = model.config.dynamic_batching
    for size in batching.preferred_batch_size:
        if not 0 < size <= config.max_batch_size:
            yield model.problem(
                f"preferred_batch_size {size} is not in 1..{config.max_batch_size}", "Keep it within max_batch_size."
            )
    if batching.priority_levels and not 0 < batching.default_priority_level <= batching.priority_levels:
        yield model.problem("default_priority_level is not one of the priority_levels", "Choose one, from 1.")
    for group in config.instance_group:
        if group.gpus and group.kind in (group.KIND_CPU, group.KIND_MODEL):
            yield model.problem("an instance_group lists gpus, but its kind is not KIND_GPU", "Remove `gpus`.")
    inputs = {tensor.name for tensor in config.input}
    for extra in config.batch_input:
        numeric = type_name(extra) in ("TYPE_INT32", "TYPE_FP32")
        if len(extra.source_input) != 1 or extra.source_input[0] not in inputs or not numeric:
            yield model.problem(
                "a batch_input is invalid", "Give it one existing source_input, and TYPE_INT32 or TYPE_FP32."
            )


def _warmup_faults(sample: Any, model: ModelFolder) -> Iterator[str]:
    if sample.batch_size > max(1, model.config.max_batch_size):
        yield "its batch_size is above max_batch_size"
    for tensor in model.config.input:
        if tensor.name not in sample.inputs:
            if not tensor.optional:
                yield f"it lacks the input {tensor.name}"
        elif sample.inputs[tensor.name].data_type != tensor.data_type:
            yield f"{tensor.name} has another data_type than the input"
        elif not shapes_agree(sample.inputs[tensor.name].dims, tensor.dims):
            yield f"{tensor.name} has other dims than the input"
    for name, given in sample.inputs.items():
        if not given.dims or min(given.dims) < 0 or not given.WhichOneof("input_data_type"):
            yield f"{name} needs concrete dims, and data"
        if given.input_data_file and not (model.folder / "warmup" / given.input_data_file).is_file():
            yield f"warmup/{given.input_data_file} is missing"


def shapes_agree(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(
        -1 in pair or pair[0] == pair[1] for pair in zip(first, second, strict=True)
    )


def type_name(tensor: Any) -> str:
    return str(tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number[tensor.data_type].name)
