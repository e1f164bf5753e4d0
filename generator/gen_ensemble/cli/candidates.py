from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gen_ensemble.cli import reading, terminal


def candidates(
    spec: Annotated[Path, Argument(metavar="SPEC", help="A spec with `retrieve`. Its ranker need not exist yet.")],
    source: reading.Input,
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="A .parquet, .csv, .tsv or .jsonl file.")],
    label: Annotated[
        str | None, Option(metavar="COLUMN", help="The item, or the items, that each user went on to choose.")
    ] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a key of the spec.")
    ] = None,
    workers: reading.Workers = 1,
    scheduler: reading.Scheduler = None,
    rejects: reading.Rejects = None,
    raw_text: reading.RawText = False,
    names: reading.Names = None,
    delimiter: reading.Delimiter = None,
    unquoted: reading.Unquoted = False,
    decimal: reading.Decimal = None,
    date_format: reading.DateFormat = None,
    keep_empty_rows: reading.KeepEmptyRows = False,
) -> None:
    """Write a row for each user and candidate, with the features that the ranker will be served."""
    from gen_ensemble.data.source import Source
    from gen_ensemble.tools.batch.candidates import CandidatesJob, LabellingScorer, build_candidates, target_field
    from gen_ensemble.tools.batch.scorer import Scorer

    dialect = reading.dialect(names, delimiter, unquoted, decimal, date_format, None, False, keep_empty_rows)
    # A cluster's workers read the build from the working folder, which they must share.
    with tempfile.TemporaryDirectory(prefix=".gen-ensemble-", dir="." if scheduler else None) as folder:
        built = build_candidates(spec, overrides or (), Path(folder).resolve() / "out")
        for note in built.manifest.notes:
            terminal.note(note)
        manifest = reading.with_live_columns(built.manifest, source, dialect, None, [label])
        contract = manifest.contract
        scorer = Scorer(Path(built.repository), manifest, None, rejects is not None)
        fields = list(contract.inputs)
        if label:
            scorer = LabellingScorer(scorer.repository, manifest, None, scorer.tolerant, label=label)
            fields.append(target_field(label, contract, source, dialect))
        rows = Source(source, fields, dialect, [] if rejects else None)
        if rejects:
            reading.prepare_rejects(rejects, contract, [*rows.files, output])
        with reading.progress() as advance:
            job = CandidatesJob(rows, scorer, workers, scheduler, advance)
            job.write(output, rejects, raw_text)
    for note in rows.notes:
        terminal.note(note)
    resumed = f" {job.resumed:,} parts came from an earlier run." if job.resumed else ""
    set_aside = f", {len(rows.rejects or ()):,} rejected to {rejects}" if rejects else ""
    read = f"{rows.rows:,} row{'s' * (rows.rows != 1)}"
    terminal.say(f"{read} in, {job.results:,} candidates out{set_aside}.{resumed}")
