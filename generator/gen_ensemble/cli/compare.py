from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from gen_ensemble.cli import reading, terminal
from gen_ensemble.cli.evaluate import Cutoffs, Group, Html, Logits, Score
from gen_ensemble.errors import Error, Problem, SpecError


def _share(text: str) -> object:
    return Option(min=0, max=1, metavar="SHARE", help=text)


def compare(
    context: Context,
    old: Annotated[str, Argument(metavar="OLD", help="The repository that is served: a folder or its URL.")],
    new: Annotated[str, Argument(metavar="NEW", help="The one to replace it.")],
    source: reading.Input,
    as_json: terminal.Json = False,
    html: Html = None,
    label: Annotated[
        str | None, Option(metavar="COLUMN", help="Also say which ranks better, and exit with 1 if NEW is worse.")
    ] = None,
    metric: Annotated[str | None, Option(metavar="NAME", help="The one that decides. Default: NDCG, or AUC.")] = None,
    min_gain: Annotated[
        float | None, Option(metavar="X", help="The gain that its whole interval must reach. It may be negative.")
    ] = None,
    k: Cutoffs = None,
    group: Group = None,
    score: Score = None,
    logits: Logits = False,
    max_mean_drift: Annotated[float | None, Option(min=0, metavar="X", help="Of a score's absolute change.")] = None,
    max_drift: Annotated[float | None, Option(min=0, metavar="X", help="The most that any score may change.")] = None,
    min_overlap: Annotated[float | None, _share("Of the top k, on average.")] = None,
    max_unknown: Annotated[float | None, _share("Of any column's keys, in NEW.")] = None,
    max_unknown_rise: Annotated[float | None, _share("NEW's share of unknown keys less OLD's.")] = None,
    max_null: Annotated[float | None, _share("Of any column's keys, in NEW.")] = None,
    max_unmatched: Annotated[float | None, _share("Of results that only one of them gives.")] = None,
    max_lost_scores: Annotated[float, _share("Of scores that are finite in OLD, and not in NEW.")] = 0,
    by: Annotated[list[str] | None, Option(metavar="OUTPUT", help="Match results by this output.")] = None,
    names: reading.Names = None,
    delimiter: reading.Delimiter = None,
    unquoted: reading.Unquoted = False,
    decimal: reading.Decimal = None,
    date_format: reading.DateFormat = None,
    hexadecimal: reading.Hex = None,
    criteo: reading.Criteo = False,
    keep_empty_rows: reading.KeepEmptyRows = False,
) -> None:
    """Say what a release would change for clients. Exit 1 if one would break, or a threshold is passed."""
    from gen_ensemble.data.files import find_files
    from gen_ensemble.repository.changes import breaking_changes, harmless_changes
    from gen_ensemble.repository.manifest import read_manifest
    from gen_ensemble.tools.batch.evaluation import EvaluateOptions
    from gen_ensemble.tools.compare.build_run import BuildRun
    from gen_ensemble.tools.compare.gate import Thresholds, failures, quality_failures
    from gen_ensemble.tools.compare.page import page
    from gen_ensemble.tools.compare.quality import measure_quality
    from gen_ensemble.tools.compare.report import Report, measure
    from gen_ensemble.tools.pages.comparison import comparison_page
    from gen_ensemble.tools.pages.page import prepare_page, write_page

    given = {"--metric": metric, "--min-gain": min_gain is not None, "--k": k, "--group": group, "--score": score}
    for flag, is_given in (given | {"--logits": logits}).items():
        if is_given and not label:
            raise SpecError("this needs labels", "Name their column with --label.", where=flag)
    if html:
        prepare_page(html, find_files(source))
    dialect = reading.dialect(names, delimiter, unquoted, decimal, date_format, hexadecimal, criteo, keep_empty_rows)
    candidate = _open(context, new)
    repositories = [_open(context, old, read_manifest(candidate).entry), candidate]
    before, after = manifests = list(map(read_manifest, repositories))
    moved = f"Clients must call {after.entry}, where they called {before.entry}."
    renamed = [moved] if before.entry != after.entry else []
    report: Report = {
        "builds": {"old": before.build, "new": after.build},
        "breaking": renamed + breaking_changes(before.contract, after.contract),
        "harmless": harmless_changes(before.contract, after.contract),
    }
    try:
        with reading.progress() as advance:
            first, second = (
                BuildRun(
                    repository,
                    reading.with_live_columns(manifest, source, dialect, None, (label, group)),
                    source,
                    dialect,
                    advance,
                )
                for repository, manifest in zip(repositories, manifests, strict=True)
            )
            if label:
                options = EvaluateOptions(k or (), label, group, score, logits)
                report["quality"] = measure_quality(first, second, options, metric, source, dialect, advance)
            report |= measure(first, second, by or ())
            report["notes"] += report["quality"].pop("notes") if label else []
    except Error as error:  # the contract's changes are still worth telling, and may be the cause
        if isinstance(error, SpecError) and not report["breaking"]:
            raise
        report["error"] = str(error)
    limits = Thresholds(max_mean_drift, max_drift, min_overlap, max_unknown, max_unknown_rise, max_null, max_unmatched)
    report["failures"] = [*failures(report, limits, max_lost_scores), *quality_failures(report, min_gain)]
    print(json.dumps(report, indent=2, ensure_ascii=False) if as_json else "\n".join(page(report)), flush=True)
    if html:
        write_page(html, comparison_page(report, old, new, source))
    if report["failures"]:
        raise Error.of(map(Problem, report["failures"]))


def _open(context: Context, location: str, entry: str | None = None) -> Path:
    """Returns the repository that an argument stands for, on this machine until the command ends."""
    from gen_ensemble.deploy.releases.reading import open_build

    return context.with_resource(open_build(location, entry)).repository.resolve()
