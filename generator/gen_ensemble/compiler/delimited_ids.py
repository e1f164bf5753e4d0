"""Refuses text such as `A,B,C` where a list of item ids is needed, since as one id it would match nothing."""

from __future__ import annotations

import json

import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.columns import Array
from gen_ensemble.data.inference import text_cells
from gen_ensemble.errors import Key, SpecError

# The likeliest come first.
_SEPARATORS = "|,;\t\n^:/+& "


def refuse_delimited_ids(location: str, name: str, ids: Array, key: Key) -> None:
    """A cell is such a list if it is no id itself, and splitting it gives one."""
    known = pa.array(ids).cast(pa.string())
    for cells in text_cells(location, name):
        cells = pc.utf8_trim_whitespace(pc.unique(cells))
        cells = cells.filter(pc.invert(pc.or_(pc.is_in(cells, known), pc.starts_with(cells, "["))))
        for separator in _SEPARATORS:
            suspects = cells.filter(pc.match_substring(cells, separator))
            parts = pc.split_pattern(suspects, separator)
            are_ids = pc.is_in(pc.utf8_trim(parts.flatten(), " '\"(){}"), known)
            if pc.any(are_ids).as_py():
                cell = suspects[pc.list_parent_indices(parts).filter(are_ids)[0].as_py()].as_py()
                raise SpecError(
                    f"in {location}, {name} holds text such as {cell[:60]!r}, which would be taken for one id",
                    f"To split it, add `inputs: {{{name!r}: {{separator: {json.dumps(separator)}}}}}`.",
                    key=key,
                )
