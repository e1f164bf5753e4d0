"""A table that is looked up by one or several key columns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.lookup import find_keys, lookup
from gen_ensemble.codegen.probes import expose
from gen_ensemble.codegen.tables.materialized import MaterializedTable
from gen_ensemble.data.columns import INT64, STRING, Array, Field, type_name
from gen_ensemble.errors import Key as SpecKey
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.ir.artifacts import TableSource


@dataclass(frozen=True)
class Key:
    """A column whose values are looked up, on the fewest rows that hold it."""

    name: str
    column: Column
    # The table's own column, in the type that it is read in.
    field: Field
    # Is told the values of the table's own column.
    know: Callable[[Array], None]
    # Moves a column from the rows of `column` to those that the table is joined to.
    broadcast: Callable[[Column], Column]


class JoinedTable(MaterializedTable):
    def __init__(
        self, source: TableSource, stage: str, find_keys: Callable[[], Sequence[Key]], graph: Graph, scratch: Path
    ) -> None:
        super().__init__(source, stage, graph, scratch)
        self._find_keys = find_keys
        self.rows = replace(self.rows, join=self._join)

    @functools.cached_property
    def looked_up_by(self) -> Sequence[Key]:
        return self._find_keys()

    @property
    def key_fields(self) -> Sequence[Field]:
        return [key.field for key in self.looked_up_by]

    @property
    def gives_lists(self) -> bool:
        """Whether each element of a list is looked up, so that its columns are lists only once they are joined."""
        return bool(self.source.by) and any(key.column.offsets for key in self.looked_up_by)

    @property
    def found(self) -> Column:
        """Whether it has the key of each of the request's rows."""
        self.is_used = True
        return self._index.computed(self._index.values < self.row_count)

    @property
    def _spec_key(self) -> SpecKey:
        return ("tables", self.name, "by" if self.source.by else "key")

    @functools.cached_property
    def _index(self) -> Column:
        """For each key that is looked up, the table's row. An unknown key gets the one after the last."""
        for key, stored in zip(self.looked_up_by, self.key_columns, strict=True):
            self._check(key, stored)
            key.know(stored)
        index = self._row_by_one_key() if len(self.looked_up_by) == 1 else self._row_by_several_keys()
        if not self.source.refuses_unknown_keys:
            return index
        message = f"{self.key_name} must be a key of the table {self.name}"
        return index.computed(index.values.unless(index.values.equals(self.row_count), message))

    def _check(self, key: Key, stored: Array) -> None:
        column = key.column
        if column.inner != (1,) or (column.offsets and not self.source.by):
            cause = f"{key.name} is a list, and a table is looked up by one value for each row"
            remedy = "Send one row for each element."
            if column.offsets:
                remedy += " Or name the list under `by`, to look each element up."
            raise SpecError(cause, remedy, key=self._spec_key)
        if (column.dtype == STRING) != (stored.dtype == STRING):
            raise SpecError(
                f"{key.name} is {column.type}, but the table's keys are {type_name(stored.dtype)}, so none would match",
                "Save the table with keys of the same type.",
                key=self._spec_key,
            )

    def _row_by_one_key(self) -> Column:
        (key,) = self.looked_up_by
        unknown = self.row_count
        # Where the key comes from another table, this is looked up at build time too.
        rows = find_keys(key.column, self.keys, 0, unknown, unknown)
        key.column.note_lookup(key.name, self.stage, rows, range(unknown))
        return key.broadcast(key.column.computed(rows))

    def _row_by_several_keys(self) -> Column:
        """Each part becomes an integer on its own rows, so that no text is copied to the rows that are joined."""
        if len(lists := [key.name for key in self.looked_up_by if key.column.offsets]) > 1:
            cause = f"{listing(lists)} are all lists, and only one list's elements can be looked up"
            raise SpecError(cause, "Give the others one value for each row.", key=self._spec_key)
        numbered = [_numbered(stored) for stored in self.key_columns]
        parts = [
            key.broadcast(key.column.computed(find_keys(key.column, distinct, 0, len(distinct), len(distinct))))
            for key, (distinct, _) in zip(self.looked_up_by, numbered, strict=True)
        ]
        cells = next((part for part in parts if part.offsets), parts[0])
        if cells.offsets:
            owners = ragged.owners(cells.offsets)
            codes = [part.values if part.offsets else part.values.reshape(-1).take(owners) for part in parts]
        else:
            codes = [part.values for part in parts]

        # Numbering the combinations again after each part keeps them below the square of the table's rows.
        # The last are distinct and numbered in the order of the file, so their numbers are the rows.
        found = codes[0]
        stored_codes = numbered[0][1]
        for code, (distinct, stored) in zip(codes[1:], numbered[1:], strict=True):
            base = len(distinct) + 1
            combinations, stored_codes = _numbered(stored_codes * base + stored)
            found = lookup(found * base + code, combinations, 0, len(combinations))
        index = cells.computed(found)
        index.note_lookup(self.key_name, self.stage, found, range(self.row_count))
        return index

    def _join(self, column: Column) -> Column:
        found = self._at_elements(column) if self._index.offsets else self.at(column, self._index)
        if self.is_raw(column):
            expose(self.stage, str(column.source), found)
            for key in self.looked_up_by:
                expose(self.stage, key.name, key.broadcast(key.column))
        return found

    def _at_elements(self, column: Column) -> Column:
        """Returns a list for each row. A column of lists gives those of all the row's elements, one after another."""
        index = self._index
        assert index.offsets
        found = self.at(column, Column(index.values.reshape(-1, 1), RowSpace(index.values.size())))
        offsets = found.offsets.take(index.offsets) if found.offsets else index.offsets
        return found.moved(lambda values: values.reshape(-1), index.rows, offsets)


def _numbered(values: Array) -> tuple[Array, Array]:
    """Returns the distinct values in the order in which they first appear, and each value's number among them."""
    # Adding zero makes one value of 0.0 and -0.0.
    encoded = pa.array(values + 0.0 if values.dtype.kind == "f" else values).dictionary_encode()
    distinct = np.asarray(encoded.dictionary.to_numpy(zero_copy_only=False), values.dtype)
    return distinct, encoded.indices.to_numpy().astype(INT64)
