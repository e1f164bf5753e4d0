"""Splits a test file into what each user sends, and the items that should come back."""

from __future__ import annotations

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.cells import Dialect
from gen_ensemble.data.columns import Array, Field, default_marker, storage
from gen_ensemble.data.contract import Contract, Output
from gen_ensemble.data.grouping import group_rows, sort_order
from gen_ensemble.data.inference import input_types
from gen_ensemble.data.rows import is_list
from gen_ensemble.data.sorting import sort_on_disk
from gen_ensemble.data.source import NUMBER
from gen_ensemble.errors import Error, SpecError
from gen_ensemble.runtime.tensors import Encoded
from gen_ensemble.tools.batch.tally import check_slices

# In a row that stands for all of a user's rows: their numbers.
MERGED_ROWS = "__gen_ensemble_merged_rows__"
_REQUEST = "__gen_ensemble_request__"


@dataclass(frozen=True)
class HoldOut:
    requests: pa.Table
    # A row of each user who has a target, by which that user's result is found, and those targets.
    users: pa.Table
    targets: list[set[Any]]
    # How many users have no target.
    left_out: int


def label_field(label: str, contract: Contract, items: Output, source: str, dialect: Dialect) -> Field:
    """Returns how to read the column of each user's right items, which the pipeline gives as `items`."""
    if label in (field.name for field in contract.inputs):
        cause = f"{label} is an input, so the pipeline would see its own target"
        raise SpecError(cause, "Name a column of held-out items.", where="--label")
    # A target may be null, or lie outside the items' own type.
    kind = "int64" if items.dtype.kind in "iu" and items.dtype.itemsize < 8 else items.type
    shown = input_types(source, [label], dialect, [label]).get(label)
    null = default_marker(storage(kind)) if items.null is None else items.null
    return Field(label, kind, bool(shown and shown.is_list), null)


def one_row_per_request(
    tables: Iterable[pa.Table], fields: Sequence[Field], label: str, by: Sequence[str] = ()
) -> Iterator[pa.Table]:
    """Merges the rows that agree in `fields`, wherever they lie. The label becomes the list of all theirs.

    Rows that are merged must also agree in the columns `by`.
    """
    keyed = (table.append_column(_REQUEST, _request_keys(table, fields)) for table in tables)
    held = None
    for table in filter(len, sort_on_disk(keyed, [_REQUEST, NUMBER])):
        table = table if held is None else pa.concat_tables([held, table])
        check_slices(table, [_REQUEST], by)
        cuts = group_rows(table, [_REQUEST])[1]
        yield _merged(table.slice(0, cuts[-2]), cuts[:-1], label)
        held = table.slice(cuts[-2])  # the last request may go on in the next table
    if held is not None:
        yield _merged(held, np.array([0, len(held)]), label)


def _request_keys(table: pa.Table, fields: Sequence[Field]) -> pa.Array:
    """Lists cannot be sorted, so a request goes by a hash of what would be sent."""
    rows = Encoded(table, fields).row_keys()
    return pa.array([hashlib.blake2b(repr(row).encode(), digest_size=16).digest() for row in rows], pa.binary())


def _merged(table: pa.Table, cuts: Array, label: str) -> pa.Table:
    labels = table[label].combine_chunks()
    label_cuts = cuts
    if is_list(labels.type):
        label_cuts = np.append(0, np.cumsum(pc.list_value_length(labels).fill_null(0).to_numpy()))[cuts]
        labels = labels.flatten()
    merged = table.drop_columns([label, _REQUEST]).take(cuts[:-1])
    merged = merged.append_column(label, pa.LargeListArray.from_arrays(label_cuts, labels))
    return merged.append_column(MERGED_ROWS, pa.LargeListArray.from_arrays(cuts, table[NUMBER].combine_chunks()))


def by_label(table: pa.Table, contract: Contract, label: str) -> HoldOut:
    """The targets are in a column: a row's own, or where rows are a session's events, the last that has any."""
    labels = [set(cell if isinstance(cell, list) else [cell]) - {None} for cell in table[label].to_pylist()]
    if not contract.cohesion.grouped_by:
        users = table.filter(pa.array(list(map(bool, labels)), pa.bool_()))
        return HoldOut(table, users, list(filter(None, labels)), len(table) - len(users))
    in_time = sort_order(table, [*(contract.ordered_by or ()), NUMBER])
    order, cuts = group_rows(table.take(in_time), contract.cohesion.grouped_by)
    events = _request_keys(table, contract.inputs).to_pylist()
    is_sent = np.ones(len(table), bool)
    first_rows = []
    targets = []
    for start, end in itertools.pairwise(cuts):
        rows = in_time[order[start:end]].tolist()
        labelled = [row for row in rows if labels[row]]
        if not labelled:
            continue
        first_rows.append(rows[0])
        if repeats := _repeated_rows(rows, events, labels):
            is_sent[repeats] = False
            targets.append(set().union(*(labels[row] for row in rows)))
        else:
            targets.append(labels[labelled[-1]])
    return HoldOut(table.filter(is_sent), table.take(np.array(first_rows, int)), targets, len(cuts) - 1 - len(targets))


def _repeated_rows(rows: list[int], events: list[bytes], labels: list[set[Any]]) -> list[int]:
    """Finds the rows of all copies but the first, if the whole session is written once for each of its labels."""
    copies = defaultdict(list)
    for row in rows:
        copies[frozenset(labels[row])].append(row)
    first, *others = copies.values()
    history = sorted(events[row] for row in first)
    if all(sorted(events[row] for row in copy) == history for copy in others):
        return list(itertools.chain(*others))
    return []


def hold_out(table: pa.Table, contract: Contract) -> HoldOut:
    """Each session's last item is its target, and the rest is its request."""
    item = str(contract.item)
    if is_list(table[item].type):
        return _hold_out_of_lists(table, item)
    keys = contract.cohesion.grouped_by
    if not keys or contract.ordered_by is None:
        raise Error(
            f"a session's last item is unknown: {item} is no list, and nothing groups and sorts by request columns"
        )
    table = table.take(sort_order(table, [*contract.ordered_by, NUMBER]))
    order, cuts = group_rows(table, keys)
    last = order[cuts[1:] - 1]
    history = table.take(np.delete(np.arange(len(table)), last)).sort_by(NUMBER)
    users = table.take(last[np.diff(cuts) > 1])
    return HoldOut(history, users, [{target} for target in users[item].to_pylist()], len(last) - len(users))


def _hold_out_of_lists(table: pa.Table, item: str) -> HoldOut:
    lengths = pc.list_value_length(table[item]).to_numpy()
    history = table.filter(lengths > 1)
    lengths = lengths[lengths > 1]
    targets = pc.list_flatten(history[item]).take(np.cumsum(lengths) - 1)
    for index, name in enumerate(history.column_names):
        if is_list(history[name].type):
            history = history.set_column(index, name, _without_last(history[name], lengths, name))
    return HoldOut(history, history, [{target} for target in targets.to_pylist()], len(table) - len(history))


def _without_last(column: pa.ChunkedArray, events: Array, name: str) -> pa.Array:
    """A list that is as long as the items' describes the same events, so its last entry would give the target away."""
    sizes = pc.list_value_length(column).fill_null(0).to_numpy()
    same = sizes == events
    if (~same & (sizes > 0)).any():
        if same.mean() > 0.5:
            raise Error(
                f"{name} is as long as the items' list in most sessions but not in all, so its last event is unknown",
                "Give it one entry for each event.",
            )
        return column.combine_chunks()
    values = pc.list_flatten(column).take(np.delete(np.arange(sizes.sum()), np.cumsum(sizes)[same] - 1))
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(sizes - same)), values.combine_chunks())
