"""Categorify, in both of its id layouts."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from gen_ensemble.columns import INT64
from gen_ensemble.graph.column import Column, Encoding
from gen_ensemble.workflow.keys import find, read_keys
from gen_ensemble.workflow.lower import Site, operator
from gen_ensemble.workflow.tables import Stored


@dataclass(frozen=True)
class _Layout:
    first: int  # the id of the vocabulary's first row
    null: int
    unseen: int


def _layout(op: Site, stored: Stored) -> _Layout:
    if "start_index" in op.node.options:  # up to 23.05, where the first row is the null
        start = op["start_index"]
        return _Layout(stored.start + start, stored.start + start, start)
    first = stored.start + 3 if stored.start < 3 else stored.start
    null = first if op.get("single_table") else 1
    return _Layout(first, null, null + 1)


@operator("Categorify")
def categorify(op: Site, name: str) -> Column:
    """Looks values up in the fitted vocabulary."""
    if op.get("num_buckets") or op["encode_type"] != "joint":
        raise op.error("`num_buckets` and `combo` cannot be compiled")
    storage = op["storage_name"].get(name, name)
    stored, column = op.stored(storage), op.input(name)
    layout, keys = _layout(op, stored), read_keys(op, stored.column(storage))
    if keys.is_null[1:].any() or pc.count_distinct(stored.column(storage), "all").as_py() != len(keys.is_null):
        raise op.error(f"{stored.path.name} repeats a key or has a null past its first row")
    first = layout.first + int(np.sum(keys.is_null))
    null = layout.unseen if column.offsets else layout.null
    ids = find(op, column, keys.known, first, layout.unseen, null)
    encoding = Encoding(column.source, keys.known, first, first + len(keys.known))
    op.lowering.encodings.append(encoding)
    return replace(column.computed(ids.cast(op.dtype("dtype", INT64))), encoding=encoding)
