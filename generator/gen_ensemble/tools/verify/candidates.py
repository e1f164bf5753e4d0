"""Ranks the served candidates again, for the shortlist and for the result, from the original models' outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import CAPPED, COUNT, ITEM_IDS, PRIORITY, SCORES
from gen_ensemble.data.tolerance import differ
from gen_ensemble.frontends.retrieval.matching import positions
from gen_ensemble.repository.stages import CANDIDATES, MODEL, RANKED, SHORTLIST, SHORTLIST_MODEL, SHORTLISTED, SOURCE
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.tensors import with_infinity
from gen_ensemble.spec.schema import Spec
from gen_ensemble.tools.verify.formulas.cells import Cells
from gen_ensemble.tools.verify.formulas.formula import Finder, Unchecked
from gen_ensemble.tools.verify.placements import PinsAndFallbacks, ReferenceWalk, expected_result
from gen_ensemble.tools.verify.rankings import value_sets
from gen_ensemble.tools.verify.raw_columns import at_rows, first_of
from gen_ensemble.tools.verify.report import Report
from gen_ensemble.tools.verify.rules import Rules, all_hold
from gen_ensemble.tools.verify.scores import (
    CHECKED_SCORE,
    SCORE,
    UNCHECKED_SCORE,
    Labels,
    Stages,
    formula_scores,
    output_columns,
)
from gen_ensemble.tools.verify.served import Served
from gen_ensemble.tools.verify.stages import Fault, as_rows

_SHORTLIST_SCORE = "retrieve.shortlist.score"
# By the stage of each ranking, that of its model.
_MODELS = {SHORTLIST: SHORTLIST_MODEL, RANKED: MODEL}


class RankingRules:
    """What a spec says of its rankings, with the defaults filled in."""

    def __init__(self, spec: Spec, rules: Rules, labels: Mapping[str, Labels]) -> None:
        """`labels` name the places of each model's outputs, by its stage."""
        assert spec.retrieve and spec.top_k
        self.top_k = top_k = spec.top_k
        self.shortlist = shortlist = spec.retrieve.shortlist
        self.sources = sources = spec.retrieve.sources
        self.rules = rules
        self.labels = labels
        self.late = rules.split(spec.retrieve.where)[1]
        placed = {*top_k.pin, *top_k.fallback}
        similarities = [f"{name}_similarity" for name in sources if not (sources[name].column or name in placed)]
        default = similarities[0] if len(similarities) == 1 else None
        # By stage. Without a text, a ranking goes by its model's only output, or has no score.
        self.scores = {RANKED: top_k.score}
        if shortlist:
            self.scores[SHORTLIST] = shortlist.score or (None if shortlist.model else default)
        fallbacks = list(top_k.fallback)
        if not (spec.model or top_k.score):
            self.scores[RANKED] = default or ("shortlist_score" if shortlist else None)
            if default or not shortlist:
                fallbacks += [name for name in sources if sources[name].column and name not in placed]
        self.placement = PinsAndFallbacks(top_k.pin, fallbacks)


@dataclass(frozen=True)
class _Rows:
    """The rows that one ranking chooses from."""

    pairs: Array
    # Their numbers among all the candidates.
    candidates: Array
    scores: Array
    allowed: Array


class Rankings:
    """The rankings of one request. `theirs` ran the original models on the served candidates."""

    def __init__(self, spec: RankingRules, served: Served, theirs: Stages, label: str, report: Report) -> None:
        self._spec = spec
        self._served = served
        self._theirs = theirs
        self._label = label
        self._report = report
        self._pairs = served.pairs(CANDIDATES)
        self._shortlist_columns: dict[str, Cells] = {}

    def pairs(self, stage: str) -> Array:
        users, items = (self._theirs[stage][name]["values"].ravel() for name in ("user", "item"))
        return users * len(self._served.ids) + items

    def _outputs(self, stage: str) -> Finder:
        """Gives the outputs of a ranking's model for every candidate. One that it did not score gets zeros."""
        if _MODELS[stage] not in self._theirs:
            return lambda name: None
        pairs = self.pairs(stage)
        outputs = {}
        for name, parts in self._theirs[_MODELS[stage]].items():
            values = parts["values"][: len(pairs)]
            padded = np.concatenate([values, np.zeros((1, *values.shape[1:]), values.dtype)])
            outputs[name] = padded[positions(self._pairs, pairs)]
        return output_columns(outputs, self._spec.labels[_MODELS[stage]])

    def columns(self, *stages: str) -> Finder:
        """Gives any column for all the candidates, with the outputs of these rankings' models."""
        served = self._served
        users = at_rows(served.raw, served.places[served.values(CANDIDATES, "user")])
        computed = first_of(*map(self._outputs, stages), self._shortlist_columns.get, served.source_column)
        items = served.values(CANDIDATES, "item")
        return self._spec.rules.candidate_columns(users, items, served.traced.tensors, computed)

    def _rows(self, stage: str, find: Finder, name: str) -> _Rows:
        """Scores a ranking's rows, and reports under `name` where the compiled formula differs."""
        pairs = self.pairs(stage)
        candidates = positions(pairs, self._pairs)
        compiled = self._theirs[stage][SCORES]["values"]
        find = at_rows(find, candidates)
        text = self._spec.scores[stage] or next(iter(self._theirs.get(_MODELS[stage], ())), None)
        try:
            # A shortlist leaves for later the conditions that read what it does not have yet.
            conditions = [part for part in self._spec.late if stage == RANKED or part.can_read(find)]
            allowed = all_hold(conditions, find, len(pairs))
            scores = np.full(len(pairs), np.nan, np.float32)
            if text:
                scores = formula_scores(text, first_of(at_rows(self._outputs(stage), candidates), find), len(pairs))
        except Unchecked as reason:
            self._report.skipped.append(UNCHECKED_SCORE.format(name, reason))
            mask = self._theirs[stage].get("allowed", {"values": np.ones(len(pairs), bool)})
            return _Rows(pairs, candidates, compiled, mask["values"])
        scores = np.where(allowed, scores, np.nan)
        if self._spec.scores[stage] or conditions:
            self._report.checked.append(CHECKED_SCORE.format(name))
        faults = self._served.differences({SCORES: as_rows(compiled)}, {SCORES: as_rows(scores)}, SCORE, pairs)
        self._report.add(name, faults, self._label)
        return _Rows(pairs, candidates, scores, allowed)

    def _users(self, rows: _Rows) -> Iterator[tuple[int, Array, dict[str, list[int]]]]:
        """Yields each user, their rows, and by source those of its proposals that meet the late conditions."""
        served = self._served
        proposals = {}
        for name in self._spec.sources:
            found = positions(served.pairs(f"{SOURCE} {name}"), rows.pairs)
            found = found[found >= 0]
            proposals[name] = found[rows.allowed[found]]
        owners = rows.pairs // len(served.ids)
        proposers = {name: owners[found] for name, found in proposals.items()}
        for user in range(len(served.places)):
            own = {name: found[proposers[name] == user].tolist() for name, found in proposals.items()}
            yield user, np.flatnonzero(owners == user), own

    def _fault(self, column: str, user: int, rows: _Rows, served: list[int], expected: list[int]) -> Fault:
        """Tells of two lists of rows, from where they first differ. A row of -1 is no candidate."""
        start = next((at for at, pair in enumerate(zip(served, expected, strict=False)) if pair[0] != pair[1]), None)
        start = min(len(served), len(expected)) if start is None else start
        ids = self._served.ids

        def told(chosen: list[int]) -> str:
            named = (
                f"{ids[rows.pairs[row] % len(ids)]} (score {rows.scores[row]:.7g})" if row >= 0 else "no candidate"
                for row in chosen[start : start + 5]
            )
            return ", ".join(named) or "nothing"

        return column, int(self._served.numbers[user]), f"{told(served)} from position {start + 1}", told(expected)

    def shortlist_faults(self) -> Iterator[Fault]:
        assert self._spec.shortlist
        placement = self._spec.placement
        rows = self._rows(SHORTLIST, self.columns(SHORTLIST), _SHORTLIST_SCORE)
        ranks = self._served.values(SHORTLIST, "rank")
        is_kept = np.isin(rows.pairs, self._served.pairs(SHORTLISTED))
        for user, own, proposals in self._users(rows):
            listed = own[ranks[own] > 0]
            served = listed[np.argsort(ranks[listed])].tolist()
            pinned = placement.pinned(proposals).values()
            ranking = {row for name, found in proposals.items() if name not in placement.fallbacks for row in found}
            competing = own[np.isin(own, list(ranking.difference(pinned)))]
            best = ReferenceWalk(()).best(competing, rows.scores, served, self._spec.shortlist.k)
            expected = sorted({*best, *pinned, *placement.spare(proposals)})
            if served != best:
                yield self._fault("rank", user, rows, served, best)
            elif (kept := own[is_kept[own]].tolist()) != expected:
                yield self._fault("item", user, rows, kept, expected)
        own_rows = positions(self._pairs, rows.pairs)
        self._shortlist_columns["shortlist_score"] = Cells.of(rows.scores[own_rows])
        self._shortlist_columns["shortlist_rank"] = Cells.of(ranks[own_rows], ranks[own_rows] == 0)

    def result_faults(self, answer: Tensors) -> Iterator[Fault]:
        top_k = self._spec.top_k
        placement = self._spec.placement
        ids = self._served.ids
        if len(answer[COUNT]) != len(self._served.places):
            yield SCORES, None, f"{len(answer[COUNT])} results", f"{len(self._served.places)} results"
            return
        rows = self._rows(RANKED, self.columns(RANKED, SHORTLIST), SCORE)
        ranked = self._theirs[RANKED]
        priority = ranked[PRIORITY]["values"] if top_k.explore else rows.scores
        caps = [(value_sets(ranked[CAPPED + name]), most) for name, most in top_k.max_per.items()]
        items = positions(answer[ITEM_IDS].ravel(), ids).reshape(answer[ITEM_IDS].shape)
        pairs = np.where(items >= 0, items + np.arange(len(items))[:, None] * len(ids), -1)
        results = positions(pairs.ravel(), rows.pairs).reshape(pairs.shape)
        for user, own, proposals in self._users(rows):
            served = results[user, : answer[COUNT][user].item()].tolist()
            competing = [row for name in proposals if name not in placement.fallbacks for row in proposals[name]]
            pins = placement.pinned(proposals)
            spare = placement.spare(proposals)
            expected = expected_result(
                ReferenceWalk(caps), pins, own[np.isin(own, competing)], priority, spare, served, top_k.k
            )
            scores = answer[SCORES][user, : len(served)]
            if served != expected:
                yield self._fault(ITEM_IDS, user, rows, served, expected)
            elif differ(_with_nulls(rows.scores[served]), _with_nulls(scores)):
                number = int(self._served.numbers[user])
                yield SCORES, number, str(scores[:10].tolist()), str(rows.scores[served][:10].tolist())


def _with_nulls(scores: Array) -> Array:
    """A response has the lowest finite float for an item without a score, and the highest for infinity."""
    return np.where(scores > np.finfo(scores.dtype).min, with_infinity(scores), np.nan)
