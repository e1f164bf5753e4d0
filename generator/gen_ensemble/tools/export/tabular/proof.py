"""Holds the exported graph against the live model, on rows that the user's own are unlikely to include."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gen_ensemble.codegen.evaluate import Computation
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import Array
from gen_ensemble.data.tolerance import differ
from gen_ensemble.errors import Error
from gen_ensemble.tools.export.tabular.encoding import stranger
from gen_ensemble.tools.export.tabular.features import is_null
from gen_ensemble.tools.export.tabular.inputs import GraphInputs

_ROWS = 16
_REPORT = "It may use a setting or a release that `export` does not know. Please report it."


def prove(answer: Value, inputs: GraphInputs, rows: Any, original: Callable[[Any], Array]) -> None:
    """`original` gives the live model's answers for a DataFrame such as `rows`."""
    compute = Computation([answer], inputs.tensors(rows))

    def matches(frame: Any, expected: Array) -> bool:
        return not differ(expected, compute(inputs.tensors(frame))[0])

    if not matches(rows, original(rows)):
        raise Error("the exported model does not give the model's own answers for `rows`", _hint(inputs, rows))
    for what, frames in _unusual_rows(inputs, rows[:_ROWS]):
        verdicts = [matches(frame, expected) for frame in frames if (expected := _tried(original, frame)) is not None]
        if verdicts and not any(verdicts):
            raise Error(f"the exported model does not give the model's own answers where {what}", _REPORT)


def _unusual_rows(inputs: GraphInputs, rows: Any) -> Iterator[tuple[str, list[Any]]]:
    """Yields a description, and frames of which one must match. A request's null may stand for None or for NaN."""
    for column in inputs.number_columns:
        yield f"{column} is null", [_with_value(rows, column, math.nan)]
    for vocabulary in inputs.vocabularies:
        column = vocabulary.column
        yield f"{column} is null", [_with_value(rows, column, null) for null in (math.nan, None)]
        if column not in inputs.pandas_categories:
            yield f"{column} is unknown", [_with_value(rows, column, stranger(vocabulary.values))]
    for column in (spelling.raw.name for spelling in inputs.spellings):
        yield f"{column} is null", [_with_value(rows, column, null) for null in (math.nan, None)]


def _with_value(rows: Any, column: str, value: Any) -> Any:
    """Returns the rows with this value in every second one, and with the column's type kept where it can be."""
    cells = rows[column]
    if cells.dtype.name == "category" and not is_null(value) and value not in cells.cat.categories:
        cells = cells.cat.add_categories([value])
    changed = rows.copy()
    changed[column] = cells.mask(np.arange(len(rows)) % 2 == 0, value)
    return changed


def _tried(original: Callable[[Any], Array], frame: Any) -> Array | None:
    try:
        return original(frame)
    except Error:
        return None


def _hint(inputs: GraphInputs, rows: Any) -> str:
    for vocabulary in inputs.vocabularies:
        if rows[vocabulary.column].dtype == object and rows[vocabulary.column].isna().any():
            return (
                f"scikit-learn tells None from NaN, and a request has one null. Write the nulls of {vocabulary.column} "
                "as training did, and all in one way."
            )
    return _REPORT
