"""Reads vectors from a table of any format. Beside the ids it has one list column, or only numeric columns."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import Array, Field
from gen_ensemble.data.inference import UNNAMED, Inferred, infer_types
from gen_ensemble.data.source import stored_chunks
from gen_ensemble.errors import Error, listing, suggest

# What `reset_index` calls the row numbers.
_ROW_NUMBERS = ("index", "level_0")
_LAYOUT = "Keep the item column, and either one list of numbers or one numeric column for each coordinate."


def read_vector_table(location: str, item: str, needs_ids: bool) -> tuple[pa.Array | None, Array]:
    """Return the ids, or None if the table has none, and the vectors."""
    columns = infer_types(location, [item]).types
    if needs_ids and item not in columns:
        advice = (
            f"If the ids are a pandas index, save it with rename_axis({item!r}).reset_index(). "
            "If it has no ids, and its vectors follow the catalogue's rows, set `ids: rows`."
        )
        raise Error(f"it has no column {item}", f"{suggest(item, columns)}\n{advice}", where=location)
    coordinates = _coordinates(location, columns, item)
    ids = _ids(location, item, columns[item]) if item in columns else None
    # Knowing the number of rows saves holding the vectors twice.
    first = coordinates[0].name
    rows = sum(len(chunk[first]) for chunk in stored_chunks(location, coordinates[:1])) if ids is None else len(ids)
    values = np.zeros((rows, 0), np.float32)
    filled = 0
    for chunk in stored_chunks(location, coordinates):
        if coordinates[0].is_list:
            block = _from_lists(location, chunk[first], values.shape[1], filled)
        else:
            block = np.array([cells.to_numpy(zero_copy_only=False) for cells in chunk.values()]).T
        if block.shape[1] > values.shape[1]:  # any rows so far were null
            values = np.full((rows, block.shape[1]), np.nan, np.float32)
        values[filled : filled + len(block)] = block
        filled += len(block)
    return ids, values


def _ids(location: str, item: str, column: Inferred) -> pa.Array:
    """Read the column of ids. An id may be wrapped in a list of one element."""
    field = Field(item, "string" if column.doubtful else column.type or "int64", bool(column.is_list))
    ids = pa.concat_arrays([chunk[item] for chunk in stored_chunks(location, [field])])
    if not field.is_list:
        return ids
    lengths = pc.list_value_length(ids).to_numpy()
    if (lengths > 1).any():
        raise Error(
            f"{item} holds lists that are not of one id", "Give each vector a row, with one id.", where=location
        )
    return ids.flatten().take(pa.array(lengths.cumsum() - 1, mask=lengths == 0))


def _coordinates(location: str, columns: Mapping[str, Inferred], item: str) -> list[Field]:
    """Return the columns that hold the vectors, in the order of the coordinates."""
    candidates = {
        name: column
        for name, column in columns.items()
        if not (name in (item, *_ROW_NUMBERS) or column.is_label or UNNAMED.fullmatch(name))
    }
    if not candidates:
        raise Error(f"it has no vectors beside {item}", _LAYOUT, where=location)
    lists = [name for name, column in candidates.items() if column.is_list]
    if lists and len(candidates) > 1:
        others = listing(name for name in candidates if name != lists[0])
        raise Error(f"beside the list {lists[0]} it has {others}", _LAYOUT, where=location)
    for name, column in candidates.items():
        if column.type and not re.match("u?int|float", column.type):
            cause = f"the column {name} holds {column.type}, which is not a vector or a coordinate"
            raise Error(cause, _LAYOUT, where=location)
    return [Field(name, "float32", bool(lists)) for name in _in_order(list(candidates))]


def _in_order(names: list[str]) -> list[str]:
    """Sort names such as v1 and v2 by their number, since a pivot or a sort by name puts v10 before v2.

    Numbers with gaps, as in clicks_30 and clicks_7, are no positions.
    """
    matches = [match for name in names if (match := re.fullmatch(r"(.*?)([0-9]+)", name))]
    by_number = {int(match[2]): match[0] for match in matches}
    is_one_series = len(by_number) == len(names) and len({match[1] for match in matches}) == 1
    if is_one_series and max(by_number) - min(by_number) == len(names) - 1:
        return [by_number[number] for number in sorted(by_number)]
    return names


def _from_lists(location: str, lists: pa.Array, width: int, rows_before: int) -> Array:
    """Return a list column as a matrix, with NaN for a null or empty list. `width` is that of earlier rows, or 0."""
    lengths = pc.list_value_length(lists).to_numpy()
    rows = np.flatnonzero(lengths)
    width = width or int(lengths[rows[:1]].sum())
    misfits = rows[lengths[rows] != width]
    if len(misfits):
        row = misfits[0]
        cause = f"the vector in row {rows_before + row + 1} has {lengths[row]} numbers, but earlier ones have {width}"
        raise Error(cause, "Give every vector the same width.", where=location)
    block = np.full((len(lists), width), np.nan, np.float32)
    block[rows] = lists.flatten().to_numpy(zero_copy_only=False).reshape(len(rows), width)
    return block
