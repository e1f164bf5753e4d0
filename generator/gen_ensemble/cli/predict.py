from __future__ import annotations

import functools
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from gen_ensemble.cli import reading, terminal
from gen_ensemble.errors import Error, SpecError, listing

if TYPE_CHECKING:
    import pyarrow as pa

    from gen_ensemble.data.cells import Dialect
    from gen_ensemble.runtime.ensemble import Tensors
    from gen_ensemble.tools.batch.scorer import Scorer

_SHOWN_ROWS = 40
_WORDS = (
    "REPO is a model_repository folder, or its URL. With --url, the pipeline's name will do, or nothing. "
    "INPUT is Parquet, CSV, TSV or JSON Lines: a file, folder, glob or URL."
)


def predict(
    context: Context,
    words: Annotated[list[str], Argument(metavar="[REPO] INPUT", help=_WORDS)],
    output: Annotated[str | None, Option("--output", "-o", help="A .parquet, .csv, .tsv, .jsonl or .npy file.")] = None,
    workers: reading.Workers = 1,
    scheduler: reading.Scheduler = None,
    url: reading.Url = None,
    name: Annotated[str | None, Option(help="With --url and no REPO: the pipeline, if there are several.")] = None,
    rejects: reading.Rejects = None,
    raw_text: reading.RawText = False,
    names: reading.Names = None,
    delimiter: reading.Delimiter = None,
    unquoted: reading.Unquoted = False,
    decimal: reading.Decimal = None,
    date_format: reading.DateFormat = None,
    hexadecimal: reading.Hex = None,
    criteo: reading.Criteo = False,
    keep_empty_rows: reading.KeepEmptyRows = False,
) -> None:
    """Score rows, in process or on a running server. With INPUT -, answer JSON lines one by one."""
    from gen_ensemble.data.source import Source
    from gen_ensemble.tools.batch.job import Job
    from gen_ensemble.tools.batch.rejects import write_rejects

    if len(words) > 2:
        raise SpecError(f"there is more than one INPUT: {listing(words[1:])}", "Give a folder, or a glob in quotes.")
    repo = words[0] if len(words) == 2 else None
    source = words[-1]
    scorer = _scorer(context, repo, source, url, name, rejects is not None)
    started = time.monotonic()
    dialect = reading.dialect(names, delimiter, unquoted, decimal, date_format, hexadecimal, criteo, keep_empty_rows)
    if source == "-":
        if output or rejects:
            raise SpecError("with INPUT -, answers go to standard output", "Leave out --output and --rejects.")
        _answer_lines(scorer, dialect)
        return
    scorer = replace(scorer, manifest=reading.with_live_columns(scorer.manifest, source, dialect, url))
    rows = Source(source, scorer.manifest.contract.inputs, dialect, [] if rejects else None)
    if rejects:
        reading.prepare_rejects(rejects, scorer.manifest.contract, [*rows.files, output or ""])
    with reading.progress(shown=bool(output)) as advance:
        job = Job(rows, scorer, workers, scheduler, advance)
        if output:
            job.write(output, rejects, raw_text)
        else:
            _show(job.tables())
    if rejects and not output:
        write_rejects(rows, rejects, raw_text)
    for note in rows.notes:
        terminal.note(note)
    if len(job.releases) > 1:
        terminal.note(f"The pipeline changed during the job, so the results are of releases {listing(job.releases)}.")
    elif job.releases:
        terminal.say(f"Release {job.releases[0]} of {scorer.manifest.entry} answered.")
    set_aside = f", {len(rows.rejects or ()):,} rejected to {rejects}" if rejects else ""
    resumed = f" {job.resumed:,} parts came from an earlier run." if job.resumed else ""
    speed = rows.rows / (time.monotonic() - started)
    terminal.say(
        f"{rows.rows:,} row{'s' * (rows.rows != 1)} in, {job.results:,} out, {job.dropped:,} dropped{set_aside}; "
        f"{speed:,.0f} rows/s.{resumed}"
    )


def _scorer(
    context: Context, repo: str | None, source: str, url: str | None, name: str | None, tolerant: bool
) -> Scorer:
    from gen_ensemble.repository.manifest import MANIFEST, REPOSITORY, find_repository, read_manifest
    from gen_ensemble.tools.batch.scorer import Scorer, ServedScorer

    def is_built(word: str) -> bool:
        return any((Path(word) / inner / MANIFEST).is_file() for inner in ("", REPOSITORY))

    if repo is None and (not url or is_built(source)):
        raise SpecError("REPO or INPUT is missing", "Give `predict REPO INPUT`, or `predict INPUT --url URL`.")
    if name and repo:
        raise SpecError(f"{repo} already says which pipeline to use", "Leave one of them out.", where="--name")
    # A project's folder is often named after its pipeline.
    if repo is None or (url and "/" not in repo and repo not in (".", REPOSITORY) and not is_built(repo)):
        return ServedScorer.at(str(url), repo or name, tolerant)
    repository = find_repository(Path(terminal.one_build(context, repo))).resolve()
    return Scorer(repository, read_manifest(repository), url, tolerant)


def _show(tables: Iterator[pa.Table]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from gen_ensemble.data.writers import json_text, records, writing

    if not sys.stdout.isatty():
        for table in tables:
            with writing("standard output"):
                sys.stdout.writelines(json_text(record) + "\n" for record in records(table))
                sys.stdout.flush()
        return

    def cell(value: object) -> str:
        if isinstance(value, list):
            return ", ".join(map(cell, value))
        return f"{value:.5g}" if isinstance(value, float) and not value.is_integer() else json_text(value).strip('"')

    view = Table()
    total = 0
    for table in tables:
        for name in table.column_names[len(view.columns) :]:
            view.add_column(Text(name), overflow="fold")
        for record in records(table.slice(0, max(_SHOWN_ROWS - total, 0))):
            view.add_row(*(Text(cell(value)) for value in record.values()))
        total += len(table)
    view.caption = f"The first {_SHOWN_ROWS} of {total:,}. Use --output for all." if total > _SHOWN_ROWS else None
    Console().print(view)


def _answer_lines(scorer: Scorer, dialect: Dialect) -> None:
    """An object is one row, and gets an object. A list is one request, and gets a list."""
    from gen_ensemble.data.contract import RELEASE
    from gen_ensemble.data.rows import column_names
    from gen_ensemble.data.source import json_reader
    from gen_ensemble.data.writers import json_text, records, writing
    from gen_ensemble.runtime.live import with_given
    from gen_ensemble.runtime.packaged import ignored_column_notes
    from gen_ensemble.runtime.scoring import score

    contract = scorer.manifest.contract
    opened = scorer.open()
    reader = functools.cache(lambda fields: json_reader(fields, dialect))
    shown_notes = set[str]()
    answering = list[str]()

    def send(request: Tensors) -> Tensors:
        response = opened(request)
        releases = list(map(str, response.get(RELEASE, ())))
        if answering and releases and releases != answering:
            terminal.note(f"From line {number}, release {releases[0]} answers in place of {answering[0]}.")
        answering[:] = releases
        return response

    for number, line in enumerate(sys.stdin, 1):
        if not line.strip():
            continue
        try:
            request = json.loads(line.removeprefix("\ufeff"))
            rows = [request] if isinstance(request, dict) else request
            has_tables = contract.live or contract.packaged
            columns = column_names(rows) if has_tables and isinstance(rows, list) else []
            line_contract, notes = with_given(contract, columns, bool(scorer.url))
            notes += ignored_column_notes(contract, columns)
            for note in set(notes) - shown_notes:
                terminal.note(note)
            shown_notes.update(notes)
            results = score(reader(line_contract.inputs)(rows), line_contract, send).results
            answers = list(map(json_text, records(results)))
        except (ValueError, Error) as error:
            raise Error(str(error), where=f"standard input, line {number}") from error
        if isinstance(request, dict) and len(answers) < 2:
            text = answers[0] if answers else "null"
        else:
            text = f"[{', '.join(answers)}]"
        with writing("standard output"):
            print(text, flush=True)
