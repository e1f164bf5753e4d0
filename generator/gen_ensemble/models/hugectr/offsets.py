"""Slot offsets. HugeCTR's reader or its one-hot layer adds them in training, and nothing does when serving."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gen_ensemble.codegen.kernels.cuckoo import CHUNK
from gen_ensemble.codegen.model_interface import Context
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.models.hugectr.dump import Dump, Table

_KEY = ("model", "slot_size_array")
_REMEDY = (
    "Give the list that was passed to DataReaderParams in training, `workflow` if that was the workflow's\n"
    "cardinalities, or `none` if there was no list. Check the order of `model.sparse` too."
)


@dataclass(frozen=True)
class Offsets:
    # For each slot: what training added to its ids, and how many ids it had room for, if that is known.
    starts: list[int]
    sizes: list[int | None]
    notes: tuple[str, ...] = ()


def find_offsets(context: Context, dump: Dump, names: Sequence[str], stated: list[int] | str | None) -> Offsets:
    """Those of training, once the stored keys agree with them."""
    plain = [table for table in dump.tables if not table.embedding.adds_offsets]
    inferred = stated is None and len(names) > 1 and bool(plain)
    reader = _from_graph(dump, plain) if inferred else _stated(context, names, stated)
    if reader is not None and len(reader) != len(names):
        raise SpecError(f"{len(reader)} sizes are given for {len(names)} slots", _REMEDY, key=_KEY)
    notes = [_layer_note(table, reader) for table in dump.tables if table.embedding.adds_offsets]
    offsets = _lay_out(dump, reader)
    if contradiction := _first_contradiction(context, dump, names, offsets):
        raise SpecError(contradiction, _REMEDY, key=_KEY)
    if inferred:
        _refuse_rivals(context, dump, names, offsets)
        notes.append(
            "Slot offsets follow the graph's slot_size_array, under which every stored key lies in its own slot. "
            "If DataReaderParams was given another list, set `model.slot_size_array`."
        )
    return replace(offsets, notes=tuple(notes))


def _stated(context: Context, names: Sequence[str], stated: list[int] | str | None) -> list[int] | None:
    if stated == "workflow":
        unknown = [name for name in names if name not in context.cardinalities]
        if unknown:
            raise SpecError(f"the workflow saved no cardinality for {listing(unknown)}", _REMEDY, key=_KEY)
        return [context.cardinalities[name] for name in names]
    return stated if isinstance(stated, list) else None


def _from_graph(dump: Dump, plain: Sequence[Table]) -> list[int]:
    """The graph's list is a separate argument from the reader's. Slot ids show whether they were the same."""
    if not all(table.embedding.slot_sizes and table.slot_ids is not None for table in plain):
        raise SpecError(
            "this key is required: the dump does not record it, and a wrong guess gives plausible, wrong scores",
            _REMEDY,
            key=_KEY,
        )
    return [size for table in dump.tables for size in table.embedding.slot_sizes]


def _refuse_rivals(context: Context, dump: Dump, names: Sequence[str], offsets: Offsets) -> None:
    """A table lacks the ids that training never met, so its keys can fit more than one list."""
    if not all(name in context.cardinalities for name in names):
        return
    for choice in ("workflow", "none"):
        rival = _lay_out(dump, _stated(context, names, choice))
        if rival.starts != offsets.starts and not _first_contradiction(context, dump, names, rival):
            cause = (
                f"this key is required: the stored keys fit `{choice}` as well as the graph's sizes, {offsets.sizes}"
            )
            raise SpecError(cause, _REMEDY, key=_KEY)


def _layer_note(table: Table, reader: list[int] | None) -> str:
    """A spec may repeat the layer's own sizes. Had the reader added them too, ids would have overrun the table."""
    layer = table.embedding
    if reader and _running_sums(reader[layer.slots.start : layer.slots.stop]) != _running_sums(layer.slot_sizes):
        raise SpecError(
            f"the layer {layer.top} adds its own offsets, from other sizes: {list(layer.slot_sizes)}",
            "Remove this key, or write `none`: the reader must add no offsets to those of a one-hot layer.",
            key=_KEY,
        )
    return f"The one-hot layer {layer.top} adds its own slot offsets, so they follow its slot_size_array in the graph."


def _running_sums(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes[:-1])]


def _lay_out(dump: Dump, reader: list[int] | None) -> Offsets:
    """The reader's offsets run on across tables. A layer's own start at 0."""
    count = dump.network.slots
    offsets = Offsets(_running_sums(reader), [*reader]) if reader else Offsets([0] * count, [None] * count)
    for layer in dump.network.embeddings:
        if layer.adds_offsets:
            offsets.starts[layer.slots.start : layer.slots.stop] = _running_sums(layer.slot_sizes)
            offsets.sizes[layer.slots.start : layer.slots.stop] = layer.slot_sizes
    return offsets


def _first_contradiction(context: Context, dump: Dump, names: Sequence[str], offsets: Offsets) -> str:
    # A column's ids may run past its slot's size, as they then did in training.
    spans = [context.cardinalities.get(name) or size for name, size in zip(names, offsets.sizes, strict=True)]
    for number, table in enumerate(dump.tables):
        # A layer that adds offsets stores a key for every id that it has room for, met or not.
        found = _contradiction(table, names, offsets.starts, offsets.sizes if table.embedding.adds_offsets else spans)
        if found:
            return f"table {number} contradicts these sizes: {found}"
    return ""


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
