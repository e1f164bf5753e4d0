"""The build, from a spec file to an output folder."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from gen_ensemble.codegen import sample
from gen_ensemble.codegen.emit.assemble import assemble
from gen_ensemble.codegen.emit.ranking import Ranking
from gen_ensemble.codegen.emit.retrieve import Retrieval
from gen_ensemble.codegen.emit.sources import Sources
from gen_ensemble.codegen.model_interface import Connected
from gen_ensemble.codegen.tables.joined import JoinedTable
from gen_ensemble.compiler.downloads import local_artifacts, local_output
from gen_ensemble.compiler.expected import reproduce, require_live_columns, score_pairs, score_rows
from gen_ensemble.compiler.recipe import recipe
from gen_ensemble.compiler.warmup import add_warmup
from gen_ensemble.data.contract import Contract
from gen_ensemble.deploy.container import Recipe, container_files
from gen_ensemble.errors import Error, SpecError
from gen_ensemble.frontends.tables.files import located
from gen_ensemble.repository.check import check_repository
from gen_ensemble.repository.identity import seal
from gen_ensemble.repository.manifest import REPOSITORY, Manifest
from gen_ensemble.repository.output import record_companions, staged
from gen_ensemble.repository.steps import StepPlan
from gen_ensemble.repository.write import write_content, write_repository
from gen_ensemble.runtime.ensemble import Ensemble
from gen_ensemble.runtime.live import with_given
from gen_ensemble.runtime.scoring import score
from gen_ensemble.runtime.splitting.requests import first_request
from gen_ensemble.runtime.stages import Tracer
from gen_ensemble.runtime.tensors import Encoded, request_json
from gen_ensemble.spec.load import load_spec
from gen_ensemble.spec.schema import Spec


@dataclass(frozen=True)
class Built:
    """A finished build. It can be passed wherever a repository's path is expected."""

    repository: Path | str  # a text only where the output is a URL
    manifest: Manifest
    plan: StepPlan
    # The workflow outputs that are meant to differ even from the NVTabular engine's.
    excused: tuple[str, ...] = ()
    model: Connected | None = None
    ranking: Ranking | None = None
    tables: Mapping[str, JoinedTable] = field(default_factory=dict)
    retrieval: Retrieval | None = None

    def __fspath__(self) -> str:
        return str(self.repository)

    __str__ = __fspath__


def build(
    spec_path: str | os.PathLike[str],
    out: str | os.PathLike[str] | None,
    *,
    root: str | None,
    overrides: Sequence[str],
    force: bool,
    precompute: bool = True,
    keep: contextlib.ExitStack | None = None,
) -> Built:
    """Until `keep` closes, the build's graph can still be computed on."""
    spec, document = load_spec(Path(spec_path), overrides, root)
    folder, cloud = document.path.parent, recipe(spec, document.path, overrides, root)
    base, output = (Path(), os.fspath(out)) if out is not None else (folder, spec.output or f"build/{spec.name}")
    try:
        with local_output(output, base, force) as (local, repository), contextlib.ExitStack() as own:
            fetched = (keep or own).enter_context(local_artifacts(spec))
            scratch = (keep or own).enter_context(tempfile.TemporaryDirectory())
            sources = Sources(fetched, folder, Path(scratch), precompute)
            return replace(_build(fetched, sources, folder, local, force, cloud, Path(scratch)), repository=repository)
    except Error as error:
        raise type(error).of(map(document.locate, error.problems)) from error
    except OSError as error:
        remedy = "The previous output is unchanged."
        raise Error(error.strerror or str(error), remedy, where=error.filename or output) from error


def plan_only(spec_path: Path) -> None:
    """Raise what a build would before it writes anything."""
    spec, document = load_spec(spec_path)
    folder = spec_path.parent
    try:
        with tempfile.TemporaryDirectory() as scratch:
            assemble(spec, Sources(spec, folder, Path(scratch)), folder, Path(scratch))
    except Error as error:
        raise type(error).of(map(document.locate, error.problems)) from error


def _build(
    spec: Spec, sources: Sources, folder: Path, output: Path, force: bool, cloud: Recipe, scratch: Path
) -> Built:
    assembled = assemble(spec, sources, folder, scratch)
    plan, contract = assembled.plan, assembled.contract
    generated = sample.generate(sources.request, contract.inputs)
    manifest = Manifest(
        plan.entry,
        spec.target.root,
        assembled.image,
        contract,
        (*assembled.notes, *_type_notes(sources, contract), *sources.inputs.notes.values()),
        assembled.differences,
        sources.summary(contract.inputs, assembled.shelves),
        stages=assembled.stages,
        lineage=assembled.lineage,
        lookups=assembled.lookups,
    )

    with staged(output, force) as stage:
        repository = stage / REPOSITORY
        write_repository(plan, repository)
        _check(repository, manifest)
        ensemble = Ensemble(repository, plan.entry, spec.target.root)
        ensemble.stand_ins = {table.inputs[0]: table.stand_in for table in assembled.live}
        rows = _try_out(spec, contract, ensemble, sources.rows(contract.inputs))
        rows = sample.finite_rows(rows, len(generated)) or generated
        request = Encoded(rows, contract.inputs).request(0, first_request(rows, contract))
        (repository / "request.json").write_bytes(request_json(request))
        if spec.expected and assembled.model:
            require_live_columns(contract, sources.inputs.sampled)
            if assembled.retrieval:
                scored = score_pairs(assembled.retrieval, contract, assembled.model, assembled.live)
            else:
                given = with_given(contract, sources.inputs.sampled)[0]
                whole = sources.rows(given.inputs, whole=True)
                scored = score_rows(whole, given, Tracer(repository, ensemble, assembled.stages), assembled.model)
            proof = reproduce(located(folder, spec.expected), scored, contract, assembled.model, assembled.ranking)
            manifest = replace(manifest, notes=(*manifest.notes, proof))
        for wired in plan.steps if spec.serving.model.warmup else ():
            if wired.step.role == "model":
                add_warmup(repository, wired, ensemble.trace(request))
        manifest = seal(repository, manifest)
        manifest.write(repository)
        for name, content in container_files(plan, manifest, cloud).items():
            write_content(content, stage / name)
        (stage / "entrypoint.sh").chmod(0o755)
        record_companions(stage)
    sources.graph.stand_ins.clear()
    reproduced = sources.lowering.reproduced if sources.lowering else set()
    excused = tuple(name for name, texts in assembled.differences.items() if not reproduced.issuperset(texts))
    return Built(
        output / REPOSITORY,
        manifest,
        plan,
        excused if sources.engine else (),
        assembled.model,
        assembled.ranking,
        sources.raw.used(),
        assembled.retrieval,
    )


def _type_notes(sources: Sources, contract: Contract) -> list[str]:
    proven = sources.lowering.workflow.proven if sources.lowering else {}
    return [
        f"{field.name} is sent as {field.type}. The workflow's schema does not tell its type, "
        f"and its stored keys are {proven[field.name].stored}."
        for field in contract.inputs
        if field.name in proven
    ]


def _check(repository: Path, manifest: Manifest) -> None:
    problems = check_repository(repository, manifest.image, manifest.root)
    if problems:  # named within the repository, since the staging folder is about to go
        raise SpecError.of(replace(one, where=one.where.removeprefix(f"{repository}/")) for one in problems)


def _try_out(spec: Spec, contract: Contract, ensemble: Ensemble, rows: pa.Table) -> pa.Table:
    """Run the sample through what was written."""
    try:
        if not len(rows):
            raise Error("it has no rows")
        score(rows, contract, ensemble)
    except Error as error:
        what = "the sample" if spec.sample else "a request generated from the vocabularies"
        remedy = "Check the sample's rows." if spec.sample else "Give real request rows with `sample`."
        raise SpecError.of(
            replace(one, cause=f"{what} fails: {one.cause}", remedy=one.remedy or remedy, key=("sample",))
            for one in error.problems
        ) from error
    return rows
