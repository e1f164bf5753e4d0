"""The page of `evaluate --html`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from gen_ensemble.repository.manifest import Manifest
from gen_ensemble.tools.batch.summary import (
    INTERVAL,
    Summary,
    count_table,
    failure_lines,
    interval_text,
    main_metric,
    metric_table,
    slice_name,
    slice_table,
)
from gen_ensemble.tools.pages.page import Page, PageSection
from gen_ensemble.tools.pages.plots import GREY, Bar, Plot

_INTERVALS = f"A black line is a {INTERVAL}, from a bootstrap over the users."
_RESULTS = {
    "coverage": "Coverage is the share of the catalogue that any user gets.",
    "empty": "Empty is the share of users who get no item.",
    "fallback": "Fallback is the share of returned items that only fill up a short result.",
}


def evaluation_page(
    summary: Summary, limits: Mapping[str, float], manifest: Manifest, source: str, notes: Sequence[str]
) -> Page:
    main = main_metric(list(summary["metrics"]))
    headline = f"{main} is {summary['metrics'][main]:.4f}"
    if interval := summary["intervals"][main]:
        headline += f", with a {INTERVAL} of {interval_text(interval)}"
    sections = [
        PageSection("Accuracy", [_INTERVALS], list(_accuracy_plots(summary)), [metric_table(summary, "metrics")])
    ]
    if summary["results"]:
        meanings = dict.fromkeys(_RESULTS[name.partition("@")[0]] for name in summary["results"])
        sections.append(PageSection("What users get", [" ".join(meanings)], tables=[metric_table(summary, "results")]))
    for column in summary["slices"]:
        plot = _slice_plot(summary, column, main)
        sections.append(PageSection(f"By {column}", plots=[plot], tables=[slice_table(summary, column)]))
    sections.append(PageSection("Rows", notes, tables=[count_table(summary)]))
    subjects = {"Build": (manifest.build or "-")[:12], "Input": source}
    return Page(f"Evaluation of {manifest.entry}", subjects, f"{headline}.", failure_lines(summary, limits), sections)


def _bar(label: str, figures: Summary, name: str) -> Bar:
    return Bar(label, figures["metrics"][name], figures["intervals"][name])


def _accuracy_plots(summary: Summary) -> Iterator[Plot]:
    names = list(summary["metrics"])
    stages = [name for name in names if name.startswith("recall_")]
    yield Plot("Metrics", [_bar(name, summary, name) for name in names if name not in stages])
    if stages:
        last = [name for name in names if name.startswith("recall@")][-1]
        bars = [_bar(name.removeprefix("recall_").replace("_", " ", 1), summary, name) for name in stages]
        yield Plot("Recall after each stage", [*bars, _bar(last.replace("recall@", "first "), summary, last)])


def _slice_plot(summary: Summary, column: str, name: str) -> Plot:
    parts = [part for part in summary["slices"][column] if name in part["metrics"]]
    overall = Bar("(all)", summary["metrics"][name], summary["intervals"][name], GREY)
    return Plot(name, [overall, *(_bar(slice_name(part["value"]), part, name) for part in parts)])
