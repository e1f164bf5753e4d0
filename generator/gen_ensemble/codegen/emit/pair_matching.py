"""`==`, `in` and the functions that search lists, for pairs of a user and an item.

A user's list is never copied. It becomes a table, in which each pair looks up its item's value or its item's few codes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.emit.pair_sides import PairRows, PairSides
from gen_ensemble.codegen.expressions import terms
from gen_ensemble.codegen.expressions.lists import lengths, list_offsets
from gen_ensemble.codegen.expressions.matching import (
    as_codes,
    comparable,
    distinct_counts,
    jaccard_index,
    matching_type,
    position_column,
)
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import membership, ragged
from gen_ensemble.codegen.kernels.membership import StoredLists
from gen_ensemble.data.columns import INT64, DType

# One of the searches of `membership`, and its twin among the methods of `StoredLists`.
Search = Callable[[Value, Value, Value, Value, Value], Value]
StoredSearch = Callable[[StoredLists, Value, Value], Value]


def equals(sides: PairSides, left: Column, right: Column, pairs: PairRows) -> Value:
    coded = sides.coded(left, right, matching_type(left, right), pairs)[:2]
    left_codes, right_codes = (sides.flat(codes, pairs) for codes in coded)
    return left_codes.equals(right_codes) & (left_codes >= 0)


def is_in(sides: PairSides, value: Column, lists: Column, pairs: PairRows) -> Value:
    return _seek(sides, lists, value, pairs, membership.in_lists, StoredLists.hold)


def list_count(sides: PairSides, lists: Column, value: Column, pairs: PairRows) -> Column:
    return Column(_seek(sides, lists, value, pairs, membership.counts_in, StoredLists.counts).unsqueeze(1), pairs.rows)


def list_index(sides: PairSides, lists: Column, value: Column, pairs: PairRows) -> Column:
    return position_column(
        _seek(sides, lists, value, pairs, membership.positions_in, StoredLists.positions), pairs.rows
    )


def _seek(
    sides: PairSides, lists: Column, value: Column, pairs: PairRows, search: Search, search_stored: StoredSearch
) -> Value:
    dtype = matching_type(value, lists)
    owners = sides.owners(lists, pairs)
    if sides.is_item(lists):
        codes = sides.flat(sides.codes_among(value, lists, dtype, pairs), pairs)
        return search_stored(sides.stored_lists(lists, dtype, pairs), codes, owners)
    value, lists, code_count = sides.coded(value, lists, dtype, pairs)
    lists, owners = membership.asked_lists(lists, owners)
    return search(sides.flat(value, pairs), owners, lists.values.cast(INT64), list_offsets(lists), code_count)


@dataclass(frozen=True)
class _Entries:
    """Each pair's list, as a run of entries. Of those that have the same code, all but one have -1 in its place."""

    starts: Value
    sizes: Value
    codes_at: Callable[[Value], Value]
    # How often an entry's code occurs in its list.
    counts_at: Callable[[Value], Value]


class _TwoLists:
    """The list that is `gathered` is gone through for each pair, and looked up in the one that is `searched`."""

    def __init__(self, sides: PairSides, left: Column, right: Column, pairs: PairRows) -> None:
        self._sides = sides
        self._pairs = pairs
        self._dtype = matching_type(left, right)
        # An item's list is the first choice for gathering, and a user's the last.
        self.gathered, searched = sorted((left, right), key=lambda one: (not sides.is_item(one), not pairs.has(one)))
        self._searched = sides.spread(searched, pairs) if sides.is_item(searched) else searched
        coded = sides.coded(self.gathered, self._searched, self._dtype, pairs)
        self._gathered_codes, self._searched_codes, self._code_count = coded
        self._entries = self._gathered_entries()

    def _gathered_entries(self) -> _Entries:
        owners = self._sides.owners(self.gathered, self._pairs)
        if self._sides.is_item(self.gathered):
            stored = self._sides.stored_lists(self.gathered, self._dtype, self._pairs)
            return _Entries(stored.starts(owners), stored.sizes(owners), stored.codes_at, stored.counts_at)
        codes = self._gathered_codes.values.cast(INT64)
        offsets = list_offsets(self.gathered)
        distinct = codes.replace(~membership.first_occurrences(codes, offsets, self._code_count), -1)
        counts = membership.counts_in(codes, ragged.owners(offsets), codes, offsets, self._code_count)
        return _Entries(offsets.take(owners), ragged.lengths(offsets).take(owners), distinct.take, counts.take)

    def _add_up(self, search: Search, weigh: Callable[[Value], Value] | None = None) -> Value:
        """For each pair, the sum of the search's results for its distinct codes, each times its entry's weight."""
        all_owners = self._sides.owners(self._searched, self._pairs)

        def add_up(cut: Callable[[Value], Value]) -> Value:
            entries, offsets = ragged.spans(cut(self._entries.starts), cut(self._entries.sizes))
            lists, owners = membership.asked_lists(self._searched_codes, cut(all_owners))
            codes = self._entries.codes_at(entries)
            owners = owners.op("GatherElements", ragged.owners(offsets))
            found = search(codes, owners, lists.values.cast(INT64), list_offsets(lists), self._code_count).cast(INT64)
            return ragged.sums(found * weigh(entries) if weigh else found, offsets)

        return ragged.in_slices(self._entries.sizes, add_up)

    def shared(self) -> Value:
        """The number of distinct values that are in both."""
        return self._add_up(membership.in_lists)

    def matches(self, column: Column) -> Value:
        """The number of elements of one of the two lists that are in the other."""
        if column is self.gathered:
            return self._add_up(membership.in_lists, self._entries.counts_at)
        return self._add_up(membership.counts_in)

    def set_sizes(self) -> tuple[Value, Value]:
        """The number of distinct values in each."""
        searched = self._set_size(self._searched, self._searched_codes)
        if self._sides.is_item(self.gathered):
            return self._entries.sizes, searched
        return self._set_size(self.gathered, self._gathered_codes), searched

    def _set_size(self, lists: Column, codes: Column) -> Value:
        def count() -> Value:
            if self._sides.is_stored(lists):
                own_codes = self._sides.codes_among(lists, lists, self._dtype, self._pairs)
                return distinct_counts(own_codes, self._sides.code_count(lists, self._dtype))
            return distinct_counts(codes, self._code_count) + _uncoded_counts(lists, codes, self._dtype)

        sizes = self._sides.once(("set sizes", codes), lists, self._pairs, count)
        return sizes.take(self._sides.owners(lists, self._pairs))


def _uncoded_counts(lists: Column, codes: Column, dtype: DType) -> Value:
    """The number of each list's distinct values that no item has. Only these few are sorted."""
    is_uncoded = codes.values < 0
    offsets = ragged.offsets_of(is_uncoded.cast(INT64)).take(list_offsets(lists))
    uncoded = comparable(lists, dtype).moved(lambda values: values.compress(is_uncoded), lists.rows, offsets)
    (own_codes,), code_count = as_codes(uncoded, dtype=uncoded.dtype)
    return distinct_counts(own_codes, code_count)


def overlap(sides: PairSides, left: Column, right: Column, pairs: PairRows) -> Column:
    return Column(_TwoLists(sides, left, right, pairs).shared().unsqueeze(1), pairs.rows)


def jaccard(sides: PairSides, left: Column, right: Column, pairs: PairRows) -> Column:
    lists = _TwoLists(sides, left, right, pairs)
    return jaccard_index(lists.shared(), *lists.set_sizes(), pairs.rows)


def reduce_matches(sides: PairSides, function: str, left: Column, right: Column, pairs: PairRows) -> Column:
    """`list_sum(left.isin(right))` and its like, all of which follow from the number of matches."""
    matches = Column(_TwoLists(sides, left, right, pairs).matches(left).unsqueeze(1), pairs.rows)
    if function == "list_sum":
        return matches
    length = sides.spread(sides.once(("lengths",), left, pairs, lambda: lengths(left)), pairs)
    if function == "list_mean":
        return terms.real(Value.__truediv__, matches, length)
    holds = matches.values > 0 if function == "list_max" else matches.values.equals(length.values)
    return Column(holds, pairs.rows, null=length.values.equals(0))
