"""Looking a column's values up among constants: isin, map and replace."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import durations, terms
from gen_ensemble.codegen.expressions.terms import Term, column_of, compare, is_missing, is_text
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.lookup import gather, lookup
from gen_ensemble.data.columns import BOOL, FLOAT64, INT64, STRING, DType, Scalar
from gen_ensemble.ir.expressions.errors import Invalid

# Up to here, comparing with each choice is as quick as a lookup.
_FEW = 4


def constants(values: object, what: str) -> list[Any]:
    if not isinstance(values, list) or not all(isinstance(one, int | float | str | None) for one in values):
        raise Invalid(f"{what} must be a list of constants")
    return values


def _held(value: Any, dtype: DType) -> Scalar | None:
    """The value of this type that equals a constant, if there is one."""
    if is_missing(value) or isinstance(value, str) != (dtype == STRING):
        return None
    if dtype == STRING:
        return str(value)
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return float(value) if float(dtype.type(value)) == value else None
    least, most = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return int(value) if least <= value <= most and value == int(value) else None


def _means_null(key: object, column: Column) -> bool:
    """pandas holds a missing number as NaN, which None does not equal."""
    return is_missing(key) and (key is not None or column.dtype.kind not in "iuf" or column.timestamp)


def _places(column: Column, keys: Sequence[Any]) -> Value:
    """Where each value is among the keys, or -1. Of equal keys, the last counts."""
    if column.timestamp and not all(map(is_missing, keys)):
        raise Invalid("a time cannot be a key; use a part of it, such as year(x)")
    known = {held: place for place, key in enumerate(keys) if (held := _held(key, column.dtype)) is not None}
    wide = {"O": STRING, "f": FLOAT64}.get(column.dtype.kind, INT64)
    found = lookup(column.values.cast(wide), np.array(list(known), column.dtype).astype(wide))
    if list(known.values()) != list(range(len(known))):
        found = gather(np.array(list(known.values()), INT64), found, -1)
    null = max((place for place, key in enumerate(keys) if _means_null(key, column)), default=-1)
    return found.replace(column.nulls, null) if column.nulls else found


def picked(values: Sequence[Any], places: Value, beside: Column, dtype: DType | None = None) -> Column:
    """`values[places]`. At -1 is the last."""
    present = [one for one in values if not is_missing(one)]
    if len(set(map(is_text, present))) > 1:
        raise Invalid("the values must be all text or all numbers")
    if dtype is None:
        dtype = terms.common_type(*present) if present else FLOAT64
    filler: Scalar = "" if dtype == STRING else math.nan if dtype.kind == "f" else 0
    table = np.array([filler if is_missing(one) else one for one in values], dtype)
    null = gather(np.array([*map(is_missing, values)]), places, is_missing(values[-1]))
    return terms.result(beside, gather(table, places, table[-1]), null if len(present) < len(values) else None)


def _in_own_list(term: Term, lists: Column, offsets: Value) -> Column:
    owners = ragged.owners(offsets)
    if isinstance(term, Column) and not term.offsets:
        term = term.moved(lambda values: values.reshape(-1).take(owners), lists.rows, offsets)
    hits = compare(Value.equals, term, lists).values.cast(INT64)
    return Column((ragged.scatter(lists.rows.count, owners, hits, "add") > 0).unsqueeze(1), lists.rows)


def _needs_comparing(choice: object, column: Column) -> bool:
    """Whether it is no constant, or is compared in float64, where several integers equal it."""
    if isinstance(choice, float) and column.dtype.kind in "iu":
        return abs(choice) >= 2**53
    return not isinstance(choice, int | float | str | None) or (column.timestamp and not is_missing(choice))


def isin(term: Term, choices: list[Any] | Column, exact: bool = False) -> Column:
    """Choices are rounded to a float column's type, as by ==, unless `exact`, which is how pandas' isin compares."""
    if isinstance(choices, Column) and choices.offsets:
        return _in_own_list(term, choices, choices.offsets)
    if not isinstance(choices, list):
        raise Invalid("a list of values is expected, as in x in [1, 2]")
    if not isinstance(term, Column):
        column = column_of(term, *(one for one in choices if one is not None))
        compared = [one for one in choices if one is not None and is_text(one) == is_text(term)]
        keys = []
    else:
        column = term
        compared = [one for one in choices if _needs_comparing(one, term)]
        keys = [one for one in choices if not _needs_comparing(one, term)]
        if column.dtype.kind == "f" and not exact:
            keys = [_rounded(key, column) for key in keys]
        keys = [key for key in keys if _means_null(key, column) or _held(key, column.dtype) is not None]
        if len(keys) <= _FEW and not any(map(is_missing, keys)):
            compared = compared + [_held(key, column.dtype) for key in keys]
            keys = []
    tests = [
        durations.compare(Value.equals, term, one).values
        for one in compared
        if isinstance(term, Column) or isinstance(one, Column)
    ]
    if not isinstance(term, Column) and term in [one for one in compared if not isinstance(one, Column)]:
        return terms.spread(True, column)
    tests += [_places(column, keys) >= 0] if keys else []
    return column.computed(functools.reduce(Value.__or__, tests)) if tests else terms.spread(False, column)


def _rounded(key: object, column: Column) -> object:
    return float(terms.common_type(column, key).type(key)) if isinstance(key, int | float) else key


def _one_null(keys: Sequence[Any], values: Sequence[Any], column: Column) -> None:
    if len({repr(value) for key, value in zip(keys, values, strict=True) if _means_null(key, column)}) > 1:
        raise Invalid("None and NaN are the same null here, so they cannot give different values")


def _crosses(key: object, column: Column) -> bool:
    """Whether one is a condition and the other a number."""
    return isinstance(key, int | float) and isinstance(key, bool) != (column.dtype == BOOL)


def _map(term: Term, table: dict[Any, Any], default: Term | None = None) -> Column:
    column = column_of(term)
    if not isinstance(table, dict):
        raise Invalid("map takes a dict of constants, as in map(x, {'a': 1})")
    keys = list(table)
    values = list(table.values())
    # pandas makes an index of the keys, in which None among numbers is NaN.
    if {type(key) for key in keys if key is not None} in ({int}, {float}, {int, float}):
        keys = [math.nan if key is None else key for key in keys]
    crossed = all(_crosses(key, column) for key in keys)
    if default is None and crossed and any(_held(key, column.dtype) is not None for key in keys):
        raise Invalid("Series.map would find none of these keys, though a dict takes True for 1; cast the column")
    _one_null(keys, values, column)
    places = _places(column, keys)
    if default is not None and not isinstance(default, Column):
        return picked([*values, *constants([default], "the default")], places, column)
    mapped = None if all(map(is_missing, values)) else picked(values, places, column)
    return terms.where(column.computed(places >= 0), mapped, default)


def _replace(term: Term, old: Any, new: Any = ...) -> Column:
    column = column_of(term)
    if isinstance(old, dict) != (new is ...):
        raise Invalid("replace takes a dict, or the old and the new value")
    keys = list(old) if isinstance(old, dict) else constants(old if isinstance(old, list) else [old], "the old values")
    values = list(old.values()) if isinstance(old, dict) else new if isinstance(new, list) else [new] * len(keys)
    if len(constants(values, "the new values")) != len(keys):
        raise Invalid(f"there are {len(keys)} old values and {len(values)} new ones")
    if column.timestamp:
        raise Invalid("replace takes numbers or text; for times, use where")
    pairs = [
        (key, value)
        for key, value in zip(keys, values, strict=True)
        if (_means_null(key, column) and column.nulls)
        or (_held(key, column.dtype) is not None and not _crosses(key, column))
    ]
    if not pairs:
        return column
    keys = [key for key, _ in pairs]
    values = [value for _, value in pairs]
    _one_null(keys, values, column)
    places = _places(column, keys)
    # pandas keeps the type if it holds the new values.
    foreign = [one for one in values if not is_missing(one) and _held(one, column.dtype) is None]
    dtype = terms.common_type(column, *foreign)
    dtype = FLOAT64 if foreign and dtype.kind == "f" else dtype
    if dtype.kind in "iu" and any(map(is_missing, values)):
        dtype = terms.beside_nan(dtype)
    return terms.where(column.computed(places >= 0), picked(values, places, column, dtype), column)


TABLE_FUNCTIONS: dict[str, Callable[..., object]] = {"isin": isin, "map": _map, "replace": _replace}
