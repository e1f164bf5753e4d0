"""Cuts an input into parts that can be scored apart. The cuts depend on nothing but the input."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gen_ensemble.data import formats
from gen_ensemble.data.contract import Contract
from gen_ensemble.data.source import NUMBER, BadRow
from gen_ensemble.errors import Error
from gen_ensemble.runtime.division import arrange, has_key, inseparable, keeps_neighbours, overlong
from gen_ensemble.tools.batch.sorting import sort_on_disk


@dataclass(frozen=True)
class InputPart:
    table: pa.Table
    # The rows that it answers for. The others are only their neighbours.
    own: range
    # Some rows of a session that is too long for a request. The next part has more.
    unfinished: bool = False


def _resized(tables: Iterable[pa.Table], most: int, least: int = 1) -> Iterator[pa.Table]:
    """To about `most` rows, or fewer if they are wide, and at least `least` but for the last."""
    held: list[pa.Table] = []
    rows = weight = 0
    for table in filter(len, tables):
        held.append(table)
        rows, weight = rows + len(table), weight + table.nbytes
        size = max(min(most, formats.BYTES * rows // max(weight, 1)), least)
        while rows >= max(size // 2, least):
            # Joining copies, so a near fit is left as it is.
            whole, end = pa.concat_tables(held), rows if rows <= size * 3 // 2 else size
            yield whole.slice(0, end)
            held = [whole.slice(end)] if end < rows else []
            rows, weight = rows - end, sum(one.nbytes for one in held)
    if held:
        yield pa.concat_tables(held)


def cut(
    tables: Iterable[pa.Table], contract: Contract, size: int, stop: Callable[[BadRow], None] | None = None
) -> Iterator[InputPart]:
    """`stop` is told of an overlong session as soon as one shows, which may be long before the sort ends."""
    cohesion = contract.cohesion
    # An input that one request could hold stays whole wherever that may matter.
    least = max(contract.max_rows + 1, cohesion.reach) if cohesion.reach or cohesion.indivisible else 1
    pieces = _resized(tables, size, least)
    head = list(itertools.islice(pieces, 2))
    alone, pieces = len(head) < 2, itertools.chain(iter(head), pieces)
    del head  # or it would stay in memory throughout
    if alone:
        yield from map(_part, pieces)
    elif cohesion.indivisible or (cohesion.reach and contract.merge and not cohesion.grouped_by):
        raise inseparable(contract)
    elif cohesion.grouped_by:
        pieces = _watched(pieces, contract, stop) if stop else pieces
        yield from _whole_sessions(_resized(sort_on_disk(pieces, [*cohesion.grouped_by, NUMBER]), size), contract)
    elif contract.ranked_within and sorts_by_group(contract):
        yield from map(_part, _resized(sort_on_disk(pieces, [contract.ranked_within, NUMBER]), size))
    elif cohesion.reach:
        yield from _with_neighbours(pieces, cohesion.reach)
    else:
        yield from map(_part, pieces)


def sorts_by_group(contract: Contract) -> bool:
    """Whether parts come in the order of the ranking's groups. A group that a table gives is not known beforehand."""
    return not contract.cohesion.grouped_by and any(one.name == contract.ranked_within for one in contract.inputs)


def _part(table: pa.Table, unfinished: bool = False) -> InputPart:
    return InputPart(table, range(len(table)), unfinished)


def _with_neighbours(pieces: Iterator[pa.Table], reach: int) -> Iterator[InputPart]:
    current = next(pieces)
    before = current.slice(0, 0)
    for after in itertools.chain(pieces, [current.schema.empty_table()]):
        own = range(len(before), len(before) + len(current))
        yield InputPart(pa.concat_tables([before, current, after.slice(0, reach)]), own)
        before, current = current.slice(max(len(current) - reach, 0)), after


def _too_long(contract: Contract) -> int:
    """So many rows fit no request, even once `evaluate` has held one out."""
    return contract.max_rows + 2


def _watched(pieces: Iterator[pa.Table], contract: Contract, stop: Callable[[BadRow], None]) -> Iterator[pa.Table]:
    keys = contract.cohesion.grouped_by
    for table in pieces:
        keyed = table.select([*keys, NUMBER]).filter(has_key(table, keys))
        sessions = keyed.group_by(list(keys), use_threads=False).aggregate([(NUMBER, "count"), (NUMBER, "min")])
        for row in np.flatnonzero(sessions[f"{NUMBER}_count"].to_numpy() >= _too_long(contract))[:1]:
            stop(BadRow.of(sessions[f"{NUMBER}_min"][row].as_py(), overlong(sessions, row, contract)))
        yield table


def _whole_sessions(ascending: Iterator[pa.Table], contract: Contract) -> Iterator[InputPart]:
    cohesion, held, too_long = contract.cohesion, None, _too_long(contract)
    if cohesion.reach and not set(cohesion.grouped_by) <= set(cohesion.partitioned_by):
        raise inseparable(contract)
    for table in ascending:
        table = table if held is None else pa.concat_tables([held, table])
        # Rows without a key are no session, so a part may end after any of them.
        keyless = np.flatnonzero(~has_key(table, cohesion.grouped_by))
        cuts = np.union1d(arrange(table, cohesion.grouped_by)[1], keyless)
        if not keeps_neighbours(table[NUMBER].to_numpy(), cuts, cohesion):
            raise Error(
                "rows read their neighbours, so each group's rows must lie together", "Sort the input by group."
            )
        if cuts[-2]:
            yield _part(table.slice(0, cuts[-2]))
        held = table.slice(cuts[-2])
        # Both halves are refused, as the whole session would be.
        if len(held) >= 2 * too_long:
            yield _part(held.slice(0, len(held) - too_long), unfinished=True)
            held = held.slice(len(held) - too_long)
    if held is not None:
        yield _part(held)
