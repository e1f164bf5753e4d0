"""Scores any number of rows by requests of limited size, with the answer that one request would give."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.columns import Array
from gen_ensemble.plan.contract import COUNT, KEPT_ROWS, ROW_INDEX, SCORES, Contract
from gen_ensemble.runtime.division import arrange, divide, sharers
from gen_ensemble.runtime.ensemble import Tensors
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
    order, spans = divide(table, contract)
    if not np.array_equal(order, np.arange(len(table))):
        table = table.take(order)
    encoded = Encoded(table, contract.inputs)
    for low, start, end, high in spans:
        yield Piece(encoded.request(low, high, start), order[low:high], range(start - low, end - low))


def score(table: pa.Table, contract: Contract, send: Send, numbers: Array | None = None) -> Scored:
    """`numbers` are what `row_index` should call the rows. Default: their positions."""
    responses, places, kept = [], [], 0
    indexed = any(output.name == ROW_INDEX and not output.suffix for output in contract.outputs)
    for piece in requests(table, contract):
        response, own = send(piece.tensors), piece.own
        index = response[ROW_INDEX] if indexed else np.arange(len(piece.numbers))[:, None]
        if indexed:
            named = piece.numbers if numbers is None else numbers[piece.numbers]
            response[ROW_INDEX] = np.where(index < 0, index, named[np.maximum(index, 0)])
        # For each result, the input row that it is about, or -1 if that is only a neighbour.
        wanted = (index[:, 0] >= own.start) & (index[:, 0] < own.stop)
        places.append(np.where(wanted, piece.numbers[index[:, 0]], -1))
        if indexed and not contract.merge:
            kept += len(np.unique(index[wanted]))
        else:
            kept += int(response[KEPT_ROWS][0]) if KEPT_ROWS in response else len(own)
        responses.append(response)
    results = decode_all(responses, contract.outputs)
    if len(responses) > 1 and contract.merge:
        results = merge_rankings(results, contract)
    elif len(responses) > 1 and not contract.cohesion.grouped_by:
        results = _in_input_order(results, np.concatenate(places))
    return Scored(results, len(table) - kept)


def _in_input_order(results: pa.Table, places: Array) -> pa.Table:
    # The lengths differ where a computed key has grouped the rows.
    if len(results) != len(places) or (np.diff(places, prepend=0) >= 0).all():
        return results
    order = np.argsort(places, kind="stable")
    return results.take(order[places[order] >= 0])


def first_request(table: pa.Table, contract: Contract) -> int:
    """How many of a few rows can travel together."""
    return int(min([len(table), *np.flatnonzero(sharers(table, contract))[:1]]))


def merge_rankings(results: pa.Table, contract: Contract) -> pa.Table:
    """Join the rankings that several requests gave for the same group. Ties go to the earlier row."""
    order, cuts = np.arange(len(results)), np.unique([0, len(results)])
    if contract.ranked_within:
        order, cuts = arrange(results, [contract.ranked_within])
    results = results.take(order).combine_chunks()
    groups = np.repeat(np.arange(len(cuts) - 1), np.diff(cuts))
    groups = np.repeat(groups, results[COUNT].to_numpy())
    # Sessions tie by their keys, and come in that order already.
    by_row = ROW_INDEX in results.column_names and not contract.cohesion.grouped_by
    ties = pc.list_flatten(results[ROW_INDEX]).to_numpy() if by_row else np.arange(len(groups))
    best = np.lexsort((ties, -pc.list_flatten(results[SCORES]).to_numpy(), groups))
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
