"""The items that can be retrieved. To the tables that it keys, the catalogue is what the request is to the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.tables.lookups import JoinedTables, TableSource, keyed_by, supplied
from gen_ensemble.codegen.tables.materialized import MaterializedTable
from gen_ensemble.data.columns import Array, Field, TypeHint
from gen_ensemble.errors import SpecError, suggest
from gen_ensemble.repository.stages import CANDIDATES, CATALOG_STAGE


class Catalog(MaterializedTable):
    has_null_row = False

    def __init__(
        self,
        name: str,
        offers: Mapping[str, TableSource],
        describe: Callable[[str, TypeHint, TypeHint], Field],
        graph: Graph,
        scratch: Path,
        precompute: bool,
    ) -> None:
        """`name` is that of its own offer."""
        self._offer, self._describe = offers[name], describe
        super().__init__(CATALOG_STAGE, self._offer.location, graph, scratch / "own")
        self.name, self.item = name, self._offer.key
        self._own = [self.item, *supplied(name, self._offer)]
        # All that the item decides at build time, and the other tables that this takes.
        keyed, gained = keyed_by(self._own, {n: one for n, one in offers.items() if n != name and not one.store})
        self.columns = [*self._own, *gained]
        self.lookups = JoinedTables(self, keyed, describe, scratch, precompute, CATALOG_STAGE)
        # What it decides through a live table, which is known only once there are candidates.
        late, self.late_columns = keyed_by(
            self.columns, {n: one for n, one in offers.items() if n not in (name, *keyed)}
        )
        self.late_lookups = functools.partial(
            JoinedTables, offers=late, describe=describe, scratch=scratch / "late", precompute=False, place=CANDIDATES
        )
        taken = describe(self.item, TypeHint(), self._offer.shown[self.item]).type
        self.ids = self.as_sent(self.item, TypeHint(self._offer.key_type(taken)))
        self.ids = replace(self.ids, null=None)
        if self.ids.offsets:
            raise SpecError(f"{self.item} is a list", "Name the items' id.", key=("retrieve", "item"))

    @property
    def key_field(self) -> Field:
        return self.fields[self.item]

    def as_sent(self, name: str, wanted: TypeHint) -> Column:
        if name not in self._own:
            raise SpecError(
                f"{name} is needed of each item, and the catalogue lacks it",
                f"{suggest(name, self.columns)}\nAn item model takes only what the item decides. To feed an input "
                f"a constant, add `inputs: {{{name!r}: {{value: ...}}}}` to it.",
                key=("model",),
            )
        return self.own(self.fields.get(name) or self._describe(name, wanted, self._offer.shown[name]))

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        """No rows are generated for it."""

    def prefer(self, source: str, values: Sequence[Any]) -> None:
        """Likewise."""

    def check_keys(self, source: str | None, keys: Array) -> None:
        """It has no null markers that a key could be mistaken for."""
