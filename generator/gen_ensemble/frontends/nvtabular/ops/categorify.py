"""Categorify, in both of its id layouts."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from gen_ensemble.codegen.column import Column, Encoding
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import INT64
from gen_ensemble.errors import Error
from gen_ensemble.frontends.nvtabular.integers import refuse_rounded_keys
from gen_ensemble.frontends.nvtabular.joins import match
from gen_ensemble.frontends.nvtabular.keys import find, read_keys
from gen_ensemble.frontends.nvtabular.lower import Site
from gen_ensemble.frontends.nvtabular.ops.hashed import bucket
from gen_ensemble.frontends.nvtabular.ops.rows import any_null
from gen_ensemble.frontends.nvtabular.registry import operator
from gen_ensemble.frontends.nvtabular.saved import Node
from gen_ensemble.frontends.nvtabular.tables import Stored
from gen_ensemble.repository.lookups import VOCABULARY

# With the column and the cardinality, these options decide a vocabulary: every limit keeps the most frequent keys.
_SHAPING = ("num_buckets", "encode_type", "single_table")


@dataclass(frozen=True)
class _Layout:
    first: int  # the id of the vocabulary's first row
    null: int | None  # None where null is looked up like a key
    unseen: int  # the first bucket, if there are buckets


def _for(option: object, name: str) -> int:
    value = option.get(name) if isinstance(option, dict) else option
    return value if isinstance(value, int) else 0


def _layout(op: Site, stored: Stored, buckets: int) -> _Layout:
    if "start_index" not in op.node.options:
        reserved = 2 + max(buckets, 1)
        first = stored.start + reserved if stored.start < reserved else stored.start
        null = first if op.get("single_table") else 1
        return _Layout(first, null, null + 1)
    # Up to 23.05 the first row is the null, and nothing else is reserved.
    first = stored.start + op["start_index"]
    if buckets:
        op.differs("buckets start after the vocabulary's last id, where NVTabular took the largest id in each batch")
    return _Layout(first, None, first + len(stored.table) if buckets else op["start_index"])


@operator("Categorify", leaks=True)
def categorify(op: Site, name: str) -> Column:
    """Every option, in the id layouts before and since 23.06. `num_buckets` needs `workflow.hash`."""
    storage = name if op["encode_type"] == "combo" else op["storage_name"].get(name, name)
    # A single number applies by output name, so it misses the shared vocabulary of a joint group.
    applies = storage in op.node.outputs or isinstance(op.get("num_buckets"), dict)
    buckets = _for(op.get("num_buckets"), storage) if applies else 0
    stored = op.stored(storage, _why_missing(op))
    combined = [key for key in stored.table.column_names if key in op.node.selected and name not in op.node.selected]
    columns = op.scalars(combined) if combined else [op.input(name)]
    if op.get("search_sorted"):
        op.differs("unseen values get the unseen id, where `search_sorted` gave them a neighbour's")

    encoding = None
    if buckets and "start_index" in op.node.options and not (_for(op["freq_threshold"], name) or op.get("max_size")):
        ids = bucket(op, combined or [name], buckets) + op["start_index"]
    else:
        _refuse_overwritten(op, storage, name, columns[0], len(stored.table))
        layout = _layout(op, stored, buckets)
        missing = -1 if buckets else layout.unseen
        if combined:
            ids = _combo(op, stored, combined, columns, layout, missing)
        else:
            ids, encoding = _single(op, stored, storage, columns[0], layout, missing)
        if buckets:
            ids = ids.replace(ids < 0, bucket(op, combined or [name], buckets) + layout.unseen)
        _note(op, name, columns, ids.cast(op.dtype("dtype", INT64)), layout, len(stored.table), encoding)
    return replace(columns[0].computed(ids.cast(op.dtype("dtype", INT64))), encoding=encoding)


def _note(
    op: Site, name: str, columns: list[Column], ids: Value, layout: _Layout, rows: int, encoding: Encoding | None
) -> None:
    """Only where an id tells whether its key was found."""
    if layout.null is None:
        if encoding:
            columns[0].note_lookup(name, VOCABULARY, ids, range(encoding.first, layout.first + rows))
    elif not op.get("single_table"):
        null = None if columns[0].offsets else layout.null
        columns[0].note_lookup(name, VOCABULARY, ids, range(layout.first, layout.first + rows), null)


def _single(
    op: Site, stored: Stored, storage: str, column: Column, layout: _Layout, missing: int
) -> tuple[Value, Encoding]:
    keys = read_keys(op, stored.column(storage))
    if keys.is_null[1:].any() or pc.count_distinct(stored.column(storage), "all").as_py() != len(keys.is_null):
        raise op.error(f"{stored.path.name} repeats a key, or has a null past its first row", "Fit it again.")
    null_rows = int(keys.is_null.sum())
    # A null inside a list is looked up like any other value.
    null = layout.null if layout.null is not None and not column.offsets else layout.first if null_rows else missing
    first = layout.first + null_rows

    def encode(sent: Column, missing: int, null: int) -> Value:
        if sent.dtype.kind == "f" and keys.known.dtype.kind in "iu":  # NVTabular casts to the vocabulary's type
            refuse_rounded_keys(op, sent, keys.known)
            sent = replace(sent.computed(sent.values.cast(INT64), sent.nulls), source=sent.source)
        return op.lowering.once(
            (op.node, storage, sent.values, missing, null), lambda: find(op, sent, keys.known, first, missing, null)
        )

    source, fill = column.filled or (column.source, None)
    op.resolver.suggest(source, keys.known[:64].tolist())
    filler = next((first + int(row) for row in np.flatnonzero(keys.known == fill)), None) if column.filled else None
    # The same lookup serves both, except under `single_table`, where the other ids collide with real ones.
    others = (missing, null) if max(missing, null) < first else (-1, -1)
    encoding = Encoding(source, keys.known, first, lambda sent: encode(sent, *others), filler)
    op.lowering.encodings.append(encoding)
    return encode(column, missing, null), encoding


def _combo(op: Site, stored: Stored, names: list[str], columns: list[Column], layout: _Layout, missing: int) -> Value:
    matched = match(op, columns, [stored.column(name) for name in names])
    if not matched.unique:
        raise op.error(f"{stored.path.name} repeats a key", "Fit it again.")
    ids = matched.gather(layout.first + np.arange(len(stored.table), dtype=INT64), missing)
    all_null = any_null(columns[:1])
    for nulls in (any_null([column]) for column in columns[1:]):
        all_null = all_null and nulls and all_null & nulls
    return ids.replace(all_null, layout.null) if all_null and layout.null is not None else ids


def _why_missing(op: Site) -> str:
    mend = "Copy it here, or give Categorify an `out_path` of its own, and fit and save again."
    if op.get("vocabs"):
        beside = f"{op.lowering.workflow.folder.name}categories/"
        return f"With `vocabs`, NVTabular saves it beside the folder, in {beside}.\n{mend}"
    if op.get("single_table"):
        return f"With `single_table`, NVTabular leaves it in categories/ under the folder where it was fitted.\n{mend}"
    return ""


def _fitted_rows(node: Node, storage: str, name: str) -> int | None:
    """How many rows its own vocabulary had, where the saved cardinality tells."""
    cardinality = node.outputs[name].properties.get("embedding_sizes", {}).get("cardinality")
    buckets = node.options.get("num_buckets")
    if cardinality is None or (buckets and (storage != name or "start_index" in node.options)):
        return None
    if "start_index" in node.options:
        return int(cardinality - node.options["start_index"])
    return int(cardinality - 2 - max(_for(buckets, name), 1))


def _fitted_alike(op: Site, other: Node, storage: str, name: str, column: Column) -> bool:
    options = op.node.options
    theirs = other.options
    # Up to 23.05, a cardinality does not always count the vocabulary.
    limits = ("freq_threshold", "max_size") if "start_index" in options else ()
    same = all(theirs.get(option) == options.get(option) for option in (*_SHAPING, *limits))
    same &= other.outputs[name].properties.get("domain") == op.node.outputs[name].properties.get("domain")
    same &= (storage in theirs.get("vocabs", {})) == (storage in op.get("vocabs", {}))
    try:
        return same and (name not in other.selected or op.at(other, op.outer).input(name).values is column.values)
    except Error:
        return False


def _refuse_overwritten(op: Site, storage: str, name: str, column: Column, rows: int) -> None:
    """Two Categorify on one column name are saved to one file. It must be shown to hold this one's vocabulary."""
    own = _fitted_rows(op.node, storage, name)
    path = op.node.outputs[name].properties.get("cat_path")
    for other in op.lowering.workflow.nodes:
        if other is op.node or other.files.get(storage) != op.node.files[storage] or name not in other.outputs:
            continue
        # With one `out_path` they shared the file from the start, so training read what it holds now.
        shared = path is not None and path == other.outputs[name].properties.get("cat_path")
        if own == rows and (shared or _fitted_rows(other, storage, name) not in (None, rows)):
            continue
        if not _fitted_alike(op, other, storage, name, column):
            lost = own not in (None, rows)
            raise op.error(
                f"another Categorify also encodes {name}, and `save` wrote one's vocabulary over the other's; "
                + (f"this one had {own} keys, and the file has {rows}" if lost else "nothing tells whose is left"),
                "Rename the column in one of the branches before Categorify, then fit and save again.",
            )
