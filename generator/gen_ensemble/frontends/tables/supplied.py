"""Which columns a table of the spec supplies."""

from __future__ import annotations

from collections.abc import Collection

from gen_ensemble.errors import Problems, SpecError, suggest
from gen_ensemble.spec.schema import TableSpec


def supplied_columns(name: str, table: TableSpec, location: str, present: Collection[str]) -> list[str]:
    """Returns its `columns`, or else all but its key, after checking that it has them."""
    problems = Problems()
    for key, columns in (("key", [table.key]), ("columns", table.columns or ())):
        for column in columns:
            if column not in present:
                cause = f"{location} has no column {column}"
                problems.add(SpecError(cause, suggest(column, present), key=("tables", name, key)))
    problems.raise_any()
    return [column for column in (present if table.columns is None else table.columns) if column != table.key]
