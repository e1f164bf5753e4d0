"""The artifacts as they are now, built again with the original libraries doing the work."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np

from gen_ensemble.codegen.evaluate import RefusedAtBuild
from gen_ensemble.codegen.model_interface import Connected
from gen_ensemble.compiler.build import Built, build
from gen_ensemble.compiler.downloads import local_artifacts
from gen_ensemble.compiler.expected import Unreproduced
from gen_ensemble.data.columns import Array, TypeHint, blank
from gen_ensemble.data.contract import COUNT, PLACES, Contract, Output
from gen_ensemble.errors import Crashed, Error, Refused, SpecError, dotted, listing
from gen_ensemble.frontends.nvtabular.engine import runs_nvtabular
from gen_ensemble.frontends.nvtabular.read import read_workflow
from gen_ensemble.repository.manifest import Manifest
from gen_ensemble.repository.stages import MODEL, QUERY, RANKED, SHORTLIST, SHORTLIST_MODEL, SOURCE, UNFILTERED
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.stages import TracedRequest
from gen_ensemble.spec.load import load_spec
from gen_ensemble.spec.rules import resolve
from gen_ensemble.spec.schema import LONGEST, Spec
from gen_ensemble.tools.verify.features import FEATURE_STAGE, FeatureCheck, ReferenceFeatures
from gen_ensemble.tools.verify.formulas.formula import Finder, Unchecked
from gen_ensemble.tools.verify.library import Library
from gen_ensemble.tools.verify.rankings import Judge
from gen_ensemble.tools.verify.raw_columns import RequestColumns, StoreAnswers, at_rows, first_of, with_tables
from gen_ensemble.tools.verify.report import Difference, Report, VerifyOptions
from gen_ensemble.tools.verify.retrieval import Retrieved
from gen_ensemble.tools.verify.scores import (
    CHECKED_SCORE,
    SCORE,
    UNCHECKED_SCORE,
    formula_scores,
    output_columns,
    score_faults,
    with_scores,
)
from gen_ensemble.tools.verify.served import Served
from gen_ensemble.tools.verify.stages import Stages, as_columns, stage_columns
from gen_ensemble.tools.verify.tables import Joiner

_SAME_SPEC = "Name the spec that it was built from with --spec, and repeat its --set."
_REAL_ROWS = ("the input", "the sample")


class ReferenceBuild:
    def __init__(
        self, built: Built, spec: Spec, folder: Path, repository: Path, served: Manifest, library: Library | None
    ) -> None:
        self._built, self._stages = built, Stages(Path(built.repository))
        self._engine = next((wired.step.name for wired in built.plan.steps if runs_nvtabular(wired.step)), None)
        self.sample = str(resolve(folder, spec.sample)) if spec.sample and spec.expected else None
        self.workflow = read_workflow(resolve(folder, spec.workflow.path)) if spec.workflow else None
        self._joiners = {table.stage: Joiner(table) for table in built.tables.values()}
        late = built.retrieval.candidates.late.used().values() if built.retrieval else ()
        self._late_joiners = {table.stage: Joiner(table) for table in late}
        self.keys = {
            name: keys
            for table in built.tables.values()
            for name, keys in zip(table.source.reads, table.key_columns, strict=True)
        }
        self.raw_ids = built.model.raw_ids if built.model else ()
        self._judge = Judge(served.contract, built.ranking, spec.top_k) if spec.top_k and built.ranking else None
        store = StoreAnswers(repository, built.manifest.entry, served.contract)
        assert built.rows
        tables = built.rows.request_tables
        lookups = [built.retrieval.catalog.lookups, built.retrieval.candidates.late] if built.retrieval else []
        self._features = ReferenceFeatures(spec.features, [tables, *lookups])
        self._feature_check = FeatureCheck(lambda name: tables.as_sent(name, TypeHint()))
        self._raw = RequestColumns(built.manifest.contract.inputs, self._joiners.values(), store, self._features)
        self._library, self.retrieved = library, None
        if built.retrieval and spec.retrieve:
            self.retrieved = Retrieved(built, spec, folder, repository, served, store, self._features)
            self.keys |= dict.fromkeys([spec.retrieve.item, *self.retrieved.list_columns], self.retrieved.ids)
            self.raw_ids += tuple(name for tower in built.retrieval.towers.values() for name in tower.raw_ids)

    def _with_blanks(self, request: Tensors, rows: int) -> Tensors:
        """A function may be given columns that its expression does not read."""
        blanks: Tensors = {}
        for field in self._built.manifest.contract.inputs:
            values = np.full(rows if field.is_list else (rows, 1), blank(field.dtype), field.dtype)
            blanks |= dict(zip(field.tensors(), (values, np.arange(rows + 1, dtype=np.int32)), strict=False))
        return blanks | request

    def answers(self, request: Tensors, rows: int) -> bool:
        """Whether a request that was refused need not have been. NVTabular takes more than any contract."""
        if self._engine:
            return False
        try:
            self._stages.pipeline.ensemble(self._with_blanks(request, rows))
        except Refused:
            return False
        return True

    def compare(
        self, served: Stages, request: Tensors, answer: Tensors, label: str, numbers: Array, report: Report
    ) -> None:
        if self.retrieved and not self.retrieved.same_items(report):
            return
        try:
            theirs = self._stages.trace(self._with_blanks(request, len(numbers)))
        except Refused as error:
            by_nvtabular = self._engine and (not isinstance(error, Crashed) or error.step == self._engine)
            if by_nvtabular and label not in _REAL_ROWS:
                report.skipped.append(f"Generated rows with {label}, which NVTabular cannot take: {error}")
            else:
                report.add("request", [("one that the original fails on", None, "an answer", str(error))], label)
            return
        ours, excused = served.trace(request), self._built.excused
        joiners = self._joiners | self._late_joiners
        for side, (stage, joiner) in itertools.product((ours, theirs), joiners.items()):
            # A key that comes from another table may have been looked up at build time.
            if (looked_up := side.stages.get(stage, {})).keys() >= set(joiner.reads):
                report.compare(stage, stage_columns(looked_up), joiner.expected(looked_up), label, numbers)
        if report.differs_in(*joiners):
            return
        for stage in (name for name in theirs.stages if name in ours.stages and name not in (*self._joiners, RANKED)):
            if self.retrieved and not self.retrieved.precedes(stage):
                continue
            mine, other = (
                {n: parts for n, parts in side.stages[stage].items() if n not in excused} for side in (ours, theirs)
            )
            report.compare(stage, stage_columns(mine), stage_columns(other), label, numbers)
            # Each stage's inputs must agree before its outputs can.
            if excused or report.differs_in(stage):
                return
        contracts = served.pipeline.manifest.contract, self._built.manifest.contract
        # Other candidates may leave another count, which is judged with the ranking.
        judged = COUNT if self.retrieved else None
        unranked = (
            {
                name: _with_nan_for_null(tensors[name], output)
                for output in contract.outputs
                if not output.ranked and output.name != judged
                for name in output.tensors(output.suffix)
            }
            for contract, tensors in zip(contracts, (answer, theirs.tensors), strict=True)
        )
        report.compare("answer", as_columns(next(unranked)), as_columns(next(unranked)), label, numbers)
        places = theirs.tensors.get(PLACES, np.arange(len(numbers)))
        raw = self._raw.of(self._with_blanks(ours.tensors, len(numbers)), len(numbers))
        if not self.retrieved:
            features = self._feature_check(theirs.tensors, raw, self._features.formulas, report)
            report.compare(FEATURE_STAGE, *features, label, numbers)
        if self.retrieved:
            seen = Served(
                self._with_blanks(request, len(numbers)), ours, places, numbers[places], raw, self.retrieved.ids
            )
            self.retrieved.compare(seen, answer, label, report)
            self._compare_with_library(seen, label, report)
        elif self._judge:
            scores = self._row_scores(self._judge, theirs, at_rows(raw, places), numbers[places], label, report)
            theirs = TracedRequest(theirs.tensors, with_scores(theirs.stages, scores))
            report.add("ranking", self._judge.faults(request, answer, theirs, places), label)

    def _row_scores(
        self, judge: Judge, theirs: TracedRequest, raw: Finder, numbers: Array, label: str, report: Report
    ) -> Array | None:
        """For each row that is ranked. None unless the score is an expression that can be evaluated here."""
        if judge.ranking.output or not (judge.top_k.score and self._built.model):
            return None
        scored = {name: parts["values"][: len(numbers)] for name, parts in theirs.stages.get(MODEL, {}).items()}
        outputs = output_columns(scored, self._built.model.labels)
        try:
            find = first_of(outputs, with_tables(first_of(raw, outputs), (), self._features))
            scores = formula_scores(judge.top_k.score, find, len(numbers))
        except Unchecked as reason:
            report.skipped.append(UNCHECKED_SCORE.format(SCORE, reason))
            return None
        report.checked.append(CHECKED_SCORE.format(SCORE))
        for column, row, compiled, expected in score_faults(theirs.stages, scores):
            report.add(SCORE, [(column, row if row is None else int(numbers[row]), compiled, expected)], label)
        return scores

    def _compare_with_library(self, seen: Served, label: str, report: Report) -> None:
        try:
            if self._library:
                self._library.compare(seen, label, report)
        except RefusedAtBuild as error:
            if label in _REAL_ROWS:
                report.add("request", [("one that the original fails on", None, "an answer", error.reason)], label)
            else:
                report.skipped.append(f"Generated rows with {label}, which NVTabular cannot take: {error.reason}")


def _with_nan_for_null(tensor: Array, output: Output) -> Array:
    """Builds of different releases may mark a null float differently."""
    has_marker = tensor.dtype.kind == "f" and output.null is not None
    return np.where(tensor == output.null, np.nan, tensor) if has_marker else tensor


def _find_spec(repository: Path, manifest: Manifest) -> Path | None:
    """A repository names no path of the machine that built it, so its spec is looked for around it."""
    for folder in [*list(repository.resolve().parents)[:4], Path.cwd()]:
        for path in sorted(folder.glob("*.y*ml"), key=lambda path: (path.stem != "spec", path.name)):
            with contextlib.suppress(Error):
                if f"{load_spec(path)[0].name}_ens" == manifest.entry:
                    return path
    return None


def build_reference(
    repository: Path, manifest: Manifest, options: VerifyOptions, report: Report, stack: contextlib.ExitStack
) -> ReferenceBuild | None:
    wanted = bool(options.against) or not (options.url or options.expect)
    path = options.spec or (_find_spec(repository, manifest) if wanted else None)
    if path is None:
        if options.against:
            raise SpecError("the spec that this was built from is not nearby", "Name it with --spec.", where=repository)
        if wanted:
            report.skipped.append("The artifacts: name their spec with --spec.")
        return None
    spec = stack.enter_context(local_artifacts(load_spec(path, options.overrides)[0]))
    real = "nvtabular" in options.against and spec.workflow is not None
    overrides = [
        *options.overrides,
        "target.image=",
        "serving={fuse: false}",
        f"serving.max_rows={manifest.contract.max_rows}",
    ]
    # Whatever the served build takes, the reference must take too.
    overrides += [f"serving.max_text_length={LONGEST}", f"serving.max_list_length={LONGEST}"]
    if real and not spec.retrieve:
        overrides.append("workflow.engine=nvtabular")
    out = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    try:
        built = _build_natively(path, spec, overrides, out, stack)
        if spec.expected:
            report.checked.append("the original's scores for the sample against `expected`")
    except Unreproduced as error:
        report.differences.append(Difference("expected", str(spec.expected), None, f"other scores ({error})", "those"))
        built = _build_natively(path, spec, [*overrides, "expected="], out, stack)
    _require_same_contract(manifest.contract, built.manifest.contract, path)
    _require_same_sources(manifest, built.manifest, path)
    library = None
    if real and built.retrieval:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        library = Library(spec, built.retrieval, manifest.contract, path.parent, scratch, report)
    if spec.workflow:
        functions = _functions_in(spec.workflow.functions, manifest)
        against = f"NVTabular{functions}" if real and not library else "a new compilation"
        report.checked.append(f"the workflow of {path} against {against}")
    if spec.encoders:
        report.checked.append(f"the encoders of {path} against a new compilation of their files")
    report.checked += [f"the table {name} against a join of its file" for name in built.tables]
    models = spec.models()
    for name, tower in built.retrieval.towers.items() if built.retrieval else ():
        framework = models["retrieve", "sources", name, "model"].framework
        _note_model(f"model of the source {name}", framework, tower, report)
    if shortlist_model := built.models.get(SHORTLIST_MODEL):
        framework = models["retrieve", "shortlist", "model"].framework
        _note_model("model of the shortlist", framework, shortlist_model, report)
    if built.model:
        _note_model(f"model of {path}", models["model",].framework, built.model, report)
    if built.ranking and not built.excused:
        report.checked.append("the ranking and its ids against a sort of the original's scores")
    if built.ranking and built.ranking.has_item_rules:
        report.skipped.append("The formula and columns of `top_k`, which are held only against a new compilation.")
    if spec.top_k and spec.top_k.explore:
        report.skipped.append("The noise of `top_k.explore`, which is held only against a new compilation.")
    report.skipped += [f"{name}, and so the model: it is meant to differ." for name in built.excused]
    return ReferenceBuild(built, spec, path.parent, repository, manifest, library)


def _note_model(model: str, framework: str, connected: Connected, report: Report) -> None:
    backend = connected.step.backend
    if backend != "onnxruntime" or framework == "onnx":
        report.checked.append(f"the {model} against the {backend} runner")
        return
    report.checked.append(f"the {model} against a new conversion")
    if connected.matches_library:
        report.checked.append(f"that conversion against {framework} itself, on rows at the split thresholds")
        return
    report.skipped.append(
        f"The {model} in {framework} itself. `sample` and `expected` hold it against your own scores."
    )


def _functions_in(given: Collection[str], manifest: Manifest) -> str:
    kinds = {"expressions": given, "translations": manifest.summary.get("translations", {})}
    named = [f"the {kind} {', '.join(labels)}" for kind, labels in kinds.items() if labels]
    return f", and so {' and '.join(named)}" if named else ""


def _build_natively(path: Path, spec: Spec, overrides: list[str], out: Path, stack: contextlib.ExitStack) -> Built:
    """Or as the spec says, where the framework's own backend cannot serve the model."""
    try:
        native = [f"{dotted(place)}.runtime=native" for place in spec.models()]
        return build(path, out, root=None, overrides=overrides + native, force=True, precompute=False, keep=stack)
    except SpecError as error:
        if not any(problem.key[-1:] == ("runtime",) for problem in error.problems):
            raise
    return build(path, out, root=None, overrides=overrides, force=True, precompute=False, keep=stack)


def _require_same_sources(served: Manifest, built: Manifest, path: Path) -> None:
    ours, theirs = (
        {
            stage.name
            for stage in side.stages or ()
            if stage.name.startswith((f"{SOURCE} ", f"{QUERY} ", f"{UNFILTERED} ", SHORTLIST))
        }
        for side in (served, built)
    )
    if ours != theirs:
        raise SpecError(
            "this spec has other sources, or another shortlist, than the repository", _SAME_SPEC, where=path
        )


def _require_same_contract(served: Contract, built: Contract, path: Path) -> None:
    sent, theirs = (
        {
            # As text, one NaN equals another.
            field.name: repr((field.type, field.is_list, field.null, field.shape, field.separator, field.default))
            for field in contract.inputs
        }
        for contract in (served, built)
    )
    if changed := [name for name in theirs if sent.get(name, theirs[name]) != theirs[name]]:
        raise SpecError(f"this spec sends {listing(changed)} differently from the repository", _SAME_SPEC, where=path)
    if (served.top_k, served.k, served.item, served.ranked_within) != (
        built.top_k,
        built.k,
        built.item,
        built.ranked_within,
    ):
        raise SpecError("this spec has another top_k than the repository", _SAME_SPEC, where=path)
    returned, promised = ({output.name for output in contract.outputs if output.ranked} for contract in (served, built))
    if other := sorted(returned ^ promised):
        cause = f"only one of this spec and the repository returns {listing(other)}"
        raise SpecError(cause, _SAME_SPEC, where=path)
