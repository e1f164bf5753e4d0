"""Which of two builds ranks better, on the same labelled rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gen_ensemble.data.cells import Dialect
from gen_ensemble.errors import Error, SpecError, suggest
from gen_ensemble.tools.batch.bootstrap import Bootstrap, Interval
from gen_ensemble.tools.batch.evaluation import EvaluateOptions, EvaluationJob, recommends_items
from gen_ensemble.tools.batch.metrics import Evaluation
from gen_ensemble.tools.batch.summary import main_metric
from gen_ensemble.tools.batch.thresholds import direction, find_metric
from gen_ensemble.tools.compare.build_run import BuildRun


def measure_quality(
    old: BuildRun,
    new: BuildRun,
    options: EvaluateOptions,
    metric: str | None,
    source: str,
    dialect: Dialect,
    advance: Callable[[int], None],
) -> dict[str, Any]:
    """`metric` names the one that decides."""
    options = _shared_options(old, new, options)
    evaluators = [
        EvaluationJob(own.repository, own.manifest, options, other.contract.inputs)
        for own, other in ((old, new), (new, old))
    ]
    known = [name for name in evaluators[0].metric_names() if name in evaluators[1].metric_names()]
    known = [name for name in known if not name.startswith("coverage@")]
    deciding = find_metric(metric, known, "--metric") if metric else main_metric(known)
    if deciding is None:
        cause = f"{metric} is not a mean that both builds have"
        raise SpecError(cause, suggest(str(metric), known), where="--metric")
    before, after = (
        evaluator.run(evaluator.rows(source, dialect, tolerant=side.is_separable), None, advance)
        for evaluator, side in zip(evaluators, (old, new), strict=True)
    )
    changes = _changes(before, after)
    return {
        "label": options.label,
        "metric": deciding,
        "verdict": changes.get(deciding, {}).get("verdict"),
        "metrics": changes,
        "counts": {"old": before.counts, "new": after.counts},
        "notes": [f"{side}: {note}" for side, found in (("OLD", before), ("NEW", after)) for note in found.notes],
    }


def _shared_options(old: BuildRun, new: BuildRun, options: EvaluateOptions) -> EvaluateOptions:
    """Each build's own defaults could differ, and then the two would not be measured alike."""
    contracts = (old.contract, new.contract)
    if recommends_items(old.contract) != recommends_items(new.contract):
        raise Error("one build recommends items and the other scores rows, so they share no metric")
    groups = [contract.ranked_within for contract in contracts if contract.ranked_within]
    group = options.group or next(iter(groups), None)
    limits = [contract.k for contract in contracts if contract.k]
    is_ranked = group or recommends_items(old.contract)
    cutoffs = options.cutoffs or ([min(limits)] if limits and is_ranked else ())
    return replace(options, group=group, cutoffs=cutoffs)


def _changes(before: Evaluation, after: Evaluation) -> dict[str, dict[str, Any]]:
    old, new = (found.tallies.overall.statistics([*found.metrics, *found.shares]) for found in (before, after))
    bootstrap = Bootstrap([*old.values(), *new.values()])
    changes = {
        name: _change(name, old[name].value(), new[name].value(), bootstrap.interval(new[name], minus=old[name]))
        for name in new
        if name in old
    }
    for name in after.coverage:
        if name in before.coverage:
            changes[name] = _change(name, before.coverage[name], after.coverage[name], None)
    return changes


def _change(name: str, old: float, new: float, interval: Interval | None) -> dict[str, Any]:
    verdict = _verdict(*gains(name, interval)) if interval else None
    return {"old": old, "new": new, "change": new - old, "interval": interval, "verdict": verdict}


def _verdict(least_gain: float, most_gain: float) -> str:
    if least_gain > 0:
        return "better"
    if most_gain < 0:
        return "worse"
    return "same" if least_gain == most_gain else "unclear"


def gains(name: str, interval: Interval) -> list[float]:
    """Returns the least and the most that NEW gains. The gain of a loss is its fall."""
    return sorted(direction(name) * end for end in interval)
