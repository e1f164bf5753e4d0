"""Compares a repository with its artifacts, a running server or saved answers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import KEPT_ROWS, Contract
from gen_ensemble.data.rows import conform
from gen_ensemble.data.source import Source, read_all
from gen_ensemble.errors import Crashed, Error, Refused, TooManyRows
from gen_ensemble.repository.manifest import MANIFEST, Manifest, file_hash, files_in, read_manifest
from gen_ensemble.runtime.ensemble import Tensors, stores_held
from gen_ensemble.runtime.remote import Remote
from gen_ensemble.runtime.splitting.requests import requests
from gen_ensemble.runtime.splitting.retry import halve_limit, retry_smaller
from gen_ensemble.runtime.tensors import sample_request
from gen_ensemble.tools.verify.boundary_cases import KNOWN, edge_rows
from gen_ensemble.tools.verify.reference import ReferenceBuild, build_reference
from gen_ensemble.tools.verify.report import Difference, Report, VerifyOptions
from gen_ensemble.tools.verify.retrieval import Retrieved
from gen_ensemble.tools.verify.rounding import compare_despite_rounding
from gen_ensemble.tools.verify.saved import saved_answers
from gen_ensemble.tools.verify.stages import Stages, as_columns

# Of generated rows that are refused together, so many are tried alone.
_TRIED_ALONE = 24


def verify(repository: Path, options: VerifyOptions) -> Report:
    manifest = read_manifest(repository)
    intended = dict.fromkeys(text for texts in manifest.differences.values() for text in texts)
    report = Report(
        [f"the hashes of {len(manifest.files)} files"], list(_changed_files(repository, manifest)), list(intended)
    )
    if report.differences:
        return report
    with contextlib.ExitStack() as stack:
        contract = manifest.contract
        reference = build_reference(repository, manifest, options, report, stack)
        # Otherwise, a value that changes between two reads would be reported as a difference.
        stack.enter_context(stores_held())
        for live in contract.live:
            report.checked.append(f"the live table {live.name} is read from the store, and fits its types")
            later = " A server or saved answers differ if those change." if options.url or options.expect else ""
            report.skipped.append(f"The values of the live table {live.name}: only the store has them.{later}")
        remote = Remote(options.url, manifest.entry) if options.url else None
        run = _Run(Stages(repository), reference, remote, report, "nvtabular" in options.against)
        if options.rows is not None:
            for numbers, request in run.requests(options.rows):
                run.compare("the input", numbers, request)
        else:
            known = (reference.workflow, reference.raw_ids, reference.keys) if reference else (None, None, {})
            for label, table in edge_rows(repository, contract, *known):
                run.compare_generated(label, table)
                if reference and reference.retrieved and label == KNOWN:
                    run.compare_without_results(reference.retrieved, table)
        if reference and reference.sample:
            for numbers, request in run.requests(read_all(Source(reference.sample, contract.inputs))):
                run.compare("the sample", numbers, request)
        sample = sample_request(repository, contract)
        first_input = next(column for column in contract.inputs if column.per_row)
        sample_rows = len(sample[first_input.tensors()[-1]]) - first_input.is_list
        try:
            run.compare("the sample", np.arange(sample_rows), sample)
        except Refused as error:  # a build cannot tell which keys a store has
            if isinstance(error, Crashed) or not (contract.live and run.answers):
                raise
            report.skipped.append(f"request.json, which is refused with what the store holds: {error}")
        if reference and reference.retrieved:
            reference.retrieved.conclude(report)
        report.checked.append(f"{len(run.answers)} requests" + (f", also on {options.url}" if remote else ""))
        saved_answers(options, run.answers, remote or run.served.pipeline.ensemble, report)
    report.checked = list(dict.fromkeys(report.checked))
    report.skipped = list(dict.fromkeys(report.skipped))
    return report


@dataclass
class _Run:
    served: Stages
    reference: ReferenceBuild | None
    remote: Remote | None
    report: Report
    against_nvtabular: bool
    answers: list[tuple[Tensors, Tensors]] = field(default_factory=list)

    def requests(self, table: pa.Table) -> Iterable[tuple[Array, Tensors]]:
        contract = self.served.pipeline.manifest.contract
        table = conform(table, contract.inputs)

        def split(limits: Contract) -> list[tuple[Array, Tensors]]:
            pieces = [(request.numbers, request.tensors) for request in requests(table, limits)]
            # Requests that cannot be made smaller are compared as they are, so that their refusal is reported.
            if contract.top_k == "candidates" and halve_limit(limits, len(table), TooManyRows):
                for _, request in pieces:
                    self._raise_if_too_many_rows(request)
            return pieces

        return retry_smaller(split, contract, len(table), on=TooManyRows)

    def _raise_if_too_many_rows(self, request: Tensors) -> None:
        try:
            self.served.pipeline.ensemble(request)
        except TooManyRows:
            raise
        except Refused:
            return  # The comparison reports any other refusal.

    def compare_without_results(self, retrieved: Retrieved, table: pa.Table) -> None:
        try:
            results = self.served.pipeline.predict(table)
        except Error:  # reported already
            return
        if rows := retrieved.with_results_excluded(table, results):
            self.compare_generated("excluded results", rows)

    def compare(self, label: str, numbers: Array, request: Tensors) -> None:
        answer = {name: array for name, array in self.served.pipeline.ensemble(request).items() if name != KEPT_ROWS}
        self.answers.append((request, answer))
        if self.remote:
            self.report.compare("server", as_columns(self.remote(request)), as_columns(answer), label, numbers)
        if self.reference and self.against_nvtabular and not self.reference.retrieved:
            compare_despite_rounding(self.reference, self.served, request, answer, label, numbers, self.report)
        elif self.reference:
            self.reference.compare(self.served, request, answer, label, numbers, self.report)

    def compare_generated(self, label: str, table: pa.Table, first: int | None = None) -> None:
        """`first` numbers the table's only row, where that is tried alone."""
        refused = False
        try:
            pieces = self.requests(table)
        except Error:  # these rows cannot be split into requests
            pieces = []
            refused = True
        for numbers, request in pieces:
            try:
                self.compare(label, numbers + (first or 0), request)
            except Crashed as error:
                self.report.add("request", [("a valid one", first, f"an error ({error})", "an answer")], label)
            except Refused as error:
                refused = True
                if self.reference and self.reference.answers(request, len(numbers)):
                    self.report.add("request", [("a valid one", first, f"a refusal ({error})", "an answer")], label)
                else:
                    self.report.checked.append(f"generated rows with {label} are refused where {error}")
        if refused and first is None:
            for row in range(min(len(table), _TRIED_ALONE)):
                self.compare_generated(label, table.slice(row, 1), row)


def _changed_files(repository: Path, manifest: Manifest) -> Iterator[Difference]:
    on_disk = set(files_in(repository)) - {MANIFEST}
    for name in sorted(on_disk | set(manifest.files)):
        actual = file_hash(repository / name)[:12] if name in on_disk else "no file"
        recorded = manifest.files.get(name, "no file")[:12]
        if actual != recorded:
            yield Difference("files", name, None, actual, recorded)
