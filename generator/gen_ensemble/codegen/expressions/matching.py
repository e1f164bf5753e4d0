"""Implements the functions that look for values in a row's own list. Values match as by `==`, so a null never does."""

from __future__ import annotations

from collections.abc import Callable

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.expressions import terms
from gen_ensemble.codegen.expressions.lists import as_list, list_offsets, on_same_rows
from gen_ensemble.codegen.expressions.terms import Term
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.membership import first_occurrences, in_lists
from gen_ensemble.codegen.kernels.segments import Groups
from gen_ensemble.data.columns import FLOAT64, INT64, STRING, DType
from gen_ensemble.ir.expressions.errors import Invalid

_NOWHERE = 2**62


def matching_type(left: Column, right: Column) -> DType:
    """Return the type in which `==` compares the values of two columns."""
    dtype = terms.common_type(left, right)
    if left.timestamp != right.timestamp:
        raise Invalid("a time compares only with a time")
    return dtype


def comparable(column: Column, dtype: DType) -> Column:
    """Return the column as `==` would compare it in that type, in one of the three types that can be looked up."""
    wide = {"O": STRING, "f": FLOAT64}.get(dtype.kind, INT64)
    return terms.result(column, terms.as_value(column, dtype, column).cast(wide), column.null)


def as_codes(*columns: Column, dtype: DType) -> tuple[list[Column], Value]:
    """Return codes that are equal where the columns' values are, with -1 for a null. Also return a bound, `[1]`."""
    columns = tuple(comparable(column, dtype) for column in columns)
    first, *others = (_without_nan(column.values).reshape(-1) for column in columns)
    groups = Groups.of(first.append(*others))
    coded = []
    start = first.graph.constant([0])
    for column in columns:
        end = start + column.values.size()
        codes = groups.index.slice(start, end)
        codes = codes if column.offsets else codes.unsqueeze(1)
        coded.append(column.computed(codes.replace(column.nulls, -1) if column.nulls else codes))
        start = end
    return coded, groups.count


def _without_nan(values: Value) -> Value:
    """NaN has no place in a sort."""
    return values.replace(values.is_nan(), 0) if values.dtype.kind == "f" else values


def single_value(column: Column) -> Column:
    if column.offsets or column.inner != (1,):
        raise Invalid("a single value is sought in a list; for two lists, write overlap(a, b)")
    return column


def distinct_counts(codes: Column, code_count: Value) -> Value:
    """Return the number of distinct codes in each list, as a 1-D value."""
    offsets = list_offsets(codes)
    return ragged.sums(first_occurrences(codes.values.cast(INT64), offsets, code_count), offsets)


def position_column(positions: Value, rows: RowSpace) -> Column:
    """Return 1-D positions as a column in which the negative ones are null."""
    positions = positions.unsqueeze(1)
    return Column(positions, rows, null=positions < 0)


def jaccard_index(shared: Value, left_size: Value, right_size: Value, rows: RowSpace) -> Column:
    union = (left_size + right_size - shared).at_least(1)
    return Column((shared.cast(FLOAT64) / union.cast(FLOAT64)).unsqueeze(1), rows)


def _hits(lists: Column, term: Term) -> Value:
    """Return whether each element equals its row's value."""
    if isinstance(term, Column):
        on_same_rows(lists, single_value(term))
        owners = ragged.owners(list_offsets(lists))
        term = term.moved(lambda values: values.reshape(-1).take(owners), lists.rows, lists.offsets)
    return terms.compare(Value.equals, term, lists).values


def _count(lists: Term, value: Term) -> Column:
    column = as_list(lists)
    return Column(ragged.sums(_hits(column, value), list_offsets(column)).unsqueeze(1), column.rows)


def _index(lists: Term, value: Term) -> Column:
    column = as_list(lists)
    offsets = list_offsets(column)
    places = column.values.size().arange().replace(~_hits(column, value), _NOWHERE)
    firsts = ragged.scatter(column.rows.count, ragged.owners(offsets), places, "min", _NOWHERE)
    return position_column((firsts - offsets.slice(0, -1)).replace(firsts.equals(_NOWHERE), -1), column.rows)


def _coded_lists(left: Term, right: Term) -> tuple[Column, Column, Value]:
    first, second = as_list(left), as_list(right)
    on_same_rows(first, second)
    (first, second), code_count = as_codes(first, second, dtype=matching_type(first, second))
    return first, second, code_count


def _are_in(left: Column, right: Column, code_count: Value) -> Value:
    """Return whether each code on the left is in its row's list on the right."""
    return in_lists(left.values, ragged.owners(list_offsets(left)), right.values, list_offsets(right), code_count)


def is_in(term: Term, lists: Column) -> Column:
    """Test whether each row's value, or each element of its list, is in that row's own list."""
    if isinstance(term, Column) and term.offsets:
        return term.computed(_are_in(*_coded_lists(term, lists)))
    counts = _count(lists, term)
    return counts.computed(counts.values > 0)


def _shared(left: Column, right: Column, code_count: Value) -> Value:
    offsets = list_offsets(left)
    return ragged.sums(_are_in(left, right, code_count) & first_occurrences(left.values, offsets, code_count), offsets)


def _overlap(left: Term, right: Term) -> Column:
    first, second, code_count = _coded_lists(left, right)
    return Column(_shared(first, second, code_count).unsqueeze(1), first.rows)


def _jaccard(left: Term, right: Term) -> Column:
    first, second, code_count = _coded_lists(left, right)
    first_size = distinct_counts(first, code_count)
    second_size = distinct_counts(second, code_count)
    return jaccard_index(_shared(first, second, code_count), first_size, second_size, first.rows)


MATCHING_FUNCTIONS: dict[str, Callable[..., object]] = {
    "list_count": _count,
    "list_index": _index,
    "overlap": _overlap,
    "jaccard": _jaccard,
}
