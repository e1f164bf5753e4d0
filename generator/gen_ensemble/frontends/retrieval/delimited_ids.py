"""Refuses text such as `A,B,C` where a list of item ids is needed, since as one id it would match nothing."""

from __future__ import annotations

import json
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import Array, TypeHint
from gen_ensemble.data.inference import text_cells
from gen_ensemble.errors import Key, SpecError
from gen_ensemble.frontends.artifacts import Artifacts
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.tree import Reference
from gen_ensemble.spec.retrieve import RetrieveSpec

# The likeliest come first.
_SEPARATORS = "|,;\t\n^:/+& "


def check_lists(retrieve: RetrieveSpec, artifacts: Artifacts, ids: Array) -> None:
    """Checks the columns that retrieval uses as lists, in the table or the sample that has them."""
    lists: dict[str, Key] = dict.fromkeys(retrieve.exclude, ("retrieve", "exclude"))
    for name, source in retrieve.sources.items():
        for kind, column in (("column", source.column), ("like", source.like)):
            if column:
                lists[column] = ("retrieve", "sources", name, kind)
    for name, key in lists.items():
        if location := _unsplit_file(name, artifacts):
            tables = (table for table in artifacts.tables.values() if name in table.columns)
            stored_name = next((table.stored_name(name) for table in tables), name)
            _refuse_delimited(text_cells(location, stored_name), location, name, ids, key)
    # A table that is looked up `by` a list makes lists of single values.
    maybe_lists = {column for table in artifacts.tables.values() if table.by for column in table.columns}
    for name in (name for name in _searched(retrieve.where) if name not in maybe_lists):
        if _unsplit_file(name, artifacts) and not artifacts.column_types.says_list(name, default=False):
            raise SpecError(
                f"{name} follows `in`, and holds one value for each row rather than a list",
                f'To split its text, add `inputs: {{{name!r}: {{separator: "|"}}}}`, with what divides it.',
                key=("retrieve", "where"),
            )


def _searched(condition: str | None) -> list[str]:
    """The columns that follow `in`."""
    try:
        calls = parse(condition).calls("isin") if condition else []
    except Invalid:  # compiling it reports that
        return []
    return [call.children[-1].name for call in calls if isinstance(call.children[-1], Reference)]


def _unsplit_file(name: str, artifacts: Artifacts) -> str | None:
    """The file that has this column, unless the column is a list there or has a separator."""
    for table in artifacts.tables.values():
        if name in table.columns:
            return None if table.store or table.schema[name].is_list else table.location
    column_types = artifacts.column_types
    shown = column_types.sampled.get(name)
    is_list = column_types.separator(name) or column_types.declared.get(name, TypeHint()).is_list
    return None if shown is None or shown.is_list or is_list else artifacts.sample


def _refuse_delimited(chunks: Iterable[pa.Array], location: str, name: str, ids: Array, key: Key) -> None:
    """A cell is such a list if it is no id itself, and splitting it gives one."""
    known = pa.array(ids).cast(pa.string())
    for cells in chunks:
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
