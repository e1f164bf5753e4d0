"""Compiles Groupby, which turns the rows of a request into one row for each key."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import pyarrow as pa

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.facts import Grouped
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.segments import Groups, ranks, sort_key, sort_order
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT32, INT64, TypeHint
from gen_ensemble.errors import suggest
from gen_ensemble.frontends.nvtabular.keys import find, read_keys
from gen_ensemble.frontends.nvtabular.lower import Site
from gen_ensemble.frontends.nvtabular.ops.rows import any_null
from gen_ensemble.frontends.nvtabular.registry import operator
from gen_ensemble.frontends.nvtabular.traits import order_of


@dataclass(frozen=True)
class _Grouping:
    """The groups of one Groupby operator, which all its outputs share."""

    # The members are the rows that have a key. This is None if all rows have one.
    members: RowSpace | None
    groups: Groups
    # These are the indices of the members, group by group, and in sort order within each group.
    order: Value
    # This is the index of each group's member with the lowest sort value. `last` has the highest.
    first: Value
    last: Value
    rows: RowSpace


def _grouping(op: Site) -> _Grouping:
    key_names = op["groupby_cols"]
    ascending = op.get("ascending", True)
    columns = op.scalars([*key_names, *op["sort_cols"]])
    keys = [_grouping_key(op, name, column) for name, column in zip(key_names, columns, strict=False)]
    # pandas leaves out the rows whose key is null.
    has_null_key = any_null(keys)
    members = keys[0].rows.where(~has_null_key) if has_null_key else None
    keys = [replace(key.within(members), null=None, marker=None) for key in keys]
    groups = Groups.by(keys)
    order = None
    directions = ascending if isinstance(ascending, list | tuple) else [ascending] * len(op["sort_cols"])
    sort_columns = list(zip(op["sort_cols"], columns[len(key_names) :], directions, strict=False))
    # Each sort is stable, so sorting by the last column first gives the order of all the columns together.
    for name, column, is_ascending in reversed(sort_columns):
        key = sort_key(_sortable(op, name, column).within(members), descending=not is_ascending)
        order = order.take(sort_order(key.take(order))) if order else sort_order(key)
    order = groups.arrange(order)
    ends = order.take(groups.offsets.slice(0, -1)), order.take(groups.offsets.slice(1) - 1)
    first, last = ends if ascending else ends[::-1]

    member_rows = keys[0].rows
    weight = groups.reduce(member_rows.weight, "add") if member_rows.weight else groups.sizes
    rows = RowSpace(groups.count, member_rows.bound, member_rows, last, weight=weight)
    rows = rows.identified_by(dict(zip(key_names, keys, strict=True)), last)
    sorted_by = tuple(None if name in op.lowering.orders else op.input(name).source for name in op["sort_cols"])
    groups.index.graph.note(groups.index, Grouped(tuple(key.source for key in keys), sorted_by, bool(member_rows.keys)))
    return _Grouping(members, groups, order, first, last, rows)


def _sortable(op: Site, name: str, column: Column) -> Column:
    """Return the values by which a column sorts.

    A category sorts by its position among its values. pandas takes a value that is not among them for a null.
    """
    # A key is constant within its group, so its order does not matter.
    order = () if name in op["groupby_cols"] else order_of(op, name, column)
    if not order:
        return column
    op.lowering.orders[name] = order
    positions = find(op, column, read_keys(op, pa.chunked_array([order])).known, 0, -1, -1)
    return column.computed(positions, positions < 0)


def _grouping_key(op: Site, name: str, key: Column) -> Column:
    """Return the values that tell groups apart, which are the raw ones if the key is encoded for a model.

    After encoding, all the sessions that training never saw would have the same key.
    """
    if key.encoding is None or key.encoding.source is None or not op.lowering.feeds_model:
        return key
    op.differs(f"rows are grouped by {key.encoding.source} as sent, so that keys unseen in training stay apart")
    return op.resolver.as_sent(key.encoding.source, TypeHint()).within(key.rows)


def _grouped_rows(op: Site) -> RowSpace:
    return op.once(_grouping).rows


@operator("Groupby", rows=_grouped_rows, row_wise=False)
def groupby(op: Site, name: str) -> Column:
    """One row per key, in ascending order; rows with a null key are left out. Aggregations: list, first, last,
    count, size, nunique, sum, prod, mean, median, var, std, min, max, any and all."""
    grouping = op.once(_grouping)
    if name in op["groupby_cols"]:
        key = op.input(name)
        return (
            key.within(grouping.members).take(grouping.last, grouping.rows)
            if key.encoding
            else grouping.rows.keys[name]
        )
    prefixes = {source + op["name_sep"]: source for source in op.node.selected}
    prefix = max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default="")
    source = prefixes[prefix]
    aggregation = name.removeprefix(prefix)
    column = op.inputs([source, op["groupby_cols"][0]])[0].within(grouping.members)
    if aggregation in ("first", "last"):
        return column.take(getattr(grouping, aggregation), grouping.rows)
    if column.offsets:
        raise op.error(f"{source} is a list already, which only `first` and `last` can aggregate")
    if aggregation == "list":
        events = column.moved(
            lambda values: values.reshape(-1).take(grouping.order), grouping.rows, grouping.groups.offsets
        )
        return replace(events, of_events=True)
    if aggregation in ("min", "max"):
        order = grouping.groups.arrange(
            sort_order(sort_key(_sortable(op, source, column), descending=aggregation == "max"))
        )
        return column.take(order.take(grouping.groups.offsets.slice(0, -1)), grouping.rows)
    if aggregation not in _NUMERIC_AGGREGATIONS:
        raise op.error(f"the aggregation {aggregation} cannot be compiled", suggest(aggregation, _NUMERIC_AGGREGATIONS))
    if aggregation not in ("count", "size", "nunique"):
        op.numbers(source)
    return Column(_NUMERIC_AGGREGATIONS[aggregation](column, grouping.groups).unsqueeze(1), grouping.rows)


def _fill_nulls(column: Column, values: Value, blank: float = 0) -> Value:
    """Flatten the values, and put `blank` in the rows in which the column is null."""
    nulls = column.nulls
    return values.reshape(-1).replace(nulls.reshape(-1), blank) if nulls else values.reshape(-1)


def _count(column: Column, groups: Groups) -> Value:
    nulls = column.nulls
    return groups.reduce((~nulls).reshape(-1).cast(INT64), "add") if nulls else groups.sizes


def _count_matching(column: Column, groups: Groups, zero: bool) -> Value:
    """Count the values in each group that are zero or, if `zero` is false, those that are not."""
    zeros = column.values.cast(FLOAT64).equals(0)
    return groups.reduce(_fill_nulls(column, (zeros if zero else ~zeros).cast(INT64)), "add")


def _nunique(column: Column, groups: Groups) -> Value:
    # Each distinct pair of a group and a value is counted once.
    pairs = Groups.of(groups.index * (groups.index.size() + 1) + ranks(column))
    one_of_each = pairs.arrange().take(pairs.offsets.slice(0, -1))
    counted = _fill_nulls(column, groups.index * 0 + 1).take(one_of_each)
    return replace(groups, index=groups.index.take(one_of_each)).reduce(counted, "add")


def _total(column: Column, groups: Groups, reduction: str = "add") -> Value:
    """Return the sum of each group, or its product if `reduction` is "mul"."""
    neutral = int(reduction == "mul")
    values = column.values.cast(FLOAT64 if column.dtype.kind == "f" else INT64)
    return groups.reduce(_fill_nulls(column, values, neutral), reduction, neutral)


def _mean(column: Column, groups: Groups) -> Value:
    return groups.reduce(_fill_nulls(column, column.values.cast(FLOAT64)), "add") / _count(column, groups)


def _variance(column: Column, groups: Groups) -> Value:
    deviation = _fill_nulls(column, column.values.cast(FLOAT64).reshape(-1) - _mean(column, groups).take(groups.index))
    count = _count(column, groups)
    return (groups.reduce(deviation * deviation, "add") / (count - 1)).replace(count < 2, math.nan)


def _median(column: Column, groups: Groups) -> Value:
    ordered = column.as_float().reshape(-1).take(groups.arrange(sort_order(sort_key(column))))
    starts = groups.offsets.slice(0, -1)
    count = _count(column, groups)
    low, high = (ordered.take(starts + half.op("Div", 2)) for half in ((count - 1).at_least(0), count))
    return (low + high) / 2


_NUMERIC_AGGREGATIONS: dict[str, Callable[[Column, Groups], Value]] = {
    "count": lambda column, groups: _count(column, groups).cast(INT32),
    "any": lambda column, groups: _count_matching(column, groups, zero=False) > 0,
    "all": lambda column, groups: _count_matching(column, groups, zero=True) < 1,
    "size": lambda column, groups: groups.sizes,
    "nunique": lambda column, groups: _nunique(column, groups).cast(INT32),
    "sum": lambda column, groups: _total(column, groups).cast(FLOAT32),
    "prod": lambda column, groups: _total(column, groups, "mul").cast(column.dtype),
    "mean": lambda column, groups: _mean(column, groups).cast(FLOAT32),
    "median": lambda column, groups: _median(column, groups).cast(FLOAT32),
    "var": lambda column, groups: _variance(column, groups).cast(FLOAT32),
    "std": lambda column, groups: _variance(column, groups).op("Sqrt").cast(FLOAT32),
}
