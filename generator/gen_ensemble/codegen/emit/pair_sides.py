"""How the columns of users and of items reach their pairs: by a gather, and text and lists as integer codes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar, cast

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.evaluate import Computation
from gen_ensemble.codegen.expressions.compile import Finder
from gen_ensemble.codegen.expressions.lists import list_offsets
from gen_ensemble.codegen.expressions.matching import as_codes, comparable
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.lookup import find_keys
from gen_ensemble.codegen.kernels.membership import StoredLists
from gen_ensemble.codegen.tables.candidates import UserItemResolver
from gen_ensemble.codegen.tables.materialized import MaterializedTable
from gen_ensemble.data.columns import INT32, INT64, Array, DType, TypeHint
from gen_ensemble.ir.expressions.tree import Tree

T = TypeVar("T")


@dataclass(frozen=True)
class PairRows:
    # 1-D: each pair's user, by a number that never decreases.
    users: Value
    # Each pair's row of the catalogue.
    items: Column
    # Gives, for these pairs, a column that no part holds.
    find: Finder
    # Subtrees that the caller has computed for these pairs.
    computed: Mapping[Tree, Column] = field(default_factory=dict)

    @property
    def rows(self) -> RowSpace:
        return self.items.rows

    def has(self, column: Column) -> bool:
        """Whether a column has a row for each pair."""
        return column.rows.count is self.rows.count


class PairSides:
    """Takes columns of the users, of the catalogue, or of the pairs themselves."""

    def __init__(self, sides: UserItemResolver, users: RowSpace) -> None:
        self.catalogue = sides.catalog
        self.is_item = sides.is_item
        self._user_tables = sides.users
        self._users = users
        self._kept: dict[tuple[object, ...], object] = {}
        # By a list of the users that a table holds: that table, and the column on its rows.
        self._in_tables: dict[Column, tuple[MaterializedTable, Column]] = {}

    def note_name(self, lists: Column, name: str) -> None:
        """Says which raw column a list of the users is. A table's is coded in the build, so its text is never read."""
        stored = self._user_tables.smallest(name, TypeHint())
        for table in self._user_tables.tables.values():
            if stored.rows is table.rows:
                self._in_tables[lists] = table, stored

    def is_stored(self, column: Column) -> bool:
        """Whether the build knows all the values that a column can have."""
        return self.is_item(column) or column in self._in_tables

    def owners(self, column: Column, pairs: PairRows) -> Value:
        """Each pair's row of a column, as a 1-D value."""
        if self.is_item(column):
            return pairs.items.values.reshape(-1)
        return pairs.rows.count.arange() if pairs.has(column) else pairs.users

    def spread(self, column: Column, pairs: PairRows) -> Column:
        if self.is_item(column):
            return self.catalogue.at(column, pairs.items)
        return column if pairs.has(column) else column.take(pairs.users, pairs.rows)

    def flat(self, column: Column, pairs: PairRows) -> Value:
        """Each pair's integer, as 1-D int64."""
        return self.spread(column, pairs).values.reshape(-1).cast(INT64)

    def coded(self, left: Column, right: Column, dtype: DType, pairs: PairRows) -> tuple[Column, Column, Value]:
        """Both as codes that are equal where their values are, with -1 for what equals nothing. Also a bound, `[1]`."""
        stored = next(filter(self.is_item, (left, right)), None)
        if stored is None:
            (left, right), code_count = as_codes(left, right, dtype=dtype)
            return left, right, code_count
        # The request's side goes first, since the earlier lookups of a graph get the quicker tables.
        coded = {
            column: self.codes_among(column, stored, dtype, pairs) for column in sorted((left, right), key=self.is_item)
        }
        return coded[left], coded[right], self.code_count(stored, dtype)

    def codes_among(self, column: Column, stored: Column, dtype: DType, pairs: PairRows) -> Column:
        """Each value's number among the distinct values of `stored`, which the build knows, or -1."""

        def codes() -> Column:
            dictionary = self._dictionary(stored, dtype)
            cells = self._in_tables[column][1] if column in self._in_tables else column
            found = cells.computed(find_keys(comparable(cells, dtype), dictionary, 0, -1, -1).cast(INT32))
            return found if cells is column else found.within(self._users)

        return self.once(("codes", stored, dtype), column, pairs, codes)

    def code_count(self, stored: Column, dtype: DType) -> Value:
        return self.catalogue.graph.constant([len(self._dictionary(stored, dtype))])

    def stored_lists(self, lists: Column, dtype: DType, pairs: PairRows) -> StoredLists:
        """A list column of the catalogue, in the codes that `codes_among` gives for it."""

        def store() -> StoredLists:
            codes = self.codes_among(lists, lists, dtype, pairs).values
            elements, lengths = self.catalogue.arrays([codes, ragged.lengths(list_offsets(lists))])
            return StoredLists(elements, lengths, len(self._dictionary(lists, dtype)))

        stored = self.once(("lists", dtype), lists, pairs, store)
        self.catalogue.note_reading(lists, stored.starts(self.owners(lists, pairs)), pairs.items)
        return stored

    def _dictionary(self, column: Column, dtype: DType) -> Array:
        """The distinct values of a column that the build knows."""

        def distinct() -> Array:
            table, stored = self._in_tables.get(column, (self.catalogue, column))
            cells = comparable(stored, dtype)
            chunks = []
            for values, *nulls in table.stream(Computation([cells.values, *filter(None, [cells.nulls])])):
                values = values[~nulls[0]] if nulls else values.ravel()
                # Adding zero makes one value of 0.0 and -0.0.
                chunks.append(_distinct(values + 0.0 if dtype.kind == "f" else values))
            return _distinct(np.concatenate(chunks))

        return self._keep(("dictionary", column, dtype), distinct)

    def once(self, purpose: tuple[object, ...], column: Column, pairs: PairRows, compute: Callable[[], T]) -> T:
        """Computes something of a column. If that is one side's, the result is kept for all later pairs."""
        return compute() if pairs.has(column) else self._keep((*purpose, column), compute)

    def _keep(self, key: tuple[object, ...], compute: Callable[[], T]) -> T:
        if key not in self._kept:
            self._kept[key] = compute()
        return cast(T, self._kept[key])


def _distinct(values: Array) -> Array:
    return np.asarray(pa.array(values).unique().to_numpy(zero_copy_only=False), values.dtype)
