"""Recovers the types that a saved schema loses, from the keys that fitting stored.

Merlin saves categories, zoned times and durations as `unknown`. It saves any other Python object as if it were text.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import type_name
from gen_ensemble.errors import Error
from gen_ensemble.frontends.nvtabular.frames import read_frame
from gen_ensemble.frontends.nvtabular.inert import Record
from gen_ensemble.frontends.nvtabular.saved import Node, Proven, Workflow
from gen_ensemble.frontends.nvtabular.tables import read_stored, stored_schema

# The output of these operators has the type of their input, whatever that is.
_TYPE_PRESERVING = {
    "SelectionOp", "GroupingOp", "SubsetColumns", "ConcatColumns", "SubtractionOp", "DropLowCardinality", "Rename",
    "AddMetadata", "AddTags", "AddProperties", "TagAsUserID", "TagAsItemID", "TagAsUserFeatures", "TagAsItemFeatures",
    "ValueCount", "DataStats", "Dropna", "Filter", "FillMissing", "ListSlice", "JoinExternal",
}  # fmt: skip


def proven_types(workflow: Workflow) -> dict[str, Proven]:
    """Return the types of those request columns whose stored keys say more than the schema does."""
    uncertain_types = {name: column.type for name, column in workflow.inputs.items() if column.type in (None, "string")}
    proven: dict[str, Proven] = {}
    for node in workflow.nodes:
        for name in node.selected:
            producer, source = origin(node, name)
            if producer or source not in uncertain_types:
                continue
            for stored_type in _key_types(workflow, node, name):
                sent_type = _sent_as(stored_type)
                if sent_type not in (None, uncertain_types[source]):
                    proven.setdefault(source, Proven(str(sent_type), str(stored_type)))
    return proven


def origin(node: Node, name: str) -> tuple[Node | None, str]:
    """Return the node that produced the column which reaches `node` as `name`, and the column's name there.

    The node is None for a request column.
    """
    producers = [other for other in node.upstream if name in other.outputs]
    if not producers:
        return None, name
    producer = producers[-1]
    input_name = name
    if producer.operator == "Rename":
        input_name = dict(zip(producer.outputs, producer.selected, strict=False)).get(name, "")
    return (
        origin(producer, input_name)
        if producer.operator in _TYPE_PRESERVING and input_name in producer.inputs
        else (producer, name)
    )


def _key_types(workflow: Workflow, node: Node, name: str) -> Iterator[pa.DataType]:
    key_types = [field.type for _, field in _key_fields(workflow, node, name)]
    key_types += [column.type for column in _external_keys(node, name)]
    return (key_type.value_type if pa.types.is_dictionary(key_type) else key_type for key_type in key_types)


def stored_keys(workflow: Workflow, source: str) -> Iterator[pa.ChunkedArray]:
    """Yield every stored key column that the request column `source` is matched against."""
    for node in workflow.nodes:
        for name in node.selected:
            if origin(node, name) == (None, source):
                yield from _external_keys(node, name)
                for path, field in _key_fields(workflow, node, name):
                    yield read_stored(workflow.folder, path).table[field.name]


def _key_fields(workflow: Workflow, node: Node, name: str) -> list[tuple[str, pa.Field]]:
    """Return the path and the field of each stored key column for an input of the node.

    A file that cannot be read is skipped here. It is reported later, if an output needs it.
    """
    storage_name = node.options.get("storage_name", {}).get(name, name)
    fields = []
    for storage, path in node.files.items():
        with contextlib.suppress(Error):
            if name in storage or storage_name == storage:
                fields += [
                    (path, field)
                    for field in stored_schema(workflow.folder, path)
                    if field.name in (name, storage_name)
                ]
    return fields


def _external_keys(node: Node, name: str) -> list[pa.ChunkedArray]:
    if node.operator != "JoinExternal" or node.inputs[name].type is not None:
        return []
    on, on_ext = (
        [names] if isinstance(names, str) else names for names in (node.options["on"], node.options["on_ext"])
    )
    return external_column(node, on_ext[on.index(name)]) if name in on else []


def external_column(node: Node, name: str) -> list[pa.ChunkedArray]:
    """Return a column of the table that a node joins, as a list that is empty if there is no such column."""
    with contextlib.suppress(ValueError, KeyError):
        if isinstance(node.options["_ext_cache"], Record):
            return [read_frame(node.options["_ext_cache"])[name]]
    return []


def _sent_as(stored: pa.DataType) -> str | None:
    """Return the column type in which a request sends keys of this stored type."""
    if stored in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return "string"
    if pa.types.is_timestamp(stored) or pa.types.is_date(stored):
        return "timestamp"
    if pa.types.is_duration(stored) or pa.types.is_decimal(stored):
        return "int64"
    # These columns can hold nulls, and narrower types have no marker for one.
    if pa.types.is_boolean(stored) or (pa.types.is_integer(stored) and stored.bit_width < 32):
        return "int32"
    if pa.types.is_integer(stored) or pa.types.is_floating(stored):
        return type_name(np.dtype(stored.to_pandas_dtype()))
    return None
