"""Settles the types and shapes that a model's file leaves open, by running it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.models.glue import GUESSES
from gen_ensemble.models.probe import Trial, once_per_trial
from gen_ensemble.models.signature import Tensors
from gen_ensemble.models.worker import Failed
from gen_ensemble.repository.steps import Tensor


@once_per_trial
def output_shapes(trial: Trial) -> dict[str, Tensor]:
    """Return the type and shape of each output that has one entry for each row."""
    first, second = (trial.run(rows) for rows in trial.batches)
    row_counts = tuple((len(rows),) for rows in trial.batches)
    outputs = {}
    for name, array in first.items():
        second_shape = second[name].shape
        if (array.shape[:1], second_shape[:1]) == row_counts and len(second_shape) == array.ndim:
            shape = tuple(
                size if size == second_size else -1 for size, second_size in zip(array.shape, second_shape, strict=True)
            )
            outputs[name] = Tensor(name, array.dtype, shape)
    if not outputs:
        given = listing(f"{name} {list(array.shape)}" for name, array in first.items())
        raise Failed(f"no output has one entry for each of {len(trial.rows)} rows: {given}")
    return outputs


def _open_inputs(trial: Trial) -> list[str]:
    """Return the names of the inputs whose type or shape is not known."""
    return [binding.name for binding in trial.bindings if None in (binding.argument.dtype, binding.argument.shape)]


def _describe_types(inputs: Tensors) -> dict[str, str]:
    return {name: f"{array.dtype} {['rows', *array.shape[1:]]}".replace("'", "") for name, array in inputs.items()}


def distinct_guesses(trial: Trial) -> Iterator[Trial]:
    """Yield a trial for each guess that feeds the model in a different way, the most usual first."""
    seen = []
    for guess in GUESSES if _open_inputs(trial) else GUESSES[:1]:
        guessed = replace(trial, guess=guess)
        if (types := _describe_types(guessed.inputs([0]))) not in seen:
            seen.append(types)
            yield guessed


def working_guesses(trial: Trial) -> list[Trial]:
    """Return a trial for each guess under which the model answers.

    If there is none, raise the first failure, unless the model has learned of another input from the failures.
    """
    working = []
    failures = []
    for guessed in distinct_guesses(trial):
        try:
            output_shapes(guessed)
            working.append(guessed)
        except Failed as failure:
            failures.append(failure)
    if not working and not any(map(trial.model.learn, failures)):
        raise failures[0]
    return working


def difference(trial: Trial, other: Trial) -> dict[str, dict[str, object]]:
    """Return the inputs that `other` feeds differently, each with the spec keys that would ask for that."""
    trial_types = _describe_types(trial.inputs([0]))
    other_inputs = other.inputs([0])
    return {
        name: {"dtype": other_inputs[name].dtype.name, "shape": [-1, *other_inputs[name].shape[1:]]}
        for name, description in _describe_types(other_inputs).items()
        if description != trial_types[name]
    }


def refuse_ambiguity(trials: list[Trial]) -> None:
    """Refuse a model that runs under two guesses and gives different answers of the same shape.

    Nothing tells which of those is right. A guess that changes the answers' shape has only added an axis that passes
    through the model, so it is ignored.
    """
    first, *others = trials
    first_answers = first.run(first.rows)
    names = list(output_shapes(first))
    for other in others:
        other_answers = other.run(other.rows)
        same_shapes = all(
            name in other_answers and first_answers[name].shape == other_answers[name].shape for name in names
        )
        if same_shapes and any(differ(first_answers[name], other_answers[name]) for name in names):
            name = next(iter(difference(first, other)))
            raise SpecError(
                f"the model runs with {name} as {_describe_types(first.inputs([0]))[name]} and as "
                f"{_describe_types(other.inputs([0]))[name]}, and gives other answers",
                "Set the `dtype` and `shape` that training used, with -1 for the rows.",
                key=("model", "inputs", name),
            )


def describe_guess(trial: Trial) -> list[str]:
    """Return a note that tells the user how the inputs of unknown type or shape are fed."""
    types = _describe_types(trial.inputs([0]))
    names_by_type = dict[str, list[str]]()
    for binding in trial.bindings:
        if binding.name in _open_inputs(trial):
            description = types[binding.name].partition(" ")[0] if binding.part or binding.fits else types[binding.name]
            names_by_type.setdefault(description, []).append(binding.name)
    if not names_by_type:
        return []
    fed = "; ".join(f"{listing(names, 6)} as {description}" for description, names in names_by_type.items())
    return [f"The model's file leaves its inputs open. It runs with {fed}."]
