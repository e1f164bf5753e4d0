"""What a contract's batching constraints allow, and the errors for rows that cannot keep them.

A session is the rows that agree in the `grouped_by` columns. A row's neighbours are the rows within `reach` of it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import BatchingConstraints, Contract
from gen_ensemble.errors import Error, Refused, listing


def with_max_results(contract: Contract, max_results: int) -> Contract:
    return replace(contract, cohesion=replace(contract.cohesion, max_results=max_results))


def lags_stay_in_sessions(batching: BatchingConstraints) -> bool:
    """Tells whether a row reads only neighbours of its own session."""
    return not batching.reach or set(batching.grouped_by) <= set(batching.partitioned_by)


def keeps_neighbours(row_numbers: Array, session_offsets: Array, batching: BatchingConstraints) -> bool:
    """Tells whether each row reads the same neighbours once the rows are sorted into sessions.

    `row_numbers` are the sorted rows' numbers in the input.
    """
    if not batching.reach:
        return True
    jumps = np.flatnonzero(np.diff(row_numbers) != 1) + 1
    return bool(np.isin(jumps, session_offsets).all()) and lags_stay_in_sessions(batching)


def inseparable_rows(contract: Contract) -> Error:
    limit = f"{contract.max_rows:,} rows"
    if contract.cohesion.shared:
        limit += f" with one value of {_shared_columns(contract)}"
    return Error(
        f"this pipeline's rows affect each other, so these cannot be split into requests of {limit}",
        "Predict on smaller pieces that belong together, or raise `serving.max_rows` and build again.",
    )


def overlong_session(table: pa.Table, row: int, contract: Contract) -> Refused:
    return Refused(
        f"{_describe_session(table, row, contract)} has more rows than the {contract.max_rows} that a request holds, "
        "and they must travel together",
        "Raise `serving.max_rows` and build again.",
    )


def inconsistent_session(table: pa.Table, row: int, contract: Contract) -> Refused:
    return Refused(
        f"the rows of {_describe_session(table, row, contract)} must travel together, but they differ in "
        f"{_shared_columns(contract)}, of which a request holds one value",
        "Give all of them the same value.",
    )


def _shared_columns(contract: Contract) -> str:
    return listing(dict.fromkeys(contract.cohesion.shared))


def _describe_session(table: pa.Table, row: int, contract: Contract) -> str:
    return ", ".join(f"{name} {str(table[name][row])[:60]}" for name in contract.cohesion.grouped_by)
