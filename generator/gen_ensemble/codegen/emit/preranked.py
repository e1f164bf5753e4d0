"""Tells from the sample whether an integer output holds the ids of the scores beside it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import Array
from gen_ensemble.errors import SpecError, listing, suggest

_KEY = ("top_k", "ids")


def only_scores(outputs: Mapping[str, Value]) -> str | None:
    """The only output of floats, if the others are integers that may describe it."""
    floats = [name for name, values in outputs.items() if values.dtype.kind == "f"]
    return floats[0] if len(floats) == 1 and _alike(floats[0], outputs) else None


def _alike(score: str, outputs: Mapping[str, Value]) -> list[str]:
    return [
        name
        for name, values in outputs.items()
        if name != score and values.dtype.kind in "iu" and values.shape == outputs[score].shape
    ]


def find_ids(
    stated: str | None, score: str, outputs: Mapping[str, Value], answers: Mapping[str, Array], known: range | None
) -> tuple[str | None, list[str]]:
    """The output that holds the ids, if any, and notes for the user. `known` are the vocabulary's ids."""
    alike = _alike(score, outputs)
    if stated == "none" or not (stated or alike):
        return None, []
    if stated:
        if stated not in alike:
            cause = f"the model has no integer output {stated} of the same shape as {score}"
            raise SpecError(cause, suggest(stated, [*alike, "none"]), key=_KEY)
        return stated, []
    scores = answers[score].reshape(len(answers[score]), -1)
    verdicts = {name: _are_ids(scores, answers[name].reshape(scores.shape), known) for name in alike}
    found = [name for name, verdict in verdicts.items() if verdict]
    if None in verdicts.values() or len(found) > 1:
        raise SpecError(
            f"the sample does not show whether {listing(alike)} holds the item ids of {score}",
            "Name the output that holds each score's encoded id, or give `none` if a score's position is its id.",
            key=_KEY,
        )
    if found:
        return found[0], [f"The model has ranked already: {found[0]} holds the id of each entry of {score}."]
    return None, [f"{listing(alike)} holds no item ids and is not used: a position in {score} is the id."]


def _are_ids(scores: Array, ids: Array, known: range | None) -> bool | None:
    """None where the sample fits both readings, or neither."""
    positions = np.arange(scores.shape[1])
    whole = known is None or len(positions) >= known.stop
    descending = not (scores[:, 1:] > scores[:, :-1]).any()
    if (ids == positions).all():  # both readings agree, unless these merely number a shortlist
        return True if whole else None
    if (np.sort(ids) == positions).all():
        if descending:
            return True if whole else None
        ordered = np.take_along_axis(scores, ids.astype(np.int64), 1)
        is_argsort = not (ordered[:, 1:] > ordered[:, :-1]).any() or not (ordered[:, 1:] < ordered[:, :-1]).any()
        return False if is_argsort else None
    # A short result may be filled up with a reserved id, or with any id at a score that never ranks.
    real = (scores > -np.inf) & (ids >= (known.start if known else 0))
    rows = [row[mask] for row, mask in zip(ids, real, strict=True)]
    if set(np.unique(ids)) <= {0, 1} or any(len(np.unique(row)) < len(row) for row in rows):
        return None if descending else False
    inside = sum(int((row < known.stop).sum()) if known else len(row) for row in rows)
    return True if 2 * inside > real.sum() else None
