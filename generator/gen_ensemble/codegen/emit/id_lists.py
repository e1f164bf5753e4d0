"""Columns that list items, for `exclude`, `like` and as sources."""

from __future__ import annotations

import difflib

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.relation import Relation
from gen_ensemble.codegen.facts import cohesion
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.pairs import Pairs
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.lookup import find_keys
from gen_ensemble.codegen.kernels.segments import Groups, sort_order
from gen_ensemble.codegen.request import Request
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.data.columns import INT64, STRING, TypeHint
from gen_ensemble.errors import Key, SpecError, located_at


class IdLists:
    def __init__(self, context: EmitContext, users: Relation, catalog: Catalog) -> None:
        self._context = context
        self._users = users
        self._catalog = catalog
        self._columns: dict[str, Column] = {}

    def read(self, name: str, key: Key) -> Column:
        """Returns, for each of the request's rows, its items' rows of the catalog. An unknown item has -1."""
        if name not in self._columns:
            with located_at(key):
                self._columns[name] = self._read(name, key)
        return self._columns[name]

    def _read(self, name: str, key: Key) -> Column:
        tables = self._users.request_tables
        ids = self._catalog.keys
        item = self._catalog.key_field
        known = self._users.known_columns
        if name not in (*known, item.name):  # It may be a slip for a table's column.
            close = difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean {close[0]}?" if close else ""
            note = f"No artifact tells of {name}, so each request must carry it, as a list of ids.{hint}"
            self._context.notes.append(note)
        column = tables.smallest(name, self._type_hint(name, may_be_one=key[-1] == "like"))
        if (column.dtype == STRING) != (ids.dtype == STRING):
            cause = f"{name} holds {column.type}, but the catalogue's ids are {item.type}, so none would match"
            raise SpecError(cause, "Give it the items' own ids.", key=key)
        tables.check_keys(name, ids)
        tables.suggest(name, ids[:64].tolist())
        rows = column.computed(find_keys(column, ids, 0, -1, -1))
        if (table := tables.tables.get(tables.supplier(name) or "")) and not table.gives_lists:
            found, *nulls = table.arrays([rows.values, *filter(None, [column.nulls])])
            if found.max(initial=-1) < 0 and found.size > sum(mask.sum() for mask in nulls):
                cause = f"{name} of the table {table.name} holds no id of the catalogue"
                raise SpecError(cause, "Save it as lists of the items' own ids.", key=key)
        return rows.joined()

    def _type_hint(self, name: str, may_be_one: bool) -> TypeHint:
        tables = self._users.request_tables
        types = self._context.column_types
        item = self._catalog.key_field
        if name not in (*tables.fields, *tables.suppliers, *types.declared):
            # A text sample shows every column as one text, which would match no item.
            is_list = name != item.name
            if may_be_one and name in types.names:
                is_list = bool(types.sampled.get(name, TypeHint()).is_list)
            return TypeHint(item.type, types.says_list(name, default=is_list))
        supplier = tables.supplier(name)
        if supplier in tables.live and tables.sources[str(supplier)].schema[name].type is None:
            return TypeHint(item.type, types.says_list(name, default=True))
        return TypeHint(fallback=item.type)

    def pairs(self, column: Column, users: RowSpace) -> Pairs:
        """A user who is a group has the items of all its rows."""
        owners = cell_owners(column, result_of_each(self._context.request, users, ("retrieve",)))
        pairs = Pairs(owners, column.values.reshape(-1))
        pairs = pairs.where((pairs.users >= 0) & (pairs.items >= 0))
        return pairs.take(sort_order(pairs.users)) if users.position else pairs


def cell_owners(column: Column, row_owners: Value) -> Value:
    """Repeats each row's owner for every value that the column has in that row."""
    if column.offsets:
        return row_owners.take(ragged.owners(column.offsets))
    if column.inner != (1,):
        return row_owners.unsqueeze(1).op("Expand", column.values.op("Shape", dtype=INT64)).reshape(-1)
    return row_owners


def result_of_each(request: Request, rows: RowSpace, key: Key) -> Value:
    """Returns, for each request row, the one of `rows` that it belongs to, or -1."""
    if rows.position is None:
        return rows.count.arange()
    batching = cohesion(request.graph.facts([rows.count.name]), request.fields)
    if rows.keys and (batching.indivisible or not batching.grouped_by):
        cause = "the workflow groups by a computed key, so a result's history cannot be traced"
        raise SpecError(cause, "Remove this key.", key=key)
    groups = rows.root.count.arange()
    if rows.keys:
        groups = Groups.by([request.as_sent(name, TypeHint()) for name in batching.grouped_by]).index
    return ragged.scatter(groups.size(), groups.take(rows.position), rows.count.arange(), "max", -1).take(groups)
