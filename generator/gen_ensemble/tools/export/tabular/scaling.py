"""Repeats a scaler's arithmetic bit for bit, since a tree may split exactly at a scaled value."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT32, FLOAT64, Array
from gen_ensemble.tools.export.tabular.features import Computed, Matrix, map_columns

# An operator, with a constant for each column. The constants are None if the scaler leaves that operation out.
Operation = tuple[Callable[[Any, Any], Any], Any]
SCALERS: dict[str, Callable[[Any], list[Operation]]] = {
    "StandardScaler": lambda scaler: [
        (operator.sub, scaler.mean_ if scaler.with_mean else None),
        (operator.truediv, scaler.scale_),
    ],
    "RobustScaler": lambda scaler: [(operator.sub, scaler.center_), (operator.truediv, scaler.scale_)],
    "MinMaxScaler": lambda scaler: [(operator.mul, scaler.scale_), (operator.add, scaler.min_)],
    "MaxAbsScaler": lambda scaler: [(operator.truediv, scaler.scale_)],
}


def scaled(scaler: Any, numbers: Sequence[Computed], given: Matrix, result: Any) -> list[Computed]:
    """`result` is what the scaler itself made of the given data."""
    operations = [(apply, values) for apply, values in SCALERS[type(scaler).__name__](scaler) if values is not None]
    if given.is_sparse:
        # A sparse matrix is multiplied by the reciprocals.
        operations = [(operator.mul, 1 / values) for _, values in operations]
    is_float32 = (result if given.is_sparse else np.asarray(result)).dtype == FLOAT32
    if is_float32 and not given.is_sparse:
        operations = _as_released(operations, np.asarray(given.data, FLOAT32), np.asarray(result))

    def rounded(values: Value) -> Value:
        return values.cast(FLOAT32).cast(FLOAT64) if is_float32 else values

    def compute(values: Value, places: list[int]) -> Value:
        for apply, constants in operations:
            values = rounded(apply(values, constants[places]))
        if getattr(scaler, "clip", False):
            low, high = getattr(scaler, "feature_range", (-1, 1))
            values = rounded(values.at_least(low).at_most(high))
        return values

    return map_columns(numbers, compute)


def _as_released(operations: list[Operation], given: Array, result: Array) -> list[Operation]:
    """Some releases round the constants to float32 first, and others only the results. The result shows which."""
    narrowed = [(apply, constants.astype(FLOAT32)) for apply, constants in operations]
    for apply, constants in narrowed:
        given = apply(given, constants)
    return narrowed if np.array_equal(given, result, equal_nan=True) else operations
