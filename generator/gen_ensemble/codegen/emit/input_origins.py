"""Tells a framework where a model's columns come from, which decides whose fault a missing value is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.relation import Relation
from gen_ensemble.codegen.evaluate import Stub
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.subgraph import reads
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.codegen.tables.materialized import MaterializedTable, stored_values
from gen_ensemble.ir import plan
from gen_ensemble.ir.suppliers import columns_of, decided_by


@dataclass(frozen=True)
class RelationOrigins:
    """The `InputOrigins` of a model that reads these rows."""

    context: EmitContext
    rows: Relation

    def is_supplied(self, name: str, column: Column) -> bool:
        sent = self.context.request.fields
        if column.source in sent:
            return False
        if self.rows.features and name in self.rows.features.outputs:
            return column.may_lack_a_code or self._reads_a_lookup(column)
        return name not in sent

    def holds_vectors(self, column: Column) -> bool:
        if not column.offsets or column.dtype.kind != "f" or column.of_events or column.longest:
            return False
        for table in self._packaged_tables():
            field = table.fields.get(column.source or "")
            if field and (offsets := table.own(field).offsets):
                (lengths,) = table.arrays([ragged.lengths(offsets)])
                return len(np.unique(lengths[lengths > 0])) == 1
        return False

    def may_be_unknown(self, column: Column) -> bool:
        if column.source not in self.context.request.fields or column.offsets or column.inner != (1,):
            return False
        return column.source in self.rows.request_tables.keys or bool(list(self.context.plan.nodes(plan.Union)))

    def real_columns(self) -> set[str]:
        given = {column for table in self._packaged_tables() for column in table.source.columns}
        given.update(name for name in self.context.request.fields if name in self.context.samples.columns)
        features = [*self.rows.request_tables.features.values(), *self.rows.pair_features]
        if self.rows.pairs and self.rows.pairs.candidates:
            features += self.rows.pairs.candidates.catalog.lookups.features.values()
        return {*given, *columns_of(decided_by(given, features))}

    def _packaged_tables(self) -> Iterator[MaterializedTable]:
        for tables in self.context.tables:
            if isinstance(tables, Catalog):
                yield tables
                yield from tables.lookups.tables.values()
            else:
                yield from tables.tables.values()

    def _reads_a_lookup(self, column: Column) -> bool:
        """Returns whether a table or a source decides where an encoder's output is null or empty."""
        graph = self.context.graph
        wanted = [part.name for part in (column.null, column.offsets) if part]
        if not wanted:
            return False
        looked_up = set(stored_values(graph))
        looked_up.update(name for stub in graph.annotations(Stub) for name in graph.calls[stub.call].node.output)
        looked_up.update(computed.values.name for computed in self.rows.computed.values())
        # Tables also decide which candidates there are, and that says nothing about a column.
        nodes = graph.live_nodes(wanted, {*looked_up, *_row_numbers(column.rows)})
        return not looked_up.isdisjoint([*wanted, *(name for node in nodes for name in reads(node))])


def _row_numbers(rows: RowSpace | None) -> Iterator[str]:
    while rows:
        yield from (value.name for value in (rows.count, rows.index) if value)
        rows = rows.parent
