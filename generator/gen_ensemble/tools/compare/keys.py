"""Counts the keys that a repository does not know and the scores that are no numbers, by watching it as it runs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gen_ensemble.data.columns import STRING, Array, Field
from gen_ensemble.data.contract import KEPT_ROWS
from gen_ensemble.errors import Error, Refused
from gen_ensemble.repository.config import read_config
from gen_ensemble.repository.lookups import VOCABULARY, Lookup
from gen_ensemble.repository.manifest import Manifest
from gen_ensemble.repository.migrations import format_1_stages
from gen_ensemble.repository.stages import TABLE, WORKFLOW, Probe, Stage
from gen_ensemble.runtime.ensemble import Ensemble, Tensors
from gen_ensemble.runtime.score_counts import ScoreCounts, count_scores, score_stages
from gen_ensemble.runtime.stages import Tracer
from gen_ensemble.runtime.tensors import sample_request

# A column, and what it is looked up in.
Subject = tuple[str, str]
_NO_END = 2**63 - 1
# Categorify reserves no more ids than these, without buckets.
_RESERVED = 3


class KeyCounter:
    """Answers requests. What it counts is pending until `commit`, since a refusal has rows sent again."""

    def __init__(self, repository: Path, manifest: Manifest) -> None:
        ensemble = Ensemble(repository, manifest.entry, manifest.root)
        recorded = manifest.lookups
        self._lookups = list(_inferred(repository, manifest, ensemble) if recorded is None else recorded)
        self._markers = {field.tensors()[0]: field.null for field in manifest.contract.inputs}
        self._outputs = [*(output.name for output in read_config(repository / manifest.entry).output), KEPT_ROWS]
        probes = {
            str(number): {part: probe for part in ("ids", "null", "values") if (probe := getattr(lookup, part))}
            for number, lookup in enumerate(self._lookups)
        }
        self._trace = Tracer(repository, ensemble, [Stage("", probes), *score_stages(manifest)])
        self._contract = manifest.contract
        self._pending_scores: list[ScoreCounts] = []
        self.scores: ScoreCounts = defaultdict(Counter)
        self._pending: dict[Subject, Counter[str]] = defaultdict(Counter)
        # Of `keys`, and how many are `unknown` and `null`.
        self.counts: dict[Subject, Counter[str]] = {_subject(lookup): Counter() for lookup in self._lookups}
        # Where a null cannot be told from an unknown key.
        self.nulls_look_unknown = {
            _subject(lookup)
            for lookup in self._lookups
            if lookup.null_id is None and not (lookup.null or lookup.values)
        }
        self.unobserved = list(_unobserved(manifest, self._lookups))

    def __call__(self, request: Tensors) -> Tensors:
        try:
            traced = self._trace(request)
        except Refused:
            self._pending.clear()
            self._pending_scores.clear()
            raise
        self._pending_scores.append(count_scores(self._contract, traced))
        for lookup, seen in zip(self._lookups, traced.stages[""].values(), strict=True):
            ids = seen["ids"].ravel()
            null = self._nulls(lookup, seen).ravel()
            unknown = ((ids < lookup.first) | (ids >= lookup.end)) & ~null
            self._pending[_subject(lookup)].update(keys=len(ids), unknown=int(unknown.sum()), null=int(null.sum()))
        return {name: traced.tensors[name] for name in self._outputs if name in traced.tensors}

    def commit(self) -> None:
        for subject, counts in self._pending.items():
            self.counts[subject].update(counts)
        for request_counts in self._pending_scores:
            for name, counts in request_counts.items():
                self.scores[name].update(counts)
        self._pending.clear()
        self._pending_scores.clear()

    def _nulls(self, lookup: Lookup[Probe], seen: Tensors) -> Array:
        if lookup.null_id is not None:
            return np.asarray(seen["ids"] == lookup.null_id)
        if lookup.null:
            return seen["null"]
        null = np.zeros(seen["ids"].size, bool)
        if lookup.values:
            values = seen["values"].ravel()
            null |= np.isnan(values) if values.dtype.kind == "f" else False
            if not lookup.values.step and (marker := self._markers.get(lookup.values.tensor)) is not None:
                null |= values == marker
        return null


def _subject(lookup: Lookup[Probe]) -> Subject:
    return lookup.column + (f" ({lookup.supplier})" if lookup.supplier else ""), lookup.within


def _unobserved(manifest: Manifest, lookups: list[Lookup[Probe]]) -> Iterator[str]:
    """Yields the vocabularies and tables that the repository has, and does not show."""
    summary = manifest.summary
    observed = {lookup.column for lookup in lookups if lookup.within == VOCABULARY}
    for name in summary.get("vocabularies", ()):
        if name not in observed and name not in summary.get("pruned_outputs", ()):
            yield f"the vocabulary of {name}"
    stages = {stage.name for stage in manifest.stages or ()} - {lookup.within for lookup in lookups}
    yield from (f"the {stage}" for stage in sorted(stages) if stage.startswith(f"{TABLE} "))
    yield from (f"the live table {table.name}" for table in manifest.contract.live)


def _inferred(repository: Path, manifest: Manifest, ensemble: Ensemble) -> Iterator[Lookup[Probe]]:
    """Infers the lookups of a build that recorded none, from the columns that give made-up keys one reserved id."""
    stages = format_1_stages(repository, manifest.entry) if manifest.stages is None else manifest.stages
    columns = next((stage.columns for stage in stages if stage.name == WORKFLOW), {})
    encoded = columns.keys() & manifest.summary.get("vocabularies", {})
    fields = [field for field in manifest.contract.inputs if field.name in encoded and field.dtype.itemsize >= 4]
    if not fields or manifest.contract.cohesion.grouped_by:
        return
    trace = Tracer(repository, ensemble, [Stage("", {field.name: columns[field.name] for field in fields})])
    request = sample_request(repository, manifest.contract)
    found: dict[str, set[int]] = defaultdict(set)
    for attempt in range(1, 17):
        made_up = {field.tensors()[0]: _made_up(field, request[field.tensors()[0]].shape, attempt) for field in fields}
        try:
            seen = trace(request | made_up).stages[""]
        except Error:
            return
        for field in fields:
            ids = seen[field.name]["values"]
            # Once rows or elements are dropped, the ids no longer line up with the nulls.
            aligned = ids.size == made_up[field.tensors()[0]].size and not field.is_list
            found[field.name].update(ids.ravel().tolist() if aligned else [_NO_END])
    for field in fields:
        if len(found[field.name]) == 1 and (unknown := found[field.name].pop()) < _RESERVED:
            sent = Probe("", field.tensors()[0])
            yield Lookup(field.name, VOCABULARY, columns[field.name]["values"], int(unknown) + 1, _NO_END, values=sent)


def _made_up(field: Field, shape: tuple[int, ...], attempt: int) -> Array:
    key = 2_000_000_011 + 1_000_003 * attempt
    key *= -1 if attempt % 2 and field.dtype.kind != "u" else 1
    return np.full(shape, f"unknown {key}" if field.dtype == STRING else key, field.dtype)
