"""Tells a caller whose rows have a column that the repository's own tables supply."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from gen_ensemble.data.contract import Contract
from gen_ensemble.data.rows import column_names
from gen_ensemble.errors import listing


def ignored_column_notes(contract: Contract, given_columns: Iterable[str]) -> list[str]:
    """Case and padding do not matter, as in a file's header."""
    sent = {field.name.casefold() for field in contract.inputs}
    given = {name.strip().casefold() for name in given_columns} - sent
    by_table = defaultdict(list)
    for column, table in contract.packaged.items():
        if column.casefold() in given:
            by_table[table].append(column)
    return [
        f"The input's {listing(columns)} is not used, since the packaged table {table} supplies it. "
        f"To send it instead, leave it out of `tables.{table}.columns` and build again."
        for table, columns in by_table.items()
    ]


def warn_of_ignored_columns(contract: Contract, rows: Any) -> None:
    """A `predict` method calls this, and the warning points at that method's caller."""
    for note in ignored_column_notes(contract, map(str, column_names(rows))) if contract.packaged else ():
        warnings.warn(note, stacklevel=3)
