"""The branches of a function of one row. Each is followed, and where they meet again their values become a choice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from gen_ensemble.frontends.nvtabular.python.objects import Refusal, Unknown
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar, chosen, numpy_type
from gen_ensemble.frontends.nvtabular.python.tracing import Path, Trace, key_of, native
from gen_ensemble.ir.expressions.tree import Tree


@dataclass(frozen=True, eq=False)
class Looping:
    items: Sequence[Any]
    done: int = 0


@dataclass
class State:
    place: int
    stack: list[Any]
    variables: dict[str, Any]
    # The conditions that led here, since the function began.
    path: Path = ()
    # How often it has jumped back. Those behind run first, so that the others wait for them.
    rounds: int = 0

    def branch(self, place: int, condition: Tree, holds: bool) -> State:
        return State(place, list(self.stack), dict(self.variables), (*self.path, (condition, holds)), self.rounds)


class _Unlike(Exception):
    pass


def _either(trace: Trace, condition: Tree, first: Any, second: Any) -> Any:
    if first is second:
        return first
    if isinstance(first, Unknown) or isinstance(second, Unknown):
        return first if isinstance(first, Unknown) else second
    if isinstance(first, Looping) and isinstance(second, Looping):
        if first.items is second.items and first.done == second.done:
            return first
    elif type(first) is type(second) is tuple and len(first) == len(second):
        return tuple(_either(trace, condition, *pair) for pair in zip(first, second, strict=True))
    elif all(isinstance(native(one), Scalar | int | float | str | None) for one in (first, second)):
        is_same = trace.tree(first) is trace.tree(second) and numpy_type(first) is numpy_type(second)
        return first if is_same else chosen(trace, condition, first, second)
    raise _Unlike


def choice(trace: Trace, path: Path, value: Any, otherwise: Any) -> Any:
    try:
        return _either(trace, trace.all_of(path), value, otherwise)
    except _Unlike:
        raise Refusal("has things of different kinds in its branches") from None


def merged(trace: Trace, first: State, second: State) -> State | None:
    """None if they hold things that no expression chooses between."""
    keys = key_of(first.path), key_of(second.path)
    common = next((at for at, pair in enumerate(zip(*keys, strict=False)) if pair[0] != pair[1]), None)
    if first.place != second.place or common is None:
        return None
    # The shorter condition makes the choice, and one that holds reads better than one that does not.
    first, second = sorted((first, second), key=lambda state: (len(state.path), not state.path[-1][1]))
    ours = first.path[common:]
    theirs = second.path[common:]
    condition = trace.all_of(ours)
    try:
        stack = [_either(trace, condition, *pair) for pair in zip(first.stack, second.stack, strict=True)]
        shared = {
            name: _either(trace, condition, one, second.variables[name])
            for name, one in first.variables.items()
            if name in second.variables
        }
    except _Unlike:
        return None
    whole = len(ours) == len(theirs) == 1 and ours[0][0] is theirs[0][0]
    path = first.path[:common]
    if not whole:
        path = (*path, (trace.make("or", condition, trace.all_of(theirs)), True))
    variables = second.variables | first.variables | shared
    return replace(first, stack=stack, variables=variables, path=path, rounds=max(first.rounds, second.rounds))


def result(trace: Trace, returns: list[tuple[Path, Any]]) -> Any:
    """One value for all the paths that return. A path need not repeat what those before it have ruled out."""
    ruled_out = set[tuple[int, bool]]()
    choices = []
    for path, value in sorted(returns, key=lambda one: len(one[0])):
        rest = [literal for literal in path if key_of([literal])[0] not in ruled_out]
        choices.append((rest, value))
        if len(rest) == 1:
            ruled_out.add((id(rest[0][0]), not rest[0][1]))
    value = choices[-1][1]
    for rest, other in reversed(choices[:-1]):
        value = choice(trace, tuple(rest), other, value) if rest else other
    return value
