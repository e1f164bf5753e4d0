"""Splits an input of any size into parts that can be scored apart. The parts depend on nothing but the input."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gen_ensemble.data import formats
from gen_ensemble.data.contract import Contract
from gen_ensemble.data.grouping import group_rows, has_key
from gen_ensemble.data.sorting import sort_on_disk
from gen_ensemble.data.source import NUMBER, BadRow
from gen_ensemble.errors import Error
from gen_ensemble.runtime.splitting.constraints import (
    inseparable_rows,
    keeps_neighbours,
    lags_stay_in_sessions,
    overlong_session,
)


@dataclass(frozen=True)
class InputPart:
    table: pa.Table
    # The rows that it answers for. The others are there only as their neighbours.
    own: range
    # Whether it holds some rows of a session that is too long for a request, of which the next part has more.
    unfinished: bool = False

    @classmethod
    def without_neighbours(cls, table: pa.Table, unfinished: bool = False) -> InputPart:
        return cls(table, range(len(table)), unfinished)


def split_into_parts(
    tables: Iterable[pa.Table],
    contract: Contract,
    part_rows: int,
    on_overlong: Callable[[BadRow], None] | None = None,
) -> Iterator[InputPart]:
    """Yields parts of about `part_rows` rows.

    `on_overlong` is told of an overlong session as soon as one shows, which may be long before the sort ends.
    """
    batching = contract.cohesion
    # An input that one request could hold stays whole wherever that may matter.
    min_rows = max(contract.max_rows + 1, batching.reach) if batching.reach or batching.indivisible else 1
    chunks = _resize(tables, part_rows, min_rows)
    first_chunks = list(itertools.islice(chunks, 2))
    is_one_chunk = len(first_chunks) < 2
    chunks = itertools.chain(iter(first_chunks), chunks)
    del first_chunks  # They would otherwise stay in memory throughout.

    if is_one_chunk:
        yield from map(InputPart.without_neighbours, chunks)
    elif batching.indivisible or (batching.reach and contract.merge and not batching.grouped_by):
        raise inseparable_rows(contract)
    elif batching.grouped_by:
        if on_overlong:
            chunks = _reporting_overlong_sessions(chunks, contract, on_overlong)
        by_session = sort_on_disk(chunks, [*batching.grouped_by, NUMBER])
        yield from _whole_sessions(_resize(by_session, part_rows), contract)
    elif contract.ranked_within and sorts_by_group(contract):
        by_group = sort_on_disk(chunks, [contract.ranked_within, NUMBER])
        yield from map(InputPart.without_neighbours, _resize(by_group, part_rows))
    elif batching.reach:
        yield from _with_neighbours(chunks, batching.reach)
    else:
        yield from map(InputPart.without_neighbours, chunks)


def sorts_by_group(contract: Contract) -> bool:
    """Tells whether parts come in the order of the ranking's groups. They cannot if a table gives the group."""
    return not contract.cohesion.grouped_by and any(field.name == contract.ranked_within for field in contract.inputs)


def _resize(tables: Iterable[pa.Table], target_rows: int, min_rows: int = 1) -> Iterator[pa.Table]:
    """Yields tables of about `target_rows` rows, or fewer if those are wide. Only the last is below `min_rows`."""
    pending: list[pa.Table] = []
    pending_rows = 0
    pending_bytes = 0
    for table in filter(len, tables):
        pending.append(table)
        pending_rows += len(table)
        pending_bytes += table.nbytes
        rows_that_fit = formats.BYTES * pending_rows // max(pending_bytes, 1)
        size = max(min(target_rows, rows_that_fit), min_rows)
        while pending_rows >= max(size // 2, min_rows):
            joined = pa.concat_tables(pending)
            # Joining copies, so a near fit is left as it is.
            stop = pending_rows if pending_rows <= size * 3 // 2 else size
            yield joined.slice(0, stop)
            pending = [joined.slice(stop)] if stop < pending_rows else []
            pending_rows -= stop
            pending_bytes = sum(rest.nbytes for rest in pending)
    if pending:
        yield pa.concat_tables(pending)


def _with_neighbours(chunks: Iterator[pa.Table], window: int) -> Iterator[InputPart]:
    current = next(chunks)
    before = current.slice(0, 0)
    for following in itertools.chain(chunks, [current.schema.empty_table()]):
        own = range(len(before), len(before) + len(current))
        yield InputPart(pa.concat_tables([before, current, following.slice(0, window)]), own)
        before = current.slice(max(len(current) - window, 0))
        current = following


def _overlong_rows(contract: Contract) -> int:
    """Returns a number of rows that fits no request, even once `evaluate` has held one of them out."""
    return contract.max_rows + 2


def _reporting_overlong_sessions(
    chunks: Iterator[pa.Table], contract: Contract, on_overlong: Callable[[BadRow], None]
) -> Iterator[pa.Table]:
    keys = contract.cohesion.grouped_by
    for chunk in chunks:
        keyed = chunk.select([*keys, NUMBER]).filter(has_key(chunk, keys))
        sessions = keyed.group_by(list(keys), use_threads=False).aggregate([(NUMBER, "count"), (NUMBER, "min")])
        overlong = np.flatnonzero(sessions[f"{NUMBER}_count"].to_numpy() >= _overlong_rows(contract))
        if len(overlong):
            first_row_number = sessions[f"{NUMBER}_min"][overlong[0]].as_py()
            on_overlong(BadRow.of(first_row_number, overlong_session(sessions, overlong[0], contract)))
        yield chunk


def _whole_sessions(sorted_chunks: Iterator[pa.Table], contract: Contract) -> Iterator[InputPart]:
    batching = contract.cohesion
    if not lags_stay_in_sessions(batching):
        raise inseparable_rows(contract)
    overlong_rows = _overlong_rows(contract)
    # A chunk's last session may go on in the next chunk.
    last_session = None
    for chunk in sorted_chunks:
        table = chunk if last_session is None else pa.concat_tables([last_session, chunk])
        _, session_offsets = group_rows(table, batching.grouped_by)
        # Rows without a key are no session, so a part may end after any of them.
        offsets = np.union1d(session_offsets, np.flatnonzero(~has_key(table, batching.grouped_by)))
        if not keeps_neighbours(table[NUMBER].to_numpy(), offsets, batching):
            raise Error(
                "rows read their neighbours, so each group's rows must lie together", "Sort the input by group."
            )
        last_start = offsets[-2]
        if last_start:
            yield InputPart.without_neighbours(table.slice(0, last_start))
        last_session = table.slice(last_start)
        # Both halves are refused, as the whole session would be.
        if len(last_session) >= 2 * overlong_rows:
            cut = len(last_session) - overlong_rows
            yield InputPart.without_neighbours(last_session.slice(0, cut), unfinished=True)
            last_session = last_session.slice(cut)
    if last_session is not None:
        yield InputPart.without_neighbours(last_session)
