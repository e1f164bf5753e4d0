"""Settles the types and shapes that a model's file leaves open, by running it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.models.glue import GUESSES
from gen_ensemble.models.probe import Trial
from gen_ensemble.models.signature import Tensors
from gen_ensemble.models.worker import Failed
from gen_ensemble.repository.steps import Tensor

_USUAL_BATCH_SIZES = (*range(1, 11), 16, 32, 64, 100, 128, 256)


def output_shapes(trial: Trial) -> dict[str, Tensor]:
    """The outputs that have one entry for each row."""
    first, second = (trial.run(rows) for rows in trial.batches)
    sizes = tuple((len(rows),) for rows in trial.batches)
    found = {}
    for name, array in first.items():
        other = second[name].shape
        if (array.shape[:1], other[:1]) == sizes and len(other) == array.ndim:
            shape = tuple(size if size == again else -1 for size, again in zip(array.shape, other, strict=True))
            found[name] = Tensor(name, array.dtype, shape)
    if not found:
        given = listing(f"{name} {list(array.shape)}" for name, array in first.items())
        raise Failed(f"no output has one entry for each of {len(trial.rows)} rows: {given}")
    return found


def _open_inputs(trial: Trial) -> list[str]:
    return [one.name for one in trial.bindings if None in (one.argument.dtype, one.argument.shape)]


def _looks(inputs: Tensors) -> dict[str, str]:
    return {name: f"{array.dtype} {['rows', *array.shape[1:]]}".replace("'", "") for name, array in inputs.items()}


def readings(trial: Trial) -> Iterator[Trial]:
    """Each distinct way of feeding it, the most usual first."""
    seen = []
    for guess in GUESSES if _open_inputs(trial) else GUESSES[:1]:
        reading = replace(trial, guess=guess)
        if (looks := _looks(reading.inputs([0]))) not in seen:
            seen.append(looks)
            yield reading


def working(trial: Trial) -> list[Trial]:
    """The readings under which the model answers. If there is none, raises what `learn` could not mend."""
    found, failures = [], []
    for reading in readings(trial):
        try:
            output_shapes(reading)
            found.append(reading)
        except Failed as failure:
            failures.append(failure)
    if not found and not any(map(trial.model.learn, failures)):
        raise failures[0]
    return found


def fixed_batch_size(trial: Trial) -> int | None:
    """Return the only number of rows that the model answers, if there is such a number."""
    sizes = {*_USUAL_BATCH_SIZES, trial.model.example_rows or 1}
    for reading in readings(trial):
        answered = [size for size in sizes if _answers_each_row(reading, size)]
        if len(answered) == 1:
            return answered[0]
    return None


def _answers_each_row(trial: Trial, size: int) -> bool:
    """The rows are all the same, so that only their number can be at fault."""
    with contextlib.suppress(Error, Failed):
        return any(array.shape[:1] == (size,) for array in trial.run([0] * size).values())
    return False


def difference(trial: Trial, other: Trial) -> dict[str, dict[str, object]]:
    """The inputs that `other` feeds differently, with the keys that would ask for that."""
    ours, theirs = _looks(trial.inputs([0])), other.inputs([0])
    return {
        name: {"dtype": theirs[name].dtype.name, "shape": [-1, *theirs[name].shape[1:]]}
        for name, looks in _looks(theirs).items()
        if looks != ours[name]
    }


def refuse_doubt(trials: list[Trial]) -> None:
    """An added axis that just passes through was not meant. Other answers of the same shape cannot be told apart."""
    first, *others = trials
    ours, names = first.run(first.rows), list(output_shapes(first))
    for other in others:
        theirs = other.run(other.rows)
        alike = all(name in theirs and ours[name].shape == theirs[name].shape for name in names)
        if alike and any(differ(ours[name], theirs[name]) for name in names):
            name = next(iter(difference(first, other)))
            raise SpecError(
                f"the model runs with {name} as {_looks(first.inputs([0]))[name]} and as "
                f"{_looks(other.inputs([0]))[name]}, and gives other answers",
                "Set the `dtype` and `shape` that training used, with -1 for the rows.",
                key=("model", "inputs", name),
            )


def decided(trial: Trial) -> list[str]:
    """Notes for the user."""
    looks, by_look = _looks(trial.inputs([0])), dict[str, list[str]]()
    for one in trial.bindings:
        if one.name in _open_inputs(trial):
            shown = looks[one.name].partition(" ")[0] if one.part or one.fits else looks[one.name]
            by_look.setdefault(shown, []).append(one.name)
    if not by_look:
        return []
    fed = "; ".join(f"{listing(names, 6)} as {look}" for look, names in by_look.items())
    return [f"The model's file leaves its inputs open. It runs with {fed}."]
