"""Implements the functions that look a column's values up among constants: `isin`, `map` and `replace`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions import durations, matching, terms
from gen_ensemble.codegen.expressions.terms import Term, column_of, is_missing, is_text
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels.lookup import gather, lookup
from gen_ensemble.data.columns import BOOL, FLOAT64, INT64, STRING, DType, Scalar
from gen_ensemble.ir.expressions.errors import Invalid

# Up to this many choices, comparing with each is as quick as a lookup.
_MAX_COMPARED = 4


def constants(values: object, what: str) -> list[Any]:
    """Return an argument that must be a list of constants. `what` names it in the error."""
    if not isinstance(values, list) or not all(isinstance(value, int | float | str | None) for value in values):
        raise Invalid(f"{what} must be a list of constants")
    return values


def _as_type(value: Any, dtype: DType) -> Scalar | None:
    """Return the value of this type that equals a constant, or None if the type has no such value."""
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
    """Return whether a key matches the column's nulls.

    pandas holds a missing number as NaN, which None does not equal.
    """
    return is_missing(key) and (key is not None or column.dtype.kind not in "iuf" or column.timestamp)


def _key_indices(column: Column, keys: Sequence[Any]) -> Value:
    """Return the index of each value among the keys, or -1. If several keys are equal, the last one counts."""
    if column.timestamp and not all(map(is_missing, keys)):
        raise Invalid("a time cannot be a key; use a part of it, such as year(x)")
    index_of = {
        typed_key: index for index, key in enumerate(keys) if (typed_key := _as_type(key, column.dtype)) is not None
    }
    lookup_dtype = {"O": STRING, "f": FLOAT64}.get(column.dtype.kind, INT64)
    found = lookup(column.values.cast(lookup_dtype), np.array(list(index_of), column.dtype).astype(lookup_dtype))
    if list(index_of.values()) != list(range(len(index_of))):
        found = gather(np.array(list(index_of.values()), INT64), found, -1)
    null_index = max((index for index, key in enumerate(keys) if _means_null(key, column)), default=-1)
    return found.replace(column.nulls, null_index) if column.nulls else found


def take_constants(values: Sequence[Any], indices: Value, like: Column, dtype: DType | None = None) -> Column:
    """Return the column `values[indices]`, in the rows of `like`. The index -1 gives the last value."""
    non_null = [value for value in values if not is_missing(value)]
    if len(set(map(is_text, non_null))) > 1:
        raise Invalid("the values must be all text or all numbers")
    if dtype is None:
        dtype = terms.common_type(*non_null) if non_null else FLOAT64
    number_filler = math.nan if dtype.kind == "f" else 0
    filler: Scalar = "" if dtype == STRING else number_filler
    table = np.array([filler if is_missing(value) else value for value in values], dtype)
    null = gather(np.array([*map(is_missing, values)]), indices, is_missing(values[-1]))
    return terms.result(like, gather(table, indices, table[-1]), null if len(non_null) < len(values) else None)


def _needs_comparing(choice: object, column: Column) -> bool:
    """Return whether a choice must be compared with the column, because a lookup cannot match it.

    That is so if it is not a constant, or if it is compared in float64, where several integers can equal it.
    """
    if isinstance(choice, float) and column.dtype.kind in "iu":
        return abs(choice) >= 2**53
    return not isinstance(choice, int | float | str | None) or (column.timestamp and not is_missing(choice))


def isin(term: Term, choices: list[Any] | Column, exact: bool = False) -> Column:
    """Test whether each value is among the choices.

    Choices are rounded to a float column's type, as `==` does. With `exact` they are not, as in pandas' `isin`.
    """
    if isinstance(choices, Column) and choices.offsets:
        return matching.is_in(term, choices)
    if not isinstance(choices, list):
        raise Invalid("a list of values is expected, as in x in [1, 2]")
    # The choices are divided into those that are compared one by one, and keys that are looked up together.
    if not isinstance(term, Column):
        column = column_of(term, *(choice for choice in choices if choice is not None))
        compared = [choice for choice in choices if choice is not None and is_text(choice) == is_text(term)]
        keys = []
    else:
        column = term
        compared = [choice for choice in choices if _needs_comparing(choice, term)]
        keys = [choice for choice in choices if not _needs_comparing(choice, term)]
        if column.dtype.kind == "f" and not exact:
            keys = [_rounded(key, column) for key in keys]
        keys = [key for key in keys if _means_null(key, column) or _as_type(key, column.dtype) is not None]
        if len(keys) <= _MAX_COMPARED and not any(map(is_missing, keys)):
            compared = compared + [_as_type(key, column.dtype) for key in keys]
            keys = []
    tests = [
        durations.compare(Value.equals, term, choice).values
        for choice in compared
        if isinstance(term, Column) or isinstance(choice, Column)
    ]
    if not isinstance(term, Column) and term in [choice for choice in compared if not isinstance(choice, Column)]:
        return terms.broadcast(True, column)
    tests += [_key_indices(column, keys) >= 0] if keys else []
    return column.computed(functools.reduce(Value.__or__, tests)) if tests else terms.broadcast(False, column)


def _rounded(key: object, column: Column) -> object:
    return float(terms.common_type(column, key).type(key)) if isinstance(key, int | float) else key


def _refuse_two_nulls(keys: Sequence[Any], values: Sequence[Any], column: Column) -> None:
    """Refuse a table that gives different values for None and NaN, which are the same null in an expression."""
    if len({repr(value) for key, value in zip(keys, values, strict=True) if _means_null(key, column)}) > 1:
        raise Invalid("None and NaN are the same null here, so they cannot give different values")


def _mixes_bool_and_number(key: object, column: Column) -> bool:
    """Return whether one of the key and the column is a boolean and the other a number."""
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
    all_mismatched = all(_mixes_bool_and_number(key, column) for key in keys)
    if default is None and all_mismatched and any(_as_type(key, column.dtype) is not None for key in keys):
        raise Invalid("Series.map would find none of these keys, though a dict takes True for 1; cast the column")
    _refuse_two_nulls(keys, values, column)
    indices = _key_indices(column, keys)
    if default is not None and not isinstance(default, Column):
        return take_constants([*values, *constants([default], "the default")], indices, column)
    mapped = None if all(map(is_missing, values)) else take_constants(values, indices, column)
    return terms.where(column.computed(indices >= 0), mapped, default)


def _replace(term: Term, old: Any, new: Any = ...) -> Column:
    column = column_of(term)
    if isinstance(old, dict) != (new is ...):
        raise Invalid("replace takes a dict, or the old and the new value")
    if isinstance(old, dict):
        keys = list(old)
        values = list(old.values())
    else:
        keys = constants(old if isinstance(old, list) else [old], "the old values")
        values = new if isinstance(new, list) else [new] * len(keys)
    if len(constants(values, "the new values")) != len(keys):
        raise Invalid(f"there are {len(keys)} old values and {len(values)} new ones")
    if column.timestamp:
        raise Invalid("replace takes numbers or text; for times, use where")
    # Keys that the column cannot hold are dropped, so that their new values do not widen its type.
    pairs = [
        (key, value)
        for key, value in zip(keys, values, strict=True)
        if (_means_null(key, column) and column.nulls)
        or (_as_type(key, column.dtype) is not None and not _mixes_bool_and_number(key, column))
    ]
    if not pairs:
        return column
    keys = [key for key, _ in pairs]
    values = [value for _, value in pairs]
    _refuse_two_nulls(keys, values, column)
    indices = _key_indices(column, keys)
    # pandas keeps the type if it holds the new values.
    unfitting = [value for value in values if not is_missing(value) and _as_type(value, column.dtype) is None]
    dtype = terms.common_type(column, *unfitting)
    dtype = FLOAT64 if unfitting and dtype.kind == "f" else dtype
    if dtype.kind in "iu" and any(map(is_missing, values)):
        dtype = terms.type_with_nan(dtype)
    return terms.where(column.computed(indices >= 0), take_constants(values, indices, column, dtype), column)


TABLE_FUNCTIONS: dict[str, Callable[..., object]] = {"isin": isin, "map": _map, "replace": _replace}
