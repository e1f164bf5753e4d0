from __future__ import annotations

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gen_ensemble.cli import reading, terminal
from gen_ensemble.errors import SpecError, suggest

if TYPE_CHECKING:
    from gen_ensemble.data.cells import Dialect
    from gen_ensemble.data.columns import Field
    from gen_ensemble.data.contract import Contract
    from gen_ensemble.tools.batch.grouped import GroupedMetrics

_DEFAULT_K = 10


def evaluate(
    repo: terminal.Repo,
    source: reading.Input,
    k: Annotated[
        int | None, Option("--k", "-k", min=1, help="The cut-off of a ranking. Default: top_k.k, or 10.")
    ] = None,
    label: Annotated[
        str | None,
        Option(
            metavar="COLUMN", help="Clicks: the column of 0 and 1, by default `label`. Items: the right one or ones."
        ),
    ] = None,
    group: Annotated[
        str | None,
        Option(
            metavar="COLUMN",
            help="Clicks: add NDCG and MRR within its values. Default: top_k.group. "
            "Items: tell apart users who send the same request.",
        ),
    ] = None,
    score: Annotated[str | None, Option(metavar="NAME[:N]", help="Clicks: the output, if there are several.")] = None,
    logits: Annotated[bool, Option("--logits", help="Clicks: the scores are logits, not probabilities.")] = False,
    threshold: Annotated[
        list[str] | None, Option(metavar="METRIC=VALUE", help="Exit with 1 if the metric is worse, as in auc=0.75.")
    ] = None,
    as_json: terminal.Json = False,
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
    from gen_ensemble.data.source import Source
    from gen_ensemble.repository.manifest import find_repository, read_manifest
    from gen_ensemble.tools.batch import metrics, recall
    from gen_ensemble.tools.batch.job import Job
    from gen_ensemble.tools.batch.rejects import write_rejects
    from gen_ensemble.tools.batch.scorer import Scorer

    repository = find_repository(Path(repo)).resolve()
    dialect = reading.dialect(names, delimiter, unquoted, decimal, date_format, hexadecimal, criteo, keep_empty_rows)
    manifest = reading.with_live_columns(read_manifest(repository), source, dialect, url, (label or "label", group))
    contract = manifest.contract
    next_item = manifest.contract.top_k in ("catalog", "candidates")
    retrieves = contract.top_k == "candidates"
    grouped = None if next_item else _grouping(group, k, contract)
    known = recall.metric_names(manifest, k or contract.k) if next_item else ["auc", "log_loss"]
    known += [f"ndcg@{grouped.k}", f"mrr@{grouped.k}"] if grouped else []
    limits = dict(_limit(text, known) for text in threshold or ())
    if len(limits) < len(threshold or ()):
        raise SpecError("a metric has two thresholds", "Keep one.", where="--threshold")
    # The item's own column holds the history too, so its last entry is held out.
    target = None if label == contract.item else label
    if retrieves and contract.item not in [field.name for field in contract.inputs]:
        target = label or contract.item
    for flag, idle in {
        "--group": group and next_item and (not target or contract.cohesion.combines_rows),
        "--score": score and contract.top_k,
        "--logits": logits and next_item,
    }.items():
        if idle:
            raise SpecError("this does not apply to this repository", "Leave it out.", where=flag)
    label = label or "label"
    extra = _label_fields(target if next_item else label, contract)
    if next_item and not target and contract.item not in [field.name for field in contract.inputs]:
        raise SpecError(
            f"{contract.item} is not an input, so there is no history to hold an item out of",
            "Name the column of targets with --label.",
            where=repo,
        )
    if next_item and extra:
        extra = [replace(extra[0], is_list=_holds_lists(extra[0].name, source, dialect))]
    group = grouped.by if grouped else group
    if group and group == (target if next_item else label):
        raise SpecError(f"{group} is the label", "Name the column that tells requests or users apart.", where="--group")
    if group and group not in (contract.ranked_within, *(field.name for field in contract.inputs)):
        extra.append(_group_field(group, source, dialect))
    rows = Source(source, [*contract.inputs, *extra], dialect, [] if rejects else None)
    if rejects:
        reading.prepare_rejects(rejects, contract, rows.files)
    with reading.progress() as advance:
        job = Job(rows, Scorer(repository, manifest, url, rejects is not None, numbered=True), advance=advance)
        if next_item:
            found = recall.evaluate_items(job, k, target, group)
        else:
            found = metrics.clicks(job, label, score, logits, grouped)
    for note in rows.notes:
        terminal.note(note)
    if rejects:
        write_rejects(rows, rejects, raw_text)
        found.counts["rejected_rows"] = len(rows.rejects or ())
    if not next_item and "auc" not in found.metrics:
        terminal.note(f"{label} does not hold just 0 and 1, so there is no AUC or log loss.")
    elif not next_item and "log_loss" not in found.metrics:
        terminal.note("the scores are not probabilities, so there is no log loss. If they are logits, pass --logits.")
    measured = dict(found.metrics)
    if nan_scores := found.counts.get("nan_scores"):
        terminal.note(f"{nan_scores:,} rows scored NaN. AUC and log loss leave them out, and so meet no threshold.")
        measured |= {"auc": math.nan, "log_loss": math.nan}
    # Higher is better, except for a loss. A metric that is missing fails.
    signs = {name: -1 if name == "log_loss" else 1 for name in limits}
    failed = [name for name, sign in signs.items() if not sign * measured.get(name, math.nan) >= sign * limits[name]]
    if as_json:
        print(
            json.dumps({"ok": not failed, "metrics": found.metrics, "counts": found.counts, "failed": failed}, indent=2)
        )
    else:
        lines = {name: f"{value:.4f}" for name, value in found.metrics.items()} | {
            name: f"{value:,}" for name, value in found.counts.items()
        }
        width = max(16, *map(len, lines))
        print(
            "\n".join(
                [
                    *(f"{name:<{width}}{text:>12}" for name, text in lines.items()),
                    *(f"FAILED: {name} is worse than {limits[name]}" for name in failed),
                ]
            )
        )
    raise typer.Exit(1 if failed else 0)


def _grouping(group: str | None, k: int | None, contract: Contract) -> GroupedMetrics | None:
    from gen_ensemble.tools.batch.grouped import GroupedMetrics

    by = group or contract.ranked_within
    served = contract.ranked_within
    if by is None:
        if k:
            raise SpecError("this does not apply to rows that are not grouped", "Add --group COLUMN.", where="--k")
        return None
    if contract.merge and contract.merge.contenders:
        rules = "max_per or explore decides the ranking"
        if served not in (None, by):
            raise SpecError(
                f"{rules}, within {served}", "Leave this out, or build with another top_k.group.", where="--group"
            )
        if (k or 0) > contract.k:
            raise SpecError(f"{rules}, of only {contract.k} rows", "Build with a larger top_k.k.", where="--k")
    return GroupedMetrics(by, k or contract.k or _DEFAULT_K)


def _group_field(name: str, source: str, dialect: Dialect) -> Field:
    """Returns a column that the pipeline does not read, in the type that its file has."""
    from gen_ensemble.data.columns import Field, default_marker, storage
    from gen_ensemble.data.inference import input_types

    column = input_types(source, [name], dialect, typed=[name]).get(name)
    kind = column.type if column and column.type and not column.guessed else "string"
    return Field(name, kind, null=default_marker(storage(kind)))


def _holds_lists(name: str, source: str, dialect: Dialect) -> bool:
    from gen_ensemble.data.inference import input_types

    column = input_types(source, [name], dialect, typed=[name]).get(name)
    return bool(column and column.is_list)


def _label_fields(label: str | None, contract: Contract) -> list[Field]:
    """Returns what must be read besides the inputs."""
    from gen_ensemble.data.columns import Field, default_marker, storage
    from gen_ensemble.data.contract import ITEM_IDS

    if label is None:
        return []
    sent = next((field for field in contract.inputs if field.name == label), None)
    if contract.top_k not in ("catalog", "candidates"):
        return [] if sent else [Field(label, "float32")]
    if sent:
        cause = f"{label} is an input, so the pipeline would see its own target"
        raise SpecError(cause, "Name another column, or leave this out to hold out each last item.", where="--label")
    items = next(output for output in contract.outputs if output.name == ITEM_IDS)
    # A target may be null, or lie outside the items' own type.
    kind = "int64" if items.dtype.kind in "iu" and items.dtype.itemsize < 8 else items.type
    return [Field(label, kind, null=default_marker(storage(kind)) if items.null is None else items.null)]


def _limit(text: str, known: list[str]) -> tuple[str, float]:
    match = re.fullmatch(r"\s*([\w@-]+)\s*([<>]?)=\s*(\d*\.?\d+)\s*", text)
    # A source's name may have capitals.
    names = {metric.partition("@")[0]: metric for metric in known} | {metric: metric for metric in known}
    name = match and (names.get(match[1]) or names.get(match[1].lower()))
    if match is None or name is None:
        raise SpecError(
            f"expected METRIC=VALUE, not {text!r}", suggest(text.partition("=")[0], known), where="--threshold"
        )
    if match[2] == (">" if name == "log_loss" else "<"):
        raise SpecError(f"{text!r} would pass only a worse model", f"Write {name}={match[3]}.", where="--threshold")
    return name, float(match[3])
