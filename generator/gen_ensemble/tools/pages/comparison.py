"""The page of `compare --html`."""

from __future__ import annotations

from collections.abc import Iterator

from gen_ensemble.tools.batch.summary import INTERVAL
from gen_ensemble.tools.compare.page import contract_lines, quality_table, result_lines, result_tables, verdict_line
from gen_ensemble.tools.compare.report import Report
from gen_ensemble.tools.pages.page import Page, PageSection
from gen_ensemble.tools.pages.plots import BLUE, GREEN, GREY, RED, Bar, Plot

_COLORS = {"better": GREEN, "worse": RED}
_INTERVALS = (
    f"A black line is the {INTERVAL} of a change, from a paired bootstrap over the users. "
    "Where it does not reach 0, NEW is better (green) or worse (red)."
)


def comparison_page(report: Report, old: str, new: str, source: str) -> Page:
    headline = "The release fails." if report["failures"] else "The release passes."
    sections = []
    if quality := report.get("quality"):
        headline += f" {verdict_line(quality)}"
        sections.append(PageSection("Quality", [_INTERVALS], list(_quality_plots(quality)), [quality_table(quality)]))
    sections.append(PageSection("Contract", contract_lines(report)))
    if not report.get("error"):
        tables = list(result_tables(report))
        sections.append(PageSection("Results", list(result_lines(report)), list(_result_plots(report)), tables))
    if report.get("notes"):
        sections.append(PageSection("Notes", report["notes"]))
    builds = report["builds"]
    subjects = {"OLD": _named(old, builds["old"]), "NEW": _named(new, builds["new"]), "Input": source}
    return Page("Comparison of two builds", subjects, headline, report["failures"], sections)


def _named(location: str, build: str | None) -> str:
    return f"{location} (build {build[:12]})" if build else location


def _quality_plots(quality: Report) -> Iterator[Plot]:
    # The earlier stages' recalls move on a larger scale, which would hide the changes in the final ranking.
    changes = [
        Bar(name, metric["change"], metric["interval"], _COLORS.get(metric["verdict"], GREY))
        for name, metric in quality["metrics"].items()
        if metric["verdict"] not in (None, "same") and not name.startswith("recall_")
    ]
    if changes:
        yield Plot("NEW minus OLD", changes, "+.4f")
    if deciding := quality["metrics"].get(quality["metric"]):
        yield Plot(
            quality["metric"], [Bar("OLD", deciding["old"], color=GREY), Bar("NEW", deciding["new"], color=BLUE)]
        )


def _result_plots(report: Report) -> Iterator[Plot]:
    top = report["top_k"]
    if top and top["rankings"]:
        labels = {"overlap": "overlap", "same_first": "same first", "identical": "same order"}
        yield Plot(f"Agreement of the top {top['k']}", [Bar(text, top[name]) for name, text in labels.items()], ".2%")
    changed = [Bar(name, drift["changed"]) for name, drift in report["outputs"].items() if drift["changed"] is not None]
    if changed:
        yield Plot("Share of values that changed", changed, ".2%")
