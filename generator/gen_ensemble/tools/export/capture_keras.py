"""Saves a live Keras or TensorFlow model as a SavedModel.

TensorFlow cannot run after a fork, so the model is called in the user's process. It is called for inference, and its
variables are put back if it writes to them.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gen_ensemble.errors import Error
from gen_ensemble.models.signature import Tensors
from gen_ensemble.tools.export.capture_choice import Captured
from gen_ensemble.tools.export.capture_inputs import Layout


def capture_keras(model: Any, method: str | None, layout: Layout, batches: Sequence[Tensors], folder: Path) -> Captured:
    raise Error("a Keras model cannot be exported yet", "Save it with `model.export(FOLDER)`, and build that.")
