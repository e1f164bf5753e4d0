"""Divides rows into requests, so that rows which affect each other travel together."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import BatchingConstraints, Contract
from gen_ensemble.errors import Error, Refused, listing
from gen_ensemble.runtime.tensors import Encoded


class Span(NamedTuple):
    """A request holds the rows from `low` to `high`, and answers for those from `start` to `end`."""

    low: int
    start: int
    end: int
    high: int


def divide(table: pa.Table, contract: Contract) -> tuple[Array, list[Span]]:
    """An order of the rows, and at least one request over it. Rows that are in no session may be left out."""
    cohesion, users = contract.cohesion, sharers(table, contract)
    if len(table) <= min(contract.max_rows, cohesion.max_results or contract.max_rows) and not users.any():
        return np.arange(len(table)), [Span(0, 0, len(table), len(table))]
    if cohesion.grouped_by:
        order, spans = _by_session(table, users, contract)
    elif cohesion.reach:
        order, spans = np.arange(len(table)), list(_with_neighbours(users, contract))
    else:
        order = np.argsort(users, kind="stable")
        spans = list(_pack(np.arange(len(table) + 1), _runs(users[order]), contract))
    has_neighbours = any((span.low, span.high) != (span.start, span.end) for span in spans)
    if cohesion.indivisible and (has_neighbours or len(spans) > users.max() + 1):
        raise inseparable(contract)
    if has_neighbours and contract.merge:  # they would take places in the ranking
        raise inseparable(contract)
    return order, spans or [Span(0, 0, 0, 0)]


def sharers(table: pa.Table, contract: Contract) -> Array:
    """A number for each row, from 0 as they appear. Rows with the same one agree in every shared column."""
    fields = [field for field in contract.inputs if field.name in contract.cohesion.shared]
    if not fields:
        return np.zeros(len(table), np.int64)
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(row, len(numbers)) for row in Encoded(table, fields).rows()], np.int64)


def inseparable(contract: Contract) -> Error:
    limit = f"{contract.max_rows:,} rows"
    if contract.cohesion.shared:
        limit += f" with one value of {listing(dict.fromkeys(contract.cohesion.shared))}"
    return Error(
        f"this pipeline's rows affect each other, so these cannot be split into requests of {limit}",
        "Predict on smaller pieces that belong together, or raise `serving.max_rows` and build again.",
    )


def overlong(table: pa.Table, row: int, contract: Contract) -> Refused:
    return Refused(
        f"{_session(table, row, contract)} has more rows than the {contract.max_rows} that a request holds, "
        "and they must travel together",
        "Raise `serving.max_rows` and build again.",
    )


def _session(table: pa.Table, row: int, contract: Contract) -> str:
    return ", ".join(f"{name} {str(table[name][row])[:60]}" for name in contract.cohesion.grouped_by)


def _by_session(table: pa.Table, users: Array, contract: Contract) -> tuple[Array, list[Span]]:
    cohesion = contract.cohesion
    order = np.arange(len(table)) if cohesion.indivisible else np.flatnonzero(has_key(table, cohesion.grouped_by))
    within, cuts = arrange(table.select(cohesion.grouped_by).take(order), cohesion.grouped_by)
    order = order[within]
    if not keeps_neighbours(order, cuts, cohesion):
        raise inseparable(contract)
    if len(long := np.flatnonzero(np.diff(cuts) > contract.max_rows)):
        raise overlong(table, order[cuts[long[0]]], contract)
    edges = _runs(users[order])
    if len(torn := np.setdiff1d(edges, cuts)):
        raise Refused(
            f"the rows of {_session(table, order[torn[0]], contract)} must travel together, but they differ in "
            f"{listing(dict.fromkeys(cohesion.shared))}, of which a request holds one value",
            "Give all of them the same value.",
        )
    return order, list(_pack(cuts, edges, contract))


def keeps_neighbours(numbers: Array, cuts: Array, cohesion: BatchingConstraints) -> bool:
    """Whether lags are the same once rows are sorted into sessions. `numbers` are their places before."""
    if not cohesion.reach:
        return True
    together = np.isin(np.flatnonzero(np.diff(numbers) != 1) + 1, cuts).all()
    return bool(together) and set(cohesion.grouped_by) <= set(cohesion.partitioned_by)


def _with_neighbours(users: Array, contract: Contract) -> Iterator[Span]:
    cohesion, edges = contract.cohesion, _runs(users)
    reach, order = cohesion.reach, np.argsort(users, kind="stable")
    gaps = np.diff(order)[np.diff(users[order]) == 0]
    # Then no lag reads past the run of rows that share its values.
    closed = set(cohesion.shared) <= set(cohesion.partitioned_by) and not ((gaps > 1) & (gaps <= reach)).any()
    # A neighbour would bring its own value of such a column into the request.
    if users.any() and not closed and any(one.per_row and one.name in cohesion.shared for one in contract.inputs):
        raise inseparable(contract)
    for first, last in itertools.pairwise(edges.tolist()):
        floor, ceiling = (first, last) if closed else (0, len(users))
        fits = min(last + reach, ceiling) - max(first - reach, floor) <= contract.max_rows
        step = last - first if fits else contract.max_rows - 2 * reach
        if step < 1:
            raise inseparable(contract)
        for start in range(first, last, step):
            end = min(start + step, last)
            yield Span(max(start - reach, floor), start, end, min(end + reach, ceiling))


def _runs(values: Array) -> Array:
    """Where runs of one value start and end."""
    return np.unique(np.concatenate([[0, len(values)], np.flatnonzero(np.diff(values)) + 1]))


def _pack(cuts: Array, edges: Array, contract: Contract) -> Iterator[Span]:
    """Spans that fit a request, end at `cuts` and cross no `edges`."""
    results = contract.cohesion.max_results or len(cuts)
    for start, last in itertools.pairwise(edges.tolist()):
        while start < last:
            furthest = np.searchsorted(cuts, min(start + contract.max_rows, last), side="right") - 1
            end = int(cuts[min(furthest, np.searchsorted(cuts, start) + results)])
            yield Span(start, start, end, end)
            start = end


def has_key(table: pa.Table, keys: Sequence[str]) -> Array:
    """Grouping drops the other rows."""
    present = np.ones(len(table), bool)
    for name in keys:
        present &= ~pc.is_null(table[name], nan_is_null=True).to_numpy()
    return present


def sort_order(table: pa.Table, keys: Sequence[str]) -> Array:
    """A stable order by the keys, nulls last."""
    columns = pa.table({name: _nan_as_null(table[name].combine_chunks()) for name in keys})
    return pc.sort_indices(columns, [(name, "ascending") for name in keys]).to_numpy().astype(np.int64)


def arrange(table: pa.Table, keys: Sequence[str]) -> tuple[Array, Array]:
    """The sort order, and the positions in it at which groups start and end."""
    order, starts = sort_order(table, keys), np.zeros(len(table) + 1, bool)
    starts[[0, -1]] = True
    for name in keys:
        column = _nan_as_null(table[name].combine_chunks()).take(order)
        later, earlier = column[1:], column[:-1]
        differs = pc.coalesce(pc.not_equal(later, earlier), pc.xor(later.is_null(), earlier.is_null()))
        starts[1:-1] |= differs.to_numpy(zero_copy_only=False)
    return order, np.flatnonzero(starts)


def _nan_as_null(array: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_nan(array), None, array) if pa.types.is_floating(array.type) else array
