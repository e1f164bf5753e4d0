"""What adds raw columns to some rows: tables, and the features that a spec computes from other raw columns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gen_ensemble.data.columns import Array
from gen_ensemble.errors import Key
from gen_ensemble.ir.artifacts import TableSource
from gen_ensemble.ir.expressions.tree import Tree, known_name


@dataclass(frozen=True)
class Feature:
    name: str
    tree: Tree
    # The columns in the tree.
    reads: tuple[str, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def spec_key(self) -> Key:
        return ("features", self.name)


@dataclass(frozen=True)
class Known:
    """The column `known(NAME)`: whether every table and vocabulary that NAME keys has its value."""

    column: str
    # It returns the keys of each vocabulary that encodes the column.
    vocabularies: Callable[[], Sequence[Array]]
    # Where the spec first uses it.
    spec_key: Key

    @property
    def name(self) -> str:
        return known_name(self.column)

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name,)


Supplier = TableSource | Feature | Known
S = TypeVar("S", bound=Supplier)


def decided_by(columns: Collection[str], suppliers: Iterable[S]) -> list[S]:
    """Returns the suppliers that read nothing but these columns and each other's."""
    return _reached(columns, suppliers, all)


def depending_on(columns: Collection[str], suppliers: Iterable[S]) -> list[S]:
    """Returns the suppliers that read any of these columns, directly or through each other."""
    return _reached(columns, suppliers, any)


def _reached(columns: Collection[str], suppliers: Iterable[S], needs: Callable[[Iterable[bool]], bool]) -> list[S]:
    remaining = list(suppliers)
    reached: list[S] = []
    available = set(columns)
    while ready := [supplier for supplier in remaining if needs(name in available for name in supplier.reads)]:
        reached += ready
        remaining = [supplier for supplier in remaining if supplier not in ready]
        available.update(columns_of(ready))
    return reached


def columns_of(suppliers: Iterable[Supplier]) -> list[str]:
    return [column for supplier in suppliers for column in supplier.columns]


def tables_among(suppliers: Iterable[Supplier]) -> list[TableSource]:
    return [supplier for supplier in suppliers if isinstance(supplier, TableSource)]


def features_among(suppliers: Iterable[Supplier]) -> list[Feature]:
    return [supplier for supplier in suppliers if isinstance(supplier, Feature)]


def is_live(supplier: Supplier) -> bool:
    return isinstance(supplier, TableSource) and supplier.store is not None
