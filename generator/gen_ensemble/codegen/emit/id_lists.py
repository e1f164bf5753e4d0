"""Columns that list items, for `exclude` and as sources."""

from __future__ import annotations

import difflib
from dataclasses import dataclass

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.emit.sources import Sources
from gen_ensemble.codegen.indexes.pairs import Pairs
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.lookup import find_keys
from gen_ensemble.codegen.kernels.segments import sort_order
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.data.columns import STRING, TypeHint
from gen_ensemble.errors import Key, SpecError


@dataclass(frozen=True)
class Lists:
    sources: Sources
    catalog: Catalog
    notes: list[str]

    def read(self, name: str, key: Key) -> Column:
        """For each of the request's rows, its items' rows of the catalogue. An unknown item has -1."""
        raw, inputs, keys, item = self.sources.raw, self.sources.inputs, self.catalog.keys, self.catalog.key_field
        wanted = TypeHint(fallback=item.type)
        if name not in (*self.sources.known, item.name):  # it may be a slip for a table's column
            close = difflib.get_close_matches(name, self.sources.known, 1)
            hint = f" Did you mean {close[0]}?" if close else ""
            self.notes.append(f"No artifact tells of {name}, so each request must carry it, as a list of ids.{hint}")
        if name not in (*raw.fields, *raw.suppliers, *inputs.declared):
            # A text sample shows every column as one text, which would match no item.
            wanted = TypeHint(item.type, inputs.says_list(name, default=name != item.name))
        elif (supplier := raw.supplier(name)) in raw.live and self.sources.offers[str(supplier)].shown[
            name
        ].type is None:
            wanted = TypeHint(item.type, inputs.says_list(name, default=True))
        column = raw.smallest(name, wanted)
        if (column.dtype == STRING) != (keys.dtype == STRING):
            cause = f"{name} holds {column.type}, but the catalogue's ids are {item.type}, so none would match"
            raise SpecError(cause, "Give it the items' own ids.", key=key)
        raw.check_keys(name, keys)
        raw.suggest(name, keys[:64].tolist())
        rows = column.computed(find_keys(column, keys, 0, -1, -1))
        if table := raw.tables.get(raw.supplier(name) or ""):
            found, *nulls = table.arrays([rows.values, *filter(None, [column.nulls])])
            if found.max(initial=-1) < 0 and found.size > sum(one.sum() for one in nulls):
                cause = f"{name} of the table {table.name} holds no id of the catalogue"
                raise SpecError(cause, "Save it as lists of the items' own ids.", key=key)
        return rows.joined()

    def pairs(self, column: Column, users: RowSpace) -> Pairs:
        """A user who is a group has the items of all its rows."""
        owners = self.sources.result_of_each(users, ("retrieve",))
        if column.offsets:
            owners = owners.take(ragged.owners(column.offsets))
        elif column.inner != (1,):
            owners = owners.unsqueeze(1).op("Expand", column.values.op("Shape", dtype=owners.dtype)).reshape(-1)
        pairs = Pairs(owners, column.values.reshape(-1))
        pairs = pairs.where((pairs.users >= 0) & (pairs.items >= 0))
        return pairs.take(sort_order(pairs.users)) if users.position else pairs
