"""How long a generated list must be, where `dot` or `cosine` takes it together with another."""

from __future__ import annotations

from dataclasses import dataclass

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Graph
from gen_ensemble.data.columns import Array


@dataclass(frozen=True)
class _Multiplied:
    names: tuple[str | None, str | None]


@dataclass(frozen=True)
class _SeenLength:
    name: str
    length: int


def note_multiplied(left: Column, right: Column) -> None:
    left.values.graph.annotate(_Multiplied((left.source, right.source)))


def note_lengths(column: Column, lengths: Array) -> None:
    """Records the lengths that some of a raw column's lists have."""
    if column.source and lengths.any():
        column.values.graph.annotate(_SeenLength(column.source, int(lengths.max())))


def fitting_length(graph: Graph, name: str) -> int | None:
    """Returns the length of a list by which this column is multiplied, if the build has seen one."""
    partners = {other for pair in graph.annotations(_Multiplied) if name in pair.names for other in pair.names}
    return next((seen.length for seen in graph.annotations(_SeenLength) if seen.name in partners), None)
