"""Works out the offset that training added to each slot's ids, so that the server can add the same.

Slots share an embedding table, so HugeCTR's data reader, or its one-hot layer, shifts each slot's ids by the sizes of
the slots before it. Nothing in HugeCTR does that when serving, and a dump does not record the reader's sizes. Wrong
offsets give plausible but wrong scores, so they are checked against the keys that the tables store.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gen_ensemble.codegen.kernels.cuckoo import CHUNK
from gen_ensemble.codegen.model_interface import Context
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.models.hugectr.dump import Dump, EmbeddingFolder

_KEY = ("model", "slot_size_array")
_REMEDY = (
    "Give the list that was passed to DataReaderParams in training, `workflow` if that was the workflow's\n"
    "cardinalities, or `none` if there was no list. Check the order of `model.sparse` too."
)


@dataclass(frozen=True)
class Offsets:
    # For each slot, these are what training added to its ids, and how many ids it had room for, if that is known.
    starts: list[int]
    sizes: list[int | None]
    notes: tuple[str, ...] = ()


def find_offsets(context: Context, dump: Dump, names: Sequence[str], stated: list[int] | str | None) -> Offsets:
    """Return the offsets that training used.

    `names` are the sparse columns, and `stated` is `model.slot_size_array`.
    """
    plain_tables = [table for table in dump.tables if not table.embedding.adds_offsets]
    inferred = stated is None and len(names) > 1 and bool(plain_tables)
    reader_sizes = _graph_sizes(dump, plain_tables) if inferred else _stated_sizes(context, names, stated)
    if reader_sizes is not None and len(reader_sizes) != len(names):
        raise SpecError(f"{len(reader_sizes)} sizes are given for {len(names)} slots", _REMEDY, key=_KEY)
    notes = [_layer_note(table, reader_sizes) for table in dump.tables if table.embedding.adds_offsets]
    offsets = _lay_out(dump, reader_sizes)
    if contradiction := _first_contradiction(context, dump, names, offsets):
        raise SpecError(contradiction, _REMEDY, key=_KEY)
    if inferred:
        _refuse_ambiguous_sizes(context, dump, names, offsets)
        notes.append(
            "Slot offsets follow the graph's slot_size_array, under which every stored key lies in its own slot. "
            "If DataReaderParams was given another list, set `model.slot_size_array`."
        )
    return replace(offsets, notes=tuple(notes))


def _stated_sizes(context: Context, names: Sequence[str], stated: list[int] | str | None) -> list[int] | None:
    if stated == "workflow":
        unknown = [name for name in names if name not in context.cardinalities]
        if unknown:
            raise SpecError(f"the workflow saved no cardinality for {listing(unknown)}", _REMEDY, key=_KEY)
        return [context.cardinalities[name] for name in names]
    return stated if isinstance(stated, list) else None


def _graph_sizes(dump: Dump, plain_tables: Sequence[EmbeddingFolder]) -> list[int]:
    """Return the sizes in the graph, if the dump has the slot ids that can confirm them.

    Training takes the graph's sizes and the reader's as separate arguments, so they may differ.
    """
    if not all(table.embedding.slot_sizes and table.slot_ids is not None for table in plain_tables):
        raise SpecError(
            "this key is required: the dump does not record it, and a wrong guess gives plausible, wrong scores",
            _REMEDY,
            key=_KEY,
        )
    return [size for table in dump.tables for size in table.embedding.slot_sizes]


def _refuse_ambiguous_sizes(context: Context, dump: Dump, names: Sequence[str], offsets: Offsets) -> None:
    """Refuse inferred sizes if the stored keys fit another usual choice too.

    That can happen because a table lacks the ids that training never met.
    """
    if not all(name in context.cardinalities for name in names):
        return
    for choice in ("workflow", "none"):
        rival = _lay_out(dump, _stated_sizes(context, names, choice))
        if rival.starts != offsets.starts and not _first_contradiction(context, dump, names, rival):
            cause = (
                f"this key is required: the stored keys fit `{choice}` as well as the graph's sizes, {offsets.sizes}"
            )
            raise SpecError(cause, _REMEDY, key=_KEY)


def _layer_note(table: EmbeddingFolder, reader_sizes: list[int] | None) -> str:
    """Return a note on a layer that adds its own offsets, and refuse stated sizes that differ from the layer's.

    A spec may repeat the layer's sizes. If the reader had added them too, the ids would have overrun the table.
    """
    layer = table.embedding
    if reader_sizes and _running_sums(reader_sizes[layer.slots.start : layer.slots.stop]) != _running_sums(
        layer.slot_sizes
    ):
        raise SpecError(
            f"the layer {layer.top} adds its own offsets, from other sizes: {list(layer.slot_sizes)}",
            "Remove this key, or write `none`: the reader must add no offsets to those of a one-hot layer.",
            key=_KEY,
        )
    return f"The one-hot layer {layer.top} adds its own slot offsets, so they follow its slot_size_array in the graph."


def _running_sums(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes[:-1])]


def _lay_out(dump: Dump, reader_sizes: list[int] | None) -> Offsets:
    """Return every slot's offset. The reader's offsets run on across tables, and a layer's own start at 0."""
    count = dump.network.slots
    offsets = (
        Offsets(_running_sums(reader_sizes), [*reader_sizes]) if reader_sizes else Offsets([0] * count, [None] * count)
    )
    for layer in dump.network.embeddings:
        if layer.adds_offsets:
            offsets.starts[layer.slots.start : layer.slots.stop] = _running_sums(layer.slot_sizes)
            offsets.sizes[layer.slots.start : layer.slots.stop] = layer.slot_sizes
    return offsets


def _first_contradiction(context: Context, dump: Dump, names: Sequence[str], offsets: Offsets) -> str:
    """Return why the stored keys cannot have come from these offsets, or an empty string if they can."""
    # A column's ids may run past its slot's size, as they then did in training.
    spans = [context.cardinalities.get(name) or size for name, size in zip(names, offsets.sizes, strict=True)]
    for number, table in enumerate(dump.tables):
        # A layer that adds offsets stores a key for every id that it has room for, met or not.
        found = _contradiction(table, names, offsets.starts, offsets.sizes if table.embedding.adds_offsets else spans)
        if found:
            return f"table {number} contradicts these sizes: {found}"
    return ""


def _contradiction(table: EmbeddingFolder, names: Sequence[str], starts: list[int], spans: Sequence[int | None]) -> str:
    """Return why one table's keys do not lie in the slots that `starts` and `spans` describe, or an empty string."""
    slots = table.embedding.slots
    if any(spans[slot] is None for slot in slots):  # no offsets, and ids of unknown range
        return ""
    low = np.array(starts[slots.start : slots.stop])
    high = low + np.array(spans[slots.start : slots.stop])
    highest_so_far = np.maximum.accumulate(high)
    has_keys = np.zeros(len(slots), bool)
    all_keys = table.keys
    slot_ids = table.slot_ids
    for start in range(0, len(all_keys), CHUNK):
        keys = all_keys[start : start + CHUNK]
        slot = np.searchsorted(low, keys, side="right") - 1
        stray = (slot < 0) | (keys >= highest_so_far[slot])
        if stray.any():
            return f"it stores the key {keys[stray].max()}, which no slot's ids would give"
        has_keys[slot] = True
        if slot_ids is not None:
            slot = slot_ids[start : start + CHUNK]
            if slot.min() < 0 or slot.max() >= len(slots):
                return f"its slot_id file names slots that the graph lacks; it has {len(slots)}"
            stray = np.flatnonzero((keys < low[slot]) | (keys >= high[slot]))
            if len(stray):
                key = keys[stray[0]]
                position = slot[stray[0]]
                name = names[slots[position]]
                return f"the key {key} belongs to {name}, whose keys would be {low[position]} to {high[position] - 1}"
    # Every row gives a one-hot slot a key, so training cannot have left one empty.
    if low[-1] > low[0] and not has_keys.all():
        empty_slots = listing(names[slots[position]] for position in np.flatnonzero(~has_keys))
        return f"it would hold no key at all for {empty_slots}"
    return ""
