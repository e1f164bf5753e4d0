"""Tries a framework's exporters in turn, and keeps the first file that answers as the live model does."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import Error
from gen_ensemble.models.rebatched import Rebatched, declared_batch_size
from gen_ensemble.models.signature import Checks, TensorModel, Tensors
from gen_ensemble.models.worker import Failed
from gen_ensemble.repository.steps import Tensor
from gen_ensemble.tools.export.capture_checks import LiveAnswers, size_of

_LONGEST_REASON = 240


@dataclass(frozen=True)
class Captured:
    # The spec's `model` keys, but for `inputs`.
    section: dict[str, Any]
    # By the served model's output: the live model's answers to the first batch.
    outputs: Tensors
    # The flattened inputs that the file takes. It leaves out those that the model never reads, such as labels.
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class Exporter:
    """One way of saving a model."""

    # What an error calls it.
    label: str
    file_name: str
    # It raises `Failed` if it cannot.
    save: Callable[[Path], None]
    # It opens the file as a build with `runtime: onnx` would, given a scratch folder.
    load: Callable[[Path, Path], TensorModel]
    runs_natively: bool = True


def choose(framework: str, tiers: Sequence[Sequence[Exporter]], reference: LiveAnswers, folder: Path) -> Captured:
    """Save the model in `folder` by an exporter of the first tier that has one which works.

    Within a tier, the first file that converts to ONNX wins over any that only its own framework runs.
    """
    reasons = []
    with tempfile.TemporaryDirectory() as scratch:
        for tier in tiers:
            usable = []
            for exporter in tier:
                path = Path(tempfile.mkdtemp(dir=scratch), exporter.file_name)
                try:
                    inputs, runtime = _try(exporter, path, reference)
                except (Failed, Error) as failure:
                    reasons.append(f"{exporter.label}: {_shortened(str(failure))}")
                    continue
                usable.append((runtime != "onnx", path, inputs, runtime))
                if runtime == "onnx":
                    break
            if usable:
                _, path, inputs, runtime = min(usable, key=lambda choice: choice[0])
                shutil.move(path, folder / path.name)
                section = {"framework": framework, "path": path.name, "runtime": runtime}
                return Captured(section, reference.outputs, inputs)
    remedy = "Compute with tensors only: Python's loops and branches on their values, and NumPy, cannot be saved."
    raise Error("no exporter saves a model that answers as this one does", "\n".join([*reasons, remedy]))


def _try(exporter: Exporter, path: Path, reference: LiveAnswers) -> tuple[tuple[str, ...], str]:
    """Return the inputs that the exporter's file takes, and the runtime that can serve it."""
    exporter.save(path)
    scratch = path.parent / "scratch"
    scratch.mkdir()
    model = exporter.load(path, scratch)
    if size := declared_batch_size(model):
        model = Rebatched(model, size)
    with contextlib.closing(model):
        names = tuple(name for name in reference.input_shapes if name in model.arguments)
        checks = [({name: inputs[name] for name in names}, answers) for inputs, answers in reference.checks]
        checks = _reproduced(model, checks)
        inputs = [Tensor(name, checks[0][0][name].dtype, reference.input_shapes[name]) for name in names]
        outputs = [Tensor(name, values.dtype, reference.output_shapes[name]) for name, values in checks[0][1].items()]
        try:
            model.package("model", inputs, outputs, checks)
        except Error as error:
            if exporter.runs_natively and error.problems[0].key == ("model", "runtime"):
                return names, "native"
            raise
    return names, "onnx"


def _reproduced(model: TensorModel, checks: Checks) -> Checks:
    """Return the checks that hold for the saved model, and raise `Failed` unless a build can serve it.

    It may fail on every lone row, since the build then finds that out and adds a second row.
    """
    several = [check for check in checks if size_of(check) > 1]
    for check in several:
        if fault := _fault(model, check):
            raise Failed(fault)
    faults = [_fault(model, check) for check in checks if size_of(check) == 1]
    if several and all(faults):
        return several
    if fault := next(filter(None, faults), None):
        raise Failed(fault)
    return checks


def _fault(model: TensorModel, check: tuple[Tensors, Tensors]) -> str | None:
    inputs, expected = check
    try:
        answers = model.run(inputs)
    except Exception as error:  # from the user's model
        return f"its file fails on a batch of {size_of(check)}: {str(error).strip().splitlines()[-1]}"
    if any(differ(values, answers[name]) for name, values in expected.items()):
        return f"its file gives other answers to a batch of {size_of(check)}"
    return None


def _shortened(reason: str) -> str:
    return reason.strip().splitlines()[0][:_LONGEST_REASON]
