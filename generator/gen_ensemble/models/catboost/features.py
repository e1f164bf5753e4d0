"""Finds the column for each feature of a CatBoost model, and makes it the number or the text that CatBoost sees."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.evaluate import Evaluator
from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.model_interface import Context
from gen_ensemble.data.columns import BOOL, FLOAT32, INT64, STRING, Array, TypeHint
from gen_ensemble.errors import Problems, SpecError, listing
from gen_ensemble.models.catboost.city_hash import category_hashes
from gen_ensemble.models.catboost.ctrs import known_hashes
from gen_ensemble.models.catboost.model import CatBoostModel, NumberSplit
from gen_ensemble.models.trees.columns import column_names, feature_column, naming_key
from gen_ensemble.models.trees.raw_training import NumericSplits, refuse_encoded_for_raw
from gen_ensemble.sections import ModelInputs

# CatBoost takes no null as a category. These are the texts that pandas' `astype(str)` makes of one.
_NULL_TEXTS = ("nan", "None", "<NA>")
# CatBoost reads booleans as integers, and `astype(str)` makes words of them.
_BOOLEAN_TEXTS = (("0", "1"), ("False", "True"))
# These are tried against a feature's hashes, to tell whether its categories are integers.
_SMALL_INTEGERS = np.arange(-1, 10_000)


@functools.cache
def _hasher() -> Evaluator:
    return Evaluator([category_hashes(Graph().input("texts", STRING, [-1]))])


def hashes_of(texts: Sequence[str] | Array) -> Array:
    """Hash some categories with the same nodes as a server does."""
    array = np.array(texts, STRING)
    return _hasher()({"texts": array.ravel()})[0].reshape(array.shape)


class CatBoostInputs:
    """The model's features, each `[rows, 1]`: `numbers` as float32, and `categories` as text."""

    def __init__(self, context: Context, inputs: ModelInputs, model: CatBoostModel) -> None:
        self._context = context
        self._key = naming_key(inputs)
        self._null_texts: dict[str, str] = {}
        self._sent_as_text: list[str] = []
        self.columns: dict[str, Column] = {}
        self.numbers: list[Value] = []
        self.categories: list[Value] = []
        names = column_names(context, inputs, model.names, model.width)
        number_of_category = {feature.position: number for number, feature in enumerate(model.categorical)}
        problems = Problems()
        for position, name in enumerate(names):
            with problems.gather():
                if position in number_of_category:
                    self.categories.append(self._category(name, known_hashes(model, number_of_category[position])))
                else:
                    self.numbers.append(self._number(name))
        problems.raise_any()
        borders: dict[str, list[float]] = {}
        for split in model.splits:
            if isinstance(split, NumberSplit):
                borders.setdefault(names[model.numeric[split.feature].position], []).append(split.border)
        splits = {name: NumericSplits(np.array(own)) for name, own in borders.items()}
        refuse_encoded_for_raw(context, inputs, self.columns, splits)

    @property
    def notes(self) -> tuple[str, ...]:
        notes = []
        if self._sent_as_text:
            notes.append(
                f"Nothing tells the type of {listing(self._sent_as_text)}, so clients send text. "
                "A `sample`, or a `dtype` under `inputs`, lets them send integers or booleans."
            )
        if self.categories:
            known = listing(f"{text!r} in {name}" for name, text in self._null_texts.items())
            exceptions = f", except where training shows a text for it: {known}" if known else ""
            notes.append(f"CatBoost takes no null category, so a null scores as an unseen one{exceptions}.")
        return tuple(notes)

    def _column(self, name: str, hint: TypeHint) -> Column:
        self.columns[name] = feature_column(self._context, name, hint, self._key)
        return self.columns[name]

    def _number(self, name: str) -> Value:
        column = self._column(name, TypeHint("float64", False))
        if column.dtype == STRING:
            cause = f"{name} is text, but the model takes it as a number"
            raise SpecError(cause, "Feed it the values that it was trained on.", key=self._key)
        return column.as_float(FLOAT32)

    def _category_hint(self, name: str, known: Array) -> TypeHint:
        """Leave a category's type to the spec and its files. If none tells it, choose it by the known hashes."""
        with contextlib.suppress(SpecError):
            if name not in self._context.outputs:
                self._context.request.describe(name, TypeHint())  # raises if nothing tells of the column
            return TypeHint(is_list=False)
        integers = _SMALL_INTEGERS[np.isin(hashes_of(_SMALL_INTEGERS.astype(str)), known)]
        if 0 < len(known) == len(integers) or len(integers) > len(_SMALL_INTEGERS) / 4:
            self._context.request.suggest(name, integers[:64].tolist())
            return TypeHint(is_list=False, fallback="int64")
        self._sent_as_text.append(name)
        return TypeHint(is_list=False, fallback="string")

    def _category(self, name: str, known: Array) -> Value:
        """Return a category as text. CatBoost hashes an integer as its digits, so 7 and "7" are the same category."""
        column = self._column(name, self._category_hint(name, known))
        if column.dtype.kind == "f":
            raise SpecError(
                f"{name} is {column.type}, but CatBoost takes a category only as an integer or as text",
                f"Give it the type that it had in training, as `inputs: {{{name!r}: {{dtype: int64}}}}` or `string`.",
                key=self._key,
            )
        if column.dtype == BOOL:
            pair = next((pair for pair in _BOOLEAN_TEXTS if _among(pair, known)), _BOOLEAN_TEXTS[0])
            texts = column.values.graph.constant(pair, STRING).take(column.values.cast(INT64))
        else:
            texts = column.values.cast(STRING)
        if not column.null:
            return texts
        if null_texts := _among(_NULL_TEXTS, known):
            self._null_texts[name] = null_texts[0]
        return texts.replace(column.null, self._null_texts.get(name, _NULL_TEXTS[0]))


def _among(texts: Sequence[str], hashes: Array) -> list[str]:
    """Return the texts that have one of these hashes."""
    return list(itertools.compress(texts, np.isin(hashes_of(texts), hashes)))
