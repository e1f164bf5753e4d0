"""A comparison as text for a terminal or a build log."""

from __future__ import annotations

from collections.abc import Iterator

from gen_ensemble.errors import listing
from gen_ensemble.tools.batch.summary import INTERVAL, interval_text
from gen_ensemble.tools.compare.report import Report
from gen_ensemble.tools.tables import Table, text_lines

_VERDICTS = {
    "better": "NEW ranks better than OLD",
    "worse": "NEW ranks worse than OLD",
    "same": "The builds rank equally well",
    "unclear": "These rows do not show that either build ranks better",
    None: "The builds could not be judged",
}


def page(report: Report) -> Iterator[str]:
    yield "Contract"
    yield from (f"  {line}" for line in contract_lines(report))
    if report.get("error"):
        return
    yield "\nResults"
    yield from (f"  {line}" for line in result_lines(report))
    for table in result_tables(report):
        yield from text_lines(table)
    if quality := report.get("quality"):
        yield from text_lines(quality_table(quality))
        yield f"  {verdict_line(quality)}"
    if report["notes"]:
        yield "\nNotes"
        yield from (f"  {note}" for note in report["notes"])


def contract_lines(report: Report) -> list[str]:
    breaking = [f"breaks: {change}" for change in report["breaking"]]
    harmless = [f"harmless: {change}" for change in report["harmless"]]
    return breaking + harmless or ["No change."]


def result_lines(report: Report) -> Iterator[str]:
    results = report["results"]
    refused = report["refused"]
    by = f" by {listing(results['matched_by'])}" if results["matched_by"] else ""
    yield f"{report['rows']:,} rows; OLD refuses {refused['old']:,} and NEW {refused['new']:,}."
    alone = f"{results['only_old']:,} only in OLD, {results['only_new']:,} only in NEW"
    yield f"{results['matched']:,} matched{by}; {alone}."
    if top := report["top_k"]:
        overlap, first, same = (_percent(top[name]) for name in ("overlap", "same_first", "identical"))
        yield f"Top {top['k']}: overlap {overlap}, same first {first}, same order {same}."
        yield "Scores are compared only for the items that both builds return."


def result_tables(report: Report) -> Iterator[Table]:
    figures = ("old_mean", "new_mean", "mean_drift", "max_drift")
    yield Table(
        ["Output", "changed", *(name.replace("_", " ") for name in figures), "incomparable"],
        [
            [
                name,
                _percent(drift["changed"]),
                *(_number(drift.get(key)) for key in figures),
                f"{drift['incomparable']:,}",
            ]
            for name, drift in report["outputs"].items()
        ],
    )
    yield Table(
        ["NaN or infinite", "old", "new"],
        [
            [name, _percent(shares["old"]), _percent(shares["new"])]
            for name, shares in report["not_finite"].items()
            if any(shares.values())
        ],
    )
    cells = [(kind, side) for kind in ("unknown", "null") for side in ("old", "new")]
    yield Table(
        ["Keys", *(f"{side} {kind}" for kind, side in cells)],
        [
            [f"{lookup['column']}: {lookup['in']}", *(_percent((lookup[side] or {}).get(kind)) for kind, side in cells)]
            for lookup in report["keys"]
        ],
    )


def quality_table(quality: Report) -> Table:
    rows = [
        [
            name,
            f"{metric['old']:.4f}",
            f"{metric['new']:.4f}",
            f"{metric['change']:+.4f}",
            interval_text(metric["interval"], "+.4f"),
            metric["verdict"] or "-",
        ]
        for name, metric in quality["metrics"].items()
    ]
    return Table(["Quality", "old", "new", "change", INTERVAL, "NEW is"], rows)


def verdict_line(quality: Report) -> str:
    return f"{_VERDICTS[quality['verdict']]}, by {quality['metric']}."


def _percent(value: float | None) -> str:
    return "-" if value is None else "<0.01%" if 0 < value < 5e-5 else f"{value:.2%}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"
