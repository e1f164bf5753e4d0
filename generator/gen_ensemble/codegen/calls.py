"""Puts a model into the graph. What Triton demands of a step's rows and shapes is settled here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gen_ensemble.codegen.column import RowSpace
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.subgraph import Subgraph
from gen_ensemble.data.columns import INT64, blank
from gen_ensemble.repository.steps import Role, Step, Tensor


def onnx_step(name: str, piece: Subgraph, role: Role = "model", max_batch_size: int = 0) -> Step:
    files = {"model.onnx": piece.save}
    return Step(name, "onnxruntime", piece.inputs, piece.outputs, files, max_batch_size, max_batch_size > 0, role=role)


def never_empty(values: Value, rows: RowSpace, row_shape: Sequence[int] | None = None) -> Value:
    """`values`, or one row of filler if there are no rows: a batching step fails on an empty batch."""
    missing = rows.count.equals(0).cast(INT64)
    # With a shape that is known, all the inputs of one type share their filler.
    inner = list(row_shape) if row_shape is not None else values.op("Shape", dtype=INT64, start=1)
    return values.append(values.like(blank(values.dtype)).op("Expand", missing.append(inner)))


def without_filler(result: Value, rows: RowSpace) -> Value:
    return result.slice(0, rows.count).shaped(-1, *result.shape[1:])


def call_model(
    label: str,
    step: Step,
    inputs: Mapping[str, Value],
    fuse: bool = False,
    sent_shapes: Mapping[str, tuple[int, ...]] | None = None,
) -> dict[str, Value]:
    """Each output, with at least two axes, and with the filler row that `never_empty` may have added.

    `sent_shapes` are those of outputs that arrive in another shape than their config implies.
    """
    if fuse:
        step = replace(step, max_batch_size=0)

    def between_steps(tensor: Tensor) -> tuple[int, ...]:
        # A config needs a dimension besides the batch, so Triton passes a 1-D tensor around as [rows, 1].
        return (-1, 1) if step.max_batch_size and len(tensor.shape) == 1 else tensor.shape

    call = next(iter(inputs.values())).graph.call(label, lambda: step, fuse)
    for tensor in step.inputs:
        shape, value = between_steps(tensor), inputs[tensor.name]
        call.feed(tensor.name, value if shape == tensor.shape else value.unsqueeze(1), shape)
    results = {}
    for tensor in step.outputs:
        result = call.result(tensor.name, tensor.dtype, (sent_shapes or {}).get(tensor.name) or between_steps(tensor))
        results[tensor.name] = result.unsqueeze(1).shaped(-1, 1) if len(result.shape) == 1 else result
    return results
