"""The usual reasons why a model is fed otherwise than in training, tried one after another."""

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
from gen_ensemble.models.binding import fitted
from gen_ensemble.models.probe import Sample, Trial
from gen_ensemble.models.signature import Tensors
from gen_ensemble.models.worker import Failed

# Keys under `model.inputs`, by input.
Change = Mapping[str, Mapping[str, Any]]
_MOST_TRIED = 400
# Up to so many stacked columns are tried in every order.
_FEW = 5


def suspects(trial: Trial, rows: RowSpace, request: Tensors, content: Callable[[Tensors], bool]) -> list[str]:
    """The first change to the spec after which `content` accepts the model's answers to this request."""
    trial = replace(trial, sample=Sample.of(trial.bindings, rows, request))

    def passes(other: Trial) -> bool:
        with contextlib.suppress(Error, Failed):
            return content(other.run(range(other.sample.rows)))
        return False

    for other in signature_inference.readings(trial):
        if other.guess != trial.guess and passes(other):
            return [_advice(signature_inference.difference(trial, other))]
    for change in itertools.islice(_changes(trial), _MOST_TRIED):
        with contextlib.suppress(Error):
            if passes(_changed(trial, change)):
                return [_advice(change)]
    return []


def _advice(change: Change) -> str:
    keys = (
        f"model.inputs.{name}.{key}: {json.dumps(one, ensure_ascii=False)}"
        for name, own in change.items()
        for key, one in own.items()
    )
    return f"They would match with {', and '.join(keys)}"


def _changed(trial: Trial, change: Change) -> Trial:
    bindings = []
    for one in trial.bindings:
        keys = dict(change.get(one.name, {}))
        columns = {
            name: trial.columns[name]
            for name in keys.get("stack") or ([keys["column"]] if "column" in keys else one.columns)
        }
        part = keys.get("part", one.part)
        bindings.append(replace(one, options=one.options.model_copy(update=keys), columns=columns, part=part))
    return replace(trial, bindings=fitted(bindings))


def _changes(trial: Trial) -> Iterator[Change]:
    """Single mistakes first, and then those in lists together with those in stacks."""
    lists, stacks = list(_list_changes(trial)), list(_stack_changes(trial))
    yield from (*lists, *_swaps(trial), *stacks)
    for first, second in itertools.product(lists, stacks):
        yield {name: {**first.get(name, {}), **second.get(name, {})} for name in {**first, **second}}


def _list_changes(trial: Trial) -> Iterator[Change]:
    """Every padded input at once, since sequences that go together are treated alike, and then each alone."""
    padded = {
        one.name: fit
        for one in trial.bindings
        for fit in one.fits.values()
        if one.holds_elements and fit.form in ("matrix", "filled")
    }
    masks = {one.name: one.part for one in trial.bindings if one.part in ("mask", "padding")}
    inverted = {name: {"part": "mask" if part == "padding" else "padding"} for name, part in masks.items()}
    groups = [list(padded), *([name] for name in padded)] if len(padded) > 1 else [list(padded)]
    for names, invert, turn, recut in itertools.product(groups, (False, True), (False, True), (False, True)):
        change: dict[str, dict[str, Any]] = {name: {} for name in names}
        for name in names:
            if turn:
                change[name]["side"] = "left" if padded[name].side == "right" else "right"
            if recut and padded[name].truncate:
                change[name]["truncate"] = "keep_first" if padded[name].truncate == "keep_last" else "keep_last"
        change = {name: keys for name, keys in change.items() if keys} | (inverted if invert else {})
        if change:
            yield change


def _swaps(trial: Trial) -> Iterator[Change]:
    """Two inputs for which the spec names each other's column."""
    named = [one for one in trial.bindings if one.options.column and not one.part]
    for first, second in itertools.combinations(named, 2):
        yield {first.name: {"column": second.options.column}, second.name: {"column": first.options.column}}


def _stack_changes(trial: Trial) -> Iterator[Change]:
    for one in trial.bindings:
        names = list(one.columns)
        orders = [tuple(sorted(names)), tuple(reversed(names)), tuple(sorted(names, key=lambda n: (len(n), n)))]
        if len(names) <= _FEW:
            orders += itertools.permutations(names)
        for first, second in sorted(itertools.combinations(range(len(names)), 2), key=lambda pair: pair[1] - pair[0]):
            swap = {names[first]: names[second], names[second]: names[first]}
            orders.append(tuple(swap.get(name, name) for name in names))
        yield from ({one.name: {"stack": list(order)}} for order in dict.fromkeys(orders) if list(order) != names)
