"""Tells what a computation would give and whether it could refuse a row, before it is placed in the served graph."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.graph import REFUSAL, Graph, Value
from gen_ensemble.codegen.subgraph import walk
from gen_ensemble.data.columns import INT64


class TypeCheck:
    """Offers columns that have only the types of real ones. They all line up, in a graph that is never run."""

    def __init__(self) -> None:
        self._graph = Graph()
        self._rows = RowSpace(self._graph.input("rows", INT64, [1]))
        self._names = map(str, itertools.count())
        # Two lists line up only if they have the very same offsets, so a value has one placeholder.
        self._placeholder = functools.cache(self._declare)

    def like(self, column: Column) -> Column:
        shape = (-1,) if column.offsets else (-1, *column.inner)
        return replace(
            column,
            values=self._placeholder(column.values, shape),
            null=column.null and self._placeholder(column.null, shape),
            offsets=column.offsets and self._placeholder(column.offsets, shape),
            rows=self._rows,
        )

    def may_refuse(self, result: Column) -> bool:
        """`result` was computed from these placeholders."""
        nodes = self._graph.live_nodes(result.parts().values())
        return any(node.name.startswith(REFUSAL) for node in walk(nodes))

    def _declare(self, value: Value, shape: tuple[int, ...]) -> Value:
        return self._graph.input(next(self._names), value.dtype, shape)
