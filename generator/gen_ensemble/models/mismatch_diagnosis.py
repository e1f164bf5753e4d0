"""Finds out why a model's answers differ from those that the user expects.

The usual cause is that the model is fed otherwise than in training: a list is padded on the other side, two columns are
swapped, or a stack is in another order. Each such change is tried until the answers match.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from gen_ensemble.codegen.column import RowSpace
from gen_ensemble.errors import Error
from gen_ensemble.models import signature_inference
from gen_ensemble.models.binding import fit_lists
from gen_ensemble.models.probe import ModelSample, Trial
from gen_ensemble.models.signature import Tensors
from gen_ensemble.models.worker import Failed

# A change to the spec: for each input's name, the keys to set under `model.inputs`.
Change = Mapping[str, Mapping[str, Any]]
_MOST_TRIED = 400
# Up to this many stacked columns are tried in every order.
_MOST_PERMUTED = 5


def diagnose_mismatch(
    trial: Trial, rows: RowSpace, request: Tensors, is_expected: Callable[[Tensors], bool]
) -> list[str]:
    """Return advice on the first change to the spec under which `is_expected` accepts the answers to this request.

    The list is empty if no change that was tried helps.
    """
    trial = replace(trial, sample=ModelSample.of(trial.bindings, rows, request))

    def passes(other: Trial) -> bool:
        with contextlib.suppress(Error, Failed):
            return is_expected(other.run(range(other.sample.rows)))
        return False

    for other in signature_inference.distinct_guesses(trial):
        if other.guess != trial.guess and passes(other):
            return [_advice(signature_inference.difference(trial, other))]
    for change in itertools.islice(_changes(trial), _MOST_TRIED):
        with contextlib.suppress(Error):
            if passes(_changed(trial, change)):
                return [_advice(change)]
    return []


def _advice(change: Change) -> str:
    keys = (
        f"model.inputs.{name}.{key}: {json.dumps(value, ensure_ascii=False)}"
        for name, options in change.items()
        for key, value in options.items()
    )
    return f"They would match with {', and '.join(keys)}"


def _changed(trial: Trial, change: Change) -> Trial:
    bindings = []
    for binding in trial.bindings:
        keys = dict(change.get(binding.name, {}))
        names = keys.get("stack") or ([keys["column"]] if "column" in keys else binding.columns)
        columns = {name: trial.columns[name] for name in names}
        part = keys.get("part", binding.part)
        options = binding.options.model_copy(update=keys)
        bindings.append(replace(binding, options=options, columns=columns, part=part))
    return replace(trial, bindings=fit_lists(bindings))


def _changes(trial: Trial) -> Iterator[Change]:
    """Yield the changes that mend one mistake, and then those that mend one in a list and one in a stack."""
    lists = list(_list_changes(trial))
    stacks = list(_stack_changes(trial))
    yield from (*lists, *_swaps(trial), *stacks)
    for first, second in itertools.product(lists, stacks):
        yield {name: {**first.get(name, {}), **second.get(name, {})} for name in {**first, **second}}


def _list_changes(trial: Trial) -> Iterator[Change]:
    """Yield changes to the side of padding, the end that is cut, and the sense of masks.

    All padded inputs change at once first, since sequences that go together are treated alike. Then each changes alone.
    """
    padded = {
        binding.name: fit
        for binding in trial.bindings
        for fit in binding.fits.values()
        if binding.holds_elements and not binding.options.entries and fit.form in ("matrix", "filled")
    }
    masks = {binding.name: binding.part for binding in trial.bindings if binding.part in ("mask", "padding")}
    inverted = {name: {"part": "mask" if part == "padding" else "padding"} for name, part in masks.items()}
    groups = [list(padded), *([name] for name in padded)] if len(padded) > 1 else [list(padded)]
    for names, invert_masks, switch_side, switch_cut in itertools.product(
        groups, (False, True), (False, True), (False, True)
    ):
        change: dict[str, dict[str, Any]] = {name: {} for name in names}
        for name in names:
            if switch_side:
                change[name]["side"] = "left" if padded[name].side == "right" else "right"
            if switch_cut and padded[name].truncate:
                change[name]["truncate"] = "keep_first" if padded[name].truncate == "keep_last" else "keep_last"
        change = {name: keys for name, keys in change.items() if keys} | (inverted if invert_masks else {})
        if change:
            yield change


def _swaps(trial: Trial) -> Iterator[Change]:
    """Yield changes that swap the columns of two inputs."""
    named = [binding for binding in trial.bindings if binding.options.column and not binding.part]
    for first, second in itertools.combinations(named, 2):
        yield {first.name: {"column": second.options.column}, second.name: {"column": first.options.column}}


def _stack_changes(trial: Trial) -> Iterator[Change]:
    """Yield other orders of each stack: sorted, reversed, every order of a small stack, and swaps of two columns."""
    for binding in trial.bindings:
        if binding.options.entries:
            continue
        names = list(binding.columns)
        orders = [
            tuple(sorted(names)),
            tuple(reversed(names)),
            tuple(sorted(names, key=lambda name: (len(name), name))),
        ]
        if len(names) <= _MOST_PERMUTED:
            orders += itertools.permutations(names)
        for first, second in sorted(itertools.combinations(range(len(names)), 2), key=lambda pair: pair[1] - pair[0]):
            swap = {names[first]: names[second], names[second]: names[first]}
            orders.append(tuple(swap.get(name, name) for name in names))
        yield from ({binding.name: {"stack": list(order)}} for order in dict.fromkeys(orders) if list(order) != names)
