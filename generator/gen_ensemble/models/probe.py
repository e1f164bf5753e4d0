"""Runs a model on a sample at build time, to learn what its file does not tell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.evaluate import evaluate
from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.data.columns import BOOL, INT64, Array, blank
from gen_ensemble.errors import Error
from gen_ensemble.models.binding import Binding
from gen_ensemble.models.glue import Glue, Guess
from gen_ensemble.models.signature import TensorModel, Tensors
from gen_ensemble.models.worker import Crashed, Failed

MOST_ROWS = 16


@dataclass(frozen=True)
class Cells:
    """A column's arrays."""

    values: Array
    null: Array | None = None
    offsets: Array | None = None

    def resized(self, lengths: Sequence[int]) -> Cells:
        """Lists of these lengths, made of the elements that it has."""
        offsets = np.cumsum([0, *lengths], dtype=INT64)
        present = self.values if self.null is None else self.values[~self.null]
        values = np.resize(present if len(present) else np.array([blank(present.dtype)], present.dtype), offsets[-1])
        return Cells(values, None if self.null is None else np.zeros(len(values), BOOL), offsets)


@dataclass(frozen=True)
class Sample:
    """The model's columns for some request, from which any subset of rows can be fed."""

    cells: Mapping[str, Cells]
    # By input, the tensors that serve all the rows.
    shared: Tensors
    rows: int

    @classmethod
    def of(cls, bindings: Sequence[Binding], rows: RowSpace, request: Tensors) -> Sample:
        columns = {name: column for binding in bindings for name, column in binding.columns.items()}
        parts = {name: (column.values, column.null, column.offsets) for name, column in columns.items()}
        shared = {binding.name: binding.shared for binding in bindings if binding.shared}
        wanted = [rows.count, *(part for own in parts.values() for part in own if part), *shared.values()]
        arrays = dict(zip(wanted, evaluate(wanted, request), strict=True))
        cells = {
            name: Cells(arrays[values], arrays[null] if null else None, arrays[offsets] if offsets else None)
            for name, (values, null, offsets) in parts.items()
        }
        return cls(cells, {name: arrays[value] for name, value in shared.items()}, int(arrays[rows.count][0]))


@dataclass(frozen=True)
class Trial:
    """One way of feeding a model, with rows to try it on."""

    model: TensorModel
    bindings: Sequence[Binding]
    sample: Sample
    # The largest id of each column that has one.
    bounds: Mapping[str, int]
    guess: Guess
    # Whether flat lists are padded to their limit.
    padded: bool = False

    @property
    def columns(self) -> dict[str, Column]:
        return {name: column for binding in self.bindings for name, column in binding.columns.items()}

    @property
    def rows(self) -> list[int]:
        return list(range(min(self.sample.rows, MOST_ROWS)))

    @property
    def batches(self) -> list[list[int]]:
        """Two sizes, so that an axis which merely happens to match one is not taken for the rows."""
        return [self.rows, [*self.rows[-2:], *self.rows]]

    def with_cells(self, cells: Mapping[str, Cells]) -> Trial:
        return replace(self, sample=replace(self.sample, cells={**self.sample.cells, **cells}))

    def inputs(self, chosen: Sequence[int], stretched: Sequence[bool] | None = None) -> Tensors:
        """Through the same glue as on the server."""
        graph = Graph()
        index = graph.constant(list(chosen), INT64)
        rows = RowSpace(index.size())

        def constant(array: Array | None) -> Value | None:
            return None if array is None else graph.constant(array)

        def subset(column: Column, cells: Cells) -> Column:
            values, null, offsets = graph.constant(cells.values), constant(cells.null), constant(cells.offsets)
            return replace(column, values=values, null=null, offsets=offsets).take(index, rows)

        stretched = [True] if self.padded else stretched
        glue = Glue(rows, self.guess, self.bounds, graph.constant(list(stretched), BOOL) if stretched else None)
        feeds = {}
        for one in self.bindings:
            columns = {name: subset(column, self.sample.cells[name]) for name, column in one.columns.items()}
            shared = constant(self.sample.shared.get(one.name))
            feeds[one.name] = glue.feed(replace(one, columns=columns, shared=shared)).value
        return dict(zip(feeds, evaluate(list(feeds.values()), {}), strict=True))

    def call(self, inputs: Tensors) -> Tensors:
        try:
            return self.model.run(inputs)
        except (Error, Crashed):
            raise
        except Exception as error:  # from the user's model
            raise Failed((str(error).strip() or repr(error)).splitlines()[-1]) from error

    def run(self, rows: Sequence[int]) -> Tensors:
        return self.call(self.inputs(rows))

    def works(self, inputs: Tensors) -> bool:
        try:
            self.call(inputs)
        except Failed:
            return False
        return True
