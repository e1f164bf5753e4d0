"""Finds the column for each feature of a forest, and makes it the number that the library would see."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.lookup import find_keys
from gen_ensemble.codegen.model_interface import Context
from gen_ensemble.data.columns import FLOAT64, INT64, STRING, Array, TypeHint
from gen_ensemble.errors import Key, Problems, SpecError, listing, suggest
from gen_ensemble.models.binding import spelled_like
from gen_ensemble.models.trees.columns import column_names, feature_column, naming_key
from gen_ensemble.models.trees.forest import Categories, Forest, TruncatedCategory
from gen_ensemble.models.trees.raw_training import CategoricalSplits, NumericSplits, Splits, refuse_encoded_for_raw

if TYPE_CHECKING:
    from gen_ensemble.models.trees.keys import TreeKeys

_CATEGORIES_KEY: Key = ("model", "categories")
_ORDER = "in the order of `df[COLUMN].cat.categories` in training"


class ForestFeatures:
    """The features of a forest, in its order. `values` has one float64 value for each, made from `columns`."""

    def __init__(self, context: Context, keys: TreeKeys, forest: Forest) -> None:
        self._context = context
        self._forest = forest
        self.notes = list[str]()
        self._key: Key = naming_key(keys.inputs)
        self.names = column_names(context, keys.inputs, forest.names, forest.width)
        categories = self._categories(keys)
        self.columns: dict[str, Column] = {}
        self.values: list[Value] = []
        problems = Problems()
        for index, name in enumerate(self.names):
            with problems.gather():
                if index in categories:
                    self.values.append(self._coded(name, categories[index]))
                else:
                    self.values.append(self._number(name))
        problems.raise_any()
        if categories:
            looked_up = listing(self.names[index] for index in sorted(categories))
            self.notes.append(f"The server looks up the categories of {looked_up}. An unknown one counts as missing.")
        self._refuse_unknown_codes(keys, categories)
        refuse_encoded_for_raw(context, keys.inputs, self.columns, self._splits(categories))

    def _splits(self, categories: Mapping[int, Categories]) -> dict[str, Splits]:
        """Return, for each feature that takes numbers, which of them the trees tell apart."""
        trees = self._forest.trees
        features = np.concatenate([[], *(tree.feature[tree.left > 0] for tree in trees)])
        thresholds = np.concatenate([[], *(tree.threshold[tree.left > 0] for tree in trees)])
        splits: dict[str, Splits] = {}
        for index, name in enumerate(self.names):
            if name not in self._context.encoded or self.columns[name].dtype == STRING:
                continue
            if index in categories:
                splits[name] = CategoricalSplits(np.array(categories[index]))
            elif index not in self._forest.categorical:
                splits[name] = NumericSplits(thresholds[features == index])
        return splits

    def _refuse_unknown_codes(self, keys: TreeKeys, categories: Mapping[int, Categories]) -> None:
        """Refuse a categorical feature if nothing tells how training turned its values into codes.

        A column of the numbers 30 and 700 was split as 0 and 1 if it was a pandas category, and otherwise as it is.
        """
        stated = {spelled_like(name, self.names) for name in keys.categories}
        unlisted = [self.names[index] for index in sorted(self._forest.categorical - set(categories))]
        in_doubt = [name for name in unlisted if name not in stated]
        if in_doubt and self._forest.may_lack_categories:
            raise SpecError(
                f"XGBoost before 3.1 does not save categories, so the codes of {listing(in_doubt)} are unknown",
                f"List each column's values {_ORDER}, as `categories: {{{in_doubt[0]!r}: [...]}}`.\n"
                "Write `codes` in place of the list if the column already holds the codes that the model was given.",
                key=_CATEGORIES_KEY,
            )

    @functools.cached_property
    def _text_features(self) -> set[str]:
        """Return the features that the model's file alone shows to have text categories."""
        try:
            stored = self._forest.categories([None] * len(self.names))
        except SpecError:
            return set()
        return {
            self.names[index] for index, values in stored.items() if any(isinstance(value, str) for value in values)
        }

    def _is_text(self, name: str) -> bool | None:
        """Return whether a feature's column holds text, or None if nothing tells."""
        # The fallback decides for a text file's cells that could be either.
        hint = TypeHint(fallback="string" if name in self._text_features else "float64")
        if name in self._context.outputs:
            return bool(self._context.column(name, hint, self._key).dtype == STRING)
        with contextlib.suppress(SpecError):
            self._context.request.describe(name, TypeHint())  # raises if nothing tells of the column
            is_text = self._context.request.describe(name, hint).dtype == STRING
            # A text sample shows a column of numbers as text if one cell is bad.
            if not is_text or name in self._context.described:
                return bool(is_text)
        return None

    def _categories(self, keys: TreeKeys) -> dict[int, Categories]:
        """Return the categories that the server must look up, by feature. The spec's must agree with the file's."""
        stated: dict[int, Categories] = {}
        already_coded = set()
        for name, values in keys.categories.items():
            key = (*_CATEGORIES_KEY, name)
            feature = spelled_like(name, self.names)
            if feature is None:
                raise SpecError("the model has no such feature", suggest(name, self.names), key=key)
            if values == "codes":
                already_coded.add(self.names.index(feature))
                continue
            if len(set(values)) < len(values) or len({isinstance(value, str) for value in values}) > 1:
                raise SpecError("list each value once, and only texts or only numbers", key=key)
            stated[self.names.index(feature)] = values
        try:
            stored = self._forest.categories(list(map(self._is_text, self.names)))
        except SpecError as error:
            if keys.categories and error.problems[0].key == _CATEGORIES_KEY:
                return stated
            raise
        for index in stated.keys() & stored.keys():
            if len(stated[index]) != len(stored[index]) or not all(map(could_be, stated[index], stored[index])):
                known = listing(repr(value) for value in stored[index] if not isinstance(value, TruncatedCategory))
                cause = f"the file has {len(stored[index])} categories for it, among them, in order, {known}"
                raise SpecError(cause, f"List them {_ORDER}.", key=(*_CATEGORIES_KEY, self.names[index]))
        return {index: values for index, values in (stored | stated).items() if index not in already_coded}

    def _column(self, name: str, hint: TypeHint) -> Column:
        self.columns[name] = feature_column(self._context, name, hint, self._key)
        return self.columns[name]

    def _number(self, name: str) -> Value:
        """Return a numeric feature as float64, with NaN for null."""
        if self._is_text(name):
            raise SpecError(
                f"{name} is text, and the model's file lacks its categories",
                f"List them {_ORDER}, as `categories: {{{name!r}: [...]}}`. XGBoost stores them from 3.1 on.",
                key=_CATEGORIES_KEY,
            )
        return self._column(name, TypeHint("float64", False)).as_float(FLOAT64)

    def _coded(self, name: str, categories: Categories) -> Value:
        """Return the code of each value of a categorical feature, with NaN for an unknown one."""
        if damaged := sum(isinstance(category, TruncatedCategory) for category in categories):
            raise SpecError(
                f"XGBoost before 3.4 cuts off text beyond ASCII as it saves: the file lacks {damaged} of the "
                f"{len(categories)} values of {name}",
                f"List them all {_ORDER}, as `categories: {{{name!r}: [...]}}`.",
                key=_CATEGORIES_KEY,
            )
        is_text = isinstance(categories[0], str)
        keys: Array = np.array(categories, STRING if is_text else None)
        if is_text:
            type_name = "string"
        elif keys.dtype.kind == "f":
            type_name = "float64"
        else:
            type_name = "int64"
        column = self._column(name, TypeHint(type_name, False))
        if (column.dtype == STRING) != is_text:
            cause = f"{name} is {column.type}, but the model's categories for it are like {categories[0]!r}"
            raise SpecError(cause, "Feed it the values that it was trained on.", key=self._key)
        self._context.request.suggest(column.source, keys[:64].tolist())
        found = find_keys(column, keys if keys.dtype.kind in "fO" else keys.astype(INT64), 0, -1, -1)
        return found.graph.constant([*range(len(keys)), math.nan], FLOAT64).take(found)


def could_be(value: object, stored: object) -> bool:
    """Return whether a category that the spec lists agrees with what the file has of it."""
    if isinstance(stored, TruncatedCategory):
        return isinstance(value, str) and value.startswith(stored.start) and stored.length in (-1, len(value))
    return value == stored
