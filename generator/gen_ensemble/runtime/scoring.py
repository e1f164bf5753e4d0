"""Scores any number of rows by requests of limited size, with the answer that one request would give."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.columns import Array
from gen_ensemble.errors import Error
from gen_ensemble.plan.contract import COUNT, ROW_INDEX, SCORES, Contract
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.tensors import Encoded, decode

Send = Callable[[Tensors], Tensors]


def score(table: pa.Table, contract: Contract, send: Send) -> pa.Table:
    order = np.arange(len(table))
    cuts = np.arange(len(table) + 1)
    if contract.grouped_by and len(table) > contract.max_rows:
        order, cuts = arrange(table, contract.grouped_by)
        table = table.take(order)
    encoded, parts = Encoded(table, contract.inputs), []
    for start, end in _requests(cuts, table, contract):
        response = send(encoded.request(start, end))
        if any(output.name == ROW_INDEX and not output.suffix for output in contract.outputs):
            index = response[ROW_INDEX]
            response[ROW_INDEX] = np.where(index < 0, index, order[start:end][np.maximum(index, 0)])
        parts.append(decode(response, contract.outputs))
    results = pa.concat_tables(parts)
    return merge_rankings(results, contract) if contract.top_k == "rows" and len(parts) > 1 else results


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


def _requests(cuts: Array, table: pa.Table, contract: Contract) -> Iterator[tuple[int, int]]:
    """The fewest ranges of at most `max_rows` that end at `cuts`. No rows still make one request."""
    start = 0
    while True:
        end = int(cuts[np.searchsorted(cuts, start + contract.max_rows, side="right") - 1])
        if end == start < len(table):
            key = ", ".join(f"{name} {table[name][start]}" for name in contract.grouped_by)
            rows = cuts[np.searchsorted(cuts, start) + 1] - start
            raise Error(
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
