"""Joins the rankings that several requests gave for the same groups.

Where a group's ranked outputs do not tell who wins overall, as under `max_per`, a response also lists its contenders:
all the rows that could still win. Those are merged instead, and the winners are chosen once the group is whole.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import Array, is_nan
from gen_ensemble.data.contract import CAPPED, CONTENDERS, COUNT, PRIORITY, ROW_INDEX, SCORES, Contract, Merge, Output
from gen_ensemble.data.grouping import group_rows


def mergeable_outputs(contract: Contract) -> Sequence[Output]:
    """Returns what to read from a response whose ranking may go on in another."""
    if not (contract.merge and contract.merge.contenders):
        return contract.outputs
    unranked = [
        replace(output, suffix=CONTENDERS) if output.name == COUNT else output
        for output in contract.outputs
        if not output.ranked
    ]
    return (*unranked, *contract.merge.contenders)


def merge_rankings(results: pa.Table, contract: Contract) -> pa.Table:
    """Returns one row for each group, with all the entries that may yet win, best first. Ties go to the earlier row."""
    if contract.ranked_within:
        order, group_offsets = group_rows(results, [contract.ranked_within])
    else:
        order = np.arange(len(results))
        group_offsets = np.unique([0, len(results)])
    results = results.take(order).combine_chunks()
    row_groups = np.repeat(np.arange(len(group_offsets) - 1), np.diff(group_offsets))
    entry_groups = np.repeat(row_groups, results[COUNT].to_numpy())

    # Sessions tie by their keys, and come in that order already.
    ties_by_row = ROW_INDEX in results.column_names and not contract.cohesion.grouped_by
    tie_breakers = pc.list_flatten(results[ROW_INDEX]).to_numpy() if ties_by_row else np.arange(len(entry_groups))
    priorities = pc.list_flatten(results[PRIORITY if PRIORITY in results.column_names else SCORES]).to_numpy()
    entries = np.lexsort((tie_breakers, -priorities, entry_groups))
    if not (contract.merge and contract.merge.caps):
        ranks = np.arange(len(entries)) - np.searchsorted(entry_groups, entry_groups)
        entries = entries[ranks < contract.k]
    return _take_entries(results, mergeable_outputs(contract), entries, entry_groups, group_offsets[:-1])


def finish_rankings(results: pa.Table, contract: Contract) -> pa.Table:
    """Chooses the winners among the contenders. Each row of `results` must hold a whole group."""
    if not (contract.merge and contract.merge.contenders):
        return results
    rows = np.arange(len(results))
    entry_groups = np.repeat(rows, results[COUNT].to_numpy())
    return _take_entries(results, contract.outputs, _winners(results, contract.merge), entry_groups, rows)


def _winners(results: pa.Table, merge: Merge) -> Array:
    """Returns the first `k` entries of each group, skipping any with a value that has reached its cap."""
    capped_columns = {name: pc.list_flatten(results[CAPPED + name]).to_pylist() for name in merge.caps}
    winners: list[int] = []
    start = 0
    for count in results[COUNT].to_pylist():
        used = Counter[tuple[str, object]]()
        length_when_full = len(winners) + merge.k
        for entry in range(start, start + count):
            capped = [(name, value) for name, cells in capped_columns.items() for value in _capped(cells[entry])]
            if all(used[name, value] < merge.caps[name] for name, value in capped):
                used.update(capped)
                winners.append(entry)
            if len(winners) == length_when_full:
                break
        start += count
    return np.array(winners, np.int64)


def _capped(cell: object) -> set[object]:
    """Returns the values that an entry counts for."""
    values = cell if isinstance(cell, list) else [cell]
    return {value for value in values if value is not None and not is_nan(value)}


def _take_entries(
    results: pa.Table, outputs: Sequence[Output], entries: Array, entry_groups: Array, first_rows: Array
) -> pa.Table:
    """Returns one row for each group, whose ranked lists hold the given entries.

    Entries are counted through the lists of all the rows. A group's other columns come from its row in `first_rows`.
    """
    counts = np.bincount(entry_groups[entries], minlength=len(first_rows))
    offsets = pa.array(np.concatenate([[0], np.cumsum(counts)]), pa.int32())
    columns = {}
    for output in outputs:
        column = results[output.name].combine_chunks()
        if output.ranked:
            columns[output.name] = pa.ListArray.from_arrays(offsets, column.flatten().take(entries))
        else:
            columns[output.name] = column.take(first_rows)
    return pa.table(columns | {COUNT: pa.array(counts, pa.int32())})
