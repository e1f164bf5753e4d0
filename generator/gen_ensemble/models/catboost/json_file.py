"""Reads what CatBoost's `save_model(format="json")` writes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT64, Array
from gen_ensemble.models.catboost.model import (
    NO_KEY,
    Branch,
    CatBoostFeature,
    CatBoostModel,
    Combination,
    Ctr,
    CtrTable,
    NumberSplit,
    OneHotSplit,
    SymmetricTree,
    Unsupported,
    numbered_splits,
    refuse_features,
)

_Json = Mapping[str, Any]


def read_json(content: bytes) -> CatBoostModel:
    document = json.loads(content)
    features = document["features_info"]
    for kind in ("text", "embedding"):
        found = map(_feature, features.get(f"{kind}_features", []))
        refuse_features(kind, [feature.name or f"feature {feature.position}" for feature in found])
    numeric = features.get("float_features", [])
    categorical = features.get("categorical_features", [])
    tables = {name: _ctr_table(table) for name, table in (document.get("ctr_data") or {}).items()}
    ctrs = [_ctr(ctr, tables) for ctr in features.get("ctrs", [])]
    info = document.get("model_info") or {}
    _refuse_merged_tables(info.get("params", {}), {ctr.kind for ctr in ctrs})
    borders = (_borders(feature).tolist() for feature in numeric)
    one_hot = [(feature["feature_index"], feature.get("values") or []) for feature in categorical]
    symmetric_trees = [_symmetric_tree(tree) for tree in document.get("oblivious_trees") or []]
    other_trees = [_subtree(tree) for tree in document.get("trees") or []]
    first_leaf = symmetric_trees[0].leaves[0] if symmetric_trees else other_trees[0]
    while isinstance(first_leaf, Branch):
        first_leaf = first_leaf.if_false
    scale, bias = document.get("scale_and_bias", (1, 0))
    return CatBoostModel(
        numeric=[_feature(feature) for feature in numeric],
        categorical=[_feature(feature) for feature in categorical],
        ctrs=ctrs,
        splits=numbered_splits(borders, one_hot, ctrs),
        symmetric_trees=symmetric_trees,
        other_trees=other_trees,
        scale=float(scale),
        bias=np.broadcast_to(np.array(bias or 0, FLOAT64), len(first_leaf)),
        info=info,
    )


def _feature(feature: _Json) -> CatBoostFeature:
    name = feature.get("feature_id") or feature.get("feature_name", "")
    nan_is_largest = feature.get("has_nans", False) and feature["nan_value_treatment"] == "AsTrue"
    return CatBoostFeature(name, feature["flat_feature_index"], nan_is_largest)


def _borders(feature: _Json) -> Array:
    return np.array(feature["borders"] or [], FLOAT32)


def _ctr_table(table: _Json) -> CtrTable:
    """Read a flat list, in which each key is followed by its counts."""
    cells = table["hash_map"]
    stride = table["hash_stride"]
    keys = np.array([int(key) for key in cells[::stride]], np.uint64).view(INT64)
    counts = np.array([cells[column::stride] for column in range(1, stride)], FLOAT64).T
    in_use = keys != NO_KEY
    return CtrTable(keys[in_use], counts[in_use], table["counter_denominator"])


def _ctr(ctr: _Json, tables: Mapping[str, CtrTable]) -> Ctr:
    features = []
    splits: list[NumberSplit | OneHotSplit] = []
    for element in ctr["elements"]:
        if element["combination_element"] == "cat_feature_value":
            features.append(element["cat_feature_index"])
        elif element["combination_element"] == "float_feature":
            splits.append(NumberSplit(element["float_feature_index"], float(np.float32(element["border"]))))
        else:
            splits.append(OneHotSplit(element["cat_feature_index"], element["value"]))
    return Ctr(
        Combination(tuple(features), tuple(splits)),
        ctr["ctr_type"],
        tables[ctr["identifier"]],
        target_border=ctr["target_border_idx"],
        prior_numerator=ctr["prior_numerator"],
        prior_denominator=ctr["prior_denomerator"],
        shift=ctr["shift"],
        scale=ctr["scale"],
        borders=_borders(ctr),
    )


def _refuse_merged_tables(params: _Json, used_kinds: set[str]) -> None:
    """Refuse CTRs that differ only in how they cut the target. The file names their tables alike, and keeps one."""
    settings = params.get("cat_feature_params", {})
    by_feature = settings.get("per_feature_ctrs") or {}
    for ctrs in (settings.get("simple_ctrs", []), settings.get("combinations_ctrs", []), *by_feature.values()):
        for kind in sorted(used_kinds):
            if len({json.dumps(ctr.get("target_binarization")) for ctr in ctrs if ctr["ctr_type"] == kind}) > 1:
                raise Unsupported(
                    f"the model has {kind} CTRs with different target borders, and CatBoost's JSON keeps only one",
                    'Save it with `model.save_model("model.cbm")`.',
                )


def _symmetric_tree(tree: _Json) -> SymmetricTree:
    splits = [split["split_index"] for split in tree["splits"] or []]
    return SymmetricTree(splits, np.array(tree["leaf_values"], FLOAT64).reshape(2 ** len(splits), -1))


def _subtree(node: _Json) -> Branch | Array:
    if "value" in node:
        return np.array(node["value"], FLOAT64).reshape(-1)
    return Branch(node["split"]["split_index"], _subtree(node["left"]), _subtree(node["right"]))
