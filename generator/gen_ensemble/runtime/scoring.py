"""Scores any number of rows by requests of limited size, with the answer that one request would give."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import CONTENDERS, KEPT_ROWS, ROW_INDEX, SPLIT_IT, Contract
from gen_ensemble.errors import Refused
from gen_ensemble.runtime.division import divide, sharers
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.merging import merge_rankings, open_outputs, settle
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


def score(table: pa.Table, contract: Contract, send: Send) -> Scored:
    scored = score_part(table, contract, send, np.arange(len(table)))
    return Scored(settle(scored.results, contract), scored.dropped)


def score_part(table: pa.Table, contract: Contract, send: Send, numbers: Array) -> Scored:
    """Its rankings stay open to those of other parts. `numbers` are what `row_index` should call the rows."""
    try:
        return _score_part(table, contract, send, numbers)
    except Refused as error:  # only the server knows how many candidates a request comes to
        most = min(contract.cohesion.max_results, len(table)) // 2
        if not (most and SPLIT_IT in str(error)):
            raise
    return score_part(table, replace(contract, cohesion=replace(contract.cohesion, max_results=most)), send, numbers)


def _score_part(table: pa.Table, contract: Contract, send: Send, numbers: Array) -> Scored:
    responses, places, kept, outputs = [], [], 0, open_outputs(contract)
    indexed = any(output.name == ROW_INDEX and not output.suffix for output in contract.outputs)
    for piece in requests(table, contract):
        response, own = send(piece.tensors), piece.own
        index = response[ROW_INDEX] if indexed else np.arange(len(piece.numbers))[:, None]
        for name in {ROW_INDEX, ROW_INDEX + CONTENDERS}.intersection(response) if indexed else ():
            response[name] = np.where(
                response[name] < 0, response[name], numbers[piece.numbers][np.maximum(response[name], 0)]
            )
        # For each result, the input row that it is about, or -1 if that is only a neighbour.
        wanted = (index[:, 0] >= own.start) & (index[:, 0] < own.stop)
        places.append(np.where(wanted, piece.numbers[np.maximum(index[:, 0], 0)], -1))
        if indexed and not contract.merge:
            kept += len(np.unique(index[wanted]))
        else:
            kept += int(response[KEPT_ROWS][0]) if KEPT_ROWS in response else len(own)
        responses.append(response)
    results = decode_all(responses, outputs)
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
    return int(
        min([len(table), contract.cohesion.max_results or len(table), *np.flatnonzero(sharers(table, contract))[:1]])
    )
