"""Runs some rows, and words each user's results, funnel and reasons for the page."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from gen_ensemble.data.contract import COUNT, ITEM_IDS, ROW_INDEX, SCORES, Contract
from gen_ensemble.data.writers import records
from gen_ensemble.errors import listing
from gen_ensemble.repository.explanation import EXPLANATION
from gen_ensemble.runtime.pipeline import Pipeline
from gen_ensemble.tools.gateway.explore.form import Row, as_text, title, user_keys

_SHOWN_ELEMENTS = 20
_CANNOT_EXPLAIN = (
    "An earlier gen-ensemble built this repository, without what explanations need. "
    "Build it again to see the funnel and the reasons."
)
Cells = list[tuple[str, str]]


@dataclass
class User:
    title: str
    notes: list[str] = field(default_factory=list)
    stages: list[tuple[str, int]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    # The items that were asked about.
    asked: list[dict[str, Any]] = field(default_factory=list)
    # What a pipeline without `top_k` gives in place of results.
    outputs: Cells | None = None


def count_users(rows: Sequence[Row], contract: Contract) -> int:
    keys = user_keys(contract)
    return len(rows) if keys is None else len({tuple(as_text(row.get(key)) for key in keys) for row in rows})


def answer(pipeline: Pipeline, rows: pa.Table, items: Sequence[str]) -> list[User]:
    contract = pipeline.manifest.contract
    if contract.top_k and (pipeline.repository / EXPLANATION).is_file():
        users = [_explained(explanation, contract, items) for explanation in pipeline.explain(rows, items)]
    else:
        users = [_predicted(result, contract) for result in records(pipeline.predict(rows))]
    is_one_column = user_keys(contract) is None and rows.num_columns == 1 and len(users) == len(rows)
    for number, user in enumerate(users):
        if is_one_column:
            user.title = title(records(rows.slice(number, 1))[0], tuple(rows.column_names))
        user.title = user.title or ("this request" if len(users) == 1 else f"result {number + 1}")
    return users or [User("this request", ["The workflow drops every one of these rows."])]


def _explained(explanation: dict[str, Any], contract: Contract, items: Sequence[str]) -> User:
    keys = tuple(name for name in explanation if name not in ("stages", "notes", "items", ROW_INDEX))
    results = [_item(item, contract) for item in explanation["items"] if item["position"]]
    asked = [_item(item, contract) for text in items if (item := _find(explanation["items"], text))]
    return User(title(explanation, keys), explanation["notes"], list(explanation["stages"].items()), results, asked)


def _find(explained: Sequence[dict[str, Any]], text: str) -> dict[str, Any] | None:
    """The explainer reads an id as the catalogue's type, so `007` may have become 7."""
    ids = [item["id"] for item in explained]
    matches = [index for index, item in enumerate(ids) if as_text(item) == text]
    if not matches:
        matches = [index for index, item in enumerate(ids) if not isinstance(item, str) and _reads_as(text, item)]
    return explained[matches[0]] if matches else None


def _reads_as(text: str, value: Any) -> bool:
    try:
        return bool(pa.scalar(text).cast(pa.scalar(value).type).as_py() == value)
    except (pa.ArrowException, OverflowError):
        return False


def _predicted(result: Row, contract: Contract) -> User:
    if not contract.top_k:
        return User("", outputs=_cells(result))
    ranked = [output.name for output in contract.outputs if output.ranked]
    results = []
    for index in range(result[COUNT]):
        columns = {name: result[name][index] for name in ranked}
        item = {
            "id": columns.get(ITEM_IDS, columns.get(ROW_INDEX)),
            "position": index + 1,
            "score": columns.get(SCORES),
            "fate": "returned",
            "reason": "",
            "columns": columns,
        }
        results.append(_item(item, contract))
    keys = tuple(name for name in result if name not in (*ranked, COUNT))
    return User(title(result, keys), [_CANNOT_EXPLAIN], results=results)


def _item(item: dict[str, Any], contract: Contract) -> dict[str, Any]:
    kept = {output.name for output in contract.outputs if output.ranked} - {SCORES, ITEM_IDS, ROW_INDEX}
    score = item["score"] if item["score"] is not None and math.isfinite(item["score"]) else None
    return item | {
        "id": as_text(item["id"]),
        "score": score,
        "score_text": _cell(score),
        "kept": _cells({name: cell for name, cell in item["columns"].items() if name in kept}),
        "columns": _cells({name: cell for name, cell in item["columns"].items() if name not in kept}),
    }


def _cells(columns: Row) -> Cells:
    return [(name, _cell(value)) for name, value in columns.items()]


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return f"[{listing(map(_cell, value), _SHOWN_ELEMENTS)}]"
    if isinstance(value, float) and not value.is_integer():
        # An amount keeps its cents, and a small score its first digits.
        return str(round(value, 2)) if abs(value) >= 1000 else f"{value:.5g}"
    return as_text(value)
