"""Emits set operations on pairs of a user and an item, such as the union of several sources' candidates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.segments import run_starts, sort_order
from gen_ensemble.data.columns import INT64

# Every catalogue has fewer rows than this, so a user and a row fit in one int64.
ROWS_END = 2**31


@dataclass(frozen=True)
class Pairs:
    """Two 1-D values of one length: users' numbers in the request, which never decrease, and rows of the catalogue."""

    users: Value
    items: Value

    @property
    def codes(self) -> Value:
        """Return one integer for each pair. These sort by user and then by item."""
        return self.users * ROWS_END + self.items

    @property
    def ranks(self) -> Value:
        """Return each pair's position among its user's, from 1."""
        return self.users.size().arange() - run_starts(self.users) + 1

    def distinct(self) -> Pairs:
        return self.where(_is_first(self.codes))

    def take(self, index: Value) -> Pairs:
        return Pairs(self.users.take(index).shaped(-1), self.items.take(index).shaped(-1))

    def where(self, mask: Value) -> Pairs:
        return Pairs(self.users.compress(mask).shaped(-1), self.items.compress(mask).shaped(-1))

    def without(self, others: Pairs) -> Pairs:
        """Return the pairs that are not among `others`, each once."""
        return self.where(_is_first(others.codes.append(self.codes)).slice(others.users.size()))


def _runs(codes: Value) -> tuple[Value, Value]:
    """Return the order that sorts the codes, and a mask over it of where a new code starts. `Unique` is slower."""
    order = sort_order(codes)
    ordered = codes.take(order)
    return order, ordered > codes.like([-1]).append(ordered).slice(0, -1)


def _is_first(codes: Value) -> Value:
    """Return a mask of the first occurrence of each code."""
    order, starts = _runs(codes)
    return starts.op("ScatterElements", order, starts)


def union(sets: Sequence[Pairs]) -> tuple[Pairs, list[Value]]:
    """Return each pair once, sorted by user and then item. Also return the index in that of every set's pairs."""
    first, *others = sets
    all_users = first.users.append(*(pairs.users for pairs in others))
    all_items = first.items.append(*(pairs.items for pairs in others))
    joined = Pairs(all_users, all_items)
    order, starts = _runs(joined.codes)
    indices = order.op("ScatterElements", order, starts.cast(INT64).op("CumSum", 0) - 1)
    indices_by_set = []
    for pairs in sets:
        indices_by_set.append(indices.slice(0, pairs.users.size()).shaped(-1))
        indices = indices.slice(pairs.users.size())
    return joined.take(order.compress(starts)), indices_by_set
