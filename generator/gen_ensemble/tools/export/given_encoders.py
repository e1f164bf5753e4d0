"""Reads the objects in `export`'s `encoders` as what a spec can say: vocabularies and expressions."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gen_ensemble.errors import SpecError, listing
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.steps import with_own_column
from gen_ensemble.ir.expressions.tree import Constant, Reference

# Tokens that stand for no id. A client must not send the first kind, and `top_k` must return neither.
_PLACEHOLDER = re.compile(r"[\[<](pad|mask)[\]>]", re.IGNORECASE)
_UNKNOWN = re.compile(r"[\[<](unk|oov)[\]>]", re.IGNORECASE)


@dataclass(frozen=True)
class GivenVocabulary:
    # None is a key if nulls have a code of their own.
    codes: dict[Any, int]
    # The encoder's own code for other values and for nulls, if it has one.
    unknown: int | None = None
    # Whether that code counts only if the rows show that training uses it.
    unknown_needs_proof: bool = False


# An expression, a vocabulary, or the expressions of columns that stand side by side, as after one-hot encoding.
Encoding = str | GivenVocabulary | list[str]


def read_encoder(names: Sequence[str], encoder: Any) -> dict[str, Encoding]:
    """Returns the encoding of each of these columns. An encoder of one column serves each of them alike."""
    if isinstance(encoder, str):
        return {name: str(with_own_column(parse(encoder), name)) for name in names}
    if not type(encoder).__module__.startswith("sklearn."):
        return dict.fromkeys(names, _plain_vocabulary(encoder))
    if not any(attribute.endswith("_") for attribute in vars(getattr(encoder, "steps", [(0, encoder)])[-1][1])):
        raise SpecError(f"this {type(encoder).__name__} is not fitted", "Give the one that training used.")
    width = getattr(encoder, "n_features_in_", 1)
    fitted_names = list(getattr(encoder, "feature_names_in_", names))
    if width == 1:
        return {name: _scikit_learn(encoder, 0, str(Reference(name))) for name in names}
    if width != len(names):
        raise SpecError(f"it was fitted on {width} columns", "Give it under a tuple of their names, in that order.")
    ordered = fitted_names if set(fitted_names) == set(names) else names
    return {name: _scikit_learn(encoder, place, str(Reference(name))) for place, name in enumerate(ordered)}


def _plain_vocabulary(encoder: Any) -> GivenVocabulary:
    categories = getattr(getattr(encoder, "dtype", encoder), "categories", None)
    if categories is not None:
        return _vocabulary(categories.tolist(), range(len(categories)), unknown=-1, needs_proof=True)
    if isinstance(encoder, Mapping):
        default = _constant_default(encoder)
        codes = _without_looked_up_keys(encoder, default)
        return _vocabulary(list(codes), list(codes.values()), default)
    if isinstance(encoder, list | tuple) or (getattr(encoder, "ndim", 0) == 1 and not hasattr(encoder, "iloc")):
        return _vocabulary(list(encoder), range(len(encoder)))
    raise SpecError(
        f"a {type(encoder).__name__} is no encoder that export can read",
        "Give a dict from value to code, a list in the order of the codes, a pandas category, an encoder or scaler\n"
        'of scikit-learn, or an expression such as "log1p(x)".',
    )


def _constant_default(mapping: Mapping[Any, Any]) -> Any:
    """Returns a defaultdict's default, unless it could count up: such a factory must not even be called."""
    factory: Any = getattr(mapping, "default_factory", None)
    code = getattr(factory, "__code__", None)
    return factory() if factory is int or (code and not code.co_names and not code.co_freevars) else None


def _without_looked_up_keys(mapping: Mapping[Any, Any], default: Any) -> Mapping[Any, Any]:
    """A defaultdict appends each unknown value that it is asked for, with the default as its code."""
    entries = list(mapping.items())
    while default is not None and entries and entries[-1][1] == default:
        entries.pop()
    return dict(entries) if entries and all(code != default for _, code in entries) else mapping


def _vocabulary(
    values: Sequence[Any], codes: Sequence[Any], unknown: Any = None, needs_proof: bool = False
) -> GivenVocabulary:
    known: dict[Any, int] = {}
    null_code: Any = None
    for value, code in zip(values, codes, strict=True):
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, str | int | float | None):
            raise SpecError(
                f"it holds {value!r}, which is neither text nor a number", "Convert the column and its values."
            )
        if value is None or value != value:
            null_code = code
        elif not _is_whole(code):
            raise SpecError(f"it maps {value!r} to {code}, which is no whole number", "Map each raw value to its code.")
        elif value in known:
            raise SpecError(f"it lists {value!r} twice", "List each value once, in the order of the codes.")
        elif isinstance(value, str) and _UNKNOWN.fullmatch(value):
            unknown, needs_proof = code, False
        elif not (isinstance(value, str) and _PLACEHOLDER.fullmatch(value)):
            known[value] = int(code)
    if null_code != unknown and _is_whole(null_code) and null_code >= 0:
        known[None] = int(null_code)
    # The server takes any other null for an unknown value, so it must refuse both if the encoder tells them apart.
    is_usable = _is_whole(unknown) and (None in known or null_code in (None, unknown)) and unknown not in known.values()
    return GivenVocabulary(known, int(unknown) if is_usable else None, needs_proof)


def _is_whole(code: Any) -> bool:
    return isinstance(code, int | np.integer) or (isinstance(code, float | np.floating) and float(code).is_integer())


def _scikit_learn(encoder: Any, place: int, column: str) -> Encoding:
    """Returns the encoding of the encoder's column at this place. `column` is an expression for its values."""
    kind = type(encoder).__name__
    if kind == "Pipeline":
        encoding: Encoding = column
        for _, step in encoder.steps:
            if type(step).__name__ not in _NUMERIC:
                cause = f"a Pipeline here may hold only {listing(_NUMERIC)}, and this one has a {type(step).__name__}"
                raise SpecError(cause, "Give that step alone.")
            encoding = _scikit_learn(step, place, str(encoding))
        return encoding
    if kind in _NUMERIC:
        return str(parse(_NUMERIC[kind](encoder, place, f"({column})")))
    if kind == "LabelEncoder":
        return _vocabulary(encoder.classes_, range(len(encoder.classes_)))
    if kind == "OrdinalEncoder":
        codes = _each_category(encoder, place)[:, place]
        return _vocabulary(encoder.categories_[place], codes.tolist(), encoder.unknown_value)
    if kind == "OneHotEncoder":
        return _one_hot(encoder, place, column)
    if kind == "MultiLabelBinarizer":
        return [f"{Constant(value)} in {column}" for value in encoder.classes_.tolist()]
    readable = ["LabelEncoder", "OrdinalEncoder", "OneHotEncoder", "MultiLabelBinarizer", *_NUMERIC]
    remedy = f'Give one of {listing(readable)}, or an expression such as "log1p(x)".'
    raise SpecError(f"a {kind} is no encoder that export can read", remedy)


def _each_category(encoder: Any, place: int) -> Any:
    """Returns what the encoder makes of each category of one column, with the other columns held still."""
    rows = np.array([[values[0] for values in encoder.categories_]] * len(encoder.categories_[place]), object)
    rows[:, place] = encoder.categories_[place]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns that these rows have no column names.
        encoded = encoder.transform(rows)
    return np.asarray(encoded.toarray() if hasattr(encoded, "toarray") else encoded)


def _one_hot(encoder: Any, place: int, column: str) -> list[str]:
    def is_any(values: Any) -> str:
        rounded = f"float32({column})" if values.dtype == np.float32 else column
        return f"{rounded}.isin([{', '.join(str(Constant(value)) for value in values.tolist())}])"

    categories = encoder.categories_[place]
    hot = _each_category(encoder, place).T != 0
    own = [cells for cells in hot if cells.any() and not cells.all()] or [np.ones(len(categories), bool)]
    expressions = [is_any(categories[cells]) for cells in own]
    # Zeros stand for an unknown value only if the encoder gives them to it, and to no known one.
    if encoder.handle_unknown != "ignore" or not np.any(own, axis=0).all():
        message = Constant(f"{column} holds a value that its encoder does not know")
        expressions[0] = f"require({expressions[0]}, {is_any(categories)}, {message})"
    return expressions


def _number(value: Any) -> str:
    return f"({Constant(float(value))})"


def _standardized(column: str, place: int, centers: Any, scales: Any) -> str:
    centered = column if centers is None else f"({column} - {_number(centers[place])})"
    return centered if scales is None else f"{centered} / {_number(scales[place])}"


def _clipped(scaler: Any, scaled: str, low: float, high: float) -> str:
    return f"clip({scaled}, {_number(low)}, {_number(high)})" if getattr(scaler, "clip", False) else scaled


def _binned(binner: Any, place: int, column: str) -> str:
    if binner.encode != "ordinal":
        raise SpecError("its bins are one-hot", 'Train with `encode="ordinal"`, or give an expression for each bin.')
    edges = ", ".join(map(_number, binner.bin_edges_[place][1:-1]))
    # scikit-learn has no bin for a null, which NumPy would put in the last one.
    return f"mask(digitize({column}, [{edges}]), isna({column}))"


def _imputed(imputer: Any, place: int, column: str) -> str:
    marker = imputer.missing_values
    if not (marker is None or (isinstance(marker, float) and np.isnan(marker))):
        raise SpecError(f"it fills {marker!r} and not nulls", 'Give an expression such as "x.replace({-1: 20.5})".')
    return f"{column}.fillna({Constant(imputer.statistics_.tolist()[place])})"


# Each gives the expression for the column at one place of a fitted transformer.
_NUMERIC: dict[str, Callable[[Any, int, str], str]] = {
    "StandardScaler": lambda scaler, place, column: _standardized(
        column, place, scaler.mean_ if scaler.with_mean else None, scaler.scale_
    ),
    "RobustScaler": lambda scaler, place, column: _standardized(column, place, scaler.center_, scaler.scale_),
    "MaxAbsScaler": lambda scaler, place, column: _clipped(
        scaler, _standardized(column, place, None, scaler.scale_), -1, 1
    ),
    "MinMaxScaler": lambda scaler, place, column: _clipped(
        scaler, f"{column} * {_number(scaler.scale_[place])} + {_number(scaler.min_[place])}", *scaler.feature_range
    ),
    "KBinsDiscretizer": _binned,
    "SimpleImputer": _imputed,
}
