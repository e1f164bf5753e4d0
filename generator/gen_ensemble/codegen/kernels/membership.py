"""Emits searches for values in lists, where many values ask about the same list. No list is copied.

Values and elements are codes: int64 from 0 to below `code_count`, or -1 for one that matches nothing. A value's owner
is the number of the list that it asks about. An owner and a code are packed into one integer key.
"""

from __future__ import annotations

import numpy as np

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.segments import run_starts, sort_order
from gen_ensemble.data.columns import INT32, INT64, Array

# A table of flags is much quicker than a sort. It is used while it takes at most so many bytes for each key.
_FLAGS_PER_KEY = 32
# The same holds of a table of int32, up to so many cells for each key, and so many more.
_CELLS_PER_KEY = 16
_SMALL_TABLE = 1 << 16


def asked_lists(lists: Column, owners: Value) -> tuple[Column, Value]:
    """Return only the lists from the first of `owners` to the last, and the owners counted from that first one.

    `owners` is 1-D, and never decreases.
    """
    assert lists.offsets
    first = owners.append([0]).slice(0, 1)
    last = owners.like([-1]).append(owners.slice(-1)).slice(-1)
    offsets = lists.offsets.slice(first, last + 2)
    start = offsets.slice(0, 1)
    end = offsets.slice(-1)
    asked = lists.moved(lambda values: values.slice(start, end), RowSpace(last + 1 - first), offsets - start)
    return asked, owners - first


def in_lists(codes: Value, owners: Value, elements: Value, offsets: Value, code_count: Value) -> Value:
    """Return a 1-D mask of whether each code is in the list that `owners` names for it."""
    width = code_count + 1
    keys = ragged.owners(offsets) * width + elements + 1
    asked = owners * width + codes + 1
    key_count = (offsets.size() - 1) * width + 1

    def by_flags() -> list[Value]:
        flags = codes.graph.constant([False]).op("Expand", key_count)
        return [flags.op("ScatterElements", keys, keys >= 0).op("GatherElements", asked)]

    def by_sorting() -> list[Value]:
        return [is_among(asked, keys)]

    is_dense = key_count <= (keys.size() + asked.size() + 1) * _FLAGS_PER_KEY
    return codes.graph.choose(is_dense.op("Squeeze"), by_flags, by_sorting)[0].shaped(-1) & (codes >= 0)


def counts_in(codes: Value, owners: Value, elements: Value, offsets: Value, code_count: Value) -> Value:
    """Return how often each code occurs in the list that `owners` names for it."""
    ones = codes.graph.constant([1], INT32).op("Expand", elements.size())
    return _tally(codes, owners, elements, offsets, code_count, ones, "add")


def positions_in(codes: Value, owners: Value, elements: Value, offsets: Value, code_count: Value) -> Value:
    """Return where each code first occurs in the list that `owners` names for it, or a negative number."""
    # Positions are counted back from the end of all the elements, so that 0 is left to stand for none.
    from_end = (elements.size() - elements.size().arange()).cast(INT32)
    found = _tally(codes, owners, elements, offsets, code_count, from_end, "max")
    return (elements.size() - found - offsets.take(owners)).replace(found.equals(0), -1)


def first_occurrences(elements: Value, offsets: Value, code_count: Value) -> Value:
    """Return a mask that holds one element for each distinct code of each list."""
    from_end = elements.size() - elements.size().arange()
    owners = ragged.owners(offsets)
    return _tally(elements, owners, elements, offsets, code_count, from_end.cast(INT32), "max").equals(from_end)


def _tally(
    codes: Value, owners: Value, elements: Value, offsets: Value, code_count: Value, amounts: Value, reduction: str
) -> Value:
    """For each code, reduce the int32 `amounts` of the elements that it matches. It gets 0 if there are none."""
    width = code_count + 1
    keys = ragged.owners(offsets) * width + elements + 1
    asked = owners * width + codes + 1
    key_count = (offsets.size() - 1) * width + 1

    def by_table() -> list[Value]:
        return [ragged.scatter(key_count, keys, amounts, reduction).op("GatherElements", asked)]

    def by_sorting() -> list[Value]:
        firsts = _first_equals(keys.append(asked))
        table = ragged.scatter(firsts.size(), firsts.slice(0, keys.size()), amounts, reduction)
        return [table.op("GatherElements", firsts.slice(keys.size()))]

    is_dense = key_count <= (keys.size() + asked.size()) * _CELLS_PER_KEY + _SMALL_TABLE
    found = codes.graph.choose(is_dense.op("Squeeze"), by_table, by_sorting)[0].shaped(-1)
    return found.cast(INT64) * (codes >= 0).cast(INT64)


def _first_equals(values: Value) -> Value:
    """Return, for each of some 1-D integers, the position of the first that equals it."""
    # A stable sort is cheaper than `Unique`.
    order = sort_order(values)
    firsts = order.take(run_starts(values.take(order)))
    return firsts.op("ScatterElements", order, firsts)


def is_among(values: Value, keys: Value) -> Value:
    """Return whether each value is one of the keys. Both are 1-D integers."""
    return _first_equals(keys.append(values)).slice(keys.size()) < keys.size()


class StoredLists:
    """Lists that are known at build time. Each one's distinct codes are stored sorted, and searched by bisection."""

    def __init__(self, elements: Array, lengths: Array, code_count: int) -> None:
        self._width = code_count + 1
        owners = np.repeat(np.arange(len(lengths)), lengths)
        real = np.flatnonzero(elements >= 0)
        all_keys = (owners * self._width + elements + 1)[real]
        keys, firsts, counts = np.unique(all_keys, return_index=True, return_counts=True)
        firsts = real[firsts]
        self._starts = np.searchsorted(keys, np.arange(len(lengths)) * self._width)
        self._sizes = np.diff(self._starts, append=len(keys))
        self._halvings = int(lengths.max(initial=0)).bit_length()
        # A search may look past the end of the last list.
        padding = (0, 2**self._halvings)
        self._keys = np.pad(keys, padding, constant_values=np.iinfo(INT64).max)
        self._codes = np.pad(elements[firsts], padding).astype(INT32)
        self._counts = np.pad(counts, padding).astype(INT32)
        self._positions = np.pad(firsts - (np.cumsum(lengths) - lengths)[owners[firsts]], padding).astype(INT32)

    def starts(self, owners: Value) -> Value:
        """Return the entry at which each of these lists begins. An entry is a distinct code of one list."""
        return _read(self._starts, owners)

    def sizes(self, owners: Value) -> Value:
        """Return the number of entries of each of these lists."""
        return _read(self._sizes, owners)

    def codes_at(self, entries: Value) -> Value:
        return _read(self._codes, entries)

    def counts_at(self, entries: Value) -> Value:
        return _read(self._counts, entries)

    def hold(self, codes: Value, owners: Value) -> Value:
        """Return a 1-D mask of whether each code is in the list that `owners` names for it."""
        return self._search(codes, owners)[1]

    def counts(self, codes: Value, owners: Value) -> Value:
        """Return what `counts_in` would."""
        entries, is_found = self._search(codes, owners)
        return self.counts_at(entries).replace(~is_found, 0)

    def positions(self, codes: Value, owners: Value) -> Value:
        """Return what `positions_in` would."""
        entries, is_found = self._search(codes, owners)
        return _read(self._positions, entries).replace(~is_found, -1)

    def _search(self, codes: Value, owners: Value) -> tuple[Value, Value]:
        """Return the entry at which each code would stand, and whether it does."""
        keys = codes.graph.constant(self._keys)
        asked = owners * self._width + codes + 1
        entries = self.starts(owners)
        for power in reversed(range(self._halvings)):
            is_further = keys.op("GatherElements", entries + (2**power - 1)) < asked
            entries = entries + is_further.cast(INT64) * 2**power
        return entries, keys.op("GatherElements", entries).equals(asked)


def _read(array: Array, index: Value) -> Value:
    return index.graph.constant(array).op("GatherElements", index).cast(INT64)
