"""Tracks the branches of a function of one row.

Each branch is interpreted in its own state. Where two branches meet again, each value that differs between them becomes
a choice that depends on their condition.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from gen_ensemble.frontends.nvtabular.python.objects import TranslationError, Unknown
from gen_ensemble.frontends.nvtabular.python.scalars import Scalar, choose, numpy_type
from gen_ensemble.frontends.nvtabular.python.tracing import Path, Trace, path_key, to_python
from gen_ensemble.ir.expressions.tree import Tree


@dataclass(frozen=True, eq=False)
class Looping:
    """An iterator over constants. `done` counts the items that it has given."""

    items: Sequence[Any]
    done: int = 0


@dataclass
class State:
    """The interpreter's state on one path through a function."""

    # This is the index of the next instruction.
    position: int
    stack: list[Any]
    variables: dict[str, Any]
    # These are the conditions that led here since the function began.
    path: Path = ()
    # This counts the backward jumps. States that are behind run first, so that the others wait to merge with them.
    rounds: int = 0

    def branch(self, position: int, condition: Tree, holds: bool) -> State:
        return State(position, list(self.stack), dict(self.variables), (*self.path, (condition, holds)), self.rounds)


class _CannotMerge(Exception):
    """Raised when two branches hold values that no expression can choose between."""


def _merge_values(trace: Trace, condition: Tree, first: Any, second: Any) -> Any:
    """Return a value that is `first` where the condition holds, and `second` elsewhere."""
    if first is second:
        return first
    if isinstance(first, Unknown) or isinstance(second, Unknown):
        return first if isinstance(first, Unknown) else second
    if isinstance(first, Looping) and isinstance(second, Looping):
        if first.items is second.items and first.done == second.done:
            return first
    elif type(first) is type(second) is tuple and len(first) == len(second):
        return tuple(_merge_values(trace, condition, *pair) for pair in zip(first, second, strict=True))
    elif all(isinstance(to_python(value), Scalar | int | float | str | None) for value in (first, second)):
        is_same = trace.tree(first) is trace.tree(second) and numpy_type(first) is numpy_type(second)
        return first if is_same else choose(trace, condition, first, second)
    raise _CannotMerge


def choice(trace: Trace, path: Path, value: Any, otherwise: Any) -> Any:
    """Return a value that is `value` in the rows that take the path, and `otherwise` in the rest."""
    try:
        return _merge_values(trace, trace.all_of(path), value, otherwise)
    except _CannotMerge:
        raise TranslationError("has things of different kinds in its branches") from None


def merge_states(trace: Trace, first: State, second: State) -> State | None:
    """Merge two states that are at the same instruction.

    Return None if they hold values that no expression can choose between.
    """
    keys = path_key(first.path), path_key(second.path)
    fork = next((index for index, pair in enumerate(zip(*keys, strict=False)) if pair[0] != pair[1]), None)
    if first.position != second.position or fork is None:
        return None
    # The shorter condition makes the choice, and a condition that holds reads better than a negated one.
    first, second = sorted((first, second), key=lambda state: (len(state.path), not state.path[-1][1]))
    first_conditions = first.path[fork:]
    second_conditions = second.path[fork:]
    condition = trace.all_of(first_conditions)
    try:
        stack = [_merge_values(trace, condition, *pair) for pair in zip(first.stack, second.stack, strict=True)]
        merged_variables = {
            name: _merge_values(trace, condition, value, second.variables[name])
            for name, value in first.variables.items()
            if name in second.variables
        }
    except _CannotMerge:
        return None
    are_complementary = (
        len(first_conditions) == len(second_conditions) == 1 and first_conditions[0][0] is second_conditions[0][0]
    )
    path = first.path[:fork]
    if not are_complementary:
        path = (*path, (trace.make("or", condition, trace.all_of(second_conditions)), True))
    variables = second.variables | first.variables | merged_variables
    return replace(first, stack=stack, variables=variables, path=path, rounds=max(first.rounds, second.rounds))


def merge_returns(trace: Trace, returns: list[tuple[Path, Any]]) -> Any:
    """Combine the values that all the paths return into one value.

    A path's condition leaves out whatever the paths before it have already ruled out.
    """
    ruled_out = set[tuple[int, bool]]()
    choices = []
    for path, value in sorted(returns, key=lambda returned: len(returned[0])):
        conditions = [literal for literal in path if path_key([literal])[0] not in ruled_out]
        choices.append((conditions, value))
        if len(conditions) == 1:
            ruled_out.add((id(conditions[0][0]), not conditions[0][1]))
    value = choices[-1][1]
    for conditions, other in reversed(choices[:-1]):
        value = choice(trace, tuple(conditions), other, value) if conditions else other
    return value
