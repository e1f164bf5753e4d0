"""The one way to see inside a pipeline: a plan node's columns are exposed under its label, and tools ask for that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Graph, Value

# By stage, column and part (`values`, `null` or `offsets`), the name of a value in the graph.
ExposedColumns = dict[str, dict[str, dict[str, str]]]


@dataclass(frozen=True)
class _Exposed:
    stage: str
    column: str
    parts: Mapping[str, str]
    only_if_needed: bool = False


def expose(stage: str, name: str, column: Column | Value) -> None:
    """Makes a column visible if something needs it. Exposing it does not keep it from being pruned."""
    values = column.values if isinstance(column, Column) else column
    parts = column.parts() if isinstance(column, Column) else {"values": column.name}
    values.graph.annotate(_Exposed(stage, name, parts))


def expose_instead(stage: str, name: str, values: Value) -> None:
    """Shows these values in place of an exposed column's, if the finished graph computes them."""
    values.graph.annotate(_Exposed(stage, name, {"values": values.name}, only_if_needed=True))


def exposed_columns(graph: Graph) -> ExposedColumns:
    found: ExposedColumns = {}
    needed = {name for node in graph.live_nodes() for name in node.output}
    for exposed in graph.annotations(_Exposed):
        parts = {part: graph.current(name) for part, name in exposed.parts.items()}
        if parts["values"] in needed or not exposed.only_if_needed:
            found.setdefault(exposed.stage, {})[exposed.column] = parts
    return found
