"""The wiring of an ensemble."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gen_ensemble.errors import Problem, suggest
from gen_ensemble.repository.check.model import ModelFolder, shapes_agree, type_name

_NOT_FOR_ENSEMBLES = (
    "backend",
    "instance_group",
    "optimization",
    "model_warmup",
    "dynamic_batching",
    "sequence_batching",
)


@dataclass(frozen=True)
class _Use:
    """One model's view of an ensemble tensor."""

    model: ModelFolder
    tensor: Any

    @property
    def shape(self) -> list[int]:
        return [-1, *self.tensor.dims] if self.model.config.max_batch_size > 0 else list(self.tensor.dims)

    def __str__(self) -> str:
        return f"{type_name(self.tensor)} {self.shape} in {self.model.folder.name}"


def check_ensemble(ensemble: ModelFolder, models: Mapping[str, ModelFolder | None]) -> Iterator[Problem]:
    config = ensemble.config
    steps = ensemble.config.ensemble_scheduling.step
    for field, _ in config.ListFields():
        if field.name in _NOT_FOR_ENSEMBLES:
            yield ensemble.problem(f"an ensemble cannot have `{field.name}`", "Set it on a step's own model.")
    if not steps or not config.input or not config.output:
        yield ensemble.problem(
            "an ensemble needs inputs, outputs and steps", "Add `input`, `output` and `ensemble_scheduling`."
        )
        return
    uses: dict[str, list[_Use]] = defaultdict(list)
    for tensor in (*config.input, *config.output):
        uses[tensor.name].append(_Use(ensemble, tensor))
    for step in steps:
        model = models.get(step.model_name)
        if step.model_name not in models:
            yield ensemble.problem(
                f"a step names the model {step.model_name!r}, which is not here", suggest(step.model_name, models)
            )
        elif model:
            yield from _step(ensemble, step, model, uses)
            if _contains(model, ensemble, models):
                yield ensemble.problem(f"it contains itself, through {step.model_name}", "Break the cycle.")
    for name, views in uses.items():
        for first, second in itertools.combinations(views, 2):
            shapes = shapes_agree(first.shape, second.shape) or shapes_agree(first.tensor.dims, second.tensor.dims)
            if first.tensor.data_type != second.tensor.data_type or not shapes:
                yield ensemble.problem(f"{name} is {first}, but {second}", "Make them agree: Triton converts nothing.")
    yield from _flow(ensemble)


def _contains(model: ModelFolder, ensemble: ModelFolder, models: Mapping[str, ModelFolder | None]) -> bool:
    reached = [model.folder.name]
    for name in reached:
        inner = models.get(name)
        steps = inner.config.ensemble_scheduling.step if inner else []
        reached += sorted({step.model_name for step in steps} - set(reached))
    return ensemble.folder.name in reached


def _step(ensemble: ModelFolder, step: Any, model: ModelFolder, uses: dict[str, list[_Use]]) -> Iterator[Problem]:
    name = step.model_name
    limit = model.config.max_batch_size
    if not step.input_map or not step.output_map:
        yield ensemble.problem(f"the step {name} has no input_map or no output_map", "Map at least one tensor in each.")
    if step.model_version != -1 and str(step.model_version) not in [folder.name for folder in model.loaded]:
        yield ensemble.problem(
            f"version {step.model_version} of {name} is not loaded", "Set `model_version: -1`, for the newest."
        )
    if 0 < limit < ensemble.config.max_batch_size:
        yield ensemble.problem(f"its max_batch_size is above that of {name}, {limit}", "Lower it, or raise the step's.")
    for side, mapping in (("input", step.input_map), ("output", step.output_map)):
        tensors = {tensor.name: tensor for tensor in getattr(model.config, side)}
        for own, shared in sorted(mapping.items()):
            if own in tensors:
                uses[shared].append(_Use(model, tensors[own]))
            elif tensors:  # else the backend fills them in
                yield ensemble.problem(f"{name} has no {side} {own}", suggest(own, tensors))
    for tensor in model.config.input:
        if tensor.name not in step.input_map and not tensor.optional:
            yield ensemble.problem(
                f"nothing feeds the input {tensor.name} of {name}", "Add it to the step's input_map."
            )


def _flow(ensemble: ModelFolder) -> Iterator[Problem]:
    config = ensemble.config
    steps = ensemble.config.ensemble_scheduling.step
    inputs, outputs = ({tensor.name for tensor in side} for side in (config.input, config.output))
    produced = Counter(name for step in steps for name in step.output_map.values())
    consumed = {name for step in steps for name in step.input_map.values()}
    ready = set(inputs)
    for _ in steps:
        ready |= {name for step in steps if ready >= set(step.input_map.values()) for name in step.output_map.values()}
    faults = [
        (inputs & outputs, "is both an input and an output, on which Triton hangs", "Rename the output."),
        (
            (inputs - outputs) & set(produced),
            "is an input, but a step also writes it",
            "Give the step's output another name.",
        ),
        (
            {name for name, count in produced.items() if count > 1},
            "is written by several steps",
            "Give each its own name.",
        ),
        (inputs - consumed, "is an input that no step reads", "Remove it, or map it."),
        (set(produced) - consumed - outputs, "is written, but never read or returned", "Leave it out of output_map."),
        (
            consumed - inputs - set(produced),
            "is read, but nothing provides it",
            "Declare it as an input, or mend its name.",
        ),
        (
            outputs - ready,
            "is an output that cannot be computed from the inputs",
            "Check the maps for a gap or a cycle.",
        ),
    ]
    for names, cause, remedy in faults:
        for name in sorted(names):
            yield ensemble.problem(f"{name} {cause}", remedy)
