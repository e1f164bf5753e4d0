"""Compiles Categorify, which maps values to ids. NVTabular changed the layout of those ids in 23.06."""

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
from gen_ensemble.frontends.nvtabular.ops.hashed import hash_to_buckets
from gen_ensemble.frontends.nvtabular.ops.rows import any_null
from gen_ensemble.frontends.nvtabular.registry import operator
from gen_ensemble.frontends.nvtabular.saved import Node
from gen_ensemble.frontends.nvtabular.tables import FittedTable
from gen_ensemble.repository.lookups import VOCABULARY

# Together with the column and the cardinality, these options decide a vocabulary, because every limit keeps the most
# frequent keys.
_VOCABULARY_OPTIONS = ("num_buckets", "encode_type", "single_table")


@dataclass(frozen=True)
class _Layout:
    """The ids that Categorify gives to its vocabulary, to nulls and to unseen values."""

    # This is the id of the vocabulary's first row.
    first: int
    # This is None where a null is looked up like any other key.
    null: int | None
    # If unseen values are hashed into buckets, this is the id of the first bucket.
    unseen: int


def _integer_option(option: object, name: str) -> int:
    """Return the value of an integer option, which may be given by column, or 0 if it is not set."""
    value = option.get(name) if isinstance(option, dict) else option
    return value if isinstance(value, int) else 0


def _layout(op: Site, stored: FittedTable, buckets: int) -> _Layout:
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
    storage_name = name if op["encode_type"] == "combo" else op["storage_name"].get(name, name)
    # A single number applies by output name, so it misses the shared vocabulary of a joint group.
    buckets_apply = storage_name in op.node.outputs or isinstance(op.get("num_buckets"), dict)
    buckets = _integer_option(op.get("num_buckets"), storage_name) if buckets_apply else 0
    stored = op.stored(storage_name, _why_missing(op))
    combo_names = [key for key in stored.table.column_names if key in op.node.selected and name not in op.node.selected]
    columns = op.scalars(combo_names) if combo_names else [op.input(name)]
    if op.get("search_sorted"):
        op.differs("unseen values get the unseen id, where `search_sorted` gave them a neighbour's")

    encoding = None
    # Up to 23.05, buckets without a limit on the vocabulary hash every value.
    if (
        buckets
        and "start_index" in op.node.options
        and not (_integer_option(op["freq_threshold"], name) or op.get("max_size"))
    ):
        ids = hash_to_buckets(op, combo_names or [name], buckets) + op["start_index"]
    else:
        _refuse_overwritten(op, storage_name, name, columns[0], len(stored.table))
        layout = _layout(op, stored, buckets)
        missing = -1 if buckets else layout.unseen
        if combo_names:
            ids = _encode_combo(op, stored, combo_names, columns, layout, missing)
        else:
            ids, encoding = _encode_single(op, stored, storage_name, columns[0], layout, missing)
        if buckets:
            ids = ids.replace(ids < 0, hash_to_buckets(op, combo_names or [name], buckets) + layout.unseen)
        _note_lookup(op, name, columns, ids.cast(op.dtype("dtype", INT64)), layout, len(stored.table), encoding)
    return replace(columns[0].computed(ids.cast(op.dtype("dtype", INT64))), encoding=encoding)


def _note_lookup(
    op: Site, name: str, columns: list[Column], ids: Value, layout: _Layout, rows: int, encoding: Encoding | None
) -> None:
    """Record the vocabulary lookup for the tools that report on it, where an id tells whether its key was found."""
    if layout.null is None:
        if encoding:
            columns[0].note_lookup(name, VOCABULARY, ids, range(encoding.first, layout.first + rows))
    elif not op.get("single_table"):
        null = None if columns[0].offsets else layout.null
        columns[0].note_lookup(name, VOCABULARY, ids, range(layout.first, layout.first + rows), null)


def _encode_single(
    op: Site, stored: FittedTable, storage: str, column: Column, layout: _Layout, missing: int
) -> tuple[Value, Encoding]:
    """Encode one column, and return its ids with the encoding that maps between raw values and ids."""
    keys = read_keys(op, stored.column(storage))
    if keys.is_null[1:].any() or pc.count_distinct(stored.column(storage), "all").as_py() != len(keys.is_null):
        raise op.error(f"{stored.path.name} repeats a key, or has a null past its first row", "Fit it again.")
    null_rows = int(keys.is_null.sum())
    looked_up_null = layout.first if null_rows else missing
    # A null inside a list is looked up like any other value.
    null = layout.null if layout.null is not None and not column.offsets else looked_up_null
    first = layout.first + null_rows

    def encode(sent: Column, missing: int, null: int) -> Value:
        # NVTabular casts the values to the vocabulary's type.
        if sent.dtype.kind == "f" and keys.known.dtype.kind in "iu":
            refuse_rounded_keys(op, sent, keys.known)
            sent = replace(sent.computed(sent.values.cast(INT64), sent.nulls), source=sent.source)
        return op.lowering.once(
            (op.node, storage, sent.values, missing, null), lambda: find(op, sent, keys.known, first, missing, null)
        )

    source, fill = column.filled or (column.source, None)
    op.resolver.suggest(source, keys.known[:64].tolist())
    filler = next((first + int(row) for row in np.flatnonzero(keys.known == fill)), None) if column.filled else None
    # The encoding shares the column's own lookup, except under `single_table`, where the ids of unseen values and nulls
    # collide with real ones.
    fallback_ids = (missing, null) if max(missing, null) < first else (-1, -1)
    encoding = Encoding(source, keys.known, first, lambda sent: encode(sent, *fallback_ids), filler)
    op.lowering.encodings.append(encoding)
    return encode(column, missing, null), encoding


def _encode_combo(
    op: Site, stored: FittedTable, names: list[str], columns: list[Column], layout: _Layout, missing: int
) -> Value:
    """Encode several columns together, as `encode_type="combo"` does."""
    matched = match(op, columns, [stored.column(name) for name in names])
    if not matched.unique:
        raise op.error(f"{stored.path.name} repeats a key", "Fit it again.")
    ids = matched.gather(layout.first + np.arange(len(stored.table), dtype=INT64), missing)
    all_null = any_null(columns[:1])
    for nulls in (any_null([column]) for column in columns[1:]):
        all_null = all_null and nulls and all_null & nulls
    return ids.replace(all_null, layout.null) if all_null and layout.null is not None else ids


def _why_missing(op: Site) -> str:
    """Return advice on where NVTabular left a vocabulary file that is not in the folder."""
    remedy = "Copy it here, or give Categorify an `out_path` of its own, and fit and save again."
    if op.get("vocabs"):
        sibling_folder = f"{op.lowering.workflow.folder.name}categories/"
        return f"With `vocabs`, NVTabular saves it beside the folder, in {sibling_folder}.\n{remedy}"
    if op.get("single_table"):
        return (
            f"With `single_table`, NVTabular leaves it in categories/ under the folder where it was fitted.\n{remedy}"
        )
    return ""


def _fitted_rows(node: Node, storage: str, name: str) -> int | None:
    """Return how many rows the node's own vocabulary had, or None if the saved cardinality does not tell."""
    cardinality = node.outputs[name].properties.get("embedding_sizes", {}).get("cardinality")
    buckets = node.options.get("num_buckets")
    if cardinality is None or (buckets and (storage != name or "start_index" in node.options)):
        return None
    if "start_index" in node.options:
        return int(cardinality - node.options["start_index"])
    return int(cardinality - 2 - max(_integer_option(buckets, name), 1))


def _fitted_alike(op: Site, other: Node, storage: str, name: str, column: Column) -> bool:
    """Return whether another Categorify is sure to have fitted the same vocabulary as this one."""
    options = op.node.options
    other_options = other.options
    # Up to 23.05, a cardinality does not always count the vocabulary.
    limits = ("freq_threshold", "max_size") if "start_index" in options else ()
    same = all(other_options.get(option) == options.get(option) for option in (*_VOCABULARY_OPTIONS, *limits))
    same &= other.outputs[name].properties.get("domain") == op.node.outputs[name].properties.get("domain")
    same &= (storage in other_options.get("vocabs", {})) == (storage in op.get("vocabs", {}))
    try:
        return same and (name not in other.selected or op.at(other, op.outer).input(name).values is column.values)
    except Error:
        return False


def _refuse_overwritten(op: Site, storage: str, name: str, column: Column, rows: int) -> None:
    """Refuse a vocabulary file that may belong to another Categorify.

    Two Categorify operators on the same column name are saved to one file, so one overwrites the other.
    """
    own_rows = _fitted_rows(op.node, storage, name)
    path = op.node.outputs[name].properties.get("cat_path")
    for other in op.lowering.workflow.nodes:
        if other is op.node or other.files.get(storage) != op.node.files[storage] or name not in other.outputs:
            continue
        # With the same `out_path` they shared the file from the start, so training read what it holds now.
        is_shared = path is not None and path == other.outputs[name].properties.get("cat_path")
        if own_rows == rows and (is_shared or _fitted_rows(other, storage, name) not in (None, rows)):
            continue
        if not _fitted_alike(op, other, storage, name, column):
            is_lost = own_rows not in (None, rows)
            raise op.error(
                f"another Categorify also encodes {name}, and `save` wrote one's vocabulary over the other's; "
                + (
                    f"this one had {own_rows} keys, and the file has {rows}"
                    if is_lost
                    else "nothing tells whose is left"
                ),
                "Rename the column in one of the branches before Categorify, then fit and save again.",
            )
