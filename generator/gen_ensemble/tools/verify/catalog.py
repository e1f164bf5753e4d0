"""The catalogue as its files have it, joined in Arrow."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.tools.verify.features import ReferenceFeatures
from gen_ensemble.tools.verify.formulas.cells import Cells
from gen_ensemble.tools.verify.raw_columns import stored_cells, with_tables
from gen_ensemble.tools.verify.tables import Joiner, cells_at, read_columns


class Listing:
    def __init__(self, catalog: Catalog, features: ReferenceFeatures) -> None:
        self._catalog = catalog
        self._own = read_columns(catalog.source, list(catalog.fields.values()))
        joiners = [Joiner(table) for table in catalog.lookups.used().values()]
        self._find = with_tables(self._own_column, joiners, features)
        # The columns that are read from files.
        self.names = [*self._own, *(name for joiner in joiners for name in joiner.fields)]

    def _own_column(self, name: str) -> Cells | None:
        if name not in self._own:
            return None
        field = self._catalog.fields[name]
        return stored_cells(cells_at(self._own[name], field, pa.array(np.arange(len(self._catalog.keys)))), field)

    def column(self, name: str) -> Cells | None:
        """Returns a column that the item alone decides, for every row of the catalogue."""
        return self._find(name) if name in self._catalog.columns else None
