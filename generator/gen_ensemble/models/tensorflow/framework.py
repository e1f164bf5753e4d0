"""`framework: tensorflow`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gen_ensemble.models.framework import Framework, Signs, TensorKeys
from gen_ensemble.sections import Text

if TYPE_CHECKING:
    from gen_ensemble.models.base import Connected, Context


class TensorFlowKeys(TensorKeys):
    signature: Text = "serving_default"
    """TensorFlow: the signature to serve."""


def _connect(context: Context, keys: TensorFlowKeys) -> Connected:
    from gen_ensemble.models.tensorflow.connect import connect

    return connect(context, keys)


TENSORFLOW = Framework(
    name="tensorflow",
    keys=TensorFlowKeys,
    connect=_connect,
    found_by=Signs(suffixes=(".keras",), contents=("saved_model.pb",)),
    folder="a SavedModel folder",
    drafted_backend="tensorflow",
    extras=("tensorflow",),
)
