"""Sets of pairs of a user and an item."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.segments import sort_order
from gen_ensemble.data.columns import INT64

# Catalogues have fewer rows.
ROWS_END = 2**31


@dataclass(frozen=True)
class Pairs:
    """Users by their number in the request, which never decreases, each with a row of the catalogue. Both are 1-D."""

    users: Value
    items: Value

    @property
    def codes(self) -> Value:
        return self.users * ROWS_END + self.items

    def take(self, index: Value) -> Pairs:
        return Pairs(self.users.take(index).shaped(-1), self.items.take(index).shaped(-1))

    def where(self, mask: Value) -> Pairs:
        return Pairs(self.users.compress(mask).shaped(-1), self.items.compress(mask).shaped(-1))

    def without(self, others: Pairs) -> Pairs:
        """And without repeats."""
        return self.where(_is_first(others.codes.append(self.codes)).slice(others.users.size()))


def _runs(codes: Value) -> tuple[Value, Value]:
    """The order that sorts them, and which places of it start a new value. It is cheaper than `Unique`."""
    order = sort_order(codes)
    ordered = codes.take(order)
    return order, ordered > codes.like([-1]).append(ordered).slice(0, -1)


def _is_first(codes: Value) -> Value:
    order, starts = _runs(codes)
    return starts.op("ScatterElements", order, starts)


def union(sets: Sequence[Pairs]) -> tuple[Pairs, list[Value]]:
    """Each pair once, by user and then item. Also where each set's pairs are in that."""
    first, *others = sets
    whole = Pairs(
        first.users.append(*(one.users for one in others)), first.items.append(*(one.items for one in others))
    )
    order, starts = _runs(whole.codes)
    places = order.op("ScatterElements", order, starts.cast(INT64).op("CumSum", 0) - 1)
    own = []
    for one in sets:
        own.append(places.slice(0, one.users.size()).shaped(-1))
        places = places.slice(one.users.size())
    return whole.take(order.compress(starts)), own


def first_of_each(pairs: Pairs, users: Value, k: int) -> Pairs:
    """Each user's first k distinct items."""
    pairs = pairs.where(_is_first(pairs.codes))
    starts = ragged.scatter(users, pairs.users, pairs.users * 0 + 1, "add").op("CumSum", 0, exclusive=1)
    return pairs.where(pairs.users.size().arange() - starts.take(pairs.users) < k)
