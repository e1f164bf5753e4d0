"""Compares a repository with its artifacts, a running server or saved answers."""

from __future__ import annotations

import contextlib
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from gen_ensemble.columns import STRING, Array
from gen_ensemble.compiler.build import Built, build
from gen_ensemble.compiler.remote import local_artifacts
from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.plan.contract import KEPT_ROWS
from gen_ensemble.repository.manifest import MANIFEST, Manifest, file_hash, files_in, read_manifest
from gen_ensemble.runtime.ensemble import Refused, Tensors
from gen_ensemble.runtime.remote import Remote
from gen_ensemble.runtime.rows import conform
from gen_ensemble.runtime.scoring import requests
from gen_ensemble.spec.load import load_spec
from gen_ensemble.spec.rules import resolve
from gen_ensemble.verify.edges import edge_rows, sample_request
from gen_ensemble.verify.stages import Columns, Stages, as_rows, differences
from gen_ensemble.workflow.read import read_workflow
from gen_ensemble.workflow.saved import Workflow

_TOLERANCES = {"workflow": 1e-5, "model": 1e-4}


@dataclass(frozen=True)
class Options:
    rows: pa.Table | None = None
    against: Sequence[str] = ()
    spec: Path | None = None
    overrides: Sequence[str] = ()
    url: str | None = None
    save: Path | None = None
    expect: Path | None = None


@dataclass(frozen=True)
class Difference:
    stage: str
    column: str
    row: int | None
    served: str
    expected: str
    rows: str = ""

    def __str__(self) -> str:
        place = f", row {self.row}" * (self.row is not None) + f" of {self.rows}" * bool(self.rows)
        return f"{self.stage}: {self.column}{place}: served {self.served}, expected {self.expected}"


@dataclass
class Report:
    checked: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    intended: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def compare(self, stage: str, ours: Columns, theirs: Columns, rows: str, numbers: Array | None = None) -> None:
        known = {(one.stage, one.column) for one in self.differences}
        for column, row, served, expected in differences(ours, theirs, _TOLERANCES.get(stage, 1e-4)):
            aligned = row is not None and numbers is not None and len(numbers) == len(ours[column])
            row = int(numbers[row]) if aligned and numbers is not None else row
            self.differences += [Difference(stage, column, row, served, expected, rows)] * (
                (stage, column) not in known
            )


def verify(repository: Path, options: Options) -> Report:
    manifest = read_manifest(repository)
    intended = dict.fromkeys(text for texts in manifest.differences.values() for text in texts)
    report = Report(
        [f"the hashes of {len(manifest.files)} files"], list(_changed_files(repository, manifest)), list(intended)
    )
    if report.differences:
        return report
    with contextlib.ExitStack() as stack:
        served, contract = Stages(repository), manifest.contract
        reference, workflow = _reference(repository, manifest, options, report, stack)
        original = Stages(Path(reference.repository)) if reference else None
        remote = Remote(options.url, manifest.entry) if options.url else None
        batches = (
            [("the input", options.rows)] if options.rows is not None else edge_rows(repository, contract, workflow)
        )
        answers: list[tuple[Tensors, Tensors]] = []
        for label, numbers, request in _requests(batches, manifest, sample_request(repository, contract)):
            try:
                answer = {name: array for name, array in served.pipeline.ensemble(request).items() if name != KEPT_ROWS}
                theirs = original(_with_blanks(request, original, len(numbers))) if original else {}
            except Refused as error:
                if label in ("the input", "the sample"):
                    raise
                report.skipped.append(f"Generated rows with {label}: {error}")
                continue
            answers.append((request, answer))
            if reference and original:
                ours = served(request)
                for side in (ours, theirs):
                    side["workflow"] = {
                        name: one for name, one in side["workflow"].items() if name not in reference.excused
                    }
                report.compare("workflow", ours["workflow"], theirs["workflow"], label, numbers)
                # The model's inputs must agree before its outputs can.
                if not reference.excused and not any(one.stage == "workflow" for one in report.differences):
                    report.compare("model", ours["model"], theirs["model"], label, numbers)
            if remote:
                report.compare("server", _rows(remote(request)), _rows(answer), label, numbers)
        report.checked.append(f"{len(answers)} requests" + f", also on {options.url}" * bool(remote))
        _saved_answers(options, answers, remote or served.pipeline.ensemble, report)
    report.skipped = list(dict.fromkeys(report.skipped))
    return report


def _changed_files(repository: Path, manifest: Manifest) -> Iterator[Difference]:
    present = set(files_in(repository)) - {MANIFEST}
    for name in sorted(present | set(manifest.files)):
        found, listed = (
            file_hash(repository / name)[:12] if name in present else "no file",
            manifest.files.get(name, "no file")[:12],
        )
        if found != listed:
            yield Difference("files", name, None, found, listed)


def _find_spec(repository: Path, manifest: Manifest) -> Path | None:
    """A repository names no path of the machine that built it, so its spec is looked for around it."""
    for folder in [*list(repository.resolve().parents)[:4], Path.cwd()]:
        for path in sorted(folder.glob("*.y*ml"), key=lambda path: (path.stem != "spec", path.name)):
            with contextlib.suppress(Error):
                if f"{load_spec(path)[0].name}_ens" == manifest.entry:
                    return path
    return None


def _reference(
    repository: Path, manifest: Manifest, options: Options, report: Report, stack: contextlib.ExitStack
) -> tuple[Built | None, Workflow | None]:
    """The artifacts as they are now, built again with the original libraries doing the work."""
    path = options.spec or (
        _find_spec(repository, manifest) if options.against or not (options.url or options.expect) else None
    )
    if path is None:
        if options.against:
            raise SpecError("the spec that this was built from is not nearby", "Name it with --spec.", where=repository)
        report.skipped += ["The artifacts: name their spec with --spec."] * (not options.url and not options.expect)
        return None, None
    spec = stack.enter_context(local_artifacts(load_spec(path, options.overrides)[0]))
    real = "nvtabular" in options.against and spec.workflow is not None
    overrides = [*options.overrides, "target.image=", "serving={}", f"serving.max_rows={manifest.contract.max_rows}"]
    overrides += ["workflow.engine=nvtabular"] * real
    out = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    try:
        built = build(
            path, out, root=None, overrides=overrides + ["model.runtime=native"] * bool(spec.model), force=True
        )
    except SpecError as error:
        if not any(problem.key == ("model", "runtime") for problem in error.problems):
            raise
        built = build(path, out, root=None, overrides=overrides, force=True)
    sent = {one.name: one for one in manifest.contract.inputs}
    changed = [one.name for one in built.manifest.contract.inputs if repr(sent.get(one.name, one)) != repr(one)]
    if changed:
        cause = f"this spec sends {listing(changed)} differently from the repository"
        raise SpecError(cause, "Name the spec that it was built from with --spec, and repeat its --set.", where=path)
    if spec.workflow:
        expressions = f", and so the expressions {', '.join(spec.workflow.functions)}" * bool(
            real and spec.workflow.functions
        )
        report.checked.append(
            f"the workflow of {path} " + (f"against NVTabular{expressions}" if real else "against a new compilation")
        )
    if spec.model:
        backend = next(wired.step.backend for wired in built.plan.steps if wired.step.name == spec.name)
        report.checked.append(f"the model of {path} against the {backend} runner")
    report.skipped += [f"{name}, and so the model: it is meant to differ." for name in built.excused]
    return built, read_workflow(resolve(path.parent, spec.workflow.path)) if spec.workflow else None


def _requests(
    batches: Iterator[tuple[str, pa.Table]] | Sequence[tuple[str, pa.Table]], manifest: Manifest, sample: Tensors
) -> Iterator[tuple[str, Array, Tensors]]:
    contract = manifest.contract
    for label, table in batches:
        with contextlib.suppress(*[Error] * (label != "the input")):
            yield from (
                (label, one.numbers, one.tensors) for one in requests(conform(table, contract.inputs), contract)
            )
    first = next(field for field in contract.inputs if field.per_row)
    yield "the sample", np.arange(len(sample[first.tensors()[-1]]) - first.is_list), sample


def _with_blanks(request: Tensors, original: Stages, rows: int) -> Tensors:
    """A function may be given columns that its expression does not read."""
    blanks: Tensors = {}
    for one in original.pipeline.manifest.contract.inputs:
        values = np.full(rows if one.is_list else (rows, 1), "" if one.dtype == STRING else 0, one.dtype)
        blanks |= dict(zip(one.tensors(), (values, np.arange(rows + 1, dtype=np.int32)), strict=False))
    return blanks | request


def _rows(tensors: Tensors) -> Columns:
    return {name: as_rows(array) for name, array in tensors.items() if name != KEPT_ROWS}


def _saved_answers(
    options: Options, answers: list[tuple[Tensors, Tensors]], send: Callable[[Tensors], Tensors], report: Report
) -> None:
    if options.expect:
        saved: dict[str, tuple[Tensors, Tensors]] = {}
        try:
            with np.load(options.expect) as file:
                for key, array in file.items():
                    number, side, name = key.split("/", 2)
                    saved.setdefault(number, ({}, {}))[int(side)][name] = (
                        array.astype(object) if array.dtype.kind == "U" else array
                    )
        except (ValueError, zipfile.BadZipFile, EOFError) as error:
            raise Error(
                "this is not a file of saved answers", "Write one with --save.", where=options.expect
            ) from error
        for number, (request, answer) in saved.items():
            if set(request) != set(answers[-1][0]):
                raise Error("these answers are for other inputs", "Save them again.", where=options.expect)
            report.compare("saved answers", _rows(send(request)), _rows(answer), f"request {number}")
        report.checked.append(f"{len(saved)} saved answers")
    if options.save and not report.differences:
        arrays = {
            f"{number}/{side}/{name}": array.astype(str) if array.dtype == STRING else array
            for number, pair in enumerate(answers)
            for side, tensors in enumerate(pair)
            for name, array in tensors.items()
        }
        with options.save.open("wb") as target:
            np.savez_compressed(target, **arrays)
