"""Accuracy of `retrieve`: how many of the right items are left after each stage."""

from __future__ import annotations

import collections
import math
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import feather

from gen_ensemble.batch.job import Job
from gen_ensemble.batch.metrics import Evaluation, answered, cut_off, hold_out, last_labels, nothing_scored
from gen_ensemble.errors import Error
from gen_ensemble.plan.contract import CATALOG, COUNT, ITEM_IDS, Output
from gen_ensemble.plan.stages import CANDIDATES, CATALOGUE, SOURCE, Stage
from gen_ensemble.repository.manifest import Manifest
from gen_ensemble.runtime.ensemble import Ensemble, Tensors
from gen_ensemble.runtime.rows import is_list
from gen_ensemble.runtime.stages import Tracer

# Every candidate of so many rows is held at once.
_ROWS = 4096


def _stages(manifest: Manifest) -> dict[str, Stage]:
    """By the name of their recall."""
    return {
        "recall_" + stage.name.replace(" ", "_"): Stage(
            stage.name, {one: stage.columns[one] for one in ("user", "item")}
        )
        for stage in manifest.stages or ()
        if stage.name == CANDIDATES or stage.name.startswith(f"{SOURCE} ")
    }


def metric_names(manifest: Manifest, k: int) -> list[str]:
    return [f"recall_{CATALOGUE}", *_stages(manifest), *(f"{name}@{k}" for name in ("recall", "ndcg", "mrr"))]


class _Watched:
    """Answers a request, and adds each stage's items for each user. No server tells those."""

    def __init__(self, job: Job) -> None:
        scorer, manifest = job.scorer, job.scorer.manifest
        self.stages, self._remote = _stages(manifest), scorer.open() if scorer.url else None
        ensemble = Ensemble(scorer.repository, manifest.entry, manifest.root)
        self._trace = Tracer(scorer.repository, ensemble, list(self.stages.values()))
        self.outputs = [Output(name, "int64", is_list=True) for name in self.stages]

    def __call__(self, request: Tensors) -> Tensors:
        traced = self._trace(request)
        answer = self._remote(request) if self._remote else dict(traced.tensors)
        for output in self.outputs:
            pairs = traced.stages[self.stages[output.name].name]
            users, items = (pairs[name]["values"].ravel() for name in ("user", "item"))
            offsets = np.append(0, np.cumsum(np.bincount(users, minlength=len(answer[COUNT]))))
            answer |= zip(output.tensors(output.suffix), (items[np.argsort(users)], offsets), strict=True)
        return answer


def _with_empty_as_null(table: pa.Table, label: str) -> pa.Table:
    column = table[label].combine_chunks()
    if not is_list(column.type):
        return table
    named = np.zeros(len(column), bool)
    named[pc.list_parent_indices(column).filter(pc.is_valid(column.flatten())).to_numpy()] = True
    return table.set_column(
        table.column_names.index(label), label, column.take(pa.array(np.arange(len(named)), mask=~named))
    )


def _gains(best: list[Any], wanted: set[Any], k: int) -> dict[str, float]:
    ranks = [rank for rank, item in enumerate(best[:k], 1) if item in wanted]
    earned, ideal = (sum(1 / math.log2(rank + 1) for rank in one) for one in (ranks, range(1, min(k, len(wanted)) + 1)))
    return {
        f"recall@{k}": len(ranks) / len(wanted),
        f"ndcg@{k}": earned / ideal,
        f"mrr@{k}": 1 / ranks[0] if ranks else 0,
    }


def by_stage(job: Job, k: int | None, label: str | None) -> Evaluation:
    """Each metric is a mean over users. Without a label, each one's last item is held out."""
    manifest, contract = job.scorer.manifest, job.scorer.manifest.contract
    k, item = cut_off(contract, k), label or str(contract.item)
    ids, send = feather.read_table(job.scorer.repository / CATALOG)[0].combine_chunks(), _Watched(job)
    widened = replace(contract, outputs=(*contract.outputs, *send.outputs))
    job = replace(job, scorer=replace(job.scorer, manifest=replace(manifest, contract=widened)))
    left_out = "unlabelled" if label else "too_short"
    counts = dict.fromkeys(("users", left_out, "targets", "unknown_targets", "unanswered"), 0)
    sums = collections.defaultdict[str, float](float)

    def split(rows: pa.Table) -> tuple[pa.Table, pa.Table, int]:
        return last_labels(_with_empty_as_null(rows, label), contract, label) if label else hold_out(rows, contract)

    for part in answered(job, split, _ROWS, send):
        results, column = part.results, part.targets[item]
        named = (pc.list_flatten(column) if is_list(column.type) else column).drop_null().unique()
        found = pc.index_in(named, ids.cast(named.type)).fill_null(-1).to_pylist()
        rows = dict(zip(named.to_pylist(), found, strict=True))
        for place, target in zip(part.places, column.to_pylist(), strict=True):
            wanted = set(target if isinstance(target, list) else [target]) - {None}
            known = {rows[one] for one in wanted} - {-1}
            counts["targets"] += len(wanted)
            counts["unknown_targets"] += len(wanted) - len(known)
            sums[f"recall_{CATALOGUE}"] += len(known) / len(wanted)
            if place is None:
                counts["unanswered"] += 1
                continue
            for name in send.stages:
                sums[name] += len(known.intersection(results[name][place].values.to_numpy().tolist())) / len(wanted)
            for name, gain in _gains(results[ITEM_IDS][place].as_py(), wanted, k).items():
                sums[name] += gain
        counts["users"] += len(column)
        counts[left_out] += part.left_out
    if not counts["users"]:
        cause = f"{label} holds no target" if label else "no user has two events, so there is nothing to hold out"
        raise nothing_scored(job, Error(cause))
    if counts["unanswered"] == counts["users"] and job.source.rejects:
        raise nothing_scored(job, Error("no user was answered"))
    metrics = {name: sums[name] / counts["users"] for name in metric_names(manifest, k)}
    return Evaluation(metrics, {"rows": job.source.rows, **counts, "dropped_rows": job.dropped})
