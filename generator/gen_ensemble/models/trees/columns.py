"""Finds the column that feeds each feature of a tree model."""

from __future__ import annotations

from collections.abc import Sequence

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.model_interface import Context
from gen_ensemble.data.columns import TypeHint
from gen_ensemble.errors import Key, SpecError, listing
from gen_ensemble.models.binding import spelled_like
from gen_ensemble.sections import ModelInputs

_FEATURES_KEY: Key = ("model", "inputs", "features")


def naming_key(inputs: ModelInputs) -> Key:
    """Return the key of the spec that the features' names come from."""
    return _FEATURES_KEY if inputs else ("model", "path")


def column_names(context: Context, inputs: ModelInputs, saved_names: Sequence[str], width: int) -> list[str]:
    """Return the name of each feature's column, from the spec or else from the model's file."""
    listed_names = inputs["features"].stacked_columns if inputs else None
    if listed_names is None and not saved_names:
        cause = f"the model's file has no names for its {width} features"
        remedy = "List their columns in training order, as `inputs: {features: [...]}`."
        raise SpecError(cause, remedy, key=_FEATURES_KEY)
    if listed_names is None:  # LightGBM writes a space as `_`
        outputs = context.outputs
        return [spelled_like(name, outputs) or spelled_like(name, context.known) or name for name in saved_names]
    if len(listed_names) != width:
        raise SpecError(f"the model takes {width} features, but {len(listed_names)} are listed", key=_FEATURES_KEY)
    if moved := [name for index, name in enumerate(listed_names) if name in saved_names and saved_names[index] != name]:
        cause = f"the model's file has {listing(moved)} in other places: {listing(saved_names, 40)}"
        raise SpecError(cause, "List them in that order, or remove this key.", key=_FEATURES_KEY)
    return listed_names


def feature_column(context: Context, name: str, hint: TypeHint, key: Key) -> Column:
    """Return a feature's column, which must have one number or category in each row."""
    # Trees often take a context column, such as the hour, that the workflow never saw.
    from_request = name not in context.outputs and (not context.has_workflow or name in context.known)
    column = context.raw(name, hint) if from_request else context.column(name, hint, key)
    if column.offsets or column.inner != (1,) or column.timestamp:
        what = "a time" if column.timestamp else "a list"
        raise SpecError(f"{name} is {what}, and a feature is one number or category", key=key)
    return column
