"""Ranks the original model's scores in NumPy, and holds a served ranking against that.

It shares no code with the graphs that rank. Scores that agree within rounding may come in either order.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gen_ensemble.columns import Array, is_nan
from gen_ensemble.compiler.ranking import Ranking
from gen_ensemble.pipeline.tolerance import differ
from gen_ensemble.plan.contract import ITEM_IDS, ROW_INDEX, SCORES, Contract
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.tensors import decode
from gen_ensemble.verify.stages import Fault

Result = dict[str, Any]


@dataclass(frozen=True)
class Judge:
    contract: Contract
    ranking: Ranking
    exclude_seen: bool

    def faults(self, request: Tensors, answer: Tensors, outputs: Tensors, places: Array) -> Iterator[Fault]:
        """`outputs` are the original model's, and `places` the request row that each of its rows stands for."""
        results = decode(answer, self.contract.outputs).to_pylist()
        scores = outputs[self.ranking.output]
        scores = scores.reshape(len(scores), -1)[: len(places)]
        if self.contract.top_k == "rows":
            yield from self._rows(request, results, scores[:, self.ranking.place or 0], places)
            return
        ids = outputs[self.ranking.ids] if self.ranking.ids else np.arange(scores.shape[1])[None]
        ids = np.broadcast_to(ids.reshape(len(ids), -1)[: len(places)], scores.shape)
        yield from self._catalog(request, results, scores, ids, places)

    def _sent(self, request: Tensors, name: str) -> list[Any]:
        """Each row's value, with None for null. For a list, its elements."""
        field = next(one for one in self.contract.inputs if one.name == name)
        values, *offsets = (request[tensor] for tensor in field.tensors())
        cells = [None if one == field.null or is_nan(one) else one for one in values.ravel().tolist()]
        if offsets:
            return [cells[start:end] for start, end in zip(offsets[0], offsets[0][1:], strict=False)]
        if not field.per_row:
            return cells * self.contract.max_rows
        width = values[:1].size
        return cells if width < 2 else [cells[at : at + width] for at in range(0, len(cells), width)]

    def _rows(self, request: Tensors, results: list[Result], scores: Array, places: Array) -> Iterator[Fault]:
        within, sent = self.contract.ranked_within, functools.partial(self._sent, request)
        keys = sent(within) if within else [None] * self.contract.max_rows
        members: dict[Any, list[int]] = {}
        for row, place in enumerate(places):
            members.setdefault(keys[place], []).append(row)
        if len(results) != len(members):
            yield SCORES, None, f"{len(results)} results", f"{len(members)} results"
            return
        inputs = {one.name for one in self.contract.inputs if one.type != "timestamp"}
        echoed = {one.name: one.name for one in self.contract.outputs if one.ranked and one.suffix}
        echoed[ITEM_IDS] = self.contract.item or ""
        columns = {output: sent(name) for output, name in echoed.items() if name in inputs}
        for number, key in enumerate(sorted(members, key=lambda key: (key is None, key))):
            result, rows = results[number], members[key]
            yield from _compare(
                number, ROW_INDEX, result, result[ROW_INDEX], places[rows], scores[rows], self.contract.k
            )
            for output, cells in columns.items():
                served = [None if is_nan(one) else one for one in result[output]]
                if served != (expected := [cells[place] for place in result[ROW_INDEX]]):
                    yield output, number, str(served), str(expected)

    @functools.cached_property
    def _codes(self) -> Mapping[Any, int] | None:
        encoding = self.ranking.encoding
        return {key: code for code, key in enumerate(encoding.keys.tolist(), encoding.first)} if encoding else None

    def _code(self, item: Any) -> int:
        code = item if self._codes is None else self._codes.get(getattr(item, "value", item))
        return -1 if code is None else int(code)

    def _seen(self, request: Tensors, places: Array) -> list[list[Any]]:
        items = [one if isinstance(one, list) else [one] for one in self._sent(request, str(self.contract.item))]
        keys = list(zip(*(self._sent(request, name) for name in self.contract.cohesion.grouped_by), strict=True))
        sessions: dict[object, list[Any]] = {}
        for key, own in zip(keys, items, strict=False):
            sessions.setdefault(key, []).extend(own)
        return [sessions[keys[place]] if keys else items[place] for place in places]

    def _catalog(
        self, request: Tensors, results: list[Result], scores: Array, ids: Array, places: Array
    ) -> Iterator[Fault]:
        if len(results) != len(places):
            yield SCORES, None, f"{len(results)} results", f"{len(places)} results"
            return
        encoding, seen = self.ranking.encoding, self._seen(request, places) if self.exclude_seen else None
        for number, result in enumerate(results):
            own = ids[number]
            real = own >= 0
            if encoding:
                real = (own >= encoding.first) & (own < encoding.first + len(encoding.keys)) & (own != encoding.filler)
            if seen:
                real &= ~np.isin(own, [self._code(item) for item in seen[number]])
            served = [self._code(item) for item in result[ITEM_IDS]]
            yield from _compare(number, ITEM_IDS, result, served, own[real], scores[number, real], self.contract.k)


def _compare(
    number: int, column: str, result: Result, served: list[int], names: Array, scores: Array, k: int
) -> Iterator[Fault]:
    """`served` is the result's ranking, in terms of `names`, which are the candidates."""
    names, scores = names[scores > -np.inf], scores[scores > -np.inf]
    best = np.sort(scores)[::-1][:k]
    among = np.isin(names, served)
    theirs = dict(zip(names[among].tolist(), scores[among], strict=True))
    earned = np.array([theirs.get(name, np.nan) for name in served], scores.dtype)
    if len(set(served)) < len(served) or differ(best, earned):
        yield (
            column,
            number,
            f"{result[column][:10]}, which the model scores {earned[:10].tolist()}",
            f"the best, which it scores {best[:10].tolist()}",
        )
    elif differ(best, np.array(result[SCORES], best.dtype)):
        yield SCORES, number, str(result[SCORES][:10]), str(best[:10].tolist())
