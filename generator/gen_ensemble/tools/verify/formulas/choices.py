"""Choosing by conditions, ranges and constants."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gen_ensemble.data.columns import BOOL, FLOAT64, INT64
from gen_ensemble.tools.verify.formulas.cells import (
    Cells,
    as_cells,
    common_type,
    compare,
    is_missing,
    logic,
    offsets_of,
    truth,
)
from gen_ensemble.tools.verify.formulas.lists import contains


def where(condition: Any, then: Any, otherwise: Any) -> Cells:
    dtype = common_type(then, otherwise)
    first, second = (as_cells(side, dtype) for side in (then, otherwise))
    holds = truth(condition)
    values = np.where(holds, first.values, second.values)
    chosen = Cells.of(values, np.where(holds, first.null, second.null), offsets_of(condition, then, otherwise))
    return replace(chosen, zone=first.zone or second.zone)


def _select(conditions: list[Any], choices: list[Any], default: Any = 0) -> Cells:
    sides = [*choices, default]
    if any(isinstance(side, str) for side in sides) and all(isinstance(side, int | float | str) for side in sides):
        sides = list(map(str, sides))
    *columns, chosen = (as_cells(side, common_type(*sides)) for side in sides)
    for condition, column in reversed(list(zip(conditions, columns, strict=True))):
        chosen = where(condition, column, chosen)
    return chosen


def _is_null(operand: Any) -> Cells:
    column = as_cells(operand)
    return column.condition(column.null)


def _fillna(column: Cells, value: Any) -> Cells:
    return where(_is_null(column), value, column)


def _skipping_null(test: Callable[..., Any], left: Any, right: Any) -> Cells:
    return where(logic(np.logical_or, compare(test, left, right), _is_null(right)), left, right)


def _between(column: Any, low: Any, high: Any, inclusive: str = "both") -> Cells:
    above = compare(operator.ge if inclusive in ("both", "left") else operator.gt, column, low)
    below = compare(operator.le if inclusive in ("both", "right") else operator.lt, column, high)
    return logic(np.logical_and, above, below)


def _picked(constants: list[Any], index: Cells) -> Cells:
    present = [constant for constant in constants if not is_missing(constant)]
    dtype = common_type(*present) if present else FLOAT64
    options = [as_cells(constant, dtype) for constant in constants]
    values = np.concatenate([option.values for option in options])[index.values]
    null = np.concatenate([option.null for option in options])[index.values]
    return Cells.of(values, null | index.null, index.offsets)


def _cut(
    column: Cells, bins: list[Any], labels: Any = False, right: bool = True, include_lowest: bool = False
) -> Cells:
    passed = np.searchsorted(bins, column.values, "left" if right else "right")
    if include_lowest:
        passed[column.values == np.array(bins[:1])] = 1
    outside = (passed == 0) | (passed == len(bins)) | column.null
    index = Cells.of(np.where(outside, 0, passed - 1), outside, column.offsets)
    return index if labels is False else _picked(labels, index)


def _digitize(column: Cells, bins: list[Any], right: bool = False) -> Cells:
    return Cells.of(np.digitize(column.cast(FLOAT64).values, bins, right), False, column.offsets)


def _key_index(column: Cells, keys: list[Any]) -> Cells:
    """Returns where each value is among the keys, by Python's equality. It is null where it is not among them."""
    index_of = {key: index for index, key in enumerate(keys) if not is_missing(key)}
    found = column.apply(index_of.get, INT64)
    # pandas holds a missing number as NaN, which None does not equal.
    null_keys = [
        index for index, key in enumerate(keys) if is_missing(key) and not (key is None and column.kind in "iuf")
    ]
    return where(_is_null(column), null_keys[-1], found) if null_keys else found


def isin(operand: Any, choices: Any, exact: bool = False) -> Cells:
    if isinstance(choices, Cells):
        return contains(choices, operand)
    column = as_cells(operand)
    keys = []
    found = column.condition(np.zeros(len(column.values), BOOL))
    for choice in choices:
        is_rounded = column.kind == "f" and not exact and isinstance(choice, int | float)
        if not is_missing(choice) and (isinstance(choice, Cells) or column.kind == "M" or is_rounded):
            found = logic(np.logical_or, found, compare(operator.eq, operand, choice))
        else:
            keys.append(choice)
    return logic(np.logical_or, found, column.condition(~_key_index(column, keys).null)) if keys else found


def _map(column: Cells, table: dict[Any, Any], default: Any = None) -> Cells:
    index = _key_index(column, [math.nan if key is None else key for key in table])
    return where(_is_null(index), default, _picked(list(table.values()), index))


def _replace(column: Cells, old: Any, new: Any = None) -> Cells:
    keys = list(old) if isinstance(old, dict | list) else [old]
    values = list(old.values()) if isinstance(old, dict) else new if isinstance(new, list) else [new] * len(keys)
    index = _key_index(column, keys)
    replaced = column
    for number, value in enumerate(values):
        replaced = where(compare(operator.eq, index, number), value, replaced)
    return replaced


CHOICE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": where,
    "mask": lambda column, condition, other=math.nan: where(condition, other, column),
    "select": _select,
    "full": lambda column, value: as_cells(math.nan if value is None else value),
    # A request that fails the check is refused, and never compared.
    "require": lambda value, condition, message: value if isinstance(value, Cells) else as_cells(value),
    "xor": functools.partial(logic, np.logical_xor),
    "between": _between,
    "cut": _cut,
    "digitize": _digitize,
    "fmin": functools.partial(_skipping_null, operator.lt),
    "fmax": functools.partial(_skipping_null, operator.gt),
    **dict.fromkeys(("isna", "isnull", "isnan"), _is_null),
    **dict.fromkeys(("notna", "notnull"), lambda column: column.condition(~column.null)),
    "fillna": _fillna,
    "isin": isin,
    "map": _map,
    "replace": _replace,
}
