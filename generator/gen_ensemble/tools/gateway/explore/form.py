"""What the page's form asks for, and the samples that fill it."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

from pyarrow import feather

from gen_ensemble.data.columns import Field
from gen_ensemble.data.contract import CATALOG, Contract, Output
from gen_ensemble.data.writers import json_text, records
from gen_ensemble.runtime.tensors import decode, sample_request

Row = dict[str, Any]
_MOST_FIELDS = 12
_MOST_SAMPLES = 8
_SUGGESTED_ITEMS = 1000


def as_text(value: Any) -> str:
    """Spells a value in full. The page gets no id as a number, since JavaScript would round one beyond 2^53."""
    return value if isinstance(value, str) else json_text(value)


def user_keys(contract: Contract) -> tuple[str, ...] | None:
    """Returns the request's columns that tell one user's rows from another's, or None if each row is a user."""
    keys: tuple[str, ...]
    if contract.top_k == "rows":
        keys = (contract.ranked_within,) if contract.ranked_within else ()
    elif contract.cohesion.combines_rows:
        keys = contract.cohesion.grouped_by
    else:
        return None
    return keys if set(keys) <= {field.name for field in contract.inputs} else ()


def title(row: Row, keys: tuple[str, ...]) -> str:
    return ", ".join(f"{key} {as_text(row[key])}" for key in keys)


def fields(contract: Contract) -> list[dict[str, Any]] | None:
    """Returns None where a request takes several rows or many columns, and so is better written as JSON."""
    if user_keys(contract) is not None or len(contract.inputs) > _MOST_FIELDS:
        return None
    return [
        {
            "name": field.name,
            "type": field.type if _is_scalar(field) else f"[{field.type}, …]",
            "is_text": _is_scalar(field) and field.type in ("string", "timestamp"),
            "default": field.default,
        }
        for field in contract.inputs
    ]


def samples(repository: Path, contract: Contract) -> list[dict[str, Any]]:
    """Returns the users of the repository's sample request."""
    rows = _sample_rows(repository, contract)
    keys = user_keys(contract)
    if keys is None:
        distinct = list({json_text(row): row for row in rows}.values())[:_MOST_SAMPLES]
        return [_row_sample(row, number) for number, row in enumerate(distinct, 1)]
    groups = defaultdict(list)
    for row in rows:
        groups[title(row, keys) or "All rows"].append(json_text(row))
    return [
        {"label": label, "json": "[\n" + ",\n".join(lines) + "\n]"}
        for label, lines in list(groups.items())[:_MOST_SAMPLES]
    ]


def known_items(repository: Path) -> list[str]:
    """Returns some of the catalogue's ids, to suggest as one types."""
    if not (repository / CATALOG).exists():
        return []
    ids = feather.read_table(repository / CATALOG, columns=[0], memory_map=True).slice(0, _SUGGESTED_ITEMS)
    return [as_text(item) for row in records(ids) for item in row.values()]


def _is_scalar(field: Field) -> bool:
    return not field.is_list and field.inner == (1,)


def _row_sample(row: Row, number: int) -> dict[str, Any]:
    cells = [
        {"text": "" if json_text(cell) == "null" else as_text(cell), "json": json_text(cell)} for cell in row.values()
    ]
    label = cells[0]["text"] if len(cells) == 1 else ""
    return {"label": label or f"Row {number}", "json": json_text(row), "cells": cells}


def _sample_rows(repository: Path, contract: Contract) -> list[Row]:
    """A request's tensors are laid out like a response's, but for a column that is sent once for all the rows."""
    tensors = sample_request(repository, contract)
    columns = {}
    for field in contract.inputs:
        if not field.per_row:
            tensors[field.name] = tensors[field.name][None]
        output = Output(**vars(field), suffix="", scalar=_is_scalar(field))
        columns[field.name] = [row[field.name] for row in records(decode(tensors, [output]))]
    count = max(map(len, columns.values()), default=0)
    return [
        {field.name: columns[field.name][row if field.per_row else 0] for field in contract.inputs}
        for row in range(count)
    ]
