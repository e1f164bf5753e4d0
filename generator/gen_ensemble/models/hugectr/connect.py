"""Connects a HugeCTR model: finds its dump, and turns columns into its dense features and its keys.

Each sparse column fills one slot. A key is an id plus its slot's offset. A multi-hot slot takes a list of ids.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from gen_ensemble.codegen.calls import never_empty, onnx_step
from gen_ensemble.codegen.column import Column, common_rows
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.model_interface import Connected, Context
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT64, TypeHint
from gen_ensemble.errors import Problems, SpecError
from gen_ensemble.models.gaps import Gaps
from gen_ensemble.models.hugectr import native
from gen_ensemble.models.hugectr.convert import NO_KEY, OUTPUT, convert
from gen_ensemble.models.hugectr.dump import find_dump
from gen_ensemble.models.hugectr.network import Network
from gen_ensemble.models.hugectr.offsets import find_offsets

if TYPE_CHECKING:
    from gen_ensemble.models.hugectr.keys import HugeCTRKeys


def connect(context: Context, model: HugeCTRKeys) -> Connected:
    dump = find_dump(context.path, model.snapshot)
    most_keys = [most for embedding in dump.network.embeddings for most in embedding.most_keys]
    dense, sparse = _columns(context, model, dump.network)
    offsets = find_offsets(context, dump, model.sparse, model.slot_size_array)
    notes = dump.notes + offsets.notes
    widths = [most if column.offsets else 1 for column, most in zip(sparse, most_keys, strict=True)]
    rows = common_rows(dict(zip(model.dense + model.sparse, dense + sparse, strict=True)))

    gaps = Gaps()
    ids_by_slot = []
    for slot, (name, column) in enumerate(zip(model.sparse, sparse, strict=True)):
        size = offsets.sizes[slot]
        context.request.suggest(column.source, range(min(size or 8, 8)), longest=widths[slot])
        ids = _checked_ids(context, gaps, name, column, size)
        ids_by_slot.append(_slot_ids(name, column, ids, widths[slot]))
    unanswered = gaps.unanswered()
    ids = never_empty(ids_by_slot[0].append(*ids_by_slot[1:], axis=1), rows)
    keys = ids + np.repeat(offsets.starts, widths)
    multi_hot = any(column.offsets for column in sparse)
    if multi_hot:
        keys = keys.replace(ids.equals(NO_KEY), NO_KEY)
    # Where the result is the same, casting after joining takes one node rather than one for each column.
    all_float64 = {column.dtype for column in dense} == {FLOAT64}
    floats = [column.as_float(FLOAT64 if all_float64 else FLOAT32) for column in dense]
    features = never_empty(floats[0].append(*floats[1:], axis=1).cast(FLOAT32), rows) if dense else None

    converted = convert(dump, widths, embeddings=model.runtime == "onnx")
    labels = {label: (OUTPUT, index) for index, label in enumerate(converted.labels)}
    if model.runtime == "onnx":
        step = onnx_step(context.name, converted.graph.whole(), max_batch_size=context.serving.max_rows)
        inputs = {"keys": keys, "dense": features or keys}
        inputs = {tensor.name: inputs[tensor.name] for tensor in step.inputs}
        return Connected(step, inputs, rows, labels, notes, unanswered=unanswered)

    native.refuse_misserved(context, dump, len(labels))
    bounds = np.cumsum([0, *widths]).tolist()
    counts = [
        (~ids.slice(start, end, axis=1).equals(NO_KEY)).cast(INT64).sum(1, keep=True)
        for start, end in itertools.pairwise(bounds)
    ]
    settings, precision_notes = native.settings(dump.network, model.parameter_server)
    notes += precision_notes
    step = native.native_step(context, dump, widths, settings)
    inputs = native.request_tensors(dump, features, keys, counts if multi_hot else None)
    # The backend answers with no batch axis, although its config must imply one.
    return Connected(
        step,
        inputs,
        rows,
        labels,
        notes,
        observed={OUTPUT: (-1, 1)},
        sent_shapes={OUTPUT: (-1,)},
        unanswered=unanswered,
    )


def _columns(context: Context, model: HugeCTRKeys, network: Network) -> tuple[list[Column], list[Column]]:
    """Return the dense and the sparse columns, after checking their number and their types against the network."""
    problems = Problems()
    # The graph only proves that a slot is multi-hot where it always has several keys.
    list_hints = [
        (embedding.fixed_length and most > 1) or None
        for embedding in network.embeddings
        for most in embedding.most_keys
    ]
    found: dict[str, list[Column]] = {"dense": [], "sparse": []}
    for role, names, count, hints in (
        ("dense", model.dense, network.dense_width, [TypeHint("float32", False)] * len(model.dense)),
        ("sparse", model.sparse, network.slots, [TypeHint("int64", is_list) for is_list in list_hints]),
    ):
        key = ("model", role)
        if len(names) != count:
            remedy = "List them all, in the order of the training files' columns."
            cause = f"{network.path.name} takes {count} {role} columns, but {len(names)} are named"
            problems.add(SpecError(cause, remedy, key=key))
        for position, name in enumerate(names):
            with problems.gather():
                if name in names[:position] and role == "dense":
                    raise SpecError(f"{name} is named twice", key=key)
                column = context.column(name, hints[min(position, len(hints) - 1)], key)
                found[role].append(column)
                _check_type(name, column, role)
    problems.raise_any()
    return found["dense"], found["sparse"]


def _check_type(name: str, column: Column, role: str) -> None:
    fits = column.dtype.kind in "iu" if role == "sparse" else column.dtype.kind in "biuf" and not column.offsets
    if not fits or column.timestamp:
        raise SpecError(
            f"{name} is {'a list of ' if column.offsets else ''}{column.type}, which cannot be a {role} feature",
            "Dense columns hold one number per row, and sparse ones integer ids.",
            key=("model", role),
        )


def _checked_ids(context: Context, gaps: Gaps, name: str, column: Column, size: int | None) -> Value:
    """Return a column's ids. One that its slot cannot hold is refused, unless it comes of an unknown key."""
    ids = column.values.cast(INT64)
    if context.origins.is_supplied(name, column):
        ids = gaps.without_nulls(name, column).cast(INT64)
    elif column.null:
        ids = ids.unless(column.null, f"{name} must not be null")
    if size is not None and column.negative_unknown:
        raise SpecError(
            f"an unknown value of {name} gets the code {column.negative_unknown}, which lies outside its slot",
            "Set `unknown` to the id that training kept for unknown values, or else remove it.",
            key=("encoders", name, "unknown"),
        )
    if size is None or column.encoding is not None:
        return ids
    if context.origins.may_be_unknown(column):
        return gaps.within(name, ids, range(size))
    return ids.unless((ids < 0) | (ids >= size), f"{name} must be from 0 to {size - 1}, its slot's range")


def _slot_ids(name: str, column: Column, ids: Value, width: int) -> Value:
    """Return a slot's ids as `[rows, width]`. A request with a list that the slot cannot hold is refused."""
    if column.offsets is None:
        return ids
    # The hugectr backend fills its buffers without checking.
    message = f"a row of {name} holds at most {width} ids, the model's nnz_per_slot"
    return ragged.pad(ids, column.offsets.unless(ragged.lengths(column.offsets) > width, message), width, NO_KEY)
