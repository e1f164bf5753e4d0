"""`dot` and `cosine` for pairs of a user and an item. Vectors are gathered for a bounded number of pairs at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.emit.pair_sides import PairRows, PairSides
from gen_ensemble.codegen.expressions.vectors import RowVectors, common_lengths, cosines, dot_products, norms
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.vector_lengths import note_lengths, note_multiplied
from gen_ensemble.data.columns import FLOAT64, Array

# The order in which ONNX Runtime adds up a row depends on its address. Rows of whole 64-byte blocks all lie alike.
_BLOCK = 8


@dataclass(frozen=True)
class _StoredVectors:
    """A list column of the catalogue, with a row for each item."""

    vectors: RowVectors
    # Where the vectors that are not empty have one length: those as rows, after one of zeros, and each item's row.
    matrix: Value | None = None
    matrix_rows: Value | None = None


def dot(sides: PairSides, left: Column, right: Column, pairs: PairRows) -> Column:
    note_multiplied(left, right)
    if sides.is_item(right):
        left, right = right, left
    left_vectors, right_vectors = (_for_pairs(sides, column, pairs) for column in (left, right))
    if sides.is_item(left) and not sides.is_item(right) and _stored(sides, left, pairs).matrix:
        lengths = common_lengths(left_vectors.lengths, right_vectors.lengths)
        products = _by_matrix(sides, left, right, lengths, pairs)
    else:
        products = dot_products(left_vectors, right_vectors)
    return Column(products.unsqueeze(1), pairs.rows)


def cosine(sides: PairSides, left: Column, right: Column, pairs: PairRows) -> Column:
    def norms_of(column: Column) -> Column:
        return sides.spread(sides.once(("norms",), column, pairs, lambda: norms(column)), pairs)

    return cosines(dot(sides, left, right, pairs), norms_of(left), norms_of(right), pairs.rows)


def _for_pairs(sides: PairSides, column: Column, pairs: PairRows) -> RowVectors:
    owners = sides.owners(column, pairs)
    if not sides.is_item(column):
        return sides.once(("vectors",), column, pairs, lambda: RowVectors.of(column)).take(owners)
    vectors = _stored(sides, column, pairs).vectors.take(owners)
    sides.catalogue.note_reading(column, vectors.lengths, pairs.items)
    return vectors


def _stored(sides: PairSides, column: Column, pairs: PairRows) -> _StoredVectors:
    def store() -> _StoredVectors:
        graph = column.values.graph
        own = RowVectors.of(column)
        values, lengths = sides.catalogue.arrays([own.values, own.lengths])
        note_lengths(column, lengths)
        if len(np.unique(lengths[lengths > 0])) != 1:
            # A constant cannot be empty.
            flat = graph.constant(np.pad(values, (0, 1)))
            return _StoredVectors(
                RowVectors(flat, graph.constant(np.cumsum(lengths) - lengths), graph.constant(lengths))
            )
        matrix = _padded(values.reshape(-1, lengths.max()))
        rows = np.cumsum(lengths > 0) * (lengths > 0)
        vectors = RowVectors(
            graph.constant(matrix.ravel()), graph.constant(rows * matrix.shape[1]), graph.constant(lengths)
        )
        return _StoredVectors(vectors, graph.constant(matrix), graph.constant(rows))

    return sides.once(("stored vectors",), column, pairs, store)


def _padded(matrix: Array) -> Array:
    return np.pad(matrix, [(1, 0), (0, -matrix.shape[1] % _BLOCK)])


def _by_matrix(sides: PairSides, item: Column, other: Column, lengths: Value, pairs: PairRows) -> Value:
    """Whole rows are gathered, which is several times quicker than single elements."""
    stored = _stored(sides, item, pairs)
    matrix = stored.matrix
    assert matrix and stored.matrix_rows
    width = matrix.shape[1]

    def as_matrix() -> Value:
        vectors = RowVectors.of(other)
        return ragged.window(vectors.values, vectors.starts, vectors.lengths, width, 0).cast(FLOAT64)

    others = sides.once(("matrix", width), other, pairs, as_matrix)
    item_rows = stored.matrix_rows.take(sides.owners(item, pairs))
    other_rows = sides.owners(other, pairs)

    def add_up(cut: Callable[[Value], Value]) -> Value:
        return (matrix.take(cut(item_rows)).cast(FLOAT64) * others.take(cut(other_rows))).sum(1)

    # ONNX Runtime 1.27 fails to load the slices' loop if it can tell from shapes alone that the loop is needed.
    sizes = lengths * 0 + width
    return ragged.in_slices(sizes, add_up).replace(lengths.equals(0), math.nan)
