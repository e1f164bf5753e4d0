"""Which columns a table of the spec supplies, and under which names."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from gen_ensemble.data.columns import TypeHint
from gen_ensemble.errors import Problems, SpecError, suggest
from gen_ensemble.ir.artifacts import TableSource
from gen_ensemble.spec.schema import TableSpec


def renamed(name: str, table: TableSpec, location: str, present: Collection[str]) -> dict[str, str]:
    """Returns the stored name of each column, by the name that it has after `rename`."""
    for stored in table.rename:
        if stored not in present:
            cause = f"{location} has no column {stored}"
            raise SpecError(cause, suggest(stored, present), key=("tables", name, "rename", stored))
    stored_names: dict[str, str] = {}
    for stored in present:
        column = table.rename.get(stored, stored)
        if column in stored_names:
            cause = f"{stored_names[column]} and {stored} would both be named {column}"
            raise SpecError(cause, "Give one of them another name.", key=("tables", name, "rename"))
        stored_names[column] = stored
    return stored_names


def table_source(
    name: str, table: TableSpec, location: str, stored_names: Mapping[str, str], shown: Mapping[str, TypeHint]
) -> TableSource:
    """`stored_names` and `shown` tell of each column, by the name that it has after `rename`."""
    _require_columns(name, table, location, shown)
    # Under `by` and a prefix, a file's key has a name of its own, and is null where the table lacks the row.
    hidden = () if table.by and table.prefix and table.path else table.keys
    listed = shown if table.columns is None else table.columns
    supplied = {table.prefix + column: column for column in listed if column not in hidden}
    for column in supplied.keys() & table.keys:
        cause = f"with this prefix, {supplied[column]} would be named like the key, {column}"
        raise SpecError(cause, "Choose another prefix, or `rename` that column.", key=("tables", name, "prefix"))
    own_names = {key: key for key in table.keys} | supplied
    return TableSource(
        name,
        location,
        table.keys,
        list(supplied),
        {column: shown[own] for column, own in own_names.items()},
        refuses_unknown_keys=table.missing == "refuse",
        by=table.by_columns,
        stored_names={column: stored_names[own] for column, own in own_names.items()},
    )


def _require_columns(name: str, table: TableSpec, location: str, present: Collection[str]) -> None:
    problems = Problems()
    for key, columns in (("key", table.keys), ("columns", table.columns or ())):
        for column in columns:
            if column in present:
                continue
            remedy = suggest(column, present)
            if column in table.rename:
                remedy = f"Write its new name, {table.rename[column]}."
            elif column.removeprefix(table.prefix) in present:
                remedy = "Write it without the prefix."
            problems.add(SpecError(f"{location} has no column {column}", remedy, key=("tables", name, key)))
    problems.raise_any()
