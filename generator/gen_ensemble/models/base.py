"""What the compiler asks of a framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gen_ensemble.errors import Key
from gen_ensemble.graph.builder import Graph, Value
from gen_ensemble.graph.column import Column, Rows
from gen_ensemble.graph.request import Request, Wanted
from gen_ensemble.plan.steps import Step
from gen_ensemble.spec.schema import Spec


@dataclass(frozen=True)
class Context:
    spec: Spec
    path: Path
    request: Request
    # A workflow output, or a request column where there is no workflow. The key is where the spec names it.
    column: Callable[[str, Wanted, Key], Column]
    # The saved cardinality of each Categorify output.
    cardinalities: Mapping[str, int]


@dataclass(frozen=True)
class Connected:
    """A model's step, with its inputs computed in the first graph."""

    step: Step
    inputs: Mapping[str, Value]
    rows: Rows
    # Names for the columns of an output that holds several scores side by side.
    labels: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # Outputs that arrive in another shape than their config implies.
    sent_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


def never_empty(values: Value, rows: Rows, filler: list[object]) -> Value:
    """`values`, or one row of filler if there are no rows: a batching step fails on an empty batch."""
    return values.append(values.like([filler]).slice(rows.count))


def onnx_step(name: str, graph: Graph, max_batch_size: int = 0) -> Step:
    files = {"model.onnx": graph.save}
    return Step(name, "onnxruntime", graph.inputs, graph.outputs, files, max_batch_size, max_batch_size > 0)
