"""Applies `serving` and `target` to the steps."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from gen_ensemble.errors import Key, SpecError, suggest
from gen_ensemble.repository import images
from gen_ensemble.repository.config import parse_fields
from gen_ensemble.repository.instances import CORES_PER_INSTANCE, WRITTEN_INSTANCES
from gen_ensemble.repository.steps import Step, Wired
from gen_ensemble.runtime.bundle import runner_files
from gen_ensemble.runtime.runners import RUNNER_PARAMETER
from gen_ensemble.runtime.runners.base import DEFAULT_THREADS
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


def fuses(spec: Spec, step: Step) -> bool:
    """Returns whether a model's step joins the ONNX step around it."""
    serving = spec.serving
    settings, key = spec.step_settings(step.name)
    if step.backend != "onnxruntime" or "towers" in key:
        return False
    if serving.fuse is not None:
        return serving.fuse
    # A fused step runs on one device, does not batch, and has no other steps to which settings could apply.
    is_set_apart = any(other.model_fields_set for other in (serving.workflow, serving.top_k))
    return not (is_set_apart or settings.device == "gpu" or settings.dynamic_batching or settings.config)


def configure(steps: Sequence[Wired], spec: Spec, image: str) -> tuple[Wired, ...]:
    known = images.known_image(image)
    # An image of the user's own that has the hugectr backend can only be built on a Merlin one.
    native = "onnxruntime" in known.backends if known else all(wired.step.backend != "hugectr" for wired in steps)
    return tuple(replace(wired, step=_configured(wired.step, spec, native)) for wired in steps)


def _configured(step: Step, spec: Spec, has_onnxruntime: bool) -> Step:
    role = step.role
    if role == "live":
        return step
    chosen, key = spec.step_settings(step.name, role)
    _check_config(chosen, role, (*key, "config"))
    # Ragged lists and shared tensors have no axis along which requests could be joined.
    batching = step.max_batch_size > 0 and (
        step.dynamic_batching if chosen.dynamic_batching is None else chosen.dynamic_batching
    )
    device = chosen.device or step.device
    # A pool of threads spins on every core after each call. One thread for each request serves far more of them.
    threads = chosen.threads or (1 if device == "cpu" or role != "model" else None)
    parameters = dict(step.parameters)
    if role == "model" and threads and not chosen.threads:
        parameters[DEFAULT_THREADS] = "true"
    follows_cores = device == "cpu" and not chosen.instances and "instance_group" not in chosen.config
    if follows_cores:
        parameters[CORES_PER_INSTANCE] = str(threads)
    if threads and step.backend in _THREADS:
        parameters[_THREADS[step.backend]] = str(threads)
    step = replace(
        step,
        device=device,
        instances=WRITTEN_INSTANCES if follows_cores else chosen.instances or 1,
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
            key=(*key, "device"),
        )
    files = {**step.files, **runner_files(step.backend)}
    parameters[RUNNER_PARAMETER] = step.backend
    return replace(step, backend="python", files=files, parameters=parameters, packages=(_ONNXRUNTIME,))


def _check_config(chosen: StepSpec, role: str, key: Key) -> None:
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
