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
from gen_ensemble.codegen.emit.relation import Relation, Retrieval
from gen_ensemble.codegen.emit.top_k import Ranking
from gen_ensemble.codegen.evaluate import Stub
from gen_ensemble.codegen.model_interface import Connected
from gen_ensemble.codegen.partition.fuse import Unfusable
from gen_ensemble.codegen.tables.joined import JoinedTable
from gen_ensemble.compiler.cold_start import describe_cold_start
from gen_ensemble.compiler.compile import Compiled, Planner, compile_spec
from gen_ensemble.compiler.downloads import local_artifacts, local_output
from gen_ensemble.compiler.expected import reproduce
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
    # Every model that scores rows, by its stage, and the rows that the response is made of.
    models: Mapping[str, Connected] = field(default_factory=dict)
    rows: Relation | None = None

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
    planner: Planner | None = None,
) -> Built:
    """Until `keep` closes, the build's graph can still be computed on."""
    spec, document = load_spec(Path(spec_path), overrides, root)
    folder, cloud = document.path.parent, recipe(spec, document.path, overrides, root)
    base, output = (Path(), os.fspath(out)) if out is not None else (folder, spec.output or f"build/{spec.name}")
    try:
        with local_output(output, base, force) as (local, repository), contextlib.ExitStack() as own:
            fetched = (keep or own).enter_context(local_artifacts(spec))

            def compile_and_write(chosen: Spec) -> Built:
                scratch = (keep or own).enter_context(tempfile.TemporaryDirectory())
                compiled = compile_spec(chosen, folder, Path(scratch), precompute, planner)
                return replace(_write(chosen, compiled, folder, local, force, cloud), repository=repository)

            try:
                return compile_and_write(fetched)
            except Unfusable:
                if spec.serving.fuse:
                    raise
                apart = fetched.serving.model_copy(update={"fuse": False})
                return compile_and_write(fetched.model_copy(update={"serving": apart}))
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
            compile_spec(spec, folder, Path(scratch))
    except Error as error:
        raise type(error).of(map(document.locate, error.problems)) from error


def _write(spec: Spec, compiled: Compiled, folder: Path, output: Path, force: bool, cloud: Recipe) -> Built:
    generated = compiled.generated
    steps = compiled.steps
    manifest = compiled.manifest
    contract = manifest.contract
    samples = generated.samples
    with staged(output, force) as stage:
        repository = stage / REPOSITORY
        write_repository(steps, repository)
        _check(repository, manifest)
        ensemble = Ensemble(repository, steps.entry, spec.target.root)
        ensemble.stand_ins = {table.inputs[0]: table.stand_in for table in generated.tables.live}
        made_up_rows = sample.generate(samples.request, contract.inputs)
        rows = _try_out(spec, contract, ensemble, samples.table(contract.inputs))
        rows = sample.finite_rows(rows, len(made_up_rows)) or made_up_rows
        request = Encoded(rows, contract.inputs).request(0, first_request(rows, contract))
        (repository / "request.json").write_bytes(request_json(request))
        if spec.expected and generated.model:
            tracer = Tracer(repository, ensemble, generated.stages)
            proof = reproduce(located(folder, spec.expected), generated, generated.model, tracer)
            manifest = replace(manifest, notes=(*manifest.notes, proof))
        if generated.retrieval:
            notes = describe_cold_start(spec, generated, rows, repository, ensemble)
            manifest = replace(manifest, notes=(*manifest.notes, *notes))
        for wired in steps.steps:
            if wired.step.role == "model" and spec.step_settings(wired.step.name)[0].warmup:
                add_warmup(repository, wired, ensemble.trace(request))
        manifest = seal(repository, manifest)
        manifest.write(repository)
        for name, content in container_files(steps, manifest, cloud, spec.target.gateway).items():
            write_content(content, stage / name)
        (stage / "entrypoint.sh").chmod(0o755)
        record_companions(stage)
    # From here on, whoever computes on the graph reads the real store.
    samples.request.graph.forget(Stub)
    return Built(
        output / REPOSITORY,
        manifest,
        steps,
        tuple(generated.features.excused) if generated.features else (),
        generated.model,
        generated.ranking,
        generated.request_tables.used(),
        generated.retrieval,
        generated.models,
        generated.rows,
    )


def _check(repository: Path, manifest: Manifest) -> None:
    problems = check_repository(repository, manifest.image, manifest.root)
    if problems:  # named within the repository, since the staging folder is about to go
        raise SpecError.of(replace(problem, where=problem.where.removeprefix(f"{repository}/")) for problem in problems)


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
            replace(problem, cause=f"{what} fails: {problem.cause}", remedy=problem.remedy or remedy, key=("sample",))
            for problem in error.problems
        ) from error
    return rows
