"""Finds the table that the model is fed: the raw rows, or what the user encoded of them and gave as `inputs`."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gen_ensemble.errors import Error, listing
from gen_ensemble.tools.export.draft import Trained
from gen_ensemble.tools.export.features import read_features
from gen_ensemble.tools.export.matching import match_tensor
from gen_ensemble.tools.export.tabular.inputs import NUMBERS, GraphInputs
from gen_ensemble.tools.export.tabular.steps import library_of, name_of
from gen_ensemble.tools.export.wiring import Encoders, Wiring


def fed_rows(trained: Trained, first_step: Any) -> tuple[Any, GraphInputs]:
    """Returns a DataFrame of the columns that the model was fitted on, in their order, and their place in a graph."""
    import pandas as pd

    if trained.inputs is None:
        if trained.encoders:
            remedy = "Give the encoded matrix or DataFrame that the model is fed for these rows."
            raise Error("a model with `encoders` does not take the rows as they are", remedy, where="inputs")
        rows = _raw_frame(trained)
    elif isinstance(trained.inputs, pd.DataFrame | np.ndarray) and trained.inputs.shape[:-1] == (len(trained.table),):
        rows = pd.DataFrame(trained.inputs).infer_objects()
    else:
        remedy = "Give one with a row for each of `rows`. For a sparse matrix, export the Pipeline that makes it."
        raise Error("this is no DataFrame or dense matrix of these rows", remedy, where="inputs")
    rows = rows.rename(columns=str).reset_index(drop=True)
    inputs = GraphInputs(pa.Schema.from_pandas(rows, preserve_index=False), numbers_are_raw=_numbers_are_raw(trained))
    names, width = _fitted_columns(first_step)
    if names and not isinstance(trained.inputs, np.ndarray):
        # LightGBM writes a space as `_`.
        spelled = {name.replace(" ", "_"): name for name in rows.columns} | {name: name for name in rows.columns}
        # A column that is lacking is left empty, and is refused only if some step reads it.
        return rows.reindex(columns=[spelled.get(name, name) for name in names]), inputs
    if width != len(rows.columns):
        raise Error(
            f"the model was fitted on {width} columns, and is given {len(rows.columns)}: {listing(rows.columns)}",
            "Give just those columns as `rows`, in the order of training. Or give the model's matrix as `inputs`.",
        )
    return rows, inputs


def _raw_frame(trained: Trained) -> Any:
    import pandas as pd

    return trained.rows if isinstance(trained.rows, pd.DataFrame) else trained.table.to_pandas()


def _numbers_are_raw(trained: Trained) -> bool:
    """A DataFrame may differ from the rows just in its types, as when it has pandas categories."""
    if trained.inputs is None:
        return True
    names = getattr(trained.inputs, "columns", [None])
    return not trained.encoders and set(names) <= set(trained.table.column_names)


def _fitted_columns(step: Any) -> tuple[list[str], int]:
    """Returns the names of the columns that a step was fitted on, if it has them, and their number."""
    if library_of(step) in ("lightgbm", "catboost"):
        booster = getattr(step, "booster_", step)
        names = booster.feature_name() if library_of(step) == "lightgbm" else step.feature_names_
        are_numbered = all(name.removeprefix("Column_") == str(number) for number, name in enumerate(names))
        return [] if are_numbered else names, len(names)
    if name_of(step) == "Booster":
        return step.feature_names or [], step.num_features()
    return list(getattr(step, "feature_names_in_", ())), getattr(step, "n_features_in_", 0)


def sections_of(trained: Trained, rows: Any, inputs: GraphInputs) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the spec's `inputs` and `encoders` by those keys, and its `model.inputs`.

    Encoded numbers are traced back to the rows by their values.
    """
    encoders = Encoders(trained.folder, trained.table.column_names, takes_negative_codes=True)
    wired = {}
    unencoded = inputs.number_columns
    if inputs.number_columns and not _numbers_are_raw(trained):
        features = read_features(trained.table, trained.encoders)
        reading = match_tensor(NUMBERS, inputs.tensors(rows)[NUMBERS], features, len(rows))
        wired = Wiring({NUMBERS: reading}, encoders, trained.truncate).inputs()
        unencoded = [piece.feature.name for piece in reading if piece.feature.encoding is None]
    own_encoders, stacks = inputs.finish(trained.folder, {*trained.table.column_names, *encoders.section})
    sections = {"inputs": _boolean_inputs(trained, unencoded), "encoders": encoders.section | own_encoders}
    return {key: section for key, section in sections.items() if section}, stacks | wired


def _boolean_inputs(trained: Trained, columns: Sequence[str]) -> dict[str, Any]:
    """Lets clients send booleans as such. Otherwise a build asks for the float64 in which the model takes them.

    A request has no null for a boolean, so a column whose type can hold one, such as pandas' `boolean`, stays a float.
    """
    booleans = {str(name) for name, dtype in _raw_frame(trained).dtypes.items() if dtype == np.dtype(bool)}
    # The keys of `inputs` are globs.
    return {glob.escape(name): {"dtype": "bool"} for name in columns if name in booleans}
