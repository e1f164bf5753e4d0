"""Applies `serving` and `target` to the steps."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from gen_ensemble.errors import SpecError, suggest
from gen_ensemble.repository import images
from gen_ensemble.repository.config import parse_fields
from gen_ensemble.repository.steps import Step, Wired
from gen_ensemble.runtime.bundle import runner_files
from gen_ensemble.runtime.runners import RUNNER_PARAMETER
from gen_ensemble.spec.schema import Spec, StepSpec

_THREADS = {
    "onnxruntime": "intra_op_thread_count",
    "pytorch": "INTRA_OP_THREAD_COUNT",
    "tensorflow": "TF_NUM_INTRA_THREADS",
}
# The last release for Python 3.8, which the oldest Merlin images have.
_ONNXRUNTIME = "onnxruntime==1.19.2"
# The steps are wired by these, so `config` may not set them.
_DERIVED = (
    "name", "platform", "backend", "max_batch_size", "input", "output", "ensemble_scheduling", "sequence_batching",
    "default_model_filename",
)  # fmt: skip


def choose_image(spec: Spec, steps: Sequence[Step]) -> str:
    needed = [step.parameters.get(RUNNER_PARAMETER, step.backend) for step in steps]
    reference = spec.target.image or images.default_image(needed)
    image, key = images.known_image(reference), ("target", "image")
    for backend in (step.backend for step in steps):
        if image and backend != "onnxruntime" and backend not in image.backends:
            remedy = f"Use {images.default_image([backend])}, or `runtime: onnx`."
            raise SpecError(f"this image has no {backend} backend", remedy, key=key)
    if image and "onnxruntime" in image.backends and image.release < images.OLDEST_STOCK_RELEASE:
        remedy = f"Use release {images.OLDEST_STOCK_RELEASE} or a later one."
        raise SpecError("this image's ONNX Runtime is too old for the generated graphs", remedy, key=key)
    return reference


def configure(steps: Sequence[Wired], spec: Spec, image: str) -> tuple[Wired, ...]:
    known = images.known_image(image)
    # An image of the user's own that has the hugectr backend can only be built on a Merlin one.
    native = "onnxruntime" in known.backends if known else all(one.step.backend != "hugectr" for one in steps)
    return tuple(replace(one, step=_configured(one.step, spec, native)) for one in steps)


def _configured(step: Step, spec: Spec, has_onnxruntime: bool) -> Step:
    role = step.role
    if role == "live":
        return step
    chosen: StepSpec = getattr(spec.serving, role)
    _check_config(chosen, role)
    # Ragged lists and shared tensors have no axis along which requests could be joined.
    batching = step.max_batch_size > 0 and (
        step.dynamic_batching if chosen.dynamic_batching is None else chosen.dynamic_batching
    )
    # Our own graphs are many tiny operations, for which waking threads costs more than it saves.
    threads = chosen.threads or (None if role == "model" else 1)
    parameters = dict(step.parameters)
    if threads and step.backend in _THREADS:
        parameters[_THREADS[step.backend]] = str(threads)
    step = replace(
        step,
        device=chosen.device or step.device,
        instances=chosen.instances,
        dynamic_batching=batching,
        parameters=parameters,
        config=chosen.config,
    )
    if step.backend != "onnxruntime" or has_onnxruntime:
        return step
    if step.device == "gpu":
        raise SpecError(
            "this image has no onnxruntime backend, so the step runs in Python, on the CPU",
            "Remove this key, or choose another image.",
            key=("serving", role, "device"),
        )
    files = {**step.files, **runner_files(step.backend)}
    parameters[RUNNER_PARAMETER] = step.backend
    return replace(step, backend="python", files=files, parameters=parameters, packages=(_ONNXRUNTIME,))


def _check_config(chosen: StepSpec, role: str) -> None:
    key = ("serving", role, "config")
    try:
        fields = [field.name for field, _ in parse_fields(chosen.config).ListFields()]
    except ValueError as error:
        cause, _, rest = str(error).partition("\n")
        unknown = re.search(r'no field named "(.*?)"', cause)
        choices = [re.sub("[A-Z]", lambda m: "_" + m[0].lower(), name) for name in re.findall(r"'(\w+)'", rest)]
        raise SpecError(cause, suggest(unknown[1], choices) if unknown else "", key=key) from error
    for name in {*fields, *chosen.config}:
        if name in _DERIVED or (name == "dynamic_batching" and role != "model"):
            raise SpecError("the build derives this field", "Remove it.", key=(*key, name))
