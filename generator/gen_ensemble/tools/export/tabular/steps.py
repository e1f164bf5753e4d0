"""Follows the transformers of a Pipeline. Each function takes a fitted step and its input, and returns its features."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gen_ensemble.errors import Error, listing
from gen_ensemble.tools.export.tabular import encoding, scaling
from gen_ensemble.tools.export.tabular.features import Feature, Matrix
from gen_ensemble.tools.export.tabular.inputs import GraphInputs

_SELECTORS = ("VarianceThreshold", "SelectKBest", "SelectPercentile", "SelectFromModel", "RFE", "RFECV")


def library_of(step: Any) -> str:
    return type(step).__module__.partition(".")[0]


def name_of(step: Any) -> str:
    """Returns the name of a library's class. A user's subclass may do anything, so its name keeps its module."""
    kind = type(step)
    is_known = library_of(step) in ("sklearn", "xgboost", "lightgbm", "catboost")
    return kind.__name__ if is_known else f"{kind.__module__}.{kind.__qualname__}"


def transformed(step: Any, matrix: Matrix, inputs: GraphInputs) -> Matrix:
    if step is None or step == "passthrough":
        return matrix
    features = _features(step, matrix, inputs)
    return Matrix(features, run(step, "transform", matrix.data))


def run(step: Any, method: str, data: Any) -> Any:
    """Calls the library's own code."""
    try:
        return getattr(step, method)(data)
    except Exception as error:
        cause = f"{name_of(step)}.{method} fails on `rows`: {' '.join(str(error).split())[:400]}"
        raise Error(cause, "Give rows that the fitted model takes, or what training fed it as `inputs`.") from error


def _features(step: Any, matrix: Matrix, inputs: GraphInputs) -> Sequence[Feature]:
    if step == "passthrough":
        return matrix.features
    if name_of(step) not in _STEPS:
        raise Error(
            f"the step {name_of(step)} cannot be exported",
            f"These can: {listing(_STEPS, len(_STEPS))}.\nOr compute its columns under the spec's `features`.",
        )
    return _STEPS[name_of(step)](step, matrix, inputs)


def _pipeline(pipeline: Any, matrix: Matrix, inputs: GraphInputs) -> Sequence[Feature]:
    for _, step in pipeline.steps:
        matrix = transformed(step, matrix, inputs)
    return matrix.features


def _column_transformer(transformer: Any, matrix: Matrix, inputs: GraphInputs) -> Sequence[Feature]:
    import pandas as pd
    from sklearn.utils import _safe_indexing as select  # It is documented, despite its name.

    # Selecting from this row turns names, slices and masks alike into positions.
    positions = pd.DataFrame([range(len(matrix.features))], columns=getattr(matrix.data, "columns", None))
    features: list[Feature] = []
    for _, step, columns in transformer.transformers_:
        chosen = np.ravel(select(positions, columns, axis=1)) if step != "drop" and np.size(columns) else ()
        if len(chosen):
            part = Matrix([matrix.features[position] for position in chosen], select(matrix.data, columns, axis=1))
            features += _features(step, part, inputs)
    _refuse_weights(transformer)
    return features


def _feature_union(union: Any, matrix: Matrix, inputs: GraphInputs) -> Sequence[Feature]:
    _refuse_weights(union)
    steps = [step for _, step in union.transformer_list if step != "drop"]
    return [feature for step in steps for feature in _features(step, matrix, inputs)]


def _refuse_weights(step: Any) -> None:
    if step.transformer_weights:
        raise Error(f"the `transformer_weights` of a {name_of(step)} cannot be exported", "Train without them.")


def _function_transformer(step: Any, matrix: Matrix, inputs: GraphInputs) -> Sequence[Feature]:
    """A fitted ColumnTransformer keeps `passthrough` as one that has no function, and boosting as a type check."""
    from sklearn.utils import check_array

    function = getattr(step.func, "func", step.func)
    if function is None or function is check_array:
        return matrix.features
    name = getattr(function, "__name__", repr(function))
    raise Error(
        f"the step FunctionTransformer({name}) cannot be exported",
        "Apply the function before the pipeline, and write it as an expression under the spec's `features`.",
    )


def _selector(selector: Any, matrix: Matrix, inputs: GraphInputs) -> Sequence[Feature]:
    return [matrix.features[position] for position in selector.get_support(indices=True)]


def _scaler(scaler: Any, matrix: Matrix, inputs: GraphInputs) -> Sequence[Feature]:
    numbers = inputs.numbers(matrix.features)
    return scaling.scaled(scaler, numbers, matrix, run(scaler, "transform", matrix.data))


_STEPS: dict[str, Callable[[Any, Matrix, GraphInputs], Sequence[Feature]]] = {
    "Pipeline": _pipeline,
    "ColumnTransformer": _column_transformer,
    "FeatureUnion": _feature_union,
    "FunctionTransformer": _function_transformer,
    "SimpleImputer": encoding.imputed,
    "OneHotEncoder": encoding.one_hot,
    "OrdinalEncoder": encoding.tabulated,
    "TargetEncoder": encoding.tabulated,
    **dict.fromkeys(scaling.SCALERS, _scaler),
    **dict.fromkeys(_SELECTORS, _selector),
}
