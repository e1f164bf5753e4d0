"""The catalogue as its files have it, joined in Arrow."""

from __future__ import annotations

import pyarrow as pa

from gen_ensemble.columns import Array, Field
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.tables.catalogue import Catalogue
from gen_ensemble.verify.tables import Joiner, cells_at, read_columns


class Listing:
    def __init__(self, catalogue: Catalogue) -> None:
        self._fields = catalogue.fields
        self._own = read_columns(catalogue.location, list(catalogue.fields.values()))
        tables = catalogue.lookups.used().values()
        self._joined = {name: joiner for joiner in map(Joiner, tables) for name in joiner.fields}
        self.names = [*self._own, *self._joined]

    def field(self, name: str) -> Field:
        return self._fields[name] if name in self._own else self._joined[name].fields[name]

    def at(self, name: str, rows: Array) -> Tensors:
        if name in self._own:
            return cells_at(self._own[name], self._fields[name], pa.array(rows))
        joiner = self._joined[name]
        return joiner.join(self.at(joiner.key.name, rows), [name])[name]
