"""Walking down a ranking, and skipping each row whose value already has its share."""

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
    column: Column
    most: int


def _counter(cells: Groups, order: Value) -> Callable[[Value], Value]:
    """For a mask over `order`: how many earlier places of the same cell it holds."""
    cell = cells.index.take(order)
    by_cell = sort_order(cell)
    place = by_cell.op("ScatterElements", by_cell, by_cell.size().arange())
    first = cells.offsets.take(cell)

    def count(mask: Value) -> Value:
        before = ragged.offsets_of(mask.cast(INT64).take(by_cell))
        return before.take(place) - before.take(first)

    return count


def _value_counter(groups: Groups, column: Column, order: Value) -> Callable[[Value], Value]:
    """The same for each value within a group. `order` is by group, so one stable sort brings each cell together."""
    plain = column.dtype.kind == "i" and not column.nulls
    key = (column.values.cast(INT64).reshape(-1) if plain else ranks(column)).take(order)
    by_cell = sort_order(key)
    first = run_starts(key.take(by_cell), groups.index.take(order).take(by_cell))

    def count(mask: Value) -> Value:
        before = mask.cast(INT64).take(by_cell).op("CumSum", 0, exclusive=1)
        return by_cell.op("ScatterElements", by_cell, before - before.take(first))

    return count


def _share(cap: Cap, order: Value, k: int) -> Value:
    """How many of each place's value a result may hold. A null is not limited."""
    most, nulls = order.like(min(cap.most, k)), cap.column.nulls
    return most.replace(nulls.reshape(-1).take(order), k) if nulls else most


def within_caps(order: Value, alive: Value, groups: Groups, caps: Sequence[Cap], k: int) -> Value:
    """Which places of `order` the walk takes. Right up to each group's k-th."""
    tests = [(_value_counter(groups, cap.column, order), _share(cap, order, k)) for cap in caps]

    def with_room(taken: Value) -> Value:
        room = alive
        for count, share in tests:
            room &= count(taken) < share
        return room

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
    """Which places could be taken if their group had more rows, which other requests hold."""
    if len(caps) < 2:  # then a row that loses here loses in any company
        taken = within_caps(order, alive, groups, caps, k)
        return taken & (_counter(groups, order)(taken) < k)
    alike, share = groups, order.like(k)
    for cap in caps:
        alike, share = alike.divided(cap.column), share.at_most(_share(cap, order, k))
    return alive & (_counter(alike, order)(alive) < share)
