"""Types that a saved schema loses, read from the keys that fitting stored.

Merlin saves categories, zoned times and durations as `unknown`. It saves any other Python objects as it does text.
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

# Operators whose output has the type of their input, whatever that is.
_KEEPING = {
    "SelectionOp", "GroupingOp", "SubsetColumns", "ConcatColumns", "SubtractionOp", "DropLowCardinality", "Rename",
    "AddMetadata", "AddTags", "AddProperties", "TagAsUserID", "TagAsItemID", "TagAsUserFeatures", "TagAsItemFeatures",
    "ValueCount", "DataStats", "Dropna", "Filter", "FillMissing", "ListSlice", "JoinExternal",
}  # fmt: skip


def proven_types(workflow: Workflow) -> dict[str, Proven]:
    """By request column, where stored keys say more than the schema."""
    doubtful = {name: column.type for name, column in workflow.inputs.items() if column.type in (None, "string")}
    found: dict[str, Proven] = {}
    for node in workflow.nodes:
        for name in node.selected:
            maker, source = origin(node, name)
            if maker or source not in doubtful:
                continue
            for stored in _key_types(workflow, node, name):
                kind = _sent_as(stored)
                if kind not in (None, doubtful[source]):
                    found.setdefault(source, Proven(str(kind), str(stored)))
    return found


def origin(node: Node, name: str) -> tuple[Node | None, str]:
    """The node that made the column which arrives as `name`, and its name there. No node makes a request column."""
    makers = [other for other in node.upstream if name in other.outputs]
    if not makers:
        return None, name
    maker = makers[-1]
    before = name
    if maker.operator == "Rename":
        before = dict(zip(maker.outputs, maker.selected, strict=False)).get(name, "")
    return origin(maker, before) if maker.operator in _KEEPING and before in maker.inputs else (maker, name)


def _key_types(workflow: Workflow, node: Node, name: str) -> Iterator[pa.DataType]:
    kinds = [field.type for _, field in _key_fields(workflow, node, name)]
    kinds += [column.type for column in _external_keys(node, name)]
    return (kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds)


def stored_keys(workflow: Workflow, source: str) -> Iterator[pa.ChunkedArray]:
    """Each stored key column of a request column."""
    for node in workflow.nodes:
        for name in node.selected:
            if origin(node, name) == (None, source):
                yield from _external_keys(node, name)
                for path, field in _key_fields(workflow, node, name):
                    yield read_stored(workflow.folder, path).table[field.name]


def _key_fields(workflow: Workflow, node: Node, name: str) -> list[tuple[str, pa.Field]]:
    """A file that cannot be read is reported where an output needs it."""
    shared = node.options.get("storage_name", {}).get(name, name)
    fields = []
    for storage, path in node.files.items():
        with contextlib.suppress(Error):
            if name in storage or shared == storage:
                fields += [(path, one) for one in stored_schema(workflow.folder, path) if one.name in (name, shared)]
    return fields


def _external_keys(node: Node, name: str) -> list[pa.ChunkedArray]:
    if node.operator != "JoinExternal" or node.inputs[name].type is not None:
        return []
    on, on_ext = ([one] if isinstance(one, str) else one for one in (node.options["on"], node.options["on_ext"]))
    return external_column(node, on_ext[on.index(name)]) if name in on else []


def external_column(node: Node, name: str) -> list[pa.ChunkedArray]:
    """A column of the table that a node joins, if it has such a one."""
    with contextlib.suppress(ValueError, KeyError):
        if isinstance(node.options["_ext_cache"], Record):
            return [read_frame(node.options["_ext_cache"])[name]]
    return []


def _sent_as(stored: pa.DataType) -> str | None:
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
