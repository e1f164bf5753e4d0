"""Refuses trees that were trained on a raw column, where they would be served an encoded one of the same name.

`candidates` writes raw columns, so this mistake is easy to make, and its scores look plausible.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.evaluate import RefusedAtBuild, evaluate
from gen_ensemble.codegen.model_interface import Context
from gen_ensemble.data.columns import FLOAT64, Array, TypeHint
from gen_ensemble.errors import SpecError, listing
from gen_ensemble.ir.expressions.tree import Reference
from gen_ensemble.sections import ModelInputs

# Fewer bins than this could be chance.
_FEWEST_BINS = 3


@dataclass(frozen=True)
class NumericSplits:
    """Where the trees split a numeric feature."""

    points: Array

    def bin_count(self, values: Array) -> int:
        return len(np.unique(np.searchsorted(np.unique(self.points), values)))

    def favour(self, raw: Array, encoded: Array) -> bool:
        """Returns whether they lie where the raw values do.

        The rows at hand may be a narrow slice of training's, such as the newest items. Its raw values can then
        fall between thresholds that were made for encoded ones, but they seldom have the same range.
        """
        low, high = self.points.min(), self.points.max()
        share_of_values = np.mean((low <= raw) & (raw <= high))
        share_of_thresholds = np.mean((raw.min() <= self.points) & (self.points <= raw.max()))
        has_same_range = min(share_of_values, share_of_thresholds) > 0.5
        distance_to_encoded = max(low - encoded.max(), encoded.min() - high)
        return bool(has_same_range or distance_to_encoded > high - low)


@dataclass(frozen=True)
class CategoricalSplits:
    """The values of a categorical feature that training saw."""

    categories: Array

    def bin_count(self, values: Array) -> int:
        return len(np.intersect1d(values, self.categories))

    def favour(self, raw: Array, encoded: Array) -> bool:
        return bool(np.isin(raw, self.categories).mean() > np.isin(encoded, self.categories).mean())


Splits = NumericSplits | CategoricalSplits


def refuse_encoded_for_raw(
    context: Context, inputs: ModelInputs, columns: Mapping[str, Column], splits: Mapping[str, Splits]
) -> None:
    if inputs or context.has_expected:
        return
    pairs = {}
    real_columns = context.origins.real_columns()
    for name in splits:
        if name in context.encoded and name in real_columns:
            raw = context.raw(name, TypeHint())
            if raw.dtype.kind in "iuf" and not (raw.offsets or raw.timestamp):
                pairs[name] = (raw.as_float(FLOAT64), columns[name].as_float(FLOAT64))
    if not pairs:
        return
    try:
        arrays = evaluate([values for pair in pairs.values() for values in pair], context.sample())
    except RefusedAtBuild:  # The build's own trial of the sample reports that.
        return
    arrays = [values[np.isfinite(values)] for values in arrays]
    misfed = [
        name
        for name, raw_values, encoded_values in zip(pairs, arrays[::2], arrays[1::2], strict=True)
        if _fit_raw_values(splits[name], raw_values, encoded_values)
    ]
    if misfed:
        fed = [f"raw_{name}" if name in misfed else name for name in columns]
        raise SpecError(
            f"the trees' splits fit the raw values of {listing(misfed)}, but the model would get the encoded ones",
            "If it was trained on raw values, add a feature for each, as in "
            f"`raw_{misfed[0]}: {Reference(misfed[0])}`, and list the model's columns as "
            f"`inputs: {{features: [{', '.join(fed)}]}}`. If not, list them under their own names.",
            key=("model", "path"),
        )


def _fit_raw_values(splits: Splits, raw: Array, encoded: Array) -> bool:
    """Trees split a column where its training values lay, so those fall into many bins and others into few."""
    if not len(encoded) or splits.bin_count(raw) < max(_FEWEST_BINS, 2 * splits.bin_count(encoded) + 1):
        return False
    return splits.favour(raw, encoded)
