"""Emits tests of whether values are in lists, where many values ask about the same list. No list is copied.

Values and elements are codes: int64 from 0 to below `code_count`, or -1 for one that matches nothing. A value's owner
is the number of the list that it asks about. An owner and a code are packed into one integer key.
"""

from __future__ import annotations

import numpy as np

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.segments import run_starts, sort_order
from gen_ensemble.data.columns import INT64, Array

# A table of flags is much quicker than a sort. It is used while it takes at most so many bytes for each key.
_FLAGS_PER_KEY = 32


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
    keys = (ragged.owners(offsets) * width + elements + 1).compress(elements >= 0)
    asked = owners * width + codes + 1
    key_count = (offsets.size() - 1) * width + 1

    def by_flags() -> list[Value]:
        flags = codes.graph.constant([False]).op("Expand", key_count)
        return [flags.op("ScatterElements", keys, keys >= 0).op("GatherElements", asked)]

    def by_sorting() -> list[Value]:
        return [is_among(asked, keys)]

    is_dense = key_count <= (keys.size() + asked.size() + 1) * _FLAGS_PER_KEY
    return codes.graph.choose(is_dense.op("Squeeze"), by_flags, by_sorting)[0].shaped(-1)


def is_among(values: Value, keys: Value) -> Value:
    """Return whether each value is one of the keys. Both are 1-D integers."""
    # A stable sort is cheaper than `Unique`. It puts a key first among its equals.
    both = keys.append(values)
    order = sort_order(both)
    firsts = order.take(run_starts(both.take(order)))
    return firsts.op("ScatterElements", order, firsts).slice(keys.size()) < keys.size()


class StoredLists:
    """Lists that are known at build time. They are stored sorted, and searched by bisection."""

    def __init__(self, elements: Array, lengths: Array, code_count: int) -> None:
        self._width = code_count + 1
        owners = np.repeat(np.arange(len(lengths)), lengths)
        keys = np.unique((owners * self._width + elements + 1)[elements >= 0])
        self._starts = np.searchsorted(keys, np.arange(len(lengths)) * self._width)
        self._halvings = int(lengths.max(initial=0)).bit_length()
        # A search may look past the end of the last list.
        self._keys = np.append(keys, np.full(2**self._halvings, np.iinfo(INT64).max))

    def starts(self, owners: Value) -> Value:
        """Return the position at which each of these lists begins."""
        return owners.graph.constant(self._starts, INT64).op("GatherElements", owners)

    def hold(self, codes: Value, owners: Value) -> Value:
        """Return a 1-D mask of whether each code is in the list that `owners` names for it."""
        keys = codes.graph.constant(self._keys)
        asked = owners * self._width + codes + 1
        positions = self.starts(owners)
        for power in reversed(range(self._halvings)):
            is_further = keys.op("GatherElements", positions + (2**power - 1)) < asked
            positions = positions + is_further.cast(INT64) * 2**power
        return keys.op("GatherElements", positions).equals(asked)
