"""Lists every framework. `framework.py` says what one defines, and `wiring.wire` connects most kinds of model."""

from __future__ import annotations

from typing import Any

from gen_ensemble.models.catboost.framework import CATBOOST
from gen_ensemble.models.framework import Framework
from gen_ensemble.models.hugectr.framework import HUGECTR
from gen_ensemble.models.onnx.framework import ONNX
from gen_ensemble.models.pytorch.framework import PYTORCH
from gen_ensemble.models.tensorflow.framework import TENSORFLOW
from gen_ensemble.models.trees.framework import LIGHTGBM, XGBOOST

_ALL: tuple[Framework[Any], ...] = (
    HUGECTR,
    PYTORCH,
    TENSORFLOW,
    ONNX,
    XGBOOST,
    LIGHTGBM,
    CATBOOST,
)
FRAMEWORKS = {framework.name: framework for framework in _ALL}
