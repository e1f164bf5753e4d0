"""`top_k` where each row is one candidate: the request's rows, or those that were retrieved."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from gen_ensemble.codegen.column import Column, Encoding
from gen_ensemble.codegen.emit.response import Response, as_kept, filler_of, with_finite_nulls
from gen_ensemble.codegen.emit.scores import Scope
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.caps import Cap
from gen_ensemble.codegen.kernels.noise import gumbel
from gen_ensemble.codegen.kernels.segments import Groups
from gen_ensemble.codegen.kernels.topk import Best, Order
from gen_ensemble.data.columns import FLOAT64, INT32, INT64, OUT, Field, Scalar, default_marker
from gen_ensemble.data.contract import CAPPED, CONTENDERS, COUNT, ITEM_IDS, PRIORITY, ROW_INDEX, SCORES, Merge, Output
from gen_ensemble.errors import Problems
from gen_ensemble.repository.stages import RANKED
from gen_ensemble.spec.schema import TopKSpec


@dataclass(frozen=True)
class Ranking:
    """What is ranked, so that `verify` can do it again."""

    # A model output, and the place in it where it holds several labels' scores. None for an expression.
    output: str | None = None
    place: int | None = None
    # The output that holds each score's id, where a position is not that.
    ids: str | None = None
    encoding: Encoding | None = None


def add_ranking(response: Response, best: Best, k: int) -> None:
    response.add(Field(SCORES, best.scores.dtype.name), best.scores, [-1, k], ranked=True)
    response.add(Field(COUNT, "int32"), best.count.cast(INT32).unsqueeze(1), [-1, 1])


class Ranker:
    """Ranks the scope's rows within their groups, and puts the winners into the response."""

    def __init__(self, top_k: TopKSpec, scope: Scope, groups: Groups | None, item: str | None, response: Response):
        self._top_k, self._response = top_k, response
        self._watched = scope.rows.count.graph.watched[RANKED]
        # By output: the value of every row.
        self._picked: dict[str, Value] = {}
        self._caps: dict[str, Cap] = {}
        problems = Problems()
        with problems.gather():
            scores = scope.scores(top_k.score)
            self._priority = self._scores = scores.replace(~scope.allowed, math.nan) if scope.allowed else scores
            if top_k.explore and item:
                seed = scope.scalar(top_k.explore.seed, ("top_k", "explore", "seed"))
                noise = gumbel(seed, scope.scalar(item, ("top_k", "item")))
                self._priority = self._scores.cast(FLOAT64) / top_k.explore.temperature + noise
        for name, most in top_k.max_per.items():
            with problems.gather():
                self._caps[name] = Cap(scope.scalar(name, ("top_k", "max_per", name)), most)
        problems.raise_any()
        self._order = Order(self._priority, groups, list(self._caps.values()), top_k.k)
        self.best = self._order.best(self._scores)
        add_ranking(response, self.best, top_k.k)
        self._watched |= {SCORES: {"values": self._scores.name}, PRIORITY: {"values": self._priority.name}}
        self._watched |= {CAPPED + name: cap.column.parts() for name, cap in self._caps.items()}

    def add(self, name: str, column: Column, suffix: str = "", null: Scalar | None = None) -> None:
        """An output that has the column's value for each winner. `null` is the marker that it was sent with."""
        field, wire = _for_wire(name, column, null)
        self._response.add(field, self.best.pick(wire, filler_of(field)), [-1, self._top_k.k], suffix, ranked=True)
        self._picked[name] = wire

    def add_for_winners(self, name: str, column: Column, suffix: str = "") -> None:
        """The same, from a column that has a row for each place of each result."""
        # The catalogue has no null id.
        field, wire = column.for_wire(name) if name == ITEM_IDS else _for_wire(name, as_kept(column))
        values = wire.reshape(-1, self._top_k.k).replace(self.best.positions < 0, filler_of(field))
        self._response.add(field, values, [-1, self._top_k.k], suffix, ranked=True)

    def merge(self) -> Merge:
        """The winners of several requests do not tell who wins among all their rows once there are caps or noise.

        So the response then also lists the rows that could win, with all that decides it. Call once it is whole.
        """
        top_k, response = self._top_k, self._response
        if not (self._caps or top_k.explore):
            return Merge(top_k.k, top_k.group)
        rows, count = self._order.contenders()
        listed = {response.outputs[name]: wire for name, wire in {SCORES: self._scores, **self._picked}.items()}
        listed[Output(PRIORITY, self._priority.dtype.name, ranked=True)] = self._priority
        for name, cap in self._caps.items():
            field, wire = _for_wire(name, _with_marker(cap.column))
            listed[Output(CAPPED + name, field.type, null=field.null, ranked=True)] = wire
        for output, values in listed.items():
            response.add_tensor(output.name + CONTENDERS, values.reshape(-1).take(rows), [-1])
        response.add_tensor(COUNT + CONTENDERS, count.cast(INT32).unsqueeze(1), [-1, 1])
        contenders = tuple(replace(output, suffix=CONTENDERS) for output in listed)
        return Merge(top_k.k, top_k.group, dict(top_k.max_per), contenders)


def _for_wire(name: str, column: Column, sent_marker: Scalar | None = None) -> tuple[Field, Value]:
    """A null that the client sent comes back as it was sent."""
    return (with_finite_nulls(column) if sent_marker is None else column).for_wire(name, sent_marker)


def _with_marker(column: Column) -> Column:
    """In a type that has a value to spare for null."""
    if column.null is None or default_marker(column.dtype) is not None:
        return column
    return column.computed(column.values.cast(INT64), column.null)


def rank_rows(top_k: TopKSpec, keep: list[str], scope: Scope, sent: dict[str, Field], response: Response) -> Merge:
    """`sent` are the request's columns."""
    rows, problems, groups = scope.rows, Problems(), None

    def add_raw(output: str, name: str, suffix: str, key: tuple[str, ...]) -> None:
        column = as_kept(scope.scalar(name, key))
        ranker.add(output, column, suffix, sent[name].null if name in sent else None)

    with problems.gather():
        if top_k.group:
            key = as_kept(scope.scalar(top_k.group, ("top_k", "group")))
            groups = Groups.by([key])
            keys = key.take(groups.arrange().take(groups.offsets.slice(0, -1)), rows)
            response.add_column(top_k.group, keys if top_k.group in sent else with_finite_nulls(keys))
            rows.count.graph.watched[RANKED][top_k.group + OUT] = key.parts()
    ranker = Ranker(top_k, scope, groups, top_k.item, response)
    with problems.gather():
        if top_k.item:
            add_raw(ITEM_IDS, top_k.item, "", ("top_k", "item"))
    ranker.add(ROW_INDEX, Column(rows.request_rows(), rows))
    for name, column in rows.keys.items():
        if name not in response.outputs:
            ranker.add(name, replace(column, rows=rows), OUT, sent[name].null if name in sent else None)
    for name in dict.fromkeys(keep):
        with problems.gather():
            if name != top_k.group and name not in rows.keys:
                add_raw(name, name, OUT, ("keep",))
    problems.raise_any()
    return ranker.merge()
