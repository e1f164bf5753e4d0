"""Saves a live PyTorch, Keras or TensorFlow model as a file that takes plain, named tensors."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gen_ensemble.errors import Error, suggest
from gen_ensemble.models.signature import Tensors
from gen_ensemble.tools.export.capture_choice import Captured
from gen_ensemble.tools.export.capture_inputs import InputLayout

__all__ = ["Captured", "capture", "flatten_inputs"]


def flatten_inputs(inputs: Any) -> Tensors:
    """Return the tensors in `inputs`, by the names under which the saved file takes them.

    A tensor in a dict has its key. A lone one is `input`, and those of a tuple are `input_0`, `input_1` and so on.
    A jagged feature gives `KEY__values` and `KEY__lengths`, and `KEY_weights__values` if it is weighted. If it has one
    value in every row, it gives just `KEY`, and `KEY_weights`.
    """
    return InputLayout(inputs).arrays


def capture(model: Any, method: str | None, batches: Sequence[Any], folder: Path) -> Captured:
    """Save the model in `folder`, by the first exporter whose file gives the live model's answers.

    `batches[0]` is the user's `inputs`, of which smaller and larger batches are tried too. Any others have that form,
    or are flattened already. An axis whose size differs among them is left open in the file.
    """
    if method is not None and not callable(getattr(model, method, None)):
        methods = [name for name in dir(type(model)) if not name.startswith("_")]
        raise Error(f"the model has no method {method}", suggest(method, methods))
    layout = InputLayout(batches[0])
    arrays = [layout.arrays, *(InputLayout(batch, like=layout).arrays for batch in batches[1:])]
    libraries = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    if "torch" in libraries:
        from gen_ensemble.tools.export.capture_torch import capture_torch

        return capture_torch(model, method, layout, arrays, folder)
    from gen_ensemble.tools.export.capture_keras import capture_keras

    return capture_keras(model, method, layout, arrays, folder)
