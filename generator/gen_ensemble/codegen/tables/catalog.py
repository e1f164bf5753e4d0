"""The catalog: the table of all items that can be returned. Other tables are joined to it at build time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.tables.lookups import JoinedTables, TableSetup
from gen_ensemble.codegen.tables.materialized import MaterializedTable
from gen_ensemble.data.columns import Field, TypeHint
from gen_ensemble.errors import SpecError, suggest
from gen_ensemble.ir.artifacts import TableSource
from gen_ensemble.ir.suppliers import Supplier, columns_of
from gen_ensemble.repository.stages import CATALOG_STAGE


class Catalog(MaterializedTable):
    has_null_row = False

    def __init__(
        self,
        source: TableSource,
        joined: Sequence[Supplier],
        setup: TableSetup,
        graph: Graph,
        precomputed: bool,
        vocabulary_field: Field | None = None,
    ) -> None:
        """`vocabulary_field` is given where the items are a vocabulary's, whose ids have that type."""
        super().__init__(source, CATALOG_STAGE, graph, setup.scratch / "own")
        self._describe = setup.describe
        self.item = source.key
        self.origin = f"the table {self.name}" if self.name else "the embeddings"
        # These are all the columns that the item decides at build time.
        self.columns = [self.item, *columns_of([source, *joined])]
        self.lookups = JoinedTables(self, joined, setup, precomputed, CATALOG_STAGE)
        if vocabulary_field:
            self.origin = "the model"
            ids = self.own(vocabulary_field)
        else:
            taken = setup.describe(self.item, TypeHint(), source.schema[self.item]).type
            ids = self.as_sent(self.item, TypeHint(source.key_type(self.item, taken)))
        if ids.offsets:
            raise SpecError(f"{self.item} is a list", "Name the items' id.", key=("retrieve", "item"))
        self.ids = replace(ids, null=None)

    @property
    def key_field(self) -> Field:
        return self.fields[self.item]

    @property
    def key_fields(self) -> Sequence[Field]:
        return [self.key_field]

    def as_sent(self, name: str, wanted: TypeHint) -> Column:
        if name != self.item and name not in self.source.columns:
            raise SpecError(
                f"{name} is needed of each item, and the catalogue lacks it",
                f"{suggest(name, self.columns)}\nAn item model takes only what the item decides. To feed an input "
                f"a constant, add `inputs: {{{name!r}: {{value: ...}}}}` to it.",
                key=("model",),
            )
        return self.own(self.fields.get(name) or self._describe(name, wanted, self.source.schema[name]))
