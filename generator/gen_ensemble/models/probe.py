"""Runs a model on a sample at build time, to learn what its file does not tell."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gen_ensemble.columns import BOOL, INT64, Array
from gen_ensemble.errors import Error
from gen_ensemble.graph.builder import Graph, Value
from gen_ensemble.graph.column import Column, Rows
from gen_ensemble.models.binding import Binding
from gen_ensemble.models.glue import Glue, Guess
from gen_ensemble.models.signature import Tensors
from gen_ensemble.runtime.runners.base import BadRequest
from gen_ensemble.runtime.runners.onnxruntime_runner import open_session, run_session

MOST_ROWS = 16


def evaluate(values: Sequence[Value], request: Tensors) -> list[Array]:
    """What a graph that is still being built computes."""
    with tempfile.TemporaryDirectory() as folder, values[0].graph.showing(values) as graph:
        graph.save(Path(folder, "model.onnx"))
        session = open_session(str(Path(folder, "model.onnx")), threads=1)
        try:
            outputs = run_session(
                session, [t.name for t in graph.outputs], {t.name: request[t.name] for t in graph.inputs}
            )
        except BadRequest as error:
            raise Error(f"the sample is refused: {error}", "Give valid rows with `sample`.", key=("sample",)) from error
    return list(outputs.values())


def differ(first: Array, second: Array) -> bool:
    """Beyond the rounding that another batch size or another runtime brings."""
    if first.shape != second.shape:
        return True
    if first.dtype.kind != "f":
        return not np.array_equal(first, second)
    tolerance = 1e-2 if first.dtype.itemsize < 4 else 1e-4
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return not np.allclose(first, second, rtol=tolerance, atol=tolerance / 10 * scale, equal_nan=True)


@dataclass(frozen=True)
class Sample:
    """The model's columns for some request, from which any subset of rows can be fed."""

    bindings: Sequence[Binding]
    arrays: Mapping[Value, Array]
    count: int
    bounds: Mapping[str, int]

    @classmethod
    def of(cls, bindings: Sequence[Binding], rows: Rows, request: Tensors, bounds: Mapping[str, int]) -> Sample:
        columns = [column for binding in bindings for column in binding.columns.values()]
        parts = [part for column in columns for part in (column.values, column.null, column.offsets)]
        values = list(dict.fromkeys(filter(None, [rows.count, *parts, *(binding.shared for binding in bindings)])))
        arrays = dict(zip(values, evaluate(values, request), strict=True))
        return cls(bindings, arrays, min(int(arrays[rows.count][0]), MOST_ROWS), bounds)

    def tensors(self, guess: Guess, chosen: Sequence[int], stretched: Sequence[bool] | None = None) -> Tensors:
        """Through the same glue as on the server."""
        graph = Graph()
        index = graph.constant(list(chosen), INT64)
        rows = Rows(index.size())

        def constant(value: Value | None) -> Value | None:
            return value and graph.constant(self.arrays[value])

        def subset(column: Column) -> Column:
            values = graph.constant(self.arrays[column.values])
            whole = replace(column, values=values, null=constant(column.null), offsets=constant(column.offsets))
            return whole.take(index, rows)

        glue = Glue(rows, guess, self.bounds, graph.constant(list(stretched), BOOL) if stretched else None)
        feeds = {
            one.name: glue.feed(
                replace(one, columns={name: subset(c) for name, c in one.columns.items()}, shared=constant(one.shared))
            )
            for one in self.bindings
        }
        return dict(zip(feeds, evaluate([feed.value for feed in feeds.values()], {}), strict=True))


def depends_on_company(run: Callable[[Sequence[int]], Tensors], count: int, names: Sequence[str]) -> str | None:
    """The first output in which some row alone gets another answer than among the others."""
    together = run(range(count))
    for row in range(min(count, 4)):
        alone = run([row])
        for name in names:
            if alone[name].shape[:1] != (1,) or differ(together[name][row : row + 1], alone[name]):
                return name
    return None
