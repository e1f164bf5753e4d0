"""Finds out whether a model takes only some sizes of batch although its file does not say so, and makes up for that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import Error, SpecError
from gen_ensemble.models import signature_inference, stability
from gen_ensemble.models.binding import Binding
from gen_ensemble.models.framework import TensorKeys
from gen_ensemble.models.probe import Trial
from gen_ensemble.models.rebatched import Rebatched
from gen_ensemble.models.signature import BatchSize
from gen_ensemble.models.worker import Failed

_USUAL_SIZES = (*range(1, 11), 16, 32, 64, 100, 128, 256, 512, 1024)


def size_that_runs(trial: Trial) -> BatchSize | None:
    """Return the size of batch that a model needs, if it fails on some sizes and answers others."""
    sizes = sorted({*_USUAL_SIZES, trial.model.example_rows or 1})
    for guessed in signature_inference.distinct_guesses(trial):
        answered = [size for size in sizes if _answers_each_row(guessed, size)]
        if answered and answered != sizes:
            takes_larger = answered == sizes[-len(answered) :] and len(answered) > 1
            least = BatchSize(answered[0], is_minimum=True)
            # A trace of a loop over the rows runs with more than its example had, but is wrong for those.
            if takes_larger and _is_stable(replace(guessed, model=Rebatched(trial.model, least))):
                return least
            return BatchSize(answered[0])
    return None


def _answers_each_row(trial: Trial, size: int) -> bool:
    """Return whether the model answers a batch of this size. Its rows are all alike, so only their number matters."""
    with contextlib.suppress(Error, Failed):
        return any(array.shape[:1] == (size,) for array in trial.run([0] * size).values())
    return False


def refuse_unless_divisible(keys: TensorKeys, bindings: Sequence[Binding], size: BatchSize) -> None:
    """Refuse a model whose rows cannot be repeated and cut into batches."""
    takes = f"the model answers only a batch of {size.rows}{' or more' if size.is_minimum else ''}"
    remedy = (
        "In `forward`, avoid `len(x)`, `int(x.shape[0])`, `squeeze()` and Python loops over the rows, and export it\n"
        "again with a dynamic first axis."
    )
    if keys.rows_interact:
        cause = f"{takes}, and its rows interact, so filling a batch up would change their answers"
        raise SpecError(cause, remedy, key=("model", "path"))
    if _takes_flat_lists(bindings):
        raise SpecError(f"{takes}, and its flat lists cannot be cut into those", remedy, key=("model", "path"))


def _takes_flat_lists(bindings: Sequence[Binding]) -> bool:
    return any(binding.part in ("values", "starts", "offsets") for binding in bindings)


def mended(trial: Trial, keys: TensorKeys) -> Trial:
    """Return the trial with batches of another size, if the model runs with any size but is right only with that."""
    if isinstance(trial.model, Rebatched):
        return trial
    if not _answers_each_row(trial, 1) and (size := size_that_runs(trial)):
        refuse_unless_divisible(keys, trial.bindings, size)
        return replace(trial, model=Rebatched(trial.model, size))
    if keys.rows_interact or _takes_flat_lists(trial.bindings) or _is_stable(trial):
        return trial
    for size in _suspects(trial):
        rebatched = replace(trial, model=Rebatched(trial.model, size))
        if _is_stable(rebatched):
            return rebatched
    return trial


def _is_stable(trial: Trial) -> bool:
    with contextlib.suppress(Failed):
        return stability.output_affected_by_batch(trial, list(signature_inference.output_shapes(trial))) is None
    return False


def _suspects(trial: Trial) -> Iterator[BatchSize]:
    # A `squeeze()` in the middle of a model can make it broadcast a lone row wrongly.
    yield BatchSize(2, is_minimum=True)
    # A trace keeps a Python loop over its example's rows, and leaves out any further ones.
    size = trial.model.example_rows
    if size and _ignores_other_rows(trial, size):
        yield BatchSize(size)


def _ignores_other_rows(trial: Trial, size: int) -> bool:
    """Return whether a row's answer depends only on its position, in a batch larger than `size`.

    A model whose rows do affect each other would seem stable too, if it were given one row at a time.
    """
    rows = [trial.rows[position % len(trial.rows)] for position in range(size + 3)]
    with contextlib.suppress(Failed):
        mixed = trial.run(rows)
        return len(set(rows)) > 1 and not any(
            differ(mixed[name][position], trial.run([rows[position]] * len(rows))[name][position])
            for name in signature_inference.output_shapes(trial)
            for position in (0, size)
        )
    return False
