"""Emits `max_per`: a walk down a ranking that skips each row whose value has already been taken often enough.

The walk is computed for all rows at once. `order` lists the rows by group and then by rank, and every mask here has one
element for each position in `order`. `alive` marks the rows that may be taken at all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.segments import Groups, ranks, run_starts, sort_order
from gen_ensemble.data.columns import INT64


@dataclass(frozen=True)
class Cap:
    """A result may hold at most `most` rows that have the same value in `column`."""

    column: Column
    most: int


def _counter(groups: Groups, order: Value) -> Callable[[Value], Value]:
    """Return a function that counts, for each position, the earlier positions of its group that a mask holds."""
    group_numbers = groups.index.take(order)
    by_group = sort_order(group_numbers)
    sorted_positions = by_group.op("ScatterElements", by_group, by_group.size().arange())
    group_starts = groups.offsets.take(group_numbers)

    def count(mask: Value) -> Value:
        before = ragged.offsets_of(mask.cast(INT64).take(by_group))
        return before.take(sorted_positions) - before.take(group_starts)

    return count


def _value_counter(groups: Groups, column: Column, order: Value) -> Callable[[Value], Value]:
    """Return a function like `_counter`'s, which counts only the rows that also have the same value in `column`.

    `order` is by group, so one stable sort by value brings such rows together.
    """
    is_plain_integer = column.dtype.kind == "i" and not column.nulls
    key = (column.values.cast(INT64).reshape(-1) if is_plain_integer else ranks(column)).take(order)
    by_value = sort_order(key)
    first_of_run = run_starts(key.take(by_value), groups.index.take(order).take(by_value))

    def count(mask: Value) -> Value:
        before = mask.cast(INT64).take(by_value).op("CumSum", 0, exclusive=1)
        return by_value.op("ScatterElements", by_value, before - before.take(first_of_run))

    return count


def _allowance(cap: Cap, order: Value, k: int) -> Value:
    """Return how many rows with each position's value a result may hold. A null is not limited."""
    most = order.like(min(cap.most, k))
    nulls = cap.column.nulls
    return most.replace(nulls.reshape(-1).take(order), k) if nulls else most


def within_caps(order: Value, alive: Value, groups: Groups, caps: Sequence[Cap], k: int) -> Value:
    """Return a mask of the positions that the walk takes. It is right up to each group's kth taken row."""
    limits = [(_value_counter(groups, cap.column, order), _allowance(cap, order, k)) for cap in caps]

    def with_room(taken: Value) -> Value:
        """Return the rows that no cap would skip if the rows in `taken` were taken."""
        has_room = alive
        for count, allowance in limits:
            has_room &= count(taken) < allowance
        return has_room

    if len(caps) < 2:
        return with_room(alive)

    # A row that one cap skips leaves room under the others. So the answer is approached from both sides, for all groups
    # at once, and each round settles at least one more of every group's winners.
    def settle(_: Value, taken: Value) -> tuple[Value, list[Value]]:
        possible = with_room(with_room(taken))
        changes = (possible ^ taken).cast(INT64).op("ReduceSum", keepdims=0)
        return changes > 0, [possible]

    return order.graph.loop(order.like(k), [alive], settle)[0].shaped(-1)


def contenders(order: Value, alive: Value, groups: Groups, caps: Sequence[Cap], k: int) -> Value:
    """Return a mask of the positions that could be taken if their group had more rows, which other requests hold."""
    if len(caps) < 2:
        # With one cap, a row that loses here also loses among more rows.
        taken = within_caps(order, alive, groups, caps, k)
        return taken & (_counter(groups, order)(taken) < k)
    # With several, a row surely loses only to better rows that agree with it in every capped column.
    subgroups = groups
    allowance = order.like(k)
    for cap in caps:
        subgroups = subgroups.divided(cap.column)
        allowance = allowance.at_most(_allowance(cap, order, k))
    return alive & (_counter(subgroups, order)(alive) < allowance)
