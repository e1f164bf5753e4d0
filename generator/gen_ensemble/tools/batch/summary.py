"""An evaluation as plain values, which `--json` prints, and as tables of text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gen_ensemble.tools.batch.bootstrap import CONFIDENCE, Bootstrap, Interval
from gen_ensemble.tools.batch.metrics import Evaluation
from gen_ensemble.tools.batch.tally import Tally
from gen_ensemble.tools.batch.thresholds import failed
from gen_ensemble.tools.tables import Table, text_lines

Summary = dict[str, Any]
INTERVAL = f"{CONFIDENCE:.0%} interval"


def summarize(evaluation: Evaluation, limits: Mapping[str, float]) -> Summary:
    overall = _figures(evaluation.tallies.overall, evaluation)
    overall["results"] = evaluation.coverage | overall["results"]
    missed = failed(limits, overall["metrics"] | overall["results"], evaluation.counts)
    slices = {
        column: [
            {"value": _plain(value), "size": tallies[value].size, **_figures(tallies[value], evaluation)}
            for value in sorted(tallies, key=lambda value: (value is None, value))
        ]
        for column, tallies in evaluation.tallies.slices.items()
    }
    return {"ok": not missed, **overall, "counts": evaluation.counts, "slices": slices, "failed": missed}


def _figures(tally: Tally, evaluation: Evaluation) -> Summary:
    metrics = tally.statistics(evaluation.metrics)
    shares = tally.statistics(evaluation.shares)
    statistics = metrics | shares
    bootstrap = Bootstrap(statistics.values())
    return {
        "metrics": {name: statistic.value() for name, statistic in metrics.items()},
        "results": {name: statistic.value() for name, statistic in shares.items()},
        "intervals": {name: bootstrap.interval(statistic) for name, statistic in statistics.items()},
    }


def _plain(value: object) -> object:
    """JSON has no times and no infinity."""
    is_plain = value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)


def main_metric(names: Sequence[str]) -> str:
    """Returns NDCG at the largest cut-off, or else AUC."""
    return [name for name in names if name == "auc" or name.startswith("ndcg@")][-1]


def interval_text(interval: Interval | None, style: str = ".4f") -> str:
    return f"{interval[0]:{style}} to {interval[1]:{style}}" if interval else "-"


def slice_name(value: object) -> str:
    return "(null)" if value is None else str(value) or "(empty)"


def metric_table(summary: Summary, section: str) -> Table:
    """The section is `metrics` or `results`."""
    intervals = summary["intervals"]
    rows = [[name, f"{value:.4f}", interval_text(intervals.get(name))] for name, value in summary[section].items()]
    return Table([section.capitalize(), "value", INTERVAL], rows)


def count_table(summary: Summary) -> Table:
    return Table(["Counts", ""], [[name, f"{count:,}"] for name, count in summary["counts"].items()])


def slice_table(summary: Summary, column: str) -> Table:
    """It has the main metric with its interval, and the other figures that have the same cut-off or none."""
    main = main_metric(list(summary["metrics"]))
    cutoff = main.partition("@")[2]
    others = [
        name
        for name in summary["intervals"]
        if name != main and name.partition("@")[2] in ("", cutoff) and not name.startswith("recall_")
    ]
    rows = []
    for part in summary["slices"][column]:
        values = part["metrics"] | part["results"]
        first, *rest = (f"{values[name]:.4f}" if name in values else "-" for name in (main, *others))
        interval = interval_text(part["intervals"].get(main))
        rows.append([slice_name(part["value"]), f"{part['size']:,}", first, interval, *rest])
    unit = next(name for name in ("users", "sessions", "rows") if name in summary["counts"])
    return Table([column, unit, main, INTERVAL, *others], rows)


def failure_lines(summary: Summary, limits: Mapping[str, float]) -> list[str]:
    return [f"FAILED: {name} is worse than {limits[name]}" for name in summary["failed"]]


def summary_lines(summary: Summary, limits: Mapping[str, float]) -> Iterator[str]:
    """Each of the first lines starts with a name and its value, for scripts that read them."""
    figures = [*metric_table(summary, "metrics").rows, *metric_table(summary, "results").rows]
    lines = [*figures, *([*row, "-"] for row in count_table(summary).rows)]
    width = max(16, *(len(name) for name, _, _ in lines))
    for name, value, interval in lines:
        yield f"{name:<{width}}{value:>12}" + ("" if interval == "-" else f"   {INTERVAL} {interval}")
    for column in summary["slices"]:
        yield from text_lines(slice_table(summary, column))
    yield from failure_lines(summary, limits)
