"""Lets the columns that the pipeline itself computes be read wherever a raw column can."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.expressions.compile import Finder
from gen_ensemble.codegen.request import converted
from gen_ensemble.codegen.resolver import Resolver
from gen_ensemble.data.columns import Array, TypeHint
from gen_ensemble.errors import located_at
from gen_ensemble.ir.expressions.formulas import formula
from gen_ensemble.ir.expressions.tree import Reference, Tree
from gen_ensemble.ir.suppliers import Feature


@dataclass(frozen=True)
class ColumnRead:
    """A raw column that a model, a rule or a feature has read, and that `explain` shows if it is served."""

    name: str
    column: Column


def noted(name: str, column: Column) -> Column:
    column.values.graph.annotate(ColumnRead(name, column))
    return column


class ComputedColumns:
    """A `Resolver` with the sources' columns, the models' outputs and the features that only these rows decide."""

    def __init__(
        self,
        raw: Resolver,
        rows: RowSpace,
        columns: Mapping[str, Column],
        features: Sequence[Feature],
        compile_for_rows: Callable[[Tree, Finder], Column],
    ) -> None:
        self.graph = raw.graph
        self._raw = raw
        self._rows = rows
        self._columns = dict(columns)
        self._features = {feature.name: feature for feature in features}
        self._compile = compile_for_rows
        self.names = {*self._columns, *self._features}

    def column(self, name: str, wanted: TypeHint) -> Column:
        if name not in self.names:
            return self._raw.column(name, wanted)
        return converted(self.as_sent(name, wanted), name, wanted.type)

    def as_sent(self, name: str, wanted: TypeHint) -> Column:
        if name not in self.names:
            return self._raw.as_sent(name, wanted)
        if name not in self._columns:
            self._columns[name] = self._feature(self._features[name])
        return self._columns[name].within(self._rows)

    def _feature(self, feature: Feature) -> Column:
        def find(reference: Reference) -> Column | None:
            is_column = reference.name in feature.reads
            return (
                noted(reference.name, self.as_sent(reference.name, TypeHint()).within(self._rows))
                if is_column
                else None
            )

        with formula(str(feature.tree), feature.spec_key), located_at(feature.spec_key):
            return self._compile(feature.tree, find)

    def aligned(self, columns: Sequence[Column], at_build: bool) -> list[Column]:
        columns = self._raw.aligned(columns, at_build)
        if any(column.rows.count is self._rows.count for column in columns):
            return [column.within(self._rows) for column in columns]
        return columns

    def broadcast(self, column: Column) -> Column:
        return self._raw.broadcast(column)

    def suggest(self, source: str | None, values: Sequence[Any], longest: int | None = None) -> None:
        self._raw.suggest(source, values, longest)

    def check_keys(self, source: str | None, keys: Array) -> None:
        self._raw.check_keys(source, keys)
