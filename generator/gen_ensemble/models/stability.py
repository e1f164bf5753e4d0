"""Checks that a model's answer for a row depends on nothing but that row.

Triton merges requests into batches, and clients split large requests. Either would silently change the answers of a
model that is random, keeps state or looks across its rows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import SpecError
from gen_ensemble.models.probe import Trial, once_per_trial
from gen_ensemble.models.worker import Failed

_PATH = ("model", "path")
_USUAL_EXAMPLE_ROWS = 64
# Advice for a model whose answers vary.
TRAINING_MODE = "Its dropout is active, as in training mode. Call `model.eval()` and export it again."
DRAWS_NUMBERS = (
    "It draws random numbers ({}), which eval mode does not stop.\n"
    "Draw them once and keep them in the model, or leave them out, and export it again."
)
KEEPS_STATE = (
    "It changes its own state when it is called, so one request would affect the next.\n"
    "Export it again without the code that writes to its weights, buffers or attributes."
)
_ANY_CAUSE = (
    "Its dropout is active, or it draws random numbers, or it changes its own state when it is called.\n"
    "Export it again for inference, without those."
)


def refuse_noise(trial: Trial, names: Sequence[str]) -> None:
    """Refuse a model whose outputs `names` vary between calls with the same input."""
    inputs = trial.inputs(trial.rows)
    first, *later = (trial.call(inputs) for _ in range(3))
    for name in names:
        if any(differ(first[name], again[name]) for again in later):
            raise SpecError(
                f"the model's {name} varies between calls with the same input",
                trial.model.why_it_varies() or _ANY_CAUSE,
                key=_PATH,
            )


def needs_padding(trials: Sequence[Trial], names: Sequence[str]) -> bool:
    """Return whether every list must be padded to keep rows from affecting each other. Raise if that does not help."""
    unstable = next(filter(None, (output_affected_by_batch(trial, names) for trial in trials)), None)
    if unstable and not all(_padding_mends(trial, names) for trial in trials):
        raise SpecError(
            f"the model's {unstable} for a row depends on the other rows in the call, and padding does not mend that",
            "If it normalises over the batch, call `model.eval()` and export it again. If it depends on the lists'\n"
            "length, set `pad` under `model.inputs`. If rows are meant to interact, set `model.rows_interact: true`.",
            key=_PATH,
        )
    return unstable is not None


@once_per_trial
def output_affected_by_batch(trial: Trial, names: Sequence[str]) -> str | None:
    """Return the first output in which some row gets another answer alone than among the others."""
    together = trial.run(trial.rows)
    for row in trial.rows[:4]:
        alone = trial.run([row])
        for name in names:
            if alone[name].shape[:1] != (1,) or differ(together[name][row : row + 1], alone[name]):
                return name
    # A trace of a Python loop is right for as many rows as its example had, and may be wrong only for the later ones.
    repeated = np.resize(trial.rows, (trial.model.example_rows or _USUAL_EXAMPLE_ROWS) + len(trial.rows)).tolist()
    with contextlib.suppress(Failed):
        many = trial.run(repeated)
        return next((name for name in names if differ(together[name][repeated], many[name])), None)
    return None


def _padding_mends(trial: Trial, names: Sequence[str]) -> bool:
    """Return whether padding every list to its limit makes the rows independent.

    The answers must also be those that the model's own padding gives when a list of full length is in the call.
    """
    padded = replace(trial, padded=True)
    rows = trial.rows
    if output_affected_by_batch(padded, names):
        return False
    with_our_padding = padded.run(rows)
    with_model_padding = trial.call(trial.inputs([0, *rows], [True] + [False] * len(rows)))
    return not any(differ(with_our_padding[name], with_model_padding[name][1:]) for name in names)
