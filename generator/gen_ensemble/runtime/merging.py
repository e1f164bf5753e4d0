"""Joins the rankings that several requests gave for the same groups."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import CAPPED, CONTENDERS, COUNT, PRIORITY, ROW_INDEX, SCORES, Contract, Merge, Output
from gen_ensemble.runtime.division import arrange


def open_outputs(contract: Contract) -> Sequence[Output]:
    """What to read from a response whose ranking may go on in another. `settle` makes results of that."""
    if not (contract.merge and contract.merge.contenders):
        return contract.outputs
    unranked = (one for one in contract.outputs if not one.ranked)
    return (
        *(replace(one, suffix=CONTENDERS) if one.name == COUNT else one for one in unranked),
        *contract.merge.contenders,
    )


def merge_rankings(results: pa.Table, contract: Contract) -> pa.Table:
    """One row for each group, with all that may yet win, best first. Ties go to the earlier row."""
    order, cuts = np.arange(len(results)), np.unique([0, len(results)])
    if contract.ranked_within:
        order, cuts = arrange(results, [contract.ranked_within])
    results = results.take(order).combine_chunks()
    groups = np.repeat(np.arange(len(cuts) - 1), np.diff(cuts))
    groups = np.repeat(groups, results[COUNT].to_numpy())
    # Sessions tie by their keys, and come in that order already.
    by_row = ROW_INDEX in results.column_names and not contract.cohesion.grouped_by
    ties = pc.list_flatten(results[ROW_INDEX]).to_numpy() if by_row else np.arange(len(groups))
    priority = results[PRIORITY if PRIORITY in results.column_names else SCORES]
    best = np.lexsort((ties, -pc.list_flatten(priority).to_numpy(), groups))
    if not (contract.merge and contract.merge.caps):
        best = best[np.arange(len(best)) - np.searchsorted(groups, groups) < contract.k]
    return _taken(results, open_outputs(contract), best, groups, cuts[:-1])


def settle(results: pa.Table, contract: Contract) -> pa.Table:
    """The results of groups that are whole, each in one row."""
    if not (contract.merge and contract.merge.contenders):
        return results
    groups = np.repeat(np.arange(len(results)), results[COUNT].to_numpy())
    return _taken(results, contract.outputs, _walk(results, contract.merge), groups, np.arange(len(results)))


def _walk(results: pa.Table, merge: Merge) -> Array:
    values = {name: pc.list_flatten(results[CAPPED + name]).to_pylist() for name in merge.caps}
    taken, end = list[int](), 0
    for count in results[COUNT].to_pylist():
        shares, full, end = Counter[object](), len(taken) + merge.k, end + count
        for place in range(end - count, end):
            # Neither None nor NaN is limited.
            cells = [(name, own[place]) for name, own in values.items() if own[place] == own[place] is not None]
            if all(shares[cell] < merge.caps[cell[0]] for cell in cells):
                shares.update(cells)
                taken.append(place)
            if len(taken) == full:
                break
    return np.array(taken, np.int64)


def _taken(results: pa.Table, outputs: Sequence[Output], places: Array, groups: Array, firsts: Array) -> pa.Table:
    """`places` count through all the lists, `groups` says whose each is, and `firsts` is a row of each group."""
    count = np.bincount(groups[places], minlength=len(firsts))
    offsets = pa.array(np.concatenate([[0], np.cumsum(count)]), pa.int32())
    columns = {}
    for output in outputs:
        column = results[output.name].combine_chunks()
        if output.ranked:
            columns[output.name] = pa.ListArray.from_arrays(offsets, column.flatten().take(places))
        else:
            columns[output.name] = column.take(firsts)
    return pa.table(columns | {COUNT: pa.array(count, pa.int32())})
