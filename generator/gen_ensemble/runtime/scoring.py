"""Scores any number of rows by requests of limited size, with the answer that one request would give."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.columns import Array
from gen_ensemble.errors import Error
from gen_ensemble.plan.contract import COUNT, KEPT_ROWS, ROW_INDEX, SCORES, Contract
from gen_ensemble.runtime.ensemble import Refused, Tensors
from gen_ensemble.runtime.tensors import Encoded, decode_all

Send = Callable[[Tensors], Tensors]


@dataclass(frozen=True)
class Scored:
    results: pa.Table
    # Input rows that went into no result.
    dropped: int


@dataclass(frozen=True)
class Piece:
    """One request."""

    tensors: Tensors
    # Each of its rows' number in the input.
    numbers: Array
    # The rows that it answers for. The others are only their neighbours.
    own: range


def requests(table: pa.Table, contract: Contract) -> Iterator[Piece]:
    order, cuts, margin = np.arange(len(table)), np.arange(len(table) + 1), 0
    if len(table) > contract.max_rows:
        order, cuts, margin = _divide(table, contract)
        table = table.take(order) if contract.cohesion.grouped_by else table
    encoded = Encoded(table, contract.inputs)
    breaks = encoded.changes(contract.cohesion.shared)
    for start, end in _ranges(cuts, breaks, contract.max_rows - 2 * margin, table, contract):
        low, high = max(start - margin, 0), min(end + margin, len(table))
        yield Piece(encoded.request(low, high), order[low:high], range(start - low, end - low))


def score(table: pa.Table, contract: Contract, send: Send, numbers: Array | None = None) -> Scored:
    """`numbers` are what `row_index` should call the rows. Default: their positions."""
    responses, wanted, kept = [], [], 0
    indexed = any(output.name == ROW_INDEX and not output.suffix for output in contract.outputs)
    for piece in requests(table, contract):
        response, own = send(piece.tensors), piece.own
        index = response[ROW_INDEX] if indexed else np.arange(len(piece.numbers))[:, None]
        if indexed:
            named = piece.numbers if numbers is None else numbers[piece.numbers]
            response[ROW_INDEX] = np.where(index < 0, index, named[np.maximum(index, 0)])
        wanted.append((index[:, 0] >= own.start) & (index[:, 0] < own.stop))
        if indexed and contract.top_k != "rows":
            kept += len(np.unique(index[wanted[-1]]))
        else:
            kept += int(response[KEPT_ROWS][0]) if KEPT_ROWS in response else len(own)
        responses.append(response)
    results = decode_all(responses, contract.outputs)
    if len(responses) > 1 and contract.top_k == "rows":
        results = merge_rankings(results, contract)
    elif len(responses) > 1 and contract.cohesion.reach and not contract.cohesion.grouped_by:
        results = results.filter(np.concatenate(wanted))
    return Scored(results, len(table) - kept)


def first_request(table: pa.Table, contract: Contract) -> int:
    """How many of a few rows can travel together."""
    return int(min([len(table), *Encoded(table, contract.inputs).changes(contract.cohesion.shared)]))


def _divide(table: pa.Table, contract: Contract) -> tuple[Array, Array, int]:
    """An order of the rows, the places where it may be cut, and how many neighbours each piece needs."""
    cohesion = contract.cohesion
    order, cuts, margin = np.arange(len(table)), np.arange(len(table) + 1), cohesion.reach
    divisible = 2 * margin < contract.max_rows and not (margin and contract.top_k == "rows")
    if cohesion.grouped_by:
        order, cuts = arrange(table, cohesion.grouped_by)
        # Neighbours stay neighbours only if each group's rows lie together already.
        together = np.isin(np.flatnonzero(np.diff(order) != 1) + 1, cuts).all()
        divisible = not margin or (bool(together) and set(cohesion.grouped_by) <= set(cohesion.partitioned_by))
        margin = 0
    if cohesion.indivisible or not divisible:
        raise Error(
            f"this workflow's rows affect each other, so {len(table):,} cannot be split into requests of "
            f"{contract.max_rows:,}",
            "Predict on smaller pieces that belong together, or raise `serving.max_rows` and build again.",
        )
    return order, cuts, margin


def arrange(table: pa.Table, keys: Sequence[str]) -> tuple[Array, Array]:
    """A stable order by the keys, nulls last, and the positions in it at which groups start and end."""
    columns = {name: _nan_as_null(table[name].combine_chunks()) for name in keys}
    order = pc.sort_indices(pa.table(columns), [(name, "ascending") for name in keys])
    starts = np.zeros(len(table) + 1, bool)
    starts[[0, -1]] = True
    for column in columns.values():
        column = column.take(order)
        later, earlier = column[1:], column[:-1]
        differs = pc.coalesce(pc.not_equal(later, earlier), pc.xor(later.is_null(), earlier.is_null()))
        starts[1:-1] |= differs.to_numpy(zero_copy_only=False)
    return order.to_numpy().astype(np.int64), np.flatnonzero(starts)


def _nan_as_null(array: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_nan(array), None, array) if pa.types.is_floating(array.type) else array


def _ranges(cuts: Array, breaks: Array, most: int, table: pa.Table, contract: Contract) -> Iterator[tuple[int, int]]:
    """Ranges of up to `most` rows that end at `cuts` and cross no `breaks`. No rows still make one."""
    start = 0
    while True:
        limit = min([start + most, *breaks[np.searchsorted(breaks, start, side="right") :][:1]])
        end = int(cuts[np.searchsorted(cuts, limit, side="right") - 1])
        if end == start < len(table):
            key = ", ".join(f"{name} {table[name][start]}" for name in contract.cohesion.grouped_by)
            rows = cuts[np.searchsorted(cuts, start) + 1] - start
            raise Refused(
                f"{key} has {rows} rows, which must travel together, but a request holds {contract.max_rows}",
                "Raise `serving.max_rows` and build again.",
            )
        yield start, end
        if end == len(table):
            return
        start = end


def merge_rankings(results: pa.Table, contract: Contract) -> pa.Table:
    """Join the rankings that several requests gave for the same group. Ties go to the earlier request."""
    order, cuts = np.arange(len(results)), np.unique([0, len(results)])
    if contract.ranked_within:
        order, cuts = arrange(results, [contract.ranked_within])
    results = results.take(order).combine_chunks()
    groups = np.repeat(np.arange(len(cuts) - 1), np.diff(cuts))
    groups = np.repeat(groups, results[COUNT].to_numpy())
    best = np.lexsort((-pc.list_flatten(results[SCORES]).to_numpy(), groups))
    best = best[np.arange(len(best)) - np.searchsorted(groups, groups) < contract.k]
    count = np.bincount(groups[best], minlength=len(cuts) - 1)
    offsets = pa.array(np.concatenate([[0], np.cumsum(count)]), pa.int32())
    columns = {}
    for output in contract.outputs:
        column = results[output.name].combine_chunks()
        if output.ranked:
            columns[output.name] = pa.ListArray.from_arrays(offsets, column.flatten().take(best))
        else:
            columns[output.name] = column.take(cuts[:-1])
    return pa.table(columns | {COUNT: pa.array(count, pa.int32())})
