"""Counts the scores that are NaN or infinite. A ranking hides those, so they are watched before it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import COUNT, SCORES, Contract
from gen_ensemble.repository.manifest import Manifest
from gen_ensemble.repository.stages import MODEL, QUERY, RANKED, Stage
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.stages import TracedRequest

# By what a message calls some scores: how many there are (`all`), and how many are `finite` and `invalid`.
ScoreCounts = dict[str, Counter[str]]
_RANKING = "the ranking's score"
# Masks of the ranked rows. A mere fallback needs no score, and a row that fails a condition is given NaN.
_TAKES_PART = ("competes", "allowed")


def score_stages(manifest: Manifest) -> list[Stage]:
    """Returns the stages that `count_scores` reads. Without a ranking, the response shows every score."""
    stages = []
    for stage in (manifest.stages or ()) if manifest.contract.top_k else ():
        if stage.name == MODEL or stage.name.startswith(f"{QUERY} "):
            stages.append(stage)
        elif stage.name == RANKED and SCORES in stage.columns:
            stages.append(
                Stage(RANKED, {name: stage.columns[name] for name in (SCORES, *_TAKES_PART) if name in stage.columns})
            )
    return stages


def count_scores(contract: Contract, traced: TracedRequest) -> ScoreCounts:
    watched = dict(_watched_scores(traced.stages)) or dict(_returned_scores(contract, traced.tensors))
    counts = {}
    for name, scores in watched.items():
        if scores.dtype.kind == "f":
            is_invalid = ~np.isfinite(scores)
            finite = scores.size - int(is_invalid.sum())
            # A model that scores every item masks some with -inf, such as its padding.
            if contract.top_k == "catalog":
                is_invalid &= ~np.isneginf(scores)
            for mask in _TAKES_PART if name == _RANKING else ():
                if mask in traced.stages[RANKED]:
                    is_invalid &= traced.stages[RANKED][mask]["values"].ravel()
            counts[name] = Counter(all=scores.size, finite=finite, invalid=int(is_invalid.sum()))
    return counts


def never_finite(counts: ScoreCounts) -> list[str]:
    return [name for name, count in counts.items() if count["all"] and not count["finite"]]


def invalid_share(count: Counter[str]) -> float:
    return count["invalid"] / max(count["all"], 1)


def _watched_scores(stages: Mapping[str, Mapping[str, Tensors]]) -> Iterator[tuple[str, Array]]:
    for stage, columns in stages.items():
        if stage == RANKED:
            yield _RANKING, columns[SCORES]["values"]
        elif stage.startswith(f"{QUERY} "):
            yield f"the {stage}", columns[QUERY]["values"]
        # With nothing to rank, the model is run on a filler row.
        elif stage == MODEL and (RANKED not in stages or stages[RANKED][SCORES]["values"].size):
            yield from ((f"the model's output {name}", parts["values"]) for name, parts in columns.items())


def _returned_scores(contract: Contract, response: Tensors) -> Iterator[tuple[str, Array]]:
    if contract.top_k:
        yield "the best score", np.where(response[COUNT].ravel() > 0, response[SCORES][:, 0], np.nan)
        return
    for output in contract.outputs:
        if not output.suffix and output.name in response:
            yield f"the model's output {output.name}", response[output.name]
