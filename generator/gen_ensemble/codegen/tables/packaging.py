"""Packs the tables that the finished graph reads, and tells the user what each supplies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.codegen.tables.joined import JoinedTable
from gen_ensemble.codegen.tables.live import LiveTable
from gen_ensemble.codegen.tables.lookups import JoinedTables
from gen_ensemble.errors import listing


@dataclass(frozen=True)
class UsedTables:
    # One file may be here twice: joined to the request's rows, and to the catalog's.
    packaged: Sequence[JoinedTable | Catalog]
    live: Sequence[LiveTable]


def package_tables(opened: Iterable[JoinedTables | Catalog], names: Iterable[str], notes: list[str]) -> UsedTables:
    """Call it once the graph has all its outputs. `names` are those of all the tables that the plan joins."""
    packaged: list[JoinedTable | Catalog] = []
    live: list[LiveTable] = []
    for tables in opened:
        if isinstance(tables, Catalog):
            packaged.append(tables)
        else:
            packaged += tables.used().values()
            live += [table for table in tables.live.values() if table.needed()]
    for table in packaged:
        table.pack()
        notes.append(_packaged_note(table))
    for live_table in live:
        notes += _live_notes(live_table)
    used = {*(table.name for table in packaged), *(table.name for table in live)}
    unused = [name for name in dict.fromkeys(names) if name not in used]
    notes += [f"Nothing needs a column of the table {name}, so it is left out." for name in unused]
    return UsedTables(packaged, live)


def _packaged_note(table: JoinedTable | Catalog) -> str:
    columns = listing(table.fields) or "only its keys"
    if isinstance(table, JoinedTable):
        columns += " as lists" if table.gives_lists else ""
        return f"The table {table.name} supplies {columns}, by {table.key_name}, from {table.row_count:,} rows."
    return f"The catalogue has the {len(table.keys):,} items of {table.origin}, with {columns}."


def _live_notes(table: LiveTable) -> list[str]:
    columns = [field.name for field in table.needed()]
    notes = [
        f"The live table {table.name} supplies {listing(columns)}, by {table.key_name}. The build did not read it."
    ]
    if undated := [name for name in columns if table.max_age(name) is None]:
        notes.append(
            f"Nothing tells when the values of {listing(undated)} expire, so they are served at any age. "
            f"Give `tables.{table.name}.feast` a `repo`, or their view's ttl as `max_age`, which may be `none`."
        )
    return notes
