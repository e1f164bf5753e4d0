"""Accuracy of a pipeline that recommends items, and with `retrieve` how many right items each stage has left."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import feather

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import CATALOG, COUNT, ITEM_IDS, ROW_INDEX, Output
from gen_ensemble.data.grouping import has_key
from gen_ensemble.data.source import NUMBER
from gen_ensemble.errors import Error
from gen_ensemble.repository.manifest import Manifest
from gen_ensemble.repository.stages import CANDIDATES, CATALOG_STAGE, SHORTLIST, SHORTLISTED, SOURCE, Stage
from gen_ensemble.runtime.ensemble import Ensemble, Tensors
from gen_ensemble.runtime.scoring import Send
from gen_ensemble.runtime.splitting.parts import InputPart
from gen_ensemble.runtime.stages import Tracer
from gen_ensemble.tools.batch.job import Job
from gen_ensemble.tools.batch.metrics import Evaluation, nothing_scored, run_part
from gen_ensemble.tools.batch.ranking_metrics import at_each, ranking_metrics
from gen_ensemble.tools.batch.shown import FALLBACKS, Shown, fallback_stage, is_fallback, share_names
from gen_ensemble.tools.batch.tally import Tallies, check_slices
from gen_ensemble.tools.batch.targets import MERGED_ROWS, HoldOut, by_label, hold_out, one_row_per_request

# Every candidate of so many rows is held at once.
_ROWS = 4096
_AT_K = ("recall", "ndcg", "mrr")
_IN_CATALOGUE = f"recall_{CATALOG_STAGE}"


def _stages(manifest: Manifest) -> dict[str, Stage]:
    """Returns the stages of `retrieve`, by the name of their recall."""
    return {
        "recall_" + (SHORTLIST if stage.name == SHORTLISTED else stage.name.replace(" ", "_")): Stage(
            stage.name, {column: stage.columns[column] for column in ("user", "item")}
        )
        for stage in manifest.stages or ()
        if stage.name in (CANDIDATES, SHORTLISTED) or stage.name.startswith(f"{SOURCE} ")
    }


def _stage_metrics(manifest: Manifest) -> list[str]:
    return [_IN_CATALOGUE, *_stages(manifest)] if manifest.contract.top_k == "candidates" else []


def metric_names(manifest: Manifest, cutoffs: Sequence[int]) -> list[str]:
    return [*_stage_metrics(manifest), *at_each(_AT_K, cutoffs)]


class _Watched:
    """Answers a request, and adds each stage's items for each user. No server tells those."""

    def __init__(self, job: Job) -> None:
        scorer = job.scorer
        manifest = job.scorer.manifest
        self.stages = _stages(manifest)
        self._watched = self.stages | fallback_stage(manifest)
        self._remote = scorer.open() if scorer.url else None
        ensemble = Ensemble(scorer.repository, manifest.entry, manifest.root)
        self._trace = Tracer(scorer.repository, ensemble, list(self._watched.values()))
        self.outputs = [Output(name, "int64", is_list=True) for name in self._watched]

    def __call__(self, request: Tensors) -> Tensors:
        traced = self._trace(request)
        answer = self._remote(request) if self._remote else dict(traced.tensors)
        for output in self.outputs:
            pairs = traced.stages[self._watched[output.name].name]
            users, items = (pairs[name]["values"].ravel() for name in ("user", "item"))
            if output.name == FALLBACKS:
                users, items = (values[is_fallback(pairs)] for values in (users, items))
            offsets = np.append(0, np.cumsum(np.bincount(users, minlength=len(answer[COUNT]))))
            answer |= zip(output.tensors(output.suffix), (items[np.argsort(users)], offsets), strict=True)
        return answer


def evaluate_items(
    job: Job, cutoffs: Sequence[int], label: str | None, user_columns: Sequence[str], by: Sequence[str]
) -> Evaluation:
    """Each metric is a mean over users. A target that cannot be recommended, or no answer, is a miss.

    Without a label, each user's last item is held out. `user_columns` tell apart users who send the same request.
    """
    manifest = job.scorer.manifest
    contract = manifest.contract
    send = None
    if contract.top_k == "candidates":
        send = _Watched(job)
        widened = replace(contract, outputs=(*contract.outputs, *send.outputs))
        job = replace(job, scorer=replace(job.scorer, manifest=replace(manifest, contract=widened)))
    path = job.scorer.repository / CATALOG
    catalog = feather.read_table(path)[0].combine_chunks() if path.exists() else None
    user = "user" if send else "session"
    left_out = "unlabelled" if label else "too_short"
    counts = dict.fromkeys((f"{user}s", left_out, "targets", "unknown_targets", "unanswered"), 0)
    tallies = Tallies(by)
    shown = Shown(manifest, cutoffs, catalog)

    for split, results in _answered(job, _parts(job, label, user_columns, by), label, send, by):
        values = _accuracy(split.targets, results, cutoffs)
        counts[f"{user}s"] += len(split.targets)
        counts[left_out] += split.left_out
        counts["targets"] += sum(map(len, split.targets))
        counts["unanswered"] += results[ITEM_IDS].null_count
        if catalog is not None:
            known = _catalog_rows(split.targets, catalog, split.users[label or str(contract.item)].type)
            counts["unknown_targets"] += sum(map(len, split.targets)) - sum(map(len, known))
            values |= _stage_recalls(split.targets, known, results, list(send.stages)) if send else {}
        tallies.count(split.users)
        tallies.add(split.users, split.users[NUMBER].to_numpy(), values)
        shown.add(split.users, results, tallies)

    if not tallies.overall.size:
        cause = f"{label} holds no target" if label else f"no {user} has two events, so there is nothing to hold out"
        raise nothing_scored(job, Error(cause))
    if counts["unanswered"] == tallies.overall.size and job.source.rejects:
        raise nothing_scored(job, Error(f"no {user} was answered"))
    counts = {"rows": job.source.rows, **counts, "dropped_rows": job.dropped}
    names = metric_names(manifest, cutoffs)
    return Evaluation(tallies, names, counts, share_names(manifest, cutoffs), shown.coverage())


def _parts(job: Job, label: str | None, user_columns: Sequence[str], by: Sequence[str]) -> Iterator[InputPart]:
    """Parts that hold whole users."""
    contract = job.scorer.manifest.contract
    most = _ROWS if contract.top_k == "candidates" else None
    if not label or contract.cohesion.combines_rows:
        return job.parts(most)
    identity = [*contract.inputs, *(field for field in job.source.fields if field.name in user_columns)]
    return job.parts(most, one_row_per_request(job.source, identity, label, by))


def _answered(
    job: Job, parts: Iterator[InputPart], label: str | None, send: Send | None, by: Sequence[str]
) -> Iterator[tuple[HoldOut, pa.Table]]:
    """Yields each part's users, and their results in the same order. A user without a result has a row of nulls."""
    contract = job.scorer.manifest.contract
    keys = contract.cohesion.grouped_by

    def split_rows(rows: pa.Table) -> HoldOut:
        return by_label(rows, contract, label) if label else hold_out(rows, contract)

    for part in parts:
        if part.unfinished:  # it is counted with its last rows
            run_part(job, part.table, send)
            continue
        keyed = part.table.filter(has_key(part.table, keys))
        job.dropped += len(part.table) - len(keyed)
        check_slices(keyed, keys, by if keys else ())
        split = split_rows(keyed)
        results = _run_requests(job, split.requests, send)
        if len(part.own) < len(part.table):  # the other rows are neighbours, which their own parts count
            split = split_rows(part.table.slice(part.own.start, len(part.own)))
        if not keys and ROW_INDEX not in results.column_names:
            raise Error("this workflow groups by a computed key, so a result has no single target")
        result_rows = {key: row for row, key in enumerate(_key_values(results, keys or [ROW_INDEX]))}
        rows = [result_rows.get(key) for key in _key_values(split.users, keys or [NUMBER])]
        yield split, results.take(pa.array(rows, pa.int64()))


def _key_values(table: pa.Table, names: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    return zip(*(table[name].to_pylist() for name in names), strict=True)


def _run_requests(job: Job, requests: pa.Table, send: Send | None) -> pa.Table:
    """A request that is refused takes with it all the rows that were merged into it."""
    rejects = job.source.rejects if job.source.rejects is not None else []
    before = len(rejects)
    results = run_part(job, requests, send)
    if len(rejects) > before and MERGED_ROWS in requests.column_names:
        merged = dict(_key_values(requests, [NUMBER, MERGED_ROWS]))
        rejects[before:] = [replace(bad, number=number) for bad in rejects[before:] for number in merged[bad.number]]
    return results


def _accuracy(targets: list[set[Any]], results: pa.Table, cutoffs: Sequence[int]) -> dict[str, Array]:
    ranks = []
    for wanted, items in zip(targets, results[ITEM_IDS].to_pylist(), strict=True):
        rank_of = {item: rank for rank, item in enumerate(items or (), 1)}
        ranks += sorted(rank_of.get(item, math.inf) for item in wanted)
    users = np.repeat(np.arange(len(targets)), list(map(len, targets)))
    return ranking_metrics(users, np.array(ranks, float), np.ones(len(ranks)), cutoffs)


def _stage_recalls(
    targets: list[set[Any]], known: list[set[int]], results: pa.Table, stages: Sequence[str]
) -> dict[str, Array]:
    """`known` has the catalogue's rows of each user's targets."""
    found = {_IN_CATALOGUE: list(map(len, known))}
    for name in stages:
        proposals: Iterator[list[int]] = (
            cell.values.to_numpy().tolist() if cell.is_valid else [] for cell in results[name]
        )
        found[name] = [len(rows.intersection(proposed)) for rows, proposed in zip(known, proposals, strict=True)]
    wanted = np.array(list(map(len, targets)))
    return {name: np.array(counts) / wanted for name, counts in found.items()}


def _catalog_rows(targets: list[set[Any]], catalog: pa.Array, label_type: pa.DataType) -> list[set[int]]:
    """Returns, for each user, the catalogue's rows of those targets that it has."""
    item_type = getattr(label_type, "value_type", label_type)
    items = list(set().union(*targets))
    found = pc.index_in(pa.array(items, item_type), catalog.cast(item_type)).to_pylist()
    row_of = {item: row for item, row in zip(items, found, strict=True) if row is not None}
    return [{row_of[item] for item in wanted if item in row_of} for wanted in targets]
