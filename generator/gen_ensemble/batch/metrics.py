"""Accuracy of the served pipeline on labelled rows."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.batch.grouped import GROUP, LABEL, SCORE, Grouped
from gen_ensemble.batch.job import Job
from gen_ensemble.batch.parts import Part
from gen_ensemble.batch.sorting import sort_on_disk
from gen_ensemble.columns import Array
from gen_ensemble.data.source import NUMBER
from gen_ensemble.errors import Error, SpecError, listing, suggest
from gen_ensemble.plan.contract import CATALOG, COUNT, ITEM_IDS, ROW_INDEX, SCORES, Contract
from gen_ensemble.runtime import scoring
from gen_ensemble.runtime.division import arrange, has_key, sort_order
from gen_ensemble.runtime.merging import settle
from gen_ensemble.runtime.rows import is_list


@dataclass
class Evaluation:
    metrics: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)


def run_part(job: Job, table: pa.Table, send: scoring.Send | None = None) -> pa.Table:
    outcome = job.scorer(Part(table, range(len(table))), send)
    for bad in outcome.bad:
        job.source.reject(bad)
    job.dropped += outcome.dropped
    job.advance(len(table))
    return outcome.results


def nothing_scored(job: Job, otherwise: Error) -> Error:
    """Rejected rows, if there are any, are the likelier reason why nothing is left to measure."""
    if not job.source.rejects:
        return otherwise
    first = job.source.explain(job.source.rejects[0]).problems[0]
    summary = Error(f"too little is left to measure, since {len(job.source.rejects):,} rows were rejected")
    return Error.of([first if job.source.rejects[0].crashed else replace(first, remedy=""), *summary.problems])


def _without_last(column: pa.ChunkedArray, events: Array, name: str) -> pa.Array:
    """A list that is as long as the items' describes the same events, so its last entry would give the target away."""
    sizes = pc.list_value_length(column).fill_null(0).to_numpy()
    same = sizes == events
    if (~same & (sizes > 0)).any():
        if same.mean() > 0.5:
            raise Error(
                f"{name} is as long as the items' list in most sessions but not in all, so its last event is unknown",
                "Give it one entry for each event.",
            )
        return column.combine_chunks()
    values = pc.list_flatten(column).take(np.delete(np.arange(sizes.sum()), np.cumsum(sizes)[same] - 1))
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(sizes - same)), values.combine_chunks())


def hold_out(table: pa.Table, contract: Contract) -> tuple[pa.Table, pa.Table, int]:
    """The histories, a row for each session that has one with its last item, and how many have none."""
    item, keys = str(contract.item), contract.cohesion.grouped_by
    if is_list(table[item].type):
        lengths = pc.list_value_length(table[item]).to_numpy()
        short, table = int((lengths < 2).sum()), table.filter(lengths > 1)
        ends = np.cumsum(lengths[lengths > 1])
        targets = table.set_column(table.column_names.index(item), item, pc.list_flatten(table[item]).take(ends - 1))
        for place, column in enumerate(table.columns):
            if is_list(column.type):
                name = table.column_names[place]
                table = table.set_column(place, name, _without_last(column, lengths[lengths > 1], name))
        return table, targets, short
    if not keys or contract.ordered_by is None:
        raise Error(
            f"a session's last item is unknown: {item} is no list, and nothing groups and sorts by request columns"
        )
    table = table.take(sort_order(table, [*contract.ordered_by, NUMBER]))
    order, cuts = arrange(table, keys)
    last = order[cuts[1:] - 1]
    history = table.take(np.delete(np.arange(len(table)), last)).sort_by(NUMBER)
    return history, table.take(last[np.diff(cuts) > 1]), int((np.diff(cuts) == 1).sum())


def last_labels(table: pa.Table, contract: Contract, label: str) -> tuple[pa.Table, pa.Table, int]:
    """The rows, a row for each session that has a label with its last one, and how many have none."""
    keys, targets = contract.cohesion.grouped_by, table.filter(has_key(table, [label]))
    if not keys:
        return table, targets, len(table) - len(targets)
    targets = targets.take(sort_order(targets, [*(contract.ordered_by or ()), NUMBER]))
    order, cuts = arrange(targets, keys)
    return table, targets.take(order[cuts[1:] - 1]), len(arrange(table, keys)[1]) - len(cuts)


def cut_off(contract: Contract, k: int | None) -> int:
    if k and k > contract.k:
        raise SpecError(
            f"the repository returns only {contract.k} items", "Build it with a larger top_k.k.", where="--k"
        )
    return k or contract.k


@dataclass(frozen=True)
class Answered:
    """The sessions of one part."""

    results: pa.Table
    targets: pa.Table
    # For each target: its row of the results, if it has one.
    places: list[int | None]
    # How many sessions have no target.
    left_out: int


def answered(
    job: Job,
    split: Callable[[pa.Table], tuple[pa.Table, pa.Table, int]],
    most: int | None = None,
    send: scoring.Send | None = None,
) -> Iterator[Answered]:
    """`split` gives what `hold_out` does."""
    keys = job.scorer.manifest.contract.cohesion.grouped_by
    for part in job.parts(most):
        if part.unfinished:  # it is counted with its last rows
            run_part(job, part.table, send)
            continue
        keyed = part.table.filter(has_key(part.table, keys))
        job.dropped += len(part.table) - len(keyed)
        history, targets, left_out = split(keyed)
        results = run_part(job, history, send)
        if not keys and ROW_INDEX not in results.column_names:
            raise Error("this workflow groups by a computed key, so a result has no single target")
        ours, theirs = (
            zip(*(table[key].to_pylist() for key in keys or [own]), strict=True)
            for table, own in ((results, ROW_INDEX), (targets, NUMBER))
        )
        places = {key: place for place, key in enumerate(ours)}
        yield Answered(results, targets, list(map(places.get, theirs)), left_out)


def next_item(job: Job, k: int | None, label: str | None = None) -> Evaluation:
    """Without a label, each last item is held out. A target that cannot be recommended, or no answer, is a miss."""
    contract = job.scorer.manifest.contract
    k, item = cut_off(contract, k), label or str(contract.item)
    path = job.scorer.repository / CATALOG
    catalog = pa.ipc.open_file(pa.memory_map(str(path))).read_all()[0].combine_chunks() if path.exists() else None
    left_out = "unlabelled" if label else "too_short"
    ranks, counts = (
        collections.Counter[int](),
        dict.fromkeys(("sessions", left_out, "unknown_targets", "unanswered"), 0),
    )
    for part in answered(job, lambda rows: last_labels(rows, contract, label) if label else hold_out(rows, contract)):
        targets, answers = part.targets, part.results[ITEM_IDS].to_pylist()
        for place, target in zip(part.places, targets[item].to_pylist(), strict=True):
            counts["unanswered"] += place is None
            best = [] if place is None else answers[place][:k]
            ranks.update([best.index(target) + 1] if target in best else [])
        counts["sessions"] += len(targets)
        counts[left_out] += part.left_out
        if catalog is not None:
            counts["unknown_targets"] += len(targets) - (
                pc.sum(pc.is_in(targets[item], catalog.cast(targets[item].type))).as_py() or 0
            )
    if not counts["sessions"]:
        cause = f"{label} holds no target" if label else "no session has two events, so there is nothing to hold out"
        raise nothing_scored(job, Error(cause))
    if counts["unanswered"] == counts["sessions"] and job.source.rejects:
        raise nothing_scored(job, Error("no session was answered"))
    gains: dict[str, Callable[[int], float]] = {
        "recall": lambda rank: 1,
        "ndcg": lambda rank: 1 / math.log2(rank + 1),
        "mrr": lambda rank: 1 / rank,
    }
    metrics = {
        f"{name}@{k}": sum(gain(rank) * hits for rank, hits in sorted(ranks.items())) / counts["sessions"]
        for name, gain in gains.items()
    }
    return Evaluation(metrics, {"rows": job.source.rows, **counts, "dropped_rows": job.dropped})


def _scored_rows(job: Job, table: pa.Table, score: str | None) -> pa.Table:
    """The number and the score of each row that has one, with the group in which it was ranked."""
    contract = job.scorer.manifest.contract
    if contract.top_k and contract.cohesion.indivisible:
        raise Error("the rows depend on each other, and only the best are returned", "Evaluate a build without top_k.")
    if contract.merge:
        # A request of no more rows than k, or than any cap, gets every row back.
        size = min(contract.k, contract.max_rows, *contract.merge.caps.values())
        results = pa.concat_tables(
            settle(run_part(job, table.slice(start, size)), contract) for start in range(0, len(table) or 1, size)
        )
        columns = {NUMBER: pc.list_flatten(results[ROW_INDEX]), SCORE: pc.list_flatten(results[SCORES])}
        if contract.ranked_within:
            columns[GROUP] = results[contract.ranked_within].take(
                np.repeat(np.arange(len(results)), results[COUNT].to_numpy())
            )
        return pa.table(columns)
    results = run_part(job, table)
    names = [one.name for one in contract.outputs if one.dtype.kind == "f" and not one.suffix]
    name, _, place = (score or "").partition(":")
    name = name or (names[0] if len(names) == 1 else "")
    if name not in names:
        raise SpecError(
            f"name one of the model's outputs: {listing(names)}", suggest(name, names) if name else "", where="--score"
        )
    column = results[name]
    if is_list(column.type):
        if not place.isdecimal() or pc.any(pc.less_equal(pc.list_value_length(column), int(place))).as_py():
            raise SpecError(f"{name} has several scores for each row", f"Choose one, as in {name}:0.", where="--score")
        column = pc.list_element(column, int(place))
    return pa.table({NUMBER: results[ROW_INDEX], SCORE: column})


def _with_scores(job: Job, table: pa.Table, label: str, score: str | None, grouped: Grouped | None) -> pa.Table:
    """Every row that is not rejected, since one that gets no score is a miss in its group."""
    rejects = job.source.rejects if job.source.rejects is not None else []
    before, scored = len(rejects), _scored_rows(job, table, score)
    scored = scored.take(pc.index_in(table[NUMBER], scored[NUMBER].combine_chunks()))
    labels = table[label].to_numpy().astype(np.float32)
    refused = np.isin(table[NUMBER].to_numpy(), [bad.number for bad in rejects[before:]])
    columns = {NUMBER: table[NUMBER], SCORE: scored[SCORE].fill_null(math.nan), LABEL: labels}
    if grouped:
        columns[GROUP] = table[grouped.by] if grouped.by in table.column_names else scored[GROUP]
        columns |= {one.name: table[one.name] for one in job.scorer.manifest.contract.inputs if grouped.serve}
    return pa.table(columns).filter(~refused)


def _winners(job: Job, group: pa.Table) -> Array:
    served = scoring.score(group, job.scorer.manifest.contract, job.scorer.open()).results
    return np.asarray(pc.list_flatten(served[ROW_INDEX]))


def clicks(job: Job, label: str, score: str | None, logits: bool, grouped: Grouped | None = None) -> Evaluation:
    """With groups, labels may be grades, of which there is no AUC."""
    contract = job.scorer.manifest.contract
    if contract.cohesion.grouped_by or contract.cohesion.reach:
        raise Error("this workflow combines rows, so a result has no single label")
    # Parts need not keep ranking groups whole, since no ranking is used.
    parts = replace(
        job,
        scorer=replace(
            job.scorer,
            manifest=replace(
                job.scorer.manifest,
                contract=replace(contract, merge=contract.merge and replace(contract.merge, within=None)),
            ),
        ),
    ).parts()
    counts = dict.fromkeys(("rows", "scored", "unlabelled", "positives"), 0)
    wanted = "must hold no negative number" if grouped else "must hold both 0 and 1, and nothing else"
    wrong_labels = Error(f"{label} {wanted}", "Name another column with --label.")
    losses, graded = [], False
    if grouped and contract.merge and contract.merge.contenders:
        grouped.serve = functools.partial(_winners, job)

    def labelled(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        nonlocal graded
        for table in tables:
            labels, scores = table[LABEL].to_numpy(), table[SCORE].to_numpy()
            usable = ~np.isnan(labels) & ~np.isnan(scores)
            counts["unlabelled"] += int(np.isnan(labels).sum())
            graded = graded or not np.isin(labels[usable], (0, 1)).all()
            if ((labels < 0) | np.isinf(labels)).any() if grouped else graded:
                raise wrong_labels
            clicked, scores = labels[usable] > 0, scores[usable]
            counts["scored"] += len(clicked)
            counts["positives"] += int(clicked.sum())
            losses.append(_loss(scores, clicked, logits))
            yield pa.table({"score": scores.astype(np.float64), "clicked": clicked})

    tables = (_with_scores(job, part.table, label, score, grouped) for part in parts)
    won = _pairs_won(sort_on_disk(labelled(grouped.measure(tables) if grouped else tables), ["score"]))
    pairs = counts["positives"] * (counts["scored"] - counts["positives"])
    if not counts["scored"] and counts["unlabelled"] < job.source.rows:
        raise nothing_scored(job, Error("no labelled row got a score: the model gave NaN, or the workflow dropped it"))
    if not pairs and not grouped:
        raise nothing_scored(job, wrong_labels)
    metrics = grouped.metrics() if grouped else {}
    if pairs and not graded:
        loss = math.fsum(losses) / counts["scored"]
        metrics = {"auc": won / pairs} | ({} if math.isnan(loss) else {"log_loss": loss}) | metrics
    counted = counts["scored"] + counts["unlabelled"] + len(job.source.rejects or ())
    counts |= {"rows": job.source.rows, "dropped_rows": job.source.rows - counted}
    return Evaluation(metrics, counts | (grouped.counts if grouped else {}))


def _loss(scores: Array, clicked: Array, logits: bool) -> float:
    """Summed. NaN if the scores are neither logits nor probabilities."""
    # A score of 0 or 1 is only as sure as its type can say, so it is clipped as scikit-learn does.
    least, scores = float(np.finfo(scores.dtype).eps), scores.astype(np.float64)
    if logits:
        return float(np.logaddexp(0, np.where(clicked, -scores, scores)).sum())
    if ((scores < 0) | (scores > 1)).any():
        return math.nan
    return float(-np.log(np.clip(np.where(clicked, scores, 1 - scores), least, 1 - least)).sum())


def _pairs_won(ascending: Iterator[pa.Table]) -> float:
    """In how many pairs of a click and a miss the click scores higher. A tie counts as half."""
    # The last score met may go on in the next table, so it is held back with its misses and clicks.
    won, below, held = 0.0, 0.0, np.array([-np.inf, 0, 0])
    for table in ascending:
        clicked = table["clicked"].to_numpy()
        scores, level = np.unique(np.append(held[0], table["score"].to_numpy()), return_inverse=True)
        misses, hits = (np.bincount(level, np.append(*pair)) for pair in ((held[1], ~clicked), (held[2], clicked)))
        won += float((hits * (below + np.cumsum(misses) - misses / 2))[:-1].sum())
        below, held = below + misses[:-1].sum(), np.array([scores[-1], misses[-1], hits[-1]])
    return float(won + held[2] * (below + held[1] / 2))
