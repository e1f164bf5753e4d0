"""Types that a saved schema loses, read from the keys that fitting stored.

Merlin saves categories, zoned times and durations as `unknown`. It saves any other Python objects as it does text.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gen_ensemble.columns import type_name
from gen_ensemble.errors import Error
from gen_ensemble.workflow.frames import read_frame
from gen_ensemble.workflow.inert import Record
from gen_ensemble.workflow.saved import Node, Proven, Workflow
from gen_ensemble.workflow.tables import stored_schema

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
            source = _source(node, name)
            if source not in doubtful:
                continue
            for stored in _key_types(workflow, node, name):
                kind = _sent_as(stored)
                if kind not in (None, doubtful[source]):
                    found.setdefault(source, Proven(str(kind), str(stored), getattr(stored, "tz", None)))
    return found


def _source(node: Node, name: str) -> str:
    """The request column that arrives at a node as `name`. Empty if it is a computed one."""
    makers = [other for other in node.upstream if name in other.outputs]
    if not makers:
        return name
    maker = makers[-1]
    if maker.operator == "Rename":
        name = dict(zip(maker.outputs, maker.selected, strict=False)).get(name, "")
    return _source(maker, name) if maker.operator in _KEEPING and name in maker.inputs else ""


def _key_types(workflow: Workflow, node: Node, name: str) -> Iterator[pa.DataType]:
    """A file that cannot be read is reported where an output needs it."""
    shared = node.options.get("storage_name", {}).get(name, name)
    kinds = []
    for storage, path in node.files.items():
        with contextlib.suppress(Error):
            if name in storage or shared == storage:
                schema = stored_schema(workflow.folder, path)
                kinds += [field.type for field in schema if field.name in (name, shared)]
    if isinstance(node.options.get("_ext_cache"), Record) and node.inputs[name].type is None:
        on, on_ext = ([one] if isinstance(one, str) else one for one in (node.options["on"], node.options["on_ext"]))
        with contextlib.suppress(ValueError):
            kinds.append(read_frame(node.options["_ext_cache"])[on_ext[on.index(name)]].type)
    return (kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds)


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
