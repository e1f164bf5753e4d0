"""Splits a table into requests, so that rows which affect each other travel together.

A request holds one value of each `shared` column. Those columns usually describe the user, so this module calls the
rows that agree in all of them a user's rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import Contract
from gen_ensemble.data.grouping import group_rows, has_key
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.splitting.constraints import (
    inconsistent_session,
    inseparable_rows,
    keeps_neighbours,
    overlong_session,
)
from gen_ensemble.runtime.tensors import Encoded


@dataclass(frozen=True)
class SplitRequest:
    """One of the requests that a table was split into."""

    tensors: Tensors
    # The index in the table of each of its rows.
    numbers: Array
    # The rows that it answers for. The others are sent only as their neighbours.
    own: range


class _Span(NamedTuple):
    """The rows that a request holds, and those of them that it answers for."""

    sent: range
    own: range

    @classmethod
    def without_neighbours(cls, start: int, stop: int) -> _Span:
        return cls(range(start, stop), range(start, stop))


def requests(table: pa.Table, contract: Contract) -> Iterator[SplitRequest]:
    """Yields at least one request. Rows that are in no session may be left out."""
    order, spans = _plan_requests(table, contract)
    if not np.array_equal(order, np.arange(len(table))):
        table = table.take(order)
    encoded = Encoded(table, contract.inputs)
    for sent, own in spans:
        tensors = encoded.request(sent.start, sent.stop, shared_row=own.start)
        yield SplitRequest(tensors, order[sent.start : sent.stop], range(own.start - sent.start, own.stop - sent.start))


def first_request(table: pa.Table, contract: Contract) -> int:
    """Returns how many of a small table's first rows can travel together."""
    other_users_rows = np.flatnonzero(number_users(table, contract))
    first_user_count = int(other_users_rows[0]) if len(other_users_rows) else len(table)
    return min(first_user_count, contract.cohesion.max_results or len(table))


def number_users(table: pa.Table, contract: Contract) -> Array:
    """Returns the number of each row's user. Users are numbered from 0, in the order in which they appear."""
    fields = [field for field in contract.inputs if field.name in contract.cohesion.shared]
    if not fields:
        return np.zeros(len(table), np.int64)
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in Encoded(table, fields).row_keys()], np.int64)


def _plan_requests(table: pa.Table, contract: Contract) -> tuple[Array, list[_Span]]:
    """Returns an order of the rows, and the spans of that order that become requests."""
    batching = contract.cohesion
    users = number_users(table, contract)
    fits_one_request = len(table) <= min(contract.max_rows, batching.max_results or contract.max_rows)
    if fits_one_request and not users.any():
        return np.arange(len(table)), [_Span.without_neighbours(0, len(table))]

    if batching.grouped_by:
        order, spans = _plan_sessions(table, users, contract)
    elif batching.reach:
        order = np.arange(len(table))
        spans = list(_spans_with_neighbours(users, contract))
    else:
        order = np.argsort(users, kind="stable")
        row_offsets = np.arange(len(table) + 1)
        spans = list(_pack(row_offsets, _run_offsets(users[order]), contract))

    has_neighbours = any(span.sent != span.own for span in spans)
    if batching.indivisible and (has_neighbours or len(spans) > users.max() + 1):
        raise inseparable_rows(contract)
    # Neighbours would compete for positions in the ranking.
    if has_neighbours and contract.merge:
        raise inseparable_rows(contract)
    return order, spans or [_Span.without_neighbours(0, 0)]


def _plan_sessions(table: pa.Table, users: Array, contract: Contract) -> tuple[Array, list[_Span]]:
    batching = contract.cohesion
    keys = batching.grouped_by
    kept_rows = np.arange(len(table)) if batching.indivisible else np.flatnonzero(has_key(table, keys))
    session_order, session_offsets = group_rows(table.select(keys).take(kept_rows), keys)
    order = kept_rows[session_order]
    if not keeps_neighbours(order, session_offsets, batching):
        raise inseparable_rows(contract)

    overlong = np.flatnonzero(np.diff(session_offsets) > contract.max_rows)
    if len(overlong):
        raise overlong_session(table, order[session_offsets[overlong[0]]], contract)

    user_offsets = _run_offsets(users[order])
    changes_within_a_session = np.setdiff1d(user_offsets, session_offsets)
    if len(changes_within_a_session):
        raise inconsistent_session(table, order[changes_within_a_session[0]], contract)
    return order, list(_pack(session_offsets, user_offsets, contract))


def _spans_with_neighbours(users: Array, contract: Contract) -> Iterator[_Span]:
    """Yields spans in the input's order, each with the rows before and after it that its own rows read."""
    batching = contract.cohesion
    window = batching.reach
    stay_in_runs = _lags_stay_in_runs(users, contract)
    # A neighbour would bring its own value of such a column into the request.
    sends_shared_by_row = any(field.per_row and field.name in batching.shared for field in contract.inputs)
    if users.any() and not stay_in_runs and sends_shared_by_row:
        raise inseparable_rows(contract)

    for run_start, run_stop in itertools.pairwise(_run_offsets(users).tolist()):
        readable = range(run_start, run_stop) if stay_in_runs else range(len(users))
        run = range(run_start, run_stop)
        fits_one_request = len(_widen(run, window, readable)) <= contract.max_rows
        step = len(run) if fits_one_request else contract.max_rows - 2 * window
        if step < 1:
            raise inseparable_rows(contract)
        for start in range(run_start, run_stop, step):
            own = range(start, min(start + step, run_stop))
            yield _Span(_widen(own, window, readable), own)


def _widen(rows: range, window: int, bounds: range) -> range:
    return range(max(rows.start - window, bounds.start), min(rows.stop + window, bounds.stop))


def _lags_stay_in_runs(users: Array, contract: Contract) -> bool:
    """Tells whether no row reads beyond the unbroken run of its user's rows in which it lies."""
    batching = contract.cohesion
    order = np.argsort(users, kind="stable")
    distances_within_users = np.diff(order)[np.diff(users[order]) == 0]
    reaches_another_run = ((distances_within_users > 1) & (distances_within_users <= batching.reach)).any()
    return set(batching.shared) <= set(batching.partitioned_by) and not reaches_another_run


def _run_offsets(values: Array) -> Array:
    """Returns the indices at which runs of equal values start, followed by the length."""
    return np.unique(np.concatenate([[0, len(values)], np.flatnonzero(np.diff(values)) + 1]))


def _pack(result_offsets: Array, user_offsets: Array, contract: Contract) -> Iterator[_Span]:
    """Yields the longest spans that fit a request, hold one user, and keep each result's rows together."""
    max_results = contract.cohesion.max_results or len(result_offsets)
    for start, user_stop in itertools.pairwise(user_offsets.tolist()):
        while start < user_stop:
            last_by_rows = np.searchsorted(result_offsets, min(start + contract.max_rows, user_stop), side="right") - 1
            last_by_results = np.searchsorted(result_offsets, start) + max_results
            stop = int(result_offsets[min(last_by_rows, last_by_results)])
            yield _Span.without_neighbours(start, stop)
            start = stop
