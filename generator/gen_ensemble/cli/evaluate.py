from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gen_ensemble.cli import reading, terminal

Cutoffs = Annotated[
    list[int] | None,
    Option("--k", "-k", min=1, help="The cut-off of a ranking. It may be repeated. Default: top_k.k, or 10."),
]
Group = Annotated[
    str | None,
    Option(
        metavar="COLUMN",
        help="Clicks: add NDCG and MRR within its values. Default: top_k.group. "
        "Items: tell apart users who send the same request.",
    ),
]
Score = Annotated[str | None, Option(metavar="NAME[:N]", help="Clicks: the output, if there are several.")]
Logits = Annotated[bool, Option("--logits", help="Clicks: the scores are logits, not probabilities.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Also write the report as one page, with plots.")]


def evaluate(
    repo: terminal.Repo,
    source: reading.Input,
    k: Cutoffs = None,
    label: Annotated[
        str | None,
        Option(
            metavar="COLUMN", help="Clicks: the column of 0 and 1, by default `label`. Items: the right one or ones."
        ),
    ] = None,
    group: Group = None,
    score: Score = None,
    logits: Logits = False,
    by: Annotated[list[str] | None, Option(metavar="COLUMN", help="Also measure each of its values apart.")] = None,
    threshold: Annotated[
        list[str] | None, Option(metavar="METRIC=VALUE", help="Exit with 1 if the metric is worse, as in auc=0.75.")
    ] = None,
    as_json: terminal.Json = False,
    html: Html = None,
    url: reading.Url = None,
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
    """Measure the served pipeline's accuracy on labelled rows."""
    from gen_ensemble.repository.manifest import find_repository, read_manifest
    from gen_ensemble.tools.batch.evaluation import EvaluateOptions, EvaluationJob
    from gen_ensemble.tools.batch.rejects import write_rejects
    from gen_ensemble.tools.batch.summary import summarize, summary_lines
    from gen_ensemble.tools.batch.thresholds import parse_thresholds
    from gen_ensemble.tools.pages.evaluation import evaluation_page
    from gen_ensemble.tools.pages.page import prepare_page, write_page

    repository = find_repository(Path(repo)).resolve()
    dialect = reading.dialect(names, delimiter, unquoted, decimal, date_format, hexadecimal, criteo, keep_empty_rows)
    also_read = (label or "label", group, *(by or ()))
    manifest = reading.with_live_columns(read_manifest(repository), source, dialect, url, also_read)
    evaluator = EvaluationJob(repository, manifest, EvaluateOptions(k or (), label, group, score, logits, by or ()))
    limits = parse_thresholds(threshold or (), evaluator.metric_names())
    rows = evaluator.rows(source, dialect, tolerant=rejects is not None)
    if html:
        prepare_page(html, [*rows.files, *([rejects] if rejects else [])])
    if rejects:
        reading.prepare_rejects(rejects, manifest.contract, rows.files)
    with reading.progress() as advance:
        found = evaluator.run(rows, url, advance)
    if rejects:
        write_rejects(rows, rejects, raw_text)
        found.counts["rejected_rows"] = len(rows.rejects or ())
    notes = [*rows.notes, *found.notes]
    for note in notes:
        terminal.note(note)
    summary = summarize(found, limits)
    print(json.dumps(summary, indent=2) if as_json else "\n".join(summary_lines(summary, limits)))
    if html:
        write_page(html, evaluation_page(summary, limits, manifest, source, notes))
    raise typer.Exit(0 if summary["ok"] else 1)
