"""The catalogue as its files have it, joined in Arrow."""

from __future__ import annotations

import pyarrow as pa

from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.data.columns import Array, Field
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.tools.verify.tables import Joiner, cells_at, read_columns


class Listing:
    def __init__(self, catalog: Catalog) -> None:
        self._fields = catalog.fields
        self._own = read_columns(catalog.source, list(catalog.fields.values()))
        tables = catalog.lookups.used().values()
        self._joined = {name: joiner for joiner in map(Joiner, tables) for name in joiner.fields}
        self.names = [*self._own, *self._joined]

    def field(self, name: str) -> Field:
        return self._fields[name] if name in self._own else self._joined[name].fields[name]

    def at(self, name: str, rows: Array) -> Tensors:
        if name in self._own:
            return cells_at(self._own[name], self._fields[name], pa.array(rows))
        joiner = self._joined[name]
        return joiner.join([self.at(key, rows) for key in joiner.reads], [name])[name]
