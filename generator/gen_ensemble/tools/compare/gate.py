"""Decides whether a release may go ahead. A threshold on something that was not measured fails."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

from gen_ensemble.tools.batch.bootstrap import FEWEST_USERS
from gen_ensemble.tools.batch.summary import INTERVAL, interval_text
from gen_ensemble.tools.compare.drift import share
from gen_ensemble.tools.compare.quality import gains
from gen_ensemble.tools.compare.report import Report


@dataclass(frozen=True)
class Thresholds:
    """Named as their flags are."""

    max_mean_drift: float | None = None
    max_drift: float | None = None
    min_overlap: float | None = None
    max_unknown: float | None = None
    max_unknown_rise: float | None = None
    max_null: float | None = None
    max_unmatched: float | None = None


def failures(report: Report, thresholds: Thresholds, max_lost_scores: float) -> Iterator[str]:
    if report["breaking"]:
        yield "A client of OLD would break."
    if report.get("error"):
        yield f"The rows were not compared: {report['error']}"
        return
    for name in report["resized"]:
        yield f"The output {name} has another width in NEW, so a client of OLD would break."
    if newly := report["refused"]["newly"]:
        yield f"NEW refuses {newly:,} of the rows that OLD takes."
    if not report["results"]["matched"] or report["rows"] in (report["refused"]["old"], report["refused"]["new"]):
        yield "No result of OLD has a counterpart in NEW, so nothing was compared."
    yield from _lost_scores(report, max_lost_scores)
    measures = _measures(report)
    for name, limit in asdict(thresholds).items():
        if limit is None:
            continue
        flag = f"--{name.replace('_', '-')} {limit:g}"
        least = name.startswith("min_")
        if not (found := {what: value for what, value in measures[name].items() if value is not None}):
            yield f"{flag}: these repositories and rows give no such figure."
        for what, value in found.items():
            if not (value >= limit if least else value <= limit):
                yield f"{flag}: {what} is {value:.4g}."
        for output in report["scores"] if name.endswith("drift") else ():
            if count := report["outputs"][output]["incomparable"]:
                yield f"{flag}: {output} has {count:,} values with no finite counterpart."


def quality_failures(report: Report, min_gain: float | None) -> Iterator[str]:
    """Without `min_gain`, NEW fails only if it is surely worse. With it, NEW must surely gain that much."""
    if not (quality := report.get("quality")):
        return
    name = quality["metric"]
    interval = quality["metrics"].get(name, {}).get("interval")
    if name not in quality["metrics"]:
        yield f"These labels and scores give no {name} for both builds. Choose another with --metric."
    elif interval is None:
        yield f"Too few users have a label to judge {name}. It takes at least {FEWEST_USERS}."
    elif min_gain is None and quality["verdict"] == "worse":
        yield f"NEW ranks worse: the {INTERVAL} of the change in {name} is {interval_text(interval, '+.4f')}."
    elif min_gain is not None and not (least := gains(name, interval)[0]) >= min_gain:
        yield f"--min-gain {min_gain:g}: the gain in {name} may be as low as {least:+.4g}."


def _lost_scores(report: Report, limit: float) -> Iterator[str]:
    if report["never_finite"]:
        yield f"In NEW, {report['never_finite'][0]} is always NaN or infinite."
        return
    ranking = report["top_k"]
    if ranking and report["results"]["matched"] and not ranking["new_filled"]:
        yield "NEW returns no item for any of the rows."
    # Scores before a ranking have no counterparts, so only their shares can be compared.
    if ranking:
        lost = {name: shares["new"] - shares["old"] for name, shares in report["not_finite"].items()}
    else:
        lost = {name: report["outputs"][name]["lost"] or 0 for name in report["scores"]}
    for name, lost_share in lost.items():
        if lost_share > limit:
            yield f"--max-lost-scores {limit:g}: NEW turns a share of {lost_share:.4g} of {name} into NaN or infinity."


def _measures(report: Report) -> Mapping[str, Mapping[str, float | None]]:
    scores = {name: report["outputs"][name] for name in report["scores"]}
    results = report["results"]
    keys = {
        f"{lookup['column']} in its {lookup['in']}": lookup
        for lookup in report["keys"]
        if lookup["new"] and lookup["new"]["keys"]
    }
    unmatched = results["only_old"] + results["only_new"]
    return {
        "max_mean_drift": {f"the mean drift of {name}": drift["mean_drift"] for name, drift in scores.items()},
        "max_drift": {f"the largest drift of {name}": drift["max_drift"] for name, drift in scores.items()},
        "min_overlap": {"the overlap": (report["top_k"] or {}).get("overlap")},
        "max_unknown": {f"the unknown share of {name}": lookup["new"]["unknown"] for name, lookup in keys.items()},
        "max_unknown_rise": {
            f"the rise in the unknown share of {name}": lookup["new"]["unknown"] - lookup["old"]["unknown"]
            for name, lookup in keys.items()
            if lookup["old"] and lookup["old"]["keys"]
        },
        "max_null": {f"the null share of {name}": lookup["new"]["null"] for name, lookup in keys.items()},
        "max_unmatched": {"the share of unmatched results": share(unmatched, unmatched + results["matched"])},
    }
