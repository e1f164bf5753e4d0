"""Explains the results of some rows: for each user, the funnel and the fate of each result and each asked item."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import feather

from gen_ensemble.data.columns import Array
from gen_ensemble.data.contract import CATALOG, COUNT, ITEM_IDS, ROW_INDEX, SCORES, Contract
from gen_ensemble.data.writers import records
from gen_ensemble.errors import Error, TooManyRows
from gen_ensemble.repository import explanation as names
from gen_ensemble.repository.stages import RANKED
from gen_ensemble.runtime.ensemble import Ensemble, stores_held
from gen_ensemble.runtime.explain.items import ItemFates
from gen_ensemble.runtime.explain.sections import ExplanationGraph, Sections
from gen_ensemble.runtime.explain.walk import Verdict, Walk
from gen_ensemble.runtime.scoring import score
from gen_ensemble.runtime.splitting.requests import SplitRequest, requests
from gen_ensemble.runtime.splitting.retry import retry_smaller
from gen_ensemble.runtime.stages import TracedRequest
from gen_ensemble.runtime.tensors import decode

Explanation = dict[str, Any]
_ANY_ITEM = np.zeros(1, int)


class Explainer:
    def __init__(self, repository: Path, ensemble: Ensemble, contract: Contract) -> None:
        if contract.top_k is None:
            raise Error(
                "this pipeline ranks nothing, so no item has a fate", "Use `verify` or `inspect`.", where=repository
            )
        self._ensemble = ensemble
        self._graph = ExplanationGraph(repository, ensemble)
        self._catalog = feather.read_table(repository / CATALOG)[0] if (repository / CATALOG).exists() else None

    def explain(self, rows: pa.Table, contract: Contract, items: Sequence[Any]) -> list[Explanation]:
        """`rows` conform to the contract. An item's id may be given as text."""
        explain = self._of_rows if contract.top_k == "rows" else self._of_users
        with stores_held():
            return retry_smaller(lambda limits: explain(rows, limits, items), contract, len(rows), on=TooManyRows)

    def _traced(self, rows: pa.Table, contract: Contract) -> Iterator[tuple[SplitRequest, TracedRequest]]:
        return ((request, self._graph.trace(request.tensors)) for request in requests(rows, contract))

    def _of_users(self, rows: pa.Table, contract: Contract, items: Sequence[Any]) -> list[Explanation]:
        asked = _typed(items, self._catalog.type if self._catalog else pa.int64())
        found = []
        for request, traced in self._traced(rows, contract):
            for user, result in enumerate(records(decode(traced.tensors, contract.outputs))):
                ids = list(dict.fromkeys([*result[ITEM_IDS], *asked]))
                catalog_rows = self._catalog_rows(ids)
                sections = self._graph.sections(traced, user, np.append(np.maximum(catalog_rows, 0), _ANY_ITEM))
                row = int(sections(names.USERS)["row"][user])
                if row not in request.own:
                    continue
                fates = ItemFates(sections, len(self._catalog) if self._catalog else None)
                explained = []
                for number, (item, catalog_row) in enumerate(zip(ids, catalog_rows.tolist(), strict=True)):
                    verdict = fates.verdict(catalog_row, number) if catalog_row >= 0 else _NOT_IN_CATALOGUE
                    position = number if number < result[COUNT] else None
                    explained.append(_item(item, verdict, position, *fates.details(catalog_row), result, contract))
                stages = fates.stages() | {"returned": result[COUNT]}
                identity = _identity(sections, user, int(request.numbers[row]))
                found.append(identity | {"stages": stages, "notes": _unknown_keys(sections, user), "items": explained})
        return found if contract.cohesion.grouped_by else sorted(found, key=lambda user: user.get(ROW_INDEX, 0))

    def _catalog_rows(self, ids: list[Any]) -> Array:
        """Without a vocabulary, an item's id is its position among the model's scores."""
        if self._catalog is None:
            return np.array([item if type(item) is int and 0 <= item < 2**63 else -1 for item in ids], np.int64)
        is_text = pa.types.is_string(self._catalog.type) or pa.types.is_large_string(self._catalog.type)
        typed = pa.array([item if is_text or not isinstance(item, str) else None for item in ids], self._catalog.type)
        return pc.index_in(typed, self._catalog).fill_null(-1).to_numpy()

    def _of_rows(self, rows: pa.Table, contract: Contract, items: Sequence[Any]) -> list[Explanation]:
        """Each group is a user, and each of its rows an item. A group's rows may lie in several requests."""
        groups: dict[Any, list[tuple[Sections, int, int]]] = defaultdict(list)
        group_of_row = {}
        for request, traced in self._traced(rows, contract):
            sections = self._graph.sections(traced, 0, _ANY_ITEM)
            order = sections(RANKED, names.ORDER)
            for index, row in enumerate(sections(names.USERS)["row"].tolist()):
                if row in request.own:
                    group = order.cell("group", index) if "group" in order else None
                    groups[group].append((sections, index, int(request.numbers[row])))
                    group_of_row[int(request.numbers[row])] = group
        within = contract.ranked_within
        results = records(score(rows, contract, self._ensemble).results)
        sent_ids = rows[contract.item].to_pylist() if contract.item in rows.column_names else range(len(rows))
        explained = []
        for result in results:
            # A result that has rows is matched by one of them, since a time is spelt differently on the two sides.
            group = group_of_row[result[ROW_INDEX][0]] if result[ROW_INDEX] else result.get(within or "")
            ranked = _ranked_rows(groups[group], result, contract, items, sent_ids)
            explained.append(({within: result[within]} if within else {}) | ranked)
        return explained


_NOT_IN_CATALOGUE = Verdict("unknown", "The catalogue has no such item.")


def _ranked_rows(
    members: list[tuple[Sections, int, int]],
    result: dict[str, Any],
    contract: Contract,
    items: Sequence[Any],
    sent_ids: Sequence[Any],
) -> Explanation:
    """Each member is a request's sections, a row of them, and that row's number in the input."""
    if not contract.cohesion.grouped_by:
        members = sorted(members, key=lambda member: member[2])
    orders = [sections(RANKED, names.ORDER) for sections, _, _ in members]
    walk = Walk([(order, np.array([index])) for order, (_, index, _) in zip(orders, members, strict=True)])
    ids = [
        order.cell("id", index) if "id" in order else number
        for order, (_, index, number) in zip(orders, members, strict=True)
    ]
    by_number = {number: row for row, (_, _, number) in enumerate(members)}
    returned = [by_number[number] for number in result[ROW_INDEX]]
    asked = {str(item): item for item in items}
    explained = []
    for place, row in enumerate(
        dict.fromkeys([*returned, *(row for row, item in enumerate(ids) if str(item) in asked)])
    ):
        sections, index, number = members[row]
        columns = sections(RANKED, names.COLUMNS)
        cells = {ROW_INDEX: number} | {name: columns.cell(name, index) for name in columns.names}
        item = _item(
            ids[row],
            walk.verdict(row),
            place if place < len(returned) else None,
            walk.score(row),
            cells,
            result,
            contract,
        )
        explained.append(item | {"notes": _unknown_keys(sections, index)})
    ranked_ids = set(map(str, ids))
    dropped = set() if contract.ranked_within else set(map(str, sent_ids))
    for text, item in asked.items():
        if text not in ranked_ids:
            verdict = (
                Verdict("filtered", "The workflow drops its row.")
                if text in dropped
                else Verdict("unknown", "No row has this item.")
            )
            explained.append(_item(item, verdict, None, None, {}, result, contract))
    stages = {"rows": len(members), "ranked": walk.ranked_count, "returned": len(returned)}
    notes = list(dict.fromkeys(note for item in explained for note in item.get("notes", ())))
    return {"stages": stages, "notes": notes, "items": explained}


def _item(
    item: Any,
    verdict: Verdict,
    index: int | None,
    value: float | None,
    columns: dict[str, Any],
    result: dict[str, Any],
    contract: Contract,
) -> dict[str, Any]:
    """`index` is its place in the result, from 0, if it was returned."""
    if index is not None:
        kept = [output.name for output in contract.outputs if output.ranked and output.name not in (SCORES, ITEM_IDS)]
        columns = {name: result[name][index] for name in kept} | {
            name: cell for name, cell in columns.items() if name not in kept
        }
    position = None if index is None else index + 1
    return {
        "id": item,
        "fate": verdict.fate,
        "reason": verdict.reason,
        "position": position,
        "score": value,
        "columns": columns,
    }


def _identity(sections: Sections, user: int, row_number: int) -> dict[str, Any]:
    users = sections(names.USERS)
    keys = {name.removeprefix("key "): users.cell(name, user) for name in users.names if name.startswith("key ")}
    return keys or {ROW_INDEX: row_number}


def _unknown_keys(sections: Sections, row: int) -> list[str]:
    unknown = sections(names.UNKNOWN_KEYS)
    return [f"This {sentence}." for sentence in unknown.names if unknown[sentence][row]]


def _typed(items: Sequence[Any], id_type: pa.DataType) -> list[Any]:
    """An id that is no value of the catalogue's type stays text, and is unknown."""
    typed = []
    for item in items:
        value = str(item)
        with contextlib.suppress(pa.ArrowException):
            value = pa.scalar(value).cast(id_type).as_py()
        typed.append(value)
    return typed
