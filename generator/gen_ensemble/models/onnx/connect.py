"""Feeds columns to a user's ONNX file."""

from __future__ import annotations

from dataclasses import replace

from gen_ensemble.codegen.model_interface import Connected, Context
from gen_ensemble.errors import listing
from gen_ensemble.models.framework import TensorKeys
from gen_ensemble.models.onnx_file import OnnxModel
from gen_ensemble.models.wiring import wire


def connect(context: Context, keys: TensorKeys) -> Connected:
    """Connect the model, and give a name to each class's column of a classifier's probabilities."""
    model = OnnxModel(context.path, context.scratch)
    connected = wire(context, keys, model)
    labels: dict[str, tuple[str, int]] = {}
    notes = list(connected.notes)
    for output, classes in model.classes.items():
        labels |= {f"{output}_{label}": (output, index) for index, label in enumerate(classes)}
        notes.append(
            f"{output} has a column for each class, in this order: {listing(classes)}. "
            f"`top_k.score` takes one by its class, as in {output}_{classes[-1]}."
        )
    return replace(connected, labels=labels, notes=tuple(notes))
