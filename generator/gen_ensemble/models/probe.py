"""Runs a model on sample rows at build time, to learn what its file does not tell.

A `Trial` holds the model, one way of feeding it, and the rows. The build's checks make variants of a trial, with other
ids or list lengths for example, and see how the model answers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.evaluate import evaluate
from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.data.columns import BOOL, INT64, Array, blank
from gen_ensemble.errors import Error
from gen_ensemble.models.binding import Binding
from gen_ensemble.models.glue import Glue, Guess
from gen_ensemble.models.signature import TensorModel, Tensors
from gen_ensemble.models.worker import Failed, ModelCrashed

T = TypeVar("T")

MOST_ROWS = 16


@dataclass(frozen=True)
class SampleColumn:
    """The values of one column of the sample, as NumPy arrays."""

    values: Array
    null: Array | None = None
    offsets: Array | None = None

    def resized(self, lengths: Sequence[int]) -> SampleColumn:
        """Return a list column whose rows have these lengths, made by repeating this column's elements."""
        offsets = np.cumsum([0, *lengths], dtype=INT64)
        elements = self.values if self.null is None else self.values[~self.null]
        if not len(elements):
            elements = np.array([blank(elements.dtype)], elements.dtype)
        values = np.resize(elements, offsets[-1])
        return SampleColumn(values, None if self.null is None else np.zeros(len(values), BOOL), offsets)


@dataclass(frozen=True)
class ModelSample:
    """The model's columns for some request, from which any subset of rows can be fed."""

    cells: Mapping[str, SampleColumn]
    # The tensors that serve all the rows, by the name of their input.
    shared: Tensors
    rows: int

    @classmethod
    def of(cls, bindings: Sequence[Binding], rows: RowSpace, request: Tensors) -> ModelSample:
        """Compute the bindings' columns for a request."""
        columns = {name: column for binding in bindings for name, column in binding.columns.items()}
        parts = {name: (column.values, column.null, column.offsets) for name, column in columns.items()}
        shared = {binding.name: binding.shared for binding in bindings if binding.shared}
        wanted = [
            rows.count,
            *(part for column_parts in parts.values() for part in column_parts if part),
            *shared.values(),
        ]
        arrays = dict(zip(wanted, evaluate(wanted, request), strict=True))
        cells = {
            name: SampleColumn(arrays[values], arrays[null] if null else None, arrays[offsets] if offsets else None)
            for name, (values, null, offsets) in parts.items()
        }
        return cls(cells, {name: arrays[value] for name, value in shared.items()}, int(arrays[rows.count][0]))


@dataclass(frozen=True)
class Trial:
    """One way of feeding a model, with rows to try it on."""

    model: TensorModel
    bindings: Sequence[Binding]
    sample: ModelSample
    # The largest id of each column that has one.
    bounds: Mapping[str, int]
    guess: Guess
    # Whether flat lists are padded to their limit.
    padded: bool = False
    # What the checks marked `once_per_trial` have found. A variant of this trial starts without them.
    findings: dict[object, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def columns(self) -> dict[str, Column]:
        return {name: column for binding in self.bindings for name, column in binding.columns.items()}

    @property
    def rows(self) -> list[int]:
        return list(range(min(self.sample.rows, MOST_ROWS)))

    @property
    def batches(self) -> list[list[int]]:
        """Return two batches of different sizes, so that no other axis is mistaken for the rows."""
        return [self.rows, [*self.rows[-2:], *self.rows]]

    def with_cells(self, cells: Mapping[str, SampleColumn]) -> Trial:
        return replace(self, sample=replace(self.sample, cells={**self.sample.cells, **cells}))

    def inputs(self, chosen: Sequence[int], pad_to_limit: Sequence[bool] | None = None) -> Tensors:
        """Return the model's inputs for the chosen rows, made by the same nodes as on the server.

        `pad_to_limit` marks the rows whose flat lists are padded to their limit.
        """
        graph = Graph()
        index = graph.constant(list(chosen), INT64)
        rows = RowSpace(index.size())

        def constant(array: Array | None) -> Value | None:
            return None if array is None else graph.constant(array)

        def subset(column: Column, cells: SampleColumn) -> Column:
            values = graph.constant(cells.values)
            null = constant(cells.null)
            offsets = constant(cells.offsets)
            return replace(column, values=values, null=null, offsets=offsets).take(index, rows)

        pad_to_limit = [True] if self.padded else pad_to_limit
        glue = Glue(rows, self.guess, self.bounds, graph.constant(list(pad_to_limit), BOOL) if pad_to_limit else None)
        feeds = {}
        for binding in self.bindings:
            columns = {name: subset(column, self.sample.cells[name]) for name, column in binding.columns.items()}
            shared = constant(self.sample.shared.get(binding.name))
            feeds[binding.name] = glue.feed(replace(binding, columns=columns, shared=shared)).value
        return dict(zip(feeds, evaluate(list(feeds.values()), {}), strict=True))

    def call(self, inputs: Tensors) -> Tensors:
        """Run the model. Whatever exception its own code raises becomes `Failed`."""
        try:
            return self.model.run(inputs)
        except (Error, ModelCrashed):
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


def once_per_trial(check: Callable[..., T]) -> Callable[..., T]:
    """Remember a check's result. Several stages ask for it, and a model of a whole catalogue is slow to run."""

    @functools.wraps(check)
    def remembering(trial: Trial, *arguments: object) -> T:
        key = (check, repr(arguments))
        if key not in trial.findings:
            trial.findings[key] = check(trial, *arguments)
        found: T = trial.findings[key]
        return found

    return remembering
