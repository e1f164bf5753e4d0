"""Ranks the original model's scores in NumPy, and holds a served ranking against that.

It shares no code with the graphs that rank. Scores that agree within rounding may come in either order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gen_ensemble.codegen.emit.top_k import Ranking
from gen_ensemble.data.columns import OUT, Array, is_nan
from gen_ensemble.data.contract import CAPPED, ITEM_IDS, PRIORITY, ROW_INDEX, SCORES, Contract
from gen_ensemble.data.tolerance import differ
from gen_ensemble.repository.stages import MODEL, RANKED, WORKFLOW
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.runtime.stages import TracedRequest
from gen_ensemble.runtime.tensors import decode, with_infinity
from gen_ensemble.spec.schema import TopKSpec
from gen_ensemble.tools.verify.stages import Fault, stage_columns

Result = dict[str, Any]


@dataclass(frozen=True)
class _Field:
    """The candidates for one result or several."""

    names: Array
    scores: Array
    priority: Array
    # Each one's set of values, and how many may share one.
    caps: list[tuple[Array, int]]

    def part(self, rows: Any) -> _Field:
        caps = [(values[rows], most) for values, most in self.caps]
        return _Field(self.names[rows], self.scores[rows], self.priority[rows], caps)


def _values(parts: Tensors) -> Array:
    """With None for null."""
    cells = (cell.tolist()[0] for cell in stage_columns({"": parts})[""])
    return np.array([None if is_nan(cell) else cell for cell in cells], object)


def value_sets(parts: Tensors) -> Array:
    """Each row's value, or the distinct values of its list, without nulls."""
    cells = stage_columns({"": parts})[""]
    return np.array(
        [{element for element in _without_nan(cell.tolist()) if element is not None} for cell in cells], object
    )


def _without_nan(cell: Any) -> Any:
    if isinstance(cell, list):
        return list(map(_without_nan, cell))
    return None if is_nan(cell) else cell


@dataclass(frozen=True)
class Judge:
    contract: Contract
    ranking: Ranking
    top_k: TopKSpec

    def faults(self, request: Tensors, answer: Tensors, theirs: TracedRequest, places: Array) -> Iterator[Fault]:
        """`theirs` ran the original model, and `places` is the request row that each of its rows stands for."""
        results = decode(answer, self.contract.outputs).to_pylist()
        ranked, scores = theirs.stages.get(RANKED, {}), self._scores(theirs.stages)
        if self.contract.top_k == "rows":
            yield from self._rows(request, results, self._field(scores[: len(places)], ranked, places), ranked)
            return
        yield from self._miscoded(request, theirs.stages.get(WORKFLOW, {}))
        if self.ranking.has_item_rules:
            yield from self._every_item(answer, ranked, len(places))
            return
        scores = scores[: len(places)]
        ids = theirs.stages[MODEL][self.ranking.ids]["values"] if self.ranking.ids else np.arange(scores.shape[1])[None]
        ids = np.broadcast_to(ids.reshape(len(ids), -1)[: len(places)], scores.shape)
        yield from self._catalog(request, results, scores, ids, places)

    def _every_item(self, answer: Tensors, ranked: Mapping[str, Tensors], users: int) -> Iterator[Fault]:
        """Each user has the same number of candidates here, which are all the items that the model scores."""
        items = ranked["item"]["values"]
        encoding = self.ranking.encoding
        ids = encoding.keys if encoding else np.arange(items.max(initial=0) + 1)
        owners = np.repeat(np.arange(users), len(items) // max(users, 1))
        return self.candidates(answer, {RANKED: {**ranked, "user": {"values": owners}}}, ids, users)

    def _miscoded(self, request: Tensors, features: Mapping[str, Tensors]) -> Iterator[Fault]:
        """The code under which the model is fed an item must be the position at which that item's score is read."""
        encoding, item = self.ranking.encoding, self.contract.item
        if encoding is None or item not in [field.name for field in self.contract.inputs]:
            return
        cells = [cell if isinstance(cell, list) else [cell] for cell in self._sent(request, str(item))]
        sent = {self._code(value) for cell in cells for value in cell}
        # In some layouts, an unknown item gets the code of a known one.
        if -1 in sent:
            return
        for name in features.keys() & encoding.outputs:
            fed = features[name]["values"]
            # The first code is left out, since it may be the padding's too.
            real = fed[(fed > encoding.first) & (fed < encoding.first + len(encoding.keys))]
            strays = sorted(set(real.tolist()) - sent)
            offsets = features[name].get("offsets", np.arange(len(fed) + 1))
            if np.diff(offsets).tolist() == [len(cell) for cell in cells]:  # nothing was cut, padded or dropped
                strays = sorted(set(fed.ravel().tolist()) - sent)
            if strays:
                yield name, None, f"the codes {strays[:10]}", f"the positions of the items sent, {sorted(sent)[:10]}"

    def _scores(self, stages: Mapping[str, Mapping[str, Tensors]]) -> Array:
        output = None if self.ranking.has_item_rules else self.ranking.output
        scores = (stages[MODEL][output] if output else stages[RANKED][SCORES])["values"]
        return scores.reshape(len(scores), math.prod(scores.shape[1:]))

    def candidates(
        self, answer: Tensors, theirs: Mapping[str, Mapping[str, Tensors]], ids: Array, users: int
    ) -> Iterator[Fault]:
        """`theirs` ran the original model on the served candidates. `ids` are the catalogue's."""
        results, ranked = decode(answer, self.contract.outputs).to_pylist(), theirs[RANKED]
        if len(results) != users:
            yield SCORES, None, f"{len(results)} results", f"{users} results"
            return
        owners, items = (ranked[name]["values"].ravel() for name in ("user", "item"))
        field = self._field(self._scores(theirs)[: len(items)], ranked, ids[items])
        for user, result in enumerate(results):
            own = field.part(np.flatnonzero(owners == user))
            yield from _compare(
                user, ITEM_IDS, result, answer[ITEM_IDS][user, : len(result[SCORES])].tolist(), own, self.contract.k
            )

    def _sent(self, request: Tensors, name: str) -> list[Any]:
        """Each row's value, with None for null. For a list, its elements."""
        field = next(field for field in self.contract.inputs if field.name == name)
        values, *offsets = (request[tensor] for tensor in field.tensors())
        cells = [None if cell == field.null or is_nan(cell) else cell for cell in values.ravel().tolist()]
        if offsets:
            return [cells[start:end] for start, end in zip(offsets[0], offsets[0][1:], strict=False)]
        if not field.per_row:
            return cells * self.contract.max_rows
        width = values[:1].size
        return cells if width < 2 else [cells[at : at + width] for at in range(0, len(cells), width)]

    def _field(self, scores: Array, ranked: Mapping[str, Tensors], names: Array) -> _Field:
        caps = [(value_sets(ranked[CAPPED + name]), most) for name, most in self.top_k.max_per.items()]
        scores = scores[:, self.ranking.place or 0]
        return _Field(names, scores, ranked[PRIORITY]["values"] if self.top_k.explore else scores, caps)

    def _rows(
        self, request: Tensors, results: list[Result], field: _Field, ranked: Mapping[str, Tensors]
    ) -> Iterator[Fault]:
        within, sent = self.contract.ranked_within, functools.partial(self._sent, request)
        members: dict[Any, list[int]] = {}
        for row, key in enumerate(_values(ranked[within + OUT]) if within else [None] * len(field.names)):
            members.setdefault(key, []).append(row)
        if len(results) != len(members):
            yield SCORES, None, f"{len(results)} results", f"{len(members)} results"
            return
        inputs = {field.name for field in self.contract.inputs if field.type != "timestamp"}
        echoed = {output.name: output.name for output in self.contract.outputs if output.ranked and output.suffix}
        echoed[ITEM_IDS] = self.contract.item or ""
        columns = {output: sent(name) for output, name in echoed.items() if name in inputs}
        for number, key in enumerate(sorted(members, key=lambda key: (key is None, key))):
            result, rows = results[number], members[key]
            yield from _compare(number, ROW_INDEX, result, result[ROW_INDEX], field.part(rows), self.contract.k)
            for output, cells in columns.items():
                served = _without_nan(result[output])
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
        items = [cell if isinstance(cell, list) else [cell] for cell in self._sent(request, str(self.contract.item))]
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
        encoding, seen = self.ranking.encoding, self._seen(request, places) if self.top_k.exclude_seen else None
        for number, result in enumerate(results):
            own = ids[number]
            real = own >= 0
            if encoding:
                real = (own >= encoding.first) & (own < encoding.first + len(encoding.keys)) & (own != encoding.filler)
            if seen:
                real &= ~np.isin(own, [self._code(item) for item in seen[number]])
            served = [self._code(item) for item in result[ITEM_IDS]]
            field = _Field(own, scores[number], scores[number], []).part(real)
            yield from _compare(number, ITEM_IDS, result, served, field, self.contract.k)


def _compare(number: int, column: str, result: Result, served: list[Any], field: _Field, k: int) -> Iterator[Fault]:
    """`served` is the result's ranking, in terms of the field's names."""
    field = field.part(field.priority > -np.inf)
    among = np.flatnonzero(np.isin(field.names, np.array(served, field.names.dtype)))
    places = dict(zip(field.names[among].tolist(), among, strict=True))
    chosen = [places[name] for name in dict.fromkeys(served) if name in places]
    best = _best_in_turn(field, chosen, k) if field.caps else np.sort(field.priority)[::-1][:k]
    earned = field.priority[chosen]
    if len(chosen) < len(served) or differ(best, earned):
        yield (
            column,
            number,
            f"{result[column][:10]}, which the model scores {earned[:10].tolist()}",
            f"the best, which it scores {best[:10].tolist()}",
        )
    elif differ(scores := with_infinity(field.scores[chosen]), np.array(result[SCORES], scores.dtype)):
        yield SCORES, number, str(result[SCORES][:10]), str(scores[:10].tolist())


def _best_in_turn(field: _Field, chosen: list[int], k: int) -> Array:
    """The best that the caps left at each turn. It follows what was served: a near tie changes all after it."""
    left, best = np.ones(len(field.names), bool), []
    for turn in range(k):
        if not left.any() or (turn < len(chosen) and not left[chosen[turn]]):
            break
        best.append(field.priority[left].max())
        if turn == len(chosen):
            break
        left[chosen[turn]] = False
        for sets, most in field.caps:
            taken = sets[chosen[: turn + 1]]
            if full := {value for value in taken[-1] if sum(value in ids for ids in taken) >= most}:
                left &= np.fromiter(map(full.isdisjoint, sets), bool)
    return np.array(best, field.priority.dtype)
