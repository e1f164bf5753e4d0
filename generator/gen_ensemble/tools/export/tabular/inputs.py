"""The exported model's inputs: a matrix each of numbers, of the codes that vocabularies give, and of texts."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.kernels.lookup import lookup
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT64, STRING, Array
from gen_ensemble.errors import Error, listing, suggest
from gen_ensemble.tools.export.features import unused_name
from gen_ensemble.tools.export.tabular.codings import CategoryCodes, CategoryText
from gen_ensemble.tools.export.tabular.features import Block, Computed, Feature, Raw, category_key, is_null, stacked

NUMBERS = "numbers"
_CODES = "codes"
_TEXTS = "texts"


class GraphInputs:
    """Adds a column to the model's inputs when a step first reads it."""

    def __init__(self, schema: pa.Schema, numbers_are_raw: bool) -> None:
        """If the user has encoded the numbers, no vocabulary of the spec can read them."""
        self.graph = Graph()
        self.number_columns: list[str] = []
        self.vocabularies: list[CategoryCodes] = []
        self.spellings: list[CategoryText] = []
        # In these pandas makes a null of an unknown value, so the library is no judge of what such a value gets.
        self.pandas_categories: set[str] = set()
        self._schema = schema
        self._numbers_are_raw = numbers_are_raw
        # `finish` declares these again, with their widths.
        self._numbers = self.graph.input(NUMBERS, FLOAT64, [-1, -1])
        self._codes = self.graph.input(_CODES, INT64, [-1, -1])
        self._texts = self.graph.input(_TEXTS, STRING, [-1, -1])

    def type_of(self, raw: Raw) -> pa.DataType:
        if raw.name not in self._schema.names:
            raise Error(f"the model reads {raw.name}, which `rows` lacks", suggest(raw.name, self._schema.names))
        kind = self._schema.field(raw.name).type
        return kind.value_type if pa.types.is_dictionary(kind) else kind

    def is_text(self, feature: Feature) -> bool:
        return isinstance(feature, Raw) and self.type_of(feature) in (pa.string(), pa.large_string())

    def _is_coded_by_spec(self, feature: Feature) -> TypeGuard[Raw]:
        if isinstance(feature, Computed) or pa.types.is_boolean(self.type_of(feature)):
            return False
        return self._numbers_are_raw or self.is_text(feature)

    def numbers(self, features: Sequence[Feature]) -> list[Computed]:
        return [self._number(feature) if isinstance(feature, Raw) else feature for feature in features]

    def _number(self, raw: Raw) -> Computed:
        kind = self.type_of(raw)
        if not (pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            raise Error(
                f"the model reads {raw.name} as a number, but in `rows` it is {kind}",
                "Give it the type that it had in training. A category must have pandas' type `category`.",
            )
        if raw.name not in self.number_columns:
            self.number_columns.append(raw.name)
        values = self._numbers.take([self.number_columns.index(raw.name)], axis=1)
        if kind == pa.float32():
            values = values.cast(FLOAT32).cast(FLOAT64)
        for missing, fill in raw.fills:
            # An imputer of mixed columns may look for text, or fill with it. Neither makes a number.
            if not isinstance(missing, str) and not isinstance(fill, str):
                values = values.replace(is_missing(values, missing), float(fill))
        return Computed(Block(values))

    def position_among(self, feature: Feature, categories: Sequence[Any], takes_unknown: bool) -> Value:
        """Returns each row's position among the categories, `[rows, 1]`, or their number for an unknown value."""
        positions = {category_key(category): position for position, category in enumerate(categories)}
        unknown = len(categories)
        if not self._is_coded_by_spec(feature):
            return self._search(stacked(self.numbers([feature])), categories, takes_unknown)

        def position_of(value: Any) -> int:
            return positions.get(category_key(feature.filled(value)), unknown)

        candidates = [*categories, *(missing for missing, _ in feature.fills)]
        values = [value for value in self._sendable(feature, candidates) if position_of(value) != unknown]
        # A request has one kind of null. It stands for whichever kind training knew.
        null = position_of(math.nan) if position_of(None) == unknown else position_of(None)
        if not values:
            raise Error(
                f"the categories of {feature.name} are [{listing(map(repr, categories), 3)}], but in `rows` it is "
                f"{self.type_of(feature)}",
                "Give it the type that it had in training. A category is text or a number.",
            )
        vocabulary = CategoryCodes(feature.name, tuple(values), takes_unknown, takes_unknown or null != unknown)
        if vocabulary not in self.vocabularies:
            self.vocabularies.append(vocabulary)
        codes = self._codes.take([self.vocabularies.index(vocabulary)], axis=1)
        return self.graph.constant([*map(position_of, values), null, unknown], INT64).take(codes)

    def _sendable(self, raw: Raw, values: Sequence[Any]) -> list[Any]:
        """Returns the distinct values that the column can hold, in its type. An imputer makes floats of integers."""
        plain = [value.item() if isinstance(value, np.generic) else value for value in values if not is_null(value)]
        if self.is_text(raw):
            return list(dict.fromkeys(value for value in plain if isinstance(value, str)))
        numbers = [value for value in plain if isinstance(value, int | float)]
        if pa.types.is_integer(self.type_of(raw)):
            return list(dict.fromkeys(int(number) for number in numbers if float(number).is_integer()))
        return list(dict.fromkeys(map(float, numbers)))

    def _search(self, values: Value, categories: Sequence[Any], takes_unknown: bool) -> Value:
        """Looks up a number that no vocabulary can, such as one that an earlier step computed."""
        known = [position for position, category in enumerate(categories) if not is_null(category)]
        nulls = [position for position, category in enumerate(categories) if is_null(category)]
        unknown = len(categories)
        found = lookup(values, np.array([categories[position] for position in known], FLOAT64))
        positions = self.graph.constant([*known, unknown], INT64).take(found)
        positions = positions.replace(values.is_nan(), nulls[0] if nulls else unknown)
        if takes_unknown:
            return positions
        return positions.unless(positions.equals(unknown), "a value is not among the categories of training")

    def text(self, feature: Feature) -> Value:
        """Returns a category as text, `[rows, 1]`."""
        if not self._is_coded_by_spec(feature):
            return stacked(self.numbers([feature])).cast(INT64).cast(STRING)
        self.spellings.append(CategoryText(feature, self.is_text(feature)))
        return self._texts.take([len(self.spellings) - 1], axis=1)

    def tensors(self, frame: Any) -> dict[str, Array]:
        """Returns what the server would feed the model for a DataFrame's rows."""
        cells = frame[self.number_columns]
        numbers = np.where(cells.isna(), math.nan, cells.to_numpy(object)).T.tolist()
        codes = [vocabulary.encode(frame[vocabulary.column].tolist()) for vocabulary in self.vocabularies]
        texts = [spelling.encode(frame[spelling.raw.name].tolist()) for spelling in self.spellings]
        stacks = {NUMBERS: (numbers, FLOAT64), _CODES: (codes, INT64), _TEXTS: (texts, STRING)}
        return {name: np.array(columns, dtype).T.copy() for name, (columns, dtype) in stacks.items() if columns}

    def finish(self, folder: Path, taken: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Writes the vocabularies, and returns the spec's `encoders` and `model.inputs`. No name is one of `taken`."""
        encoders: dict[str, Any] = {}

        def add(name: str, encoder: Any) -> str:
            name = unused_name(name, {*taken, *encoders})
            encoders[name] = encoder
            return name

        # The files are numbered, since a column's name may be no fit name for one.
        codes = [
            add(f"{vocabulary.column}_code", vocabulary.write(folder / f"categories-{number}.json"))
            for number, vocabulary in enumerate(self.vocabularies, 1)
        ]
        texts = [add(f"{spelling.raw.name}_text", spelling.expression()) for spelling in self.spellings]
        stacks = {NUMBERS: self.number_columns, _CODES: codes, _TEXTS: texts}
        for name, columns in stacks.items():
            self.graph.input(name, self.graph.dtype_of(name), [-1, len(columns)])
        return encoders, {name: columns for name, columns in stacks.items() if columns}


def is_missing(values: Value, missing: Any) -> Value:
    """Returns which numbers are what an imputer or a booster was told to take for missing."""
    return values.is_nan() if is_null(missing) else values.equals(float(missing))
