"""Makes the vectors that no model gives: those in a list column, and the mean of some items' own."""

from __future__ import annotations

import math

import numpy as np

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.emit.relation import Relation
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.pairs import Pairs
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT32, INT64, STRING, Array, TypeHint
from gen_ensemble.errors import Key, SpecError, located_at, suggest
from gen_ensemble.ir.artifacts import ItemVectors


def read_vector_column(name: str, users: Relation, key: Key) -> Column:
    """Returns a user's list of numbers, on the rows of whatever supplies it."""
    tables = users.request_tables
    hint = TypeHint() if name in (*tables.fields, *tables.suppliers) else TypeHint(None, True, fallback="float32")
    with located_at(key):
        return _checked(name, tables.smallest(name, hint), key)


def listed_vector(name: str, users: Relation, rows: RowSpace, width: int, key: Key) -> Value:
    """Returns `[users, width]` float32, with NaN for an empty list."""
    tables = users.request_tables
    column = read_vector_column(name, users, key)
    assert column.offsets
    table = next((table for table in tables.tables.values() if table.rows is column.rows), None)
    if table:
        (lengths,) = table.arrays([ragged.lengths(column.offsets)])
        for row in np.flatnonzero((lengths != 0) & (lengths != width))[:1]:
            cause = (
                f"{name} holds {lengths[row]} numbers in row {row + 1} of {table.name}, but the items' vectors {width}"
            )
            raise SpecError(cause, "Give both sides the vectors of one model.", key=key)
    users.request.lengths[name] = width
    column = column.joined().within(rows)
    assert column.offsets
    offsets = column.offsets
    if table is None:
        sizes = ragged.lengths(offsets)
        message = f"{name} must hold {width} numbers, as the items' vectors do, or none"
        offsets = offsets.unless(~(sizes.equals(0) | sizes.equals(width)), message)
    return ragged.pad(column.as_float(FLOAT32), offsets, width, math.nan).shaped(-1, width)


def mean_vector(liked: Pairs, vectors: ItemVectors, catalog_size: int, users: RowSpace) -> Value:
    """Returns `[users, width]` float32, with NaN for a user who likes no item that has a vector."""
    graph = liked.users.graph
    width = vectors.values.shape[1]
    # A liked item may be one that the filters leave out of the index, so all the vectors are stored.
    vector_by_row = np.full(catalog_size, -1, INT32)
    vector_by_row[vectors.catalog_rows] = vectors.value_rows
    indices = graph.constant(vector_by_row).op("GatherElements", liked.items)
    has_vector = indices >= 0
    owners = liked.users.compress(has_vector)
    values = graph.constant(vectors.values).take(indices.compress(has_vector)).cast(FLOAT64)
    cells = owners.unsqueeze(1).op("Expand", values.op("Shape", dtype=INT64))
    sums = (
        values.like([0]).op("Expand", users.count.append([width])).op("ScatterElements", cells, values, reduction="add")
    )
    counts = ragged.scatter(users.count, owners, owners * 0 + 1, "add")
    return (sums / counts.unsqueeze(1)).cast(FLOAT32).shaped(-1, width)


def catalog_vectors(name: str, catalog: Catalog, key: Key) -> tuple[Array, Array]:
    """Returns the catalog's rows whose list is not empty, and those lists as `[items, width]` float32."""
    if name not in catalog.columns:
        raise SpecError(f"the catalogue has no column {name}", suggest(name, catalog.columns), key=key)
    column = _checked(name, catalog.lookups.as_sent(name, TypeHint()), key)
    assert column.offsets
    values, lengths = catalog.arrays([column.as_float(FLOAT32), ragged.lengths(column.offsets)])
    rows = np.flatnonzero(lengths)
    if not len(rows):
        raise SpecError(f"{name} is empty for every item", "Name the column that holds the vectors.", key=key)
    width = lengths[rows[0]]
    for row in rows[lengths[rows] != width][:1]:
        cause = f"{name} holds {lengths[row]} numbers in row {row + 1} of the catalogue, but {width} in earlier ones"
        raise SpecError(cause, "Give every vector the same width.", key=key)
    return rows, values.reshape(-1, width)


def _checked(name: str, column: Column, key: Key) -> Column:
    if not column.offsets or column.dtype == STRING:
        remedy = f'To split numbers in text, add `inputs: {{{name!r}: {{separator: " ", dtype: float32}}}}`.'
        raise SpecError(f"{name} is not a list of numbers", remedy, key=key)
    return column
