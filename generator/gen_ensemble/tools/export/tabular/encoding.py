"""Follows scikit-learn's imputer and its encoders of categories."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gen_ensemble.data.columns import FLOAT64, INT64, Array
from gen_ensemble.tools.export.tabular.features import (
    Block,
    Computed,
    Feature,
    Matrix,
    Raw,
    category_key,
    columns_of,
    is_null,
    map_columns,
)
from gen_ensemble.tools.export.tabular.inputs import GraphInputs, is_missing


def imputed(imputer: Any, matrix: Matrix, inputs: GraphInputs) -> Sequence[Feature]:
    missing = imputer.missing_values
    # The fills are cast to the type that the imputer was fitted on.
    fill_type = getattr(imputer, "_fill_dtype", None)
    features: list[Feature] = []
    for feature, fill in zip(matrix.features, imputer.statistics_, strict=True):
        # A column that was empty in training has NaN here, and is dropped.
        if not is_null(fill):
            features.append(_filled(feature, missing, np.array(fill, fill_type).item()))
    for position in imputer.indicator_.features_ if imputer.add_indicator else ():
        feature = matrix.features[position]
        if inputs.is_text(feature):
            categories = [missing, imputer.statistics_[position]]
            flags = inputs.position_among(feature, categories, takes_unknown=True).equals(0)
            features.append(Computed(Block(flags.cast(FLOAT64))))
        else:
            features += map_columns(
                inputs.numbers([feature]), lambda values, _: is_missing(values, missing).cast(FLOAT64)
            )
    return features


def _filled(feature: Feature, missing: Any, fill: Any) -> Feature:
    if isinstance(feature, Raw):
        return replace(feature, fills=(*feature.fills, (missing, fill)))
    return map_columns([feature], lambda values, _: values.replace(is_missing(values, missing), float(fill)))[0]


def one_hot(encoder: Any, matrix: Matrix, inputs: GraphInputs) -> Sequence[Feature]:
    features: list[Feature] = []
    for number, (feature, categories) in enumerate(zip(matrix.features, encoder.categories_, strict=True)):
        position = inputs.position_among(feature, categories, encoder.handle_unknown != "error")
        codes = _one_hot_codes(encoder, number)
        hot_codes = np.unique(codes[:-1])
        if encoder.drop_idx_ is not None and encoder.drop_idx_[number] is not None:
            hot_codes = np.delete(hot_codes, codes[encoder.drop_idx_[number]])
        levels = inputs.graph.constant(np.repeat([[0.0], [1.0]], len(hot_codes), axis=1))
        features += columns_of(Block(levels, inputs.graph.constant(codes).take(position), hot_codes), len(hot_codes))
    return features


def _one_hot_codes(encoder: Any, number: int) -> Array:
    """Returns the column of each category, before one is dropped, and then that of an unknown value or else -1.

    The infrequent categories share the last column.
    """
    categories = encoder.categories_[number]
    infrequent = encoder.infrequent_categories_[number] if hasattr(encoder, "infrequent_categories_") else None
    infrequent_keys = set(map(category_key, () if infrequent is None else infrequent))
    is_frequent = np.array([category_key(category) not in infrequent_keys for category in categories])
    shared = is_frequent.sum()
    unknown = shared if infrequent_keys and encoder.handle_unknown in ("infrequent_if_exist", "warn") else -1
    return np.append(np.where(is_frequent, np.cumsum(is_frequent) - 1, shared), unknown).astype(INT64)


def tabulated(encoder: Any, matrix: Matrix, inputs: GraphInputs) -> Sequence[Feature]:
    """Follows an encoder that gives a few numbers for each category, by asking it about every one."""
    takes_unknown = getattr(encoder, "handle_unknown", None) != "error"
    features: list[Feature] = []
    for number, (feature, categories) in enumerate(zip(matrix.features, encoder.categories_, strict=True)):
        position = inputs.position_among(feature, categories, takes_unknown)
        # Where an unknown value is refused, its row of the table is never read.
        table = _encode(encoder, number, [*categories, stranger(categories) if takes_unknown else categories[0]])
        features += columns_of(Block(inputs.graph.constant(table).take(position.reshape(-1))), table.shape[1])
    return features


def _encode(encoder: Any, number: int, values: Sequence[Any]) -> Array:
    """Returns what the encoder makes of these values in one of its columns, `[values, outputs]`."""
    import pandas as pd

    names = getattr(encoder, "feature_names_in_", range(encoder.n_features_in_))
    cells = {name: categories[[0] * len(values)] for name, categories in zip(names, encoder.categories_, strict=True)}
    is_text = encoder.categories_[number].dtype.kind in "OUS"
    cells[names[number]] = pd.Series(values, dtype=object if is_text else None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        encoded = np.asarray(encoder.transform(pd.DataFrame(cells)), FLOAT64)
    return encoded.reshape(len(values), len(names), -1)[:, number]


def stranger(known: Sequence[Any]) -> Any:
    """Returns a value of the same kind that is none of these."""
    values = [value.item() if isinstance(value, np.generic) else value for value in known if not is_null(value)]
    if any(isinstance(value, str) for value in values):
        return max(map(str, values)) + "?"
    largest = max(values, default=0)
    return largest + 1 if isinstance(largest, int) else abs(largest) * 2 + 1
