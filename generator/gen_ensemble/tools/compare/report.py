"""Everything that `compare` finds on the rows, as plain values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gen_ensemble.data.contract import COUNT, ITEM_IDS, ROW_INDEX, Contract
from gen_ensemble.errors import Error, listing
from gen_ensemble.runtime.score_counts import invalid_share, never_finite
from gen_ensemble.tools.compare.build_run import BuildRun
from gen_ensemble.tools.compare.drift import Drift, Overlap, share
from gen_ensemble.tools.compare.keys import KeyCounter, Subject
from gen_ensemble.tools.compare.matching import match

Report = dict[str, Any]


def measure(old: BuildRun, new: BuildRun, by: Sequence[str]) -> Report:
    identity = old.identity(by)
    other = new.identity(by)
    if set(identity) != set(other):
        was, now = (listing(columns) or "all the rows" for columns in (identity, other))
        raise Error(f"results cannot be matched, since OLD has one for each {was} and NEW for each {now}")
    overlap = _overlap(old.contract, new.contract)
    drifts = _drifts(old.contract, new.contract, identity)
    matched = only_old = only_new = 0
    for pairs in match(old.tables(), new.tables(), identity):
        matched = matched + len(pairs.old)
        only_old = only_old + pairs.only_old
        only_new = only_new + pairs.only_new
        for name, drift in drifts.items():
            drift.add(pairs.old[name].combine_chunks(), pairs.new[name].combine_chunks())
        if overlap and len(pairs.old):
            overlap.add(pairs.old, pairs.new)
    drifts |= overlap.drifts if overlap else {}
    refused = [np.unique(np.asarray(side.rows.refused)) for side in (old, new)]
    return {
        "rows": old.count,
        "resized": _resized(new.contract, drifts),
        "refused": {"old": len(refused[0]), "new": len(refused[1]), "newly": len(np.setdiff1d(refused[1], refused[0]))},
        "results": {"matched_by": list(identity), "matched": matched, "only_old": only_old, "only_new": only_new},
        "outputs": {name: drift.summary() for name, drift in drifts.items()},
        "scores": _scores(new.contract, drifts),
        "never_finite": never_finite(new.counting.scores),
        "not_finite": _not_finite(old, new),
        "top_k": overlap.summary(only_old + only_new) if overlap else None,
        "keys": [
            {
                "column": subject[0],
                "in": subject[1],
                "old": _shares(old.counting, subject),
                "new": _shares(new.counting, subject),
            }
            for subject in old.counting.counts | new.counting.counts
        ],
        "notes": list(dict.fromkeys(_notes(old, new))),
    }


def _overlap(old: Contract, new: Contract) -> Overlap | None:
    ranked = set.intersection(*({output.name for output in side.outputs if output.ranked} for side in (old, new)))
    # A row is its own name, where an item may be in several.
    column = next((name for name in (ROW_INDEX, ITEM_IDS) if name in ranked), None)
    if column is None or (column == ITEM_IDS and old.item != new.item):
        return None
    return Overlap(column, min(old.k, new.k), _drifts(old, new, [column], ranked=True))


def _drifts(old: Contract, new: Contract, identity: Sequence[str], ranked: bool = False) -> dict[str, Drift]:
    before = {output.name: output for output in old.outputs if output.ranked == ranked}
    skipped = {*identity, *((COUNT,) if old.top_k else ())}
    drifts = {}
    for output in new.outputs:
        if output.name in before and output.ranked == ranked and output.name not in skipped:
            drifts[output.name] = Drift(output.dtype.kind == before[output.name].dtype.kind == "f")
    return drifts


def _scores(contract: Contract, drifts: dict[str, Drift]) -> list[str]:
    """Returns the outputs that thresholds on drift are about: a model's, or else every float."""
    own = [output.name for output in contract.outputs if not output.suffix and output.dtype.kind == "f"]
    return [name for name, drift in drifts.items() if drift.is_float and (name in own or not own)]


def _resized(contract: Contract, drifts: dict[str, Drift]) -> list[str]:
    """Returns the tensors whose rows have another number of values, which a contract does not tell."""
    tensors = {output.name for output in contract.outputs if not (output.scalar or output.is_list or output.ranked)}
    return [name for name, drift in drifts.items() if name in tensors and drift.other_length]


def _not_finite(old: BuildRun, new: BuildRun) -> dict[str, dict[str, float]]:
    """Returns the share of each kind of score that is NaN or infinite. A kind that OLD lacks counts as 0 there."""
    return {
        name: {"old": invalid_share(old.counting.scores[name]), "new": invalid_share(count)}
        for name, count in new.counting.scores.items()
    }


def _shares(counting: KeyCounter, subject: Subject) -> dict[str, Any] | None:
    if (counts := counting.counts.get(subject)) is None:
        return None
    null = None if subject in counting.nulls_look_unknown else share(counts["null"], counts["keys"])
    return {"keys": counts["keys"], "unknown": share(counts["unknown"], counts["keys"]), "null": null}


def _notes(old: BuildRun, new: BuildRun) -> Iterator[str]:
    for label, side in (("OLD", old), ("NEW", new)):
        yield from side.rows.notes
        if side.rows.refused:
            yield f"{label} refuses rows, such as {side.rows.example}"
        if side.counting.unobserved:
            why = " Its build recorded no lookups." if side.manifest.lookups is None else ""
            yield f"{label} does not show which keys are unknown to {listing(side.counting.unobserved)}.{why}"
        if side.contract.top_k == "catalog" and not side.contract.item:
            yield f"{label} names items by their place in the model's output, which retraining may change."
