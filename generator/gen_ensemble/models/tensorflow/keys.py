"""The spec's keys for a TensorFlow model."""

from __future__ import annotations

from gen_ensemble.models.framework import TensorKeys
from gen_ensemble.sections import Text


class TensorFlowKeys(TensorKeys):
    signature: Text = "serving_default"
    """TensorFlow: the signature to serve."""
