"""The columns that could feed a model: the rows as their encoders give them, and the others as they are."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gen_ensemble.data.columns import Array
from gen_ensemble.errors import Error, Problems, SpecError, listing, suggest
from gen_ensemble.tools.export.given_encoders import Encoding, GivenVocabulary, read_encoder
from gen_ensemble.tools.verify.formulas.cells import Cells
from gen_ensemble.tools.verify.formulas.formula import Formula, Unchecked


@dataclass(frozen=True, eq=False)
class EncodedColumn:
    name: str
    cells: Cells
    # A raw column has none.
    encoding: str | GivenVocabulary | None = None
    # Whether its name is only a suggestion, since it is one of several that are made from one column.
    is_derived: bool = False

    @property
    def is_list(self) -> bool:
        return self.cells.offsets is not None

    @property
    def lengths(self) -> Array:
        return np.diff(np.asarray(self.cells.offsets))


@dataclass(frozen=True)
class EncodedColumns:
    single: list[EncodedColumn] = field(default_factory=list)
    # Columns that stand side by side in a known order, such as those of a one-hot encoder.
    blocks: list[list[EncodedColumn]] = field(default_factory=list)
    # The vocabularies of columns that the rows lack. A ranking may still need one to name its items.
    absent: dict[str, GivenVocabulary] = field(default_factory=dict)


def read_features(table: pa.Table, encoders: Mapping[Any, Any]) -> EncodedColumns:
    raw = {name: cells for name in table.column_names if (cells := _cells(table[name])) is not None}
    features = EncodedColumns()
    encodings: dict[str, Encoding] = {}
    problems = Problems()
    for key, encoder in encoders.items():
        with problems.gather(), _located(key):
            names = key if isinstance(key, tuple) else (key,)
            if not all(isinstance(name, str) for name in names):
                raise SpecError("a key must be a column's name, or a tuple of names")
            if twice := [name for name in names if name in encodings]:
                raise SpecError(f"{listing(twice)} has another encoder too", "Keep one.")
            own = read_encoder(names, encoder)
            encodings |= own
            for name, encoding in own.items():
                _add(features, name, encoding, raw)
    problems.raise_any()
    features.single.extend(EncodedColumn(name, cells) for name, cells in raw.items() if name not in encodings)
    return features


def unused_name(name: str, taken: Collection[str]) -> str:
    return next(
        candidate for candidate in (name, *(f"{name}_{n + 2}" for n in range(len(taken)))) if candidate not in taken
    )


@contextlib.contextmanager
def _located(key: object) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise SpecError.of(replace(problem, where=f"encoders[{key!r}]") for problem in error.problems) from error


def _add(features: EncodedColumns, name: str, encoding: Encoding, raw: Mapping[str, Cells]) -> None:
    """An encoder of a column that the rows lack is no fault, so that towers can be given the same ones."""
    if isinstance(encoding, GivenVocabulary):
        if name in raw:
            features.single.append(_looked_up(name, raw[name], encoding))
        else:
            features.absent[name] = encoding
    elif isinstance(encoding, list):
        if name in raw:
            block = [_computed(f"{name}_{place}", expression, raw) for place, expression in enumerate(encoding)]
            features.blocks.append([replace(feature, is_derived=True) for feature in block])
    elif name in raw or name not in Formula.parse(encoding).names:
        features.single.append(_computed(name, encoding, raw))


def _computed(name: str, expression: str, raw: Mapping[str, Cells]) -> EncodedColumn:
    formula = Formula.parse(expression)
    try:
        return EncodedColumn(name, formula(raw.get), expression)
    except Unchecked as error:
        remedy = "" if formula.can_read(raw.get) else suggest(min(formula.names - set(raw)), raw)
        raise SpecError(f"{expression} cannot be computed for the rows: {error}", remedy) from error


def _looked_up(name: str, cells: Cells, vocabulary: GivenVocabulary) -> EncodedColumn:
    values = [None if null else value for value, null in zip(cells.values.tolist(), cells.null.tolist(), strict=True)]
    # A key of the other kind, such as "pad" among numbers, can never be sent.
    is_text = cells.kind == "O"
    codes = {key: code for key, code in vocabulary.codes.items() if key is None or isinstance(key, str) == is_text}
    is_unknown = np.array([value not in codes for value in values], bool)
    if is_unknown.all() and values:
        cause = f"it knows no value of {name}: the rows hold {values[0]!r}, and it holds "
        remedy = "Give the rows as they were before they were encoded, and in the same type."
        raise SpecError(cause + listing(map(repr, vocabulary.codes), 3), remedy)
    unknown = None if vocabulary.unknown_needs_proof and not is_unknown.any() else vocabulary.unknown
    if unknown is None and is_unknown.any():
        raise SpecError(
            f"{name} holds {values[is_unknown.argmax()]!r}, for which the encoder has no code that can be served",
            "Leave such rows out, and the server will refuse them. If training gives unknown values and nulls\n"
            'one code of their own, say so, as in `{**codes, "<unk>": 0}`.',
        )
    encoded = np.array([codes.get(value, unknown) for value in values], np.int64)
    return EncodedColumn(name, Cells.of(encoded, False, cells.offsets), GivenVocabulary(codes, unknown))


def _cells(column: pa.ChunkedArray) -> Cells | None:
    """Returns None for a column that no model could take, such as one of lists of lists."""
    values = column.combine_chunks()
    offsets = None
    if pa.types.is_list(values.type) or pa.types.is_large_list(values.type) or pa.types.is_fixed_size_list(values.type):
        offsets = np.append(0, np.cumsum(pc.list_value_length(values).fill_null(0).to_numpy(), dtype=np.int64))
        values = values.flatten()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    kind = values.type
    null = values.is_null().to_numpy(zero_copy_only=False)
    if pa.types.is_timestamp(kind):
        return replace(Cells.of(values.to_numpy(zero_copy_only=False).astype("M8[ns]"), null, offsets), zone=kind.tz)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        values = values.fill_null("")
    elif pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        values = values.fill_null(pa.scalar(0).cast(kind))
    elif not pa.types.is_floating(kind):
        return None
    return Cells.of(values.to_numpy(zero_copy_only=False), null, offsets)
