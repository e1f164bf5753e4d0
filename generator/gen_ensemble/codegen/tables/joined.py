"""A table that is looked up by a key."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.kernels.lookup import find_keys
from gen_ensemble.codegen.probes import expose
from gen_ensemble.codegen.tables.materialized import MaterializedTable
from gen_ensemble.data.columns import STRING, Array, Field, type_name
from gen_ensemble.errors import SpecError


@dataclass(frozen=True)
class Key:
    """The column whose values are looked up, and the table's own in the type that they are read in."""

    column: Column
    field: Field
    # Is told the table's keys.
    know: Callable[[Array], None]


class JoinedTable(MaterializedTable):
    def __init__(
        self, name: str, stage: str, location: str, refuses: bool, key: Callable[[], Key], graph: Graph, scratch: Path
    ) -> None:
        super().__init__(stage, location, graph, scratch)
        self.name, self._refuses, self._key = name, refuses, key
        self.rows = replace(self.rows, join=self._join)

    @functools.cached_property
    def key(self) -> Key:
        return self._key()

    @property
    def key_field(self) -> Field:
        return self.key.field

    @property
    def found(self) -> Column:
        """Whether it has the key of each of the request's rows."""
        self.is_used = True
        return self._index.computed(self._index.values < len(self.keys))

    @functools.cached_property
    def _index(self) -> Column:
        """For each of the request's rows, the table's. An unknown key gets the one after the last."""
        column, name, unknown = self.key.column, self.key.field.name, len(self.keys)
        if column.offsets or column.inner != (1,):
            cause = f"{name} is a list, and a table is looked up by one value for each row"
            raise SpecError(cause, "Send one row for each element.", key=("tables", self.name, "key"))
        if (column.dtype == STRING) != (self.keys.dtype == STRING):
            raise SpecError(
                f"{name} is {column.type}, but the table's keys are {type_name(self.keys.dtype)}, so none would match",
                "Save the table with keys of the same type.",
                key=("tables", self.name, "key"),
            )
        self.key.know(self.keys)
        # Where the key comes from another table, this is looked up at build time too.
        found = column.computed(find_keys(column, self.keys, 0, unknown, unknown))
        column.note_lookup(name, self.stage, found.values, range(unknown))
        index = found.joined()
        if not self._refuses:
            return index
        message = f"{name} must be a key of the table {self.name}"
        return index.computed(index.values.unless(index.values.equals(unknown), message))

    def _join(self, column: Column) -> Column:
        found = self.at(column, self._index)
        if self.is_raw(column):
            expose(self.stage, str(column.source), found)
            expose(self.stage, self.key.field.name, self.key.column.joined())
        return found
