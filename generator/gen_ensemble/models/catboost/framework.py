"""Defines `framework: catboost`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from gen_ensemble.errors import Error
from gen_ensemble.models.catboost.keys import CatBoostKeys
from gen_ensemble.models.framework import Drafting, Framework, Signs
from gen_ensemble.models.trees.framework import tree_rules

if TYPE_CHECKING:
    from gen_ensemble.codegen.model_interface import Connected, Context
    from gen_ensemble.models.catboost.model import CatBoostModel

# The binary format has a mark, and the JSON has its keys in alphabetical order.
START = rb'CBM1|\s*\{\s*"(ctr_data|features_info)"'


def _connect(context: Context, keys: CatBoostKeys) -> Connected:
    from gen_ensemble.models.catboost.connect import connect

    return connect(context, keys)


def _read(path: Path) -> CatBoostModel | None:
    from gen_ensemble.models.catboost.connect import read_model

    try:
        return read_model(path)
    except Error:  # the build says why
        return None


def _names(path: Path) -> list[str]:
    model = _read(path)
    return model.names if model else []


def _draft(drafting: Drafting) -> list[str]:
    model = _read(drafting.path)
    if model and not model.names:
        return [f"inputs: {{features: }}  # its {model.width} columns, in training order, as [a, b]"]
    return []


def _is_catboost(path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(START, file.read(64)) is not None


CATBOOST = Framework(
    name="catboost",
    keys=CatBoostKeys,
    connect=_connect,
    rules=tree_rules,
    found_by=Signs((".cbm", ".json", ".model"), (), _is_catboost),
    # `save_model` takes any name, and CatBoost's own examples use these.
    named_by=Signs(("", ".bin", ".cb", ".dump"), (), _is_catboost),
    draft=_draft,
    reads=_names,
)
