"""Takes a live table's columns from the rows that are scored, where they are there.

The store holds today's values, and rows from the past must be scored with those of their time.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from gen_ensemble.data.contract import Contract
from gen_ensemble.errors import Error, listing


def with_given(contract: Contract, columns: Collection[str], remote: bool = False) -> tuple[Contract, list[str]]:
    """Returns the contract under which those columns are sent, and a note on where each live table is read."""
    inputs = list(contract.inputs)
    notes = []
    for table in contract.live:
        names = [field.name for field in table.fields]
        given = [name for name in names if name in columns]
        if given and table.by_row and not remote:
            if lacking := [name for name in names if name not in given]:
                raise Error(
                    f"the input has {listing(given)} of the live table {table.name}, but not {listing(lacking)}",
                    "Give all its columns, or none to read them from the store. A mix would be of two times.",
                )
            inputs += table.fields
            notes.append(f"The live table {table.name} is taken from the input: {listing(names)}.")
            continue
        why = "a server always reads that" if remote else "it is read for each candidate"
        ignored = f" The input's {listing(given)} is not used, since {why}." if given else ""
        notes.append(f"The live table {table.name} is read from the store, as it is now.{ignored}")
    return replace(contract, inputs=tuple(inputs)), notes
