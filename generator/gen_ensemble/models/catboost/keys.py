"""The keys of a spec's `model` for CatBoost."""

from __future__ import annotations

from gen_ensemble.models.framework import ModelKeys
from gen_ensemble.sections import ModelInputs


class CatBoostKeys(ModelKeys):
    inputs: ModelInputs = {}
    """Which columns feed a tensor, where its name is not a column's."""
