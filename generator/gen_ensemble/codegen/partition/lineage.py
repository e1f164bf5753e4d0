"""Reads the lineage off a finished graph, so that a new model or source of columns needs no code here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gen_ensemble.codegen.graph import REFUSAL, Graph
from gen_ensemble.codegen.probes import exposed_columns
from gen_ensemble.codegen.subgraph import reads
from gen_ensemble.codegen.tables.materialized import stored_values
from gen_ensemble.data.contract import Contract
from gen_ensemble.repository.lineage import REQUEST, RESPONSE, ColumnOrigin, Origins, Part, When
from gen_ensemble.repository.stages import (
    CANDIDATES,
    CATALOG_STAGE,
    QUERY,
    RANKED,
    SHORTLIST,
    SHORTLISTED,
    UNFILTERED,
    Probe,
)

# These leave each value as it is.
_COPIES = ("Identity", "Reshape")


class _Origin(NamedTuple):
    part: str
    columns: tuple[str, ...]
    at_build: bool = False


def lineage(graph: Graph, contract: Contract, probes: Mapping[str, Probe]) -> tuple[Part, ...]:
    """`probes` place each value that is computed."""
    tracer, live = _Tracer(graph, contract), {node.name for node in graph.live_nodes()}
    placed = {graph.original(name): probe.step for name, probe in probes.items() if probe.step}

    def steps(values: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(placed[name] for name in map(graph.original, values) if name in placed))

    parts = []
    stored = {name: value for name, value in stored_values(graph).items() if name in placed}
    for table, key in dict.fromkeys((value.table, value.key) for value in stored.values()):
        own = {name: value for name, value in stored.items() if value.table == table}
        gives = {
            step: list(dict.fromkeys(c for name, value in own.items() if placed[name] == step for c in value.columns))
            for step in steps(own)
        }
        # The catalogue is not looked up by a key: whatever reads it has its rows' numbers.
        indexes = list(dict.fromkeys(value.index for value in own.values()))
        keys = {} if table == CATALOG_STAGE else {key: ColumnOrigin(tracer.trace(key, indexes).origins)}
        parts.append(Part(table, "table", steps(own), keys, gives))
    calls = [call for name, call in graph.calls.items() if name in live]
    # Tables, calls and queries are exposed too, and so are the inner workings of a ranking.
    taken = {
        RANKED,
        SHORTLIST,
        *(value.table for value in stored_values(graph).values()),
        *(call.label for call in graph.calls.values()),
    }
    for stage, exposed in exposed_columns(graph).items():
        columns = {name: parts for name, parts in exposed.items() if parts["values"] in probes}
        if columns and stage not in taken and not stage.startswith((f"{QUERY} ", f"{UNFILTERED} ")):
            traced = {name: tracer.trace(name, [parts["values"]]) for name, parts in columns.items()}
            if stage == CANDIDATES:  # a pair's halves are made together
                traced = dict.fromkeys(traced, traced["user"])
            if stage == SHORTLISTED:  # and so are those of the pairs that go on
                traced = dict.fromkeys(traced, traced["candidate"])
            parts.append(Part(stage, "stage", steps(tensors["values"] for tensors in columns.values()), traced, {}))
            tracer.stop_at(stage, columns)
    for call in calls:
        # Every input is at least reshaped for its call, which says nothing.
        traced = {own: ColumnOrigin(tracer.trace(own, [name]).origins) for own, name in call.inputs.items()}
        held = steps(call.outputs.values())
        parts.append(Part(call.label, "call", held, traced, {step: list(call.outputs) for step in held}))
    answers = {
        output.name: ColumnOrigin(tracer.trace(output.name, output.tensors(output.suffix)).origins)
        for output in contract.outputs
    }
    ordered = _in_running_order(parts, list(dict.fromkeys(probe.step for probe in probes.values())))
    return (*ordered, Part(RESPONSE, "response", [], answers, {}))


def _in_running_order(parts: Sequence[Part], steps: list[str]) -> Iterable[Part]:
    """By their first steps, but each after those that it reads."""
    pending = {part.name: part for part in sorted(parts, key=lambda one: min(map(steps.index, one.steps), default=0))}

    def place(name: str) -> Iterator[Part]:
        if part := pending.pop(name, None):
            for column in part.columns.values():
                for origin in column.origins:
                    yield from place(origin)
            yield part

    return [part for name in list(pending) for part in place(name)]


class _Tracer:
    def __init__(self, graph: Graph, contract: Contract) -> None:
        self._graph = graph
        # By value: the columns that it is a part of. Columns may share their offsets or nulls.
        self._stops: dict[str, list[_Origin]] = defaultdict(list)
        for field in contract.inputs:
            for tensor in field.tensors():
                self._stops[tensor].append(_Origin(REQUEST, (field.name,)))
        for name, value in stored_values(graph).items():
            self._stops[name].append(_Origin(value.table, value.columns, value.computed))
        for call in graph.calls.values():
            for own, name in call.outputs.items():
                self._stops[name].append(_Origin(call.label, (own,)))
        wanted = [*(tensor.name for tensor in graph.outputs), *graph.replaced_values]
        self._makers = {name: node for node in graph.live_nodes(wanted) for name in node.output}

    def stop_at(self, stage: str, columns: Mapping[str, Mapping[str, str]]) -> None:
        for column, values in reversed(list(columns.items())):
            for name in values.values():
                self._stops[self._graph.original(name)].insert(0, _Origin(stage, (column,)))

    def trace(self, column: str, values: Sequence[str]) -> ColumnOrigin:
        met = list(self._walk(values))
        found: list[_Origin] = []
        for choices in sorted((self._stops[name] for name in met if name in self._stops), key=len):
            if not set(choices) & set(found):
                found.append(next((choice for choice in choices if choice.columns == (column,)), choices[0]))
        origins: Origins = defaultdict(list)
        for value in found:
            origins[value.part] += [name for name in value.columns if name not in origins[value.part]]
        makers = [self._makers[name] for name in met if name in self._makers and name not in self._stops]
        when: When | None = "build" if any(value.at_build for value in found) else None
        return ColumnOrigin(dict(origins), "request" if any(node.op_type not in _COPIES for node in makers) else when)

    def _walk(self, values: Sequence[str]) -> Iterator[str]:
        """The values that these are made of, down to the nearest columns."""
        pending, seen = list(reversed(values)), set()
        while pending:
            name = self._graph.original(pending.pop())
            if name not in seen:
                seen.add(name)
                yield name
                if name not in self._stops:
                    pending += reversed(self._data(name))

    def _data(self, name: str) -> list[str]:
        """Without sizes and checks, through which every column would depend on the first."""
        node = self._makers.get(name)
        if node is None or node.op_type == "Shape":
            return []
        return list(node.input[:1] if node.op_type in _COPIES or node.name.startswith(REFUSAL) else reads(node))
