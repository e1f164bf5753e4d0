"""Rows that reach the corners of a workflow: every known key, thresholds, unseen values and nulls."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gen_ensemble.data.columns import Array, Field
from gen_ensemble.data.contract import Contract
from gen_ensemble.data.rows import arrow_type, nested
from gen_ensemble.errors import Error
from gen_ensemble.frontends.nvtabular.saved import Workflow
from gen_ensemble.frontends.nvtabular.tables import read_stored
from gen_ensemble.frontends.nvtabular.user_code import describe, is_user_code
from gen_ensemble.runtime.tensors import sample_request

KNOWN = "known keys"
_MOST_KEYS = 2000
_NUMBERS = [*range(11), -1, -40, 0.5, 2.25, 100]
# Only functions read numbers as times, and elsewhere such values would just amplify a model's rounding.
_SECONDS = [86_400, 1_600_000_000, 1_709_251_199]


def _known_keys(workflow: Workflow | None, name: str) -> list[Any]:
    found = []
    for node in workflow.nodes if workflow else ():
        for storage, path in node.files.items() if workflow and name in node.selected else ():
            with contextlib.suppress(Error):
                table = read_stored(workflow.folder, path).table  # type: ignore[union-attr]
                shared = node.options.get("storage_name", {}).get(name) == storage
                keys = table[name] if name in table.column_names else table[storage] if shared else pa.array([])
                found += keys.take(np.linspace(0, len(keys) - 1, min(len(keys), _MOST_KEYS), dtype=int)).to_pylist()
    return found


def _thresholds(workflow: Workflow | None) -> list[float]:
    """Returns each number in the user's functions, and its neighbours."""
    lines = [line for node in workflow.nodes if is_user_code(node) for line in describe(node)[1:]] if workflow else []
    if not lines:
        return []
    numbers = map(float, re.findall(r"-?\d+\.?\d*", " ".join(lines)))
    return [*_SECONDS, *(number + step for number in numbers for step in (-1, -0.5, 0, 0.5, 1))]


def _fitting(values: list[Any], field: Field) -> list[pa.Array]:
    arrays = []
    for value in values:
        with contextlib.suppress(pa.ArrowException, OverflowError):
            single = pa.array([value])
            if value is not None and value != field.null and (single.type == pa.string()) == (field.type == "string"):
                arrays.append(single.cast(arrow_type(field), safe=field.dtype.kind != "f"))
    return arrays


def edge_rows(
    repository: Path,
    contract: Contract,
    workflow: Workflow | None,
    raw_ids: Collection[str] | None,
    table_keys: Mapping[str, Array],
) -> Iterator[tuple[str, pa.Table]]:
    """Each kind of case comes by itself, so that one which NVTabular cannot take does not hide the others.

    No value is made up for `raw_ids`, since only the model knows their range. None stands for any integer column.
    """
    sample = sample_request(repository, contract)
    rng = np.random.default_rng(0)
    usual = {}
    varied = {}
    unseen = {}
    for field in contract.inputs:
        sent = sample[field.tensors()[0]].ravel().tolist()
        keys = _known_keys(workflow, field.name)
        if (stored := table_keys.get(field.name)) is not None:
            keys = [*stored[:: -(-len(stored) // _MOST_KEYS)].tolist(), *keys]
        usual[field.name] = _fitting(keys, field) or _fitting(sent, field) or _fitting([0, "a"], field)
        others: dict[str, list[Any]] = {
            "string": ["never seen", "", "ünï 東京", "a\tb c"],
            "timestamp": [n * 10**15 + 7 for n in range(1600, 1720, 7)],
        }
        fresh = _fitting(others.get(field.type, _NUMBERS + _thresholds(workflow)), field)
        raw = field.name in raw_ids if raw_ids is not None else field.dtype.kind in "iu"
        fresh = [] if raw else fresh
        varied[field.name] = usual[field.name] + (fresh if workflow and not keys and field.type != "string" else [])
        unseen[field.name] = usual[field.name][:8] + fresh
    for kind, pools in ((KNOWN, varied), ("unseen values", unseen), ("nulls", varied)):
        rows = max(64, *map(len, pools.values()))
        rows = min(rows, contract.max_rows) if contract.cohesion.indivisible or contract.cohesion.reach else rows
        yield (
            kind,
            pa.table(
                {
                    field.name: _column(field, contract, pools[field.name], rows, rng, kind == "nulls")
                    for field in contract.inputs
                }
            ),
        )


def _column(field: Field, contract: Contract, pool: list[pa.Array], rows: int, rng: Any, nulls: bool) -> pa.Array:
    values = pa.concat_arrays(pool)
    if field.name in contract.cohesion.grouped_by:
        # Sessions of every length up to 30, as far as the keys go.
        lengths = 1 + np.arange(rows) % min(30, contract.max_rows)
        sessions = np.repeat(np.arange(rows), lengths)[:rows]
        return (
            pa.array(sessions + 1).cast(values.type, safe=False)
            if len(values.unique()) <= sessions[-1]
            else values.unique().take(sessions)
        )
    inner = [3 if size < 0 else size for size in field.inner]
    lengths = rng.integers(not nulls, 4, rows) if field.is_list else np.full(rows, np.prod(inner))
    lengths = np.full(rows, field.length) if field.length else lengths
    order = rng.permutation(lengths.sum()) % len(values)
    if field.name in contract.cohesion.shared:
        order[:] = 0
    absent = nulls and not field.is_list and field.shape is None and field.null is not None
    values = values.take(pa.array(order, mask=rng.random(len(order)) < (0.2 if absent else 0)))
    return (
        pa.ListArray.from_arrays([0, *np.cumsum(lengths).tolist()], values) if field.is_list else nested(values, inner)
    )
