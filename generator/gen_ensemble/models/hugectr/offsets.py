"""Slot offsets. HugeCTR's reader adds them in training, but neither saves them nor adds them when serving."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from gen_ensemble.errors import SpecError, listing
from gen_ensemble.graph.cuckoo import CHUNK
from gen_ensemble.models.base import Context
from gen_ensemble.models.hugectr.dump import Dump, Table

_KEY = ("model", "slot_size_array")
_REMEDY = (
    "Give the list that was passed to DataReaderParams in training, `workflow` if that was the workflow's\n"
    "cardinalities, or `none` if there was no list. Check the order of `model.sparse` too."
)


def slot_sizes(context: Context, dump: Dump, names: Sequence[str], stated: list[int] | str | None) -> list[int] | None:
    """The training sizes, once the stored keys agree with them. None if training added no offsets."""
    sizes = _resolve(context, dump, names, stated)
    if sizes is not None and len(sizes) != len(names):
        raise SpecError(f"{len(sizes)} sizes are given for {len(names)} slots", _REMEDY, key=_KEY)
    # A column's ids may run past its slot's size, as they then did in training.
    spans = [context.cardinalities.get(name) or (sizes[slot] if sizes else None) for slot, name in enumerate(names)]
    for number, table in enumerate(dump.tables):
        contradiction = _contradiction(table, names, starts(sizes, len(names)), spans)
        if contradiction:
            raise SpecError(f"table {number} contradicts these sizes: {contradiction}", _REMEDY, key=_KEY)
    return sizes


def starts(sizes: list[int] | None, slots: int) -> list[int]:
    return [0, *itertools.accumulate(sizes[:-1])] if sizes else [0] * slots


def _resolve(context: Context, dump: Dump, names: Sequence[str], stated: list[int] | str | None) -> list[int] | None:
    if isinstance(stated, list):
        return stated
    if stated == "workflow":
        unknown = [name for name in names if name not in context.cardinalities]
        if unknown:
            raise SpecError(f"the workflow saved no cardinality for {listing(unknown)}", _REMEDY, key=_KEY)
        return [context.cardinalities[name] for name in names]
    if stated == "none" or len(names) == 1:
        return None
    # The graph's list is a separate argument from the reader's. Slot ids show whether they were the same.
    if all(table.embedding.slot_sizes and table.slot_ids is not None for table in dump.tables):
        return [size for table in dump.tables for size in table.embedding.slot_sizes]
    raise SpecError(
        "this key is required: the dump does not record it, and a wrong guess gives plausible, wrong scores",
        _REMEDY,
        key=_KEY,
    )


def _contradiction(table: Table, names: Sequence[str], first: list[int], spans: Sequence[int | None]) -> str:
    slots = table.embedding.slots
    if any(spans[slot] is None for slot in slots):  # no offsets, and ids of unknown range
        return ""
    low = np.array(first[slots.start : slots.stop])
    high = low + np.array(spans[slots.start : slots.stop])
    reach = np.maximum.accumulate(high)
    met = np.zeros(len(slots), bool)
    all_keys, slot_ids = table.keys, table.slot_ids
    for start in range(0, len(all_keys), CHUNK):
        keys = all_keys[start : start + CHUNK]
        slot = np.searchsorted(low, keys, side="right") - 1
        stray = (slot < 0) | (keys >= reach[slot])
        if stray.any():
            return f"it stores the key {keys[stray].max()}, which no slot's ids would give"
        met[slot] = True
        if slot_ids is not None:
            slot = slot_ids[start : start + CHUNK]
            if slot.min() < 0 or slot.max() >= len(slots):
                return f"its slot_id file names slots that the graph lacks; it has {len(slots)}"
            stray = np.flatnonzero((keys < low[slot]) | (keys >= high[slot]))
            if len(stray):
                key, at = keys[stray[0]], slot[stray[0]]
                return f"the key {key} belongs to {names[slots[at]]}, whose keys would be {low[at]} to {high[at] - 1}"
    # Every row gives a one-hot slot a key, so training cannot have left one empty.
    if low[-1] > low[0] and not met.all():
        return f"it would hold no key at all for {listing(names[slots[at]] for at in np.flatnonzero(~met))}"
    return ""
