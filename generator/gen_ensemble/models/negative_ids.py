"""Decides which of a model's inputs are guarded against negative ids. `models/lookups.py` says why they need that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gen_ensemble.codegen.codes import final_values
from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.subgraph import stored_model
from gen_ensemble.models.binding import Binding
from gen_ensemble.models.lookups import finish_lookups
from gen_ensemble.models.onnx.embeddings import guard_embeddings
from gen_ensemble.models.signature import Checks, Packaged


def with_guarded_lookups(packaged: Packaged, bindings: Sequence[Binding], checks: Checks) -> Packaged:
    """Return the step with a guard wherever a negative id could reach a table, and would be a mistake."""
    step = packaged.step
    if step.backend != "onnxruntime":
        return packaged
    fed = {packaged.inputs[binding.name]: binding for binding in bindings if binding.name in packaged.inputs}
    never_negative = [name for name, binding in fed.items() if _holds_only_codes(binding)]
    model = stored_model(step.files)
    if not packaged.converted:
        unsafe = [name for name in fed if name not in never_negative and not _means_negative_ids(fed[name], checks)]
        if not guard_embeddings(model, unsafe):
            return packaged
    finish_lookups(model.graph, {name: binding.name for name, binding in fed.items()}, never_negative)
    return replace(packaged, step=replace(step, files={**step.files, "model.onnx": model.SerializeToString()}))


def is_shifted_below_zero(column: Column) -> bool:
    """Return whether a shift takes the code of a null or of an unknown value below zero."""
    values = final_values(column.codes) if column.codes and column.codes.changes else None
    return values is not None and bool(values[1:].min(initial=0) < 0)


def _holds_only_codes(binding: Binding) -> bool:
    """Return whether an input takes nothing but an encoder's codes, none of them negative.

    A list does not count: its padding may be negative.
    """
    columns = binding.columns.values()
    return bool(columns) and all(
        column.encoding and not (column.offsets or column.null or column.negative_unknown) for column in columns
    )


def _means_negative_ids(binding: Binding, checks: Checks) -> bool:
    """Return whether the sample, a list's padding or an `unknown` code shows that the model is meant to take them."""
    columns = binding.columns.values()
    if any(map(is_shifted_below_zero, columns)):
        return False
    fed = (inputs[binding.name] for inputs, _ in checks)
    has_negatives = any(array.dtype.kind in "if" and (array < 0).any() for array in fed)
    return has_negatives or any(column.negative_unknown for column in columns)
