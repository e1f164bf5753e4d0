"""The spec's keys for a tree model."""

from __future__ import annotations

from typing import Literal

from gen_ensemble.models.framework import ModelKeys
from gen_ensemble.sections import ModelInputs, Text


class TreeKeys(ModelKeys):
    inputs: ModelInputs = {}
    """Which columns feed a tensor, where its name is not a column's."""
    iterations: Literal["best", "all"] | None = None
    """Trees: which rounds to serve. Needed only if the file records an earlier best one."""
    categories: dict[Text, list[str] | list[int] | list[float] | Literal["codes"]] = {}
    """Trees: by column, its values in the order of their codes, or `codes` if it is already coded."""
