"""A comparison as text for a terminal or a build log."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gen_ensemble.errors import listing
from gen_ensemble.tools.compare.report import Report


def page(report: Report) -> Iterator[str]:
    yield "Contract"
    yield from (f"  breaks: {change}" for change in report["breaking"])
    yield from (f"  harmless: {change}" for change in report["harmless"])
    if not report["breaking"] and not report["harmless"]:
        yield "  No change."
    if not report.get("error"):
        yield from _rows(report)


def _rows(report: Report) -> Iterator[str]:
    results = report["results"]
    refused = report["refused"]
    by = f" by {listing(results['matched_by'])}" if results["matched_by"] else ""
    yield "\nResults"
    yield f"  {report['rows']:,} rows; OLD refuses {refused['old']:,} and NEW {refused['new']:,}."
    alone = f"{results['only_old']:,} only in OLD, {results['only_new']:,} only in NEW"
    yield f"  {results['matched']:,} matched{by}; {alone}."
    if top := report["top_k"]:
        overlap, first, same = (_percent(top[name]) for name in ("overlap", "same_first", "identical"))
        yield f"  Top {top['k']}: overlap {overlap}, same first {first}, same order {same}."
    figures = ("old_mean", "new_mean", "mean_drift", "max_drift")
    yield from _table(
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
    yield from _table(
        ["NaN or infinite", "old", "new"],
        [
            [name, _percent(shares["old"]), _percent(shares["new"])]
            for name, shares in report["not_finite"].items()
            if any(shares.values())
        ],
    )
    cells = [(kind, side) for kind in ("unknown", "null") for side in ("old", "new")]
    yield from _table(
        ["Keys", *(f"{side} {kind}" for kind, side in cells)],
        [
            [f"{lookup['column']}: {lookup['in']}", *(_percent((lookup[side] or {}).get(kind)) for kind, side in cells)]
            for lookup in report["keys"]
        ],
    )
    if report["notes"]:
        yield "\nNotes"
        yield from (f"  {note}" for note in report["notes"])


def _percent(value: float | None) -> str:
    return "-" if value is None else "<0.01%" if 0 < value < 5e-5 else f"{value:.2%}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def _table(head: list[str], rows: Sequence[list[str]]) -> Iterator[str]:
    lines = [head, *([f"  {name}", *rest] for name, *rest in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *rest in [[""], *lines] if rows else ():
        yield "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]).rstrip()
