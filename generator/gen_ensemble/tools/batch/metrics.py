"""Accuracy of a pipeline that scores labelled rows, and what every evaluation shares."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import COUNT, ROW_INDEX, SCORES
from gen_ensemble.data.rows import is_list
from gen_ensemble.data.sorting import sort_on_disk
from gen_ensemble.data.source import NUMBER
from gen_ensemble.errors import Error, SpecError, listing, suggest
from gen_ensemble.runtime import scoring
from gen_ensemble.runtime.merging import finish_rankings
from gen_ensemble.runtime.splitting.parts import InputPart
from gen_ensemble.tools.batch.bootstrap import buckets_of
from gen_ensemble.tools.batch.grouped import GROUP, LABEL, SCORE, USER, GroupedMetrics
from gen_ensemble.tools.batch.job import Job
from gen_ensemble.tools.batch.tally import Tallies


@dataclass
class Evaluation:
    tallies: Tallies
    # The names of the metrics of accuracy.
    metrics: list[str]
    counts: dict[str, int]
    # The names of the shares that describe the results, whether they are right or wrong.
    shares: list[str] = field(default_factory=list)
    # By name, such as `coverage@10`. It is no mean over users, so it has no interval and no slices.
    coverage: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def run_part(job: Job, table: pa.Table, send: scoring.Send | None = None) -> pa.Table:
    scored = job.scorer(InputPart.without_neighbours(table), send)
    for bad in scored.bad:
        job.source.reject(bad)
    job.dropped += scored.dropped
    job.advance(len(table))
    return scored.results


def nothing_scored(job: Job, otherwise: Error) -> Error:
    """Rejected rows, if there are any, are the likelier reason why nothing is left to measure."""
    if not job.source.rejects:
        return otherwise
    first = job.source.explain(job.source.rejects[0]).problems[0]
    summary = Error(f"too little is left to measure, since {len(job.source.rejects):,} rows were rejected")
    return Error.of([first if job.source.rejects[0].crashed else replace(first, remedy=""), *summary.problems])


def _scored_rows(job: Job, table: pa.Table, score: str | None) -> pa.Table:
    """Returns the number and the score of each row that has one, with the group in which it was ranked."""
    contract = job.scorer.manifest.contract
    if contract.top_k and contract.cohesion.indivisible:
        raise Error("the rows depend on each other, and only the best are returned", "Evaluate a build without top_k.")
    if contract.merge:
        # A request of no more rows than k, or than any cap, gets every row back.
        size = min(contract.k, contract.max_rows, *contract.merge.caps.values())
        results = pa.concat_tables(
            finish_rankings(run_part(job, table.slice(start, size)), contract)
            for start in range(0, len(table) or 1, size)
        )
        columns = {NUMBER: pc.list_flatten(results[ROW_INDEX]), SCORE: pc.list_flatten(results[SCORES])}
        if contract.ranked_within:
            columns[GROUP] = results[contract.ranked_within].take(
                np.repeat(np.arange(len(results)), results[COUNT].to_numpy())
            )
        return pa.table(columns)
    results = run_part(job, table)
    names = [output.name for output in contract.outputs if output.dtype.kind == "f" and not output.suffix]
    name, _, position = (score or "").partition(":")
    name = name or (names[0] if len(names) == 1 else "")
    if name not in names:
        raise SpecError(
            f"name one of the model's outputs: {listing(names)}", suggest(name, names) if name else "", where="--score"
        )
    column = results[name]
    if is_list(column.type):
        if not position.isdecimal() or pc.any(pc.less_equal(pc.list_value_length(column), int(position))).as_py():
            raise SpecError(f"{name} has several scores for each row", f"Choose one, as in {name}:0.", where="--score")
        column = pc.list_element(column, int(position))
    return pa.table({NUMBER: results[ROW_INDEX], SCORE: column})


def _with_scores(
    job: Job, table: pa.Table, label: str, score: str | None, grouped: GroupedMetrics | None, by: Sequence[str]
) -> pa.Table:
    """Returns every row that is not rejected, since one that gets no score is a miss in its group."""
    rejects = job.source.rejects if job.source.rejects is not None else []
    before = len(rejects)
    scored = _scored_rows(job, table, score)
    scored = scored.take(pc.index_in(table[NUMBER], scored[NUMBER].combine_chunks()))
    labels = table[label].to_numpy().astype(np.float32)
    refused = np.isin(table[NUMBER].to_numpy(), [bad.number for bad in rejects[before:]])
    columns = {NUMBER: table[NUMBER], SCORE: scored[SCORE].fill_null(math.nan), LABEL: labels}
    columns |= {name: table[name] for name in by} | {USER: table[NUMBER]}
    if grouped:
        columns[GROUP] = table[grouped.by] if grouped.by in table.column_names else scored[GROUP]
        columns |= {column.name: table[column.name] for column in job.scorer.manifest.contract.inputs if grouped.serve}
    return pa.table(columns).filter(~refused)


def _winners(job: Job, group: pa.Table) -> Array:
    served = scoring.score(group, job.scorer.manifest.contract, job.scorer.open()).results
    return np.asarray(pc.list_flatten(served[ROW_INDEX]))


def clicks(
    job: Job, label: str, score: str | None, logits: bool, grouped: GroupedMetrics | None, by: Sequence[str]
) -> Evaluation:
    """With groups, labels may be grades, of which there is no AUC."""
    contract = job.scorer.manifest.contract
    if contract.cohesion.grouped_by or contract.cohesion.reach:
        raise Error("this workflow combines rows, so a result has no single label")
    # Parts need not keep ranking groups whole, since no ranking is used.
    ungrouped = replace(contract, merge=contract.merge and replace(contract.merge, within=None))
    scorer = replace(job.scorer, manifest=replace(job.scorer.manifest, contract=ungrouped))
    parts = replace(job, scorer=scorer).parts()
    counts = dict.fromkeys(("rows", "scored", "unlabelled", "positives"), 0)
    wanted = "must hold no negative number" if grouped else "must hold both 0 and 1, and nothing else"
    wrong_labels = Error(f"{label} {wanted}", "Name another column with --label.")
    tallies = Tallies(by)
    graded = False
    without_score = 0
    if grouped and contract.merge and contract.merge.contenders:
        grouped.serve = functools.partial(_winners, job)

    def labelled(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        nonlocal graded, without_score
        for table in tables:
            labels = table[LABEL].to_numpy()
            scores = table[SCORE].to_numpy()
            usable = ~np.isnan(labels) & ~np.isnan(scores)
            counts["unlabelled"] += int(np.isnan(labels).sum())
            without_score += int(np.isnan(scores).sum())
            graded = graded or not np.isin(labels[usable], (0, 1)).all()
            if ((labels < 0) | np.isinf(labels)).any() if grouped else graded:
                raise wrong_labels
            clicked = labels[usable] > 0
            counts["scored"] += len(clicked)
            counts["positives"] += int(clicked.sum())
            tallies.count(table)
            rows = table.select([SCORE, LABEL, USER, *by]).filter(usable)
            tallies.add(rows, rows[USER].to_numpy(), {"log_loss": _losses(scores[usable], clicked, logits)})
            yield rows

    tables = (_with_scores(job, part.table, label, score, grouped, by) for part in parts)
    for rows in sort_on_disk(labelled(grouped.measure(tables, tallies) if grouped else tables), [SCORE]):
        _add_to_auc(rows, tallies)
    pairs = counts["positives"] * (counts["scored"] - counts["positives"])
    if not counts["scored"] and counts["unlabelled"] < job.source.rows:
        raise nothing_scored(job, Error("no labelled row got a score: the model gave NaN, or the workflow dropped it"))
    if not pairs and not grouped:
        raise nothing_scored(job, wrong_labels)
    if grouped and not grouped.counts["groups"]:
        raise Error(f"no group of {grouped.by} has a label above 0", "Name other columns with --label and --group.")
    notes = []
    metrics = list(tallies.overall.statistics(["auc", "log_loss"])) if pairs and not graded else []
    if "auc" not in metrics:
        notes.append(f"{label} does not hold just 0 and 1, so there is no AUC or log loss.")
    elif "log_loss" not in metrics:
        notes.append("the scores are not probabilities, so there is no log loss. If they are logits, pass --logits.")
    counted = counts["scored"] + counts["unlabelled"] + len(job.source.rejects or ())
    counts |= {"rows": job.source.rows, "dropped_rows": job.source.rows - counted}
    # A server does not say how many rows its workflow dropped before a ranking.
    if not (job.scorer.url and contract.top_k):
        counts["nan_scores"] = max(without_score - job.dropped, 0)
    if nan_scores := counts.get("nan_scores"):
        notes.append(f"{nan_scores:,} rows scored NaN. AUC and log loss leave them out, and so meet no threshold.")
    if grouped:
        return Evaluation(tallies, metrics + grouped.names, counts | grouped.counts, notes=notes)
    return Evaluation(tallies, metrics, counts, notes=notes)


def _losses(scores: Array, clicked: Array, logits: bool) -> Array:
    """Returns each row's log loss, which is NaN if its score is neither a logit nor a probability."""
    # A score of 0 or 1 is only as sure as its type can say, so it is clipped as scikit-learn does.
    least = float(np.finfo(scores.dtype).eps)
    scores = scores.astype(np.float64)
    if logits:
        return np.logaddexp(0, np.where(clicked, -scores, scores))
    losses = -np.log(np.clip(np.where(clicked, scores, 1 - scores), least, 1 - least))
    return np.where((scores < 0) | (scores > 1), math.nan, losses)


def _add_to_auc(ascending: pa.Table, tallies: Tallies) -> None:
    buckets = buckets_of(ascending[USER].to_numpy())
    scores = ascending[SCORE].to_numpy().astype(np.float64)
    clicked = ascending[LABEL].to_numpy() > 0
    for tally, indices in tallies.of(ascending):
        tally.auc.add(buckets[indices], scores[indices], clicked[indices])
