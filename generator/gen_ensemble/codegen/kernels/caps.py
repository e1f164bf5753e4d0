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

# So many values fit one int64 as a set of bits.
_SET_BITS = 62


@dataclass(frozen=True)
class Cap:
    """A result may hold at most `most` rows that have the same value in `column`, or in its lists."""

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


def _keys(column: Column) -> Value:
    """Return 1-D integers that are equal where the column's values are."""
    is_plain_integer = column.dtype.kind == "i" and (column.offsets or not column.nulls)
    return column.values.cast(INT64).reshape(-1) if is_plain_integer else ranks(column)


def _value_counter(groups: Groups, column: Column, order: Value) -> Callable[[Value], Value]:
    """Return a function like `_counter`'s, which counts only the rows that also have the same value in `column`.

    `order` is by group, so one stable sort by value brings such rows together.
    """
    key = _keys(column).take(order)
    by_value = sort_order(key)
    first_of_run = run_starts(key.take(by_value), groups.index.take(order).take(by_value))

    def count(mask: Value) -> Value:
        before = mask.cast(INT64).take(by_value).op("CumSum", 0, exclusive=1)
        return by_value.op("ScatterElements", by_value, before - before.take(first_of_run))

    return count


def _distinct_elements(lists: Column, order: Value) -> tuple[Value, Value]:
    """Return a key and a position for each distinct value of each position's list, sorted by both. Nulls have none."""
    assert lists.offsets
    elements, offsets = ragged.spans(lists.offsets.take(order), ragged.lengths(lists.offsets).take(order))
    keys = _pick(_keys(lists), elements)
    positions = ragged.owners(offsets)
    if lists.nulls:
        is_real = ~_pick(lists.nulls, elements)
        keys = keys.compress(is_real)
        positions = positions.compress(is_real)
    by_value = sort_order(keys)
    keys = _pick(keys, by_value)
    positions = _pick(positions, by_value)
    is_first = run_starts(keys, positions).equals(keys.size().arange())
    return keys.compress(is_first), positions.compress(is_first)


def _pick(values: Value, index: Value) -> Value:
    """This is `take` for 1-D values, and several times quicker."""
    return values.op("GatherElements", index)


def _allowance(cap: Cap, order: Value, k: int) -> Value:
    """Return how many rows with each position's value a result may hold. A null is not limited."""
    most = order.like(min(cap.most, k))
    nulls = cap.column.nulls
    return most.replace(nulls.reshape(-1).take(order), k) if nulls else most


def _room_test(cap: Cap, groups: Groups, order: Value, k: int) -> Callable[[Value], Value]:
    """Return a function that gives the positions which this cap would not skip if those of a mask were taken."""
    if not cap.column.offsets:
        count = _value_counter(groups, cap.column, order)
        allowance = _allowance(cap, order, k)
        return lambda taken: count(taken) < allowance
    keys, positions = _distinct_elements(cap.column, order)
    first_of_run = run_starts(keys, _pick(groups.index.take(order), positions))

    def has_room(taken: Value) -> Value:
        before = _pick(taken.cast(INT64), positions).op("CumSum", 0, exclusive=1)
        return ragged.scatter(order.size(), positions, before - _pick(before, first_of_run), "max") < min(cap.most, k)

    return has_room


def _is_one_value(caps: Sequence[Cap]) -> bool:
    """Return whether each row counts against at most one value."""
    return len(caps) < 2 and not any(cap.column.offsets for cap in caps)


def within_caps(order: Value, alive: Value, groups: Groups, caps: Sequence[Cap], k: int) -> Value:
    """Return a mask of the positions that the walk takes. It is right up to each group's kth taken row."""
    tests = [_room_test(cap, groups, order, k) for cap in caps]

    def with_room(taken: Value) -> Value:
        """Return the rows that no cap would skip if the rows in `taken` were taken."""
        has_room = alive
        for test in tests:
            has_room &= test(taken)
        return has_room

    if _is_one_value(caps):
        return with_room(alive)
    group_starts = groups.offsets.take(groups.index.take(order))

    # A row that is skipped for one value leaves room under its others. So the answer is approached from both sides, for
    # all groups at once, and each round settles at least one more of every group's winners.
    def settle(_: Value, possible: Value) -> tuple[Value, list[Value]]:
        certain = with_room(possible)
        possible = with_room(certain)
        before = possible.cast(INT64).op("CumSum", 0, exclusive=1)
        is_open = (possible ^ certain) & (before - _pick(before, group_starts) < k)
        return is_open.cast(INT64).op("ReduceSum", keepdims=0) > 0, [possible]

    return order.graph.loop(order.like(k), [alive], settle)[0].shaped(-1)


def _as_sets(cap: Cap) -> Cap:
    """Return a cap on whole lists, as integers that are equal only where the lists have the same values.

    An empty set is null. A list with a value for which no bit is left equals no other.
    """
    rows = cap.column.rows
    numbers = rows.count.arange()
    keys, owners = _distinct_elements(cap.column, numbers)
    bit_numbers = run_starts(keys).equals(keys.size().arange()).cast(INT64).op("CumSum", 0) - 1
    bits = keys.like([1 << number for number in range(_SET_BITS)]).take(bit_numbers % _SET_BITS)
    lacks_bits = ragged.scatter(rows.count, owners, bit_numbers, "max") >= _SET_BITS
    sets = ragged.scatter(rows.count, owners, bits.replace(bit_numbers >= _SET_BITS, 0), "add")
    sets = sets.replace(lacks_bits, numbers * -1 - 1).unsqueeze(1)
    return Cap(Column(sets, rows, null=sets.equals(0)), cap.most)


def contenders(order: Value, alive: Value, groups: Groups, caps: Sequence[Cap], k: int) -> Value:
    """Return a mask of the positions that could be taken if their group had more rows, which other requests hold."""
    if _is_one_value(caps):
        # With one cap, a row that loses here also loses among more rows.
        taken = within_caps(order, alive, groups, caps, k)
        return taken & (_counter(groups, order)(taken) < k)
    # With several, or a list, a row surely loses only to better rows that agree with it in every capped column.
    subgroups = groups
    allowance = order.like(k)
    for cap in (_as_sets(cap) if cap.column.offsets else cap for cap in caps):
        subgroups = subgroups.divided(cap.column)
        allowance = allowance.at_most(_allowance(cap, order, k))
    return alive & (_counter(subgroups, order)(alive) < allowance)
