"""Scores any number of rows by requests of limited size, with the answer that one request would give."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import CONTENDERS, KEPT_ROWS, ROW_INDEX, Contract
from gen_ensemble.errors import TooManyRows
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.merging import finish_rankings, merge_rankings, mergeable_outputs
from gen_ensemble.runtime.splitting.requests import requests
from gen_ensemble.runtime.splitting.retry import retry_smaller
from gen_ensemble.runtime.tensors import decode_all

# Answers one request, in this process or on a server.
Send = Callable[[Tensors], Tensors]
_NEIGHBOUR = -1


@dataclass(frozen=True)
class Scored:
    results: pa.Table
    # How many input rows went into no result.
    dropped: int


def score(table: pa.Table, contract: Contract, send: Send) -> Scored:
    scored = score_part(table, contract, send, np.arange(len(table)))
    return Scored(finish_rankings(scored.results, contract), scored.dropped)


def score_part(table: pa.Table, contract: Contract, send: Send, row_numbers: Array) -> Scored:
    """Scores a part of a larger input, and leaves its rankings ready to be merged with those of other parts.

    `row_numbers` are the rows' numbers in the whole input, by which `row_index` refers to them.
    """
    return retry_smaller(
        lambda limits: _score_requests(table, limits, send, row_numbers), contract, len(table), on=TooManyRows
    )


def _score_requests(table: pa.Table, contract: Contract, send: Send, row_numbers: Array) -> Scored:
    has_row_index = any(output.name == ROW_INDEX and not output.suffix for output in contract.outputs)
    responses = []
    # For each result: the row of the table that it is about, or `_NEIGHBOUR` if another request answers for that row.
    table_rows = []
    kept_count = 0
    for request in requests(table, contract):
        response = send(request.tensors)
        if has_row_index:
            request_rows = response[ROW_INDEX]
            _renumber(response, row_numbers[request.numbers])
        else:
            request_rows = np.arange(len(request.numbers))[:, None]
        responses.append(response)

        first_rows = request_rows[:, 0]
        is_own = (first_rows >= request.own.start) & (first_rows < request.own.stop)
        table_rows.append(np.where(is_own, request.numbers[np.maximum(first_rows, 0)], _NEIGHBOUR))
        if has_row_index and not contract.merge:
            kept_count += len(np.unique(request_rows[is_own]))
        elif KEPT_ROWS in response:
            kept_count += int(response[KEPT_ROWS][0])
        else:
            kept_count += len(request.own)

    results = decode_all(responses, mergeable_outputs(contract))
    if len(responses) > 1 and contract.merge:
        results = merge_rankings(results, contract)
    elif len(responses) > 1 and not contract.cohesion.grouped_by:
        results = _in_input_order(results, np.concatenate(table_rows))
    return Scored(results, len(table) - kept_count)


def _renumber(response: Tensors, row_numbers: Array) -> None:
    """Replaces a response's indices of the request's rows with those rows' numbers. Padding is negative, and stays."""
    for name in (ROW_INDEX, ROW_INDEX + CONTENDERS):
        if name in response:
            indices = response[name]
            response[name] = np.where(indices < 0, indices, row_numbers[np.maximum(indices, 0)])


def _in_input_order(results: pa.Table, table_rows: Array) -> pa.Table:
    """Sorts the results by the rows that they are about, and drops those about neighbours."""
    grouped_by_computed_key = len(results) != len(table_rows)
    if grouped_by_computed_key or (np.diff(table_rows, prepend=0) >= 0).all():
        return results
    order = np.argsort(table_rows, kind="stable")
    return results.take(order[table_rows[order] != _NEIGHBOUR])
