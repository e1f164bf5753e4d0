"""Operators on numbers. Each computes in the precision that pandas does."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gen_ensemble.columns import FLOAT32, FLOAT64, STRING, DType
from gen_ensemble.graph.builder import Value
from gen_ensemble.graph.column import Column
from gen_ensemble.workflow.lower import Site, operator


def _floats(column: Column) -> Value:
    return column.as_float(column.dtype if column.dtype.kind == "f" else FLOAT64)


def _holds(dtype: DType, number: float) -> bool:
    if dtype.kind in "iu":
        return float(number).is_integer() and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    return dtype.kind == "f" or number in (0, 1)


def _fill(op: Site, name: str, fill: Any) -> Column:
    if name not in op.node.selected:
        column = op.input(name.removesuffix("_filled"))
        return column.computed(column.nulls or ~column.values.equals(column.values))
    column = op.input(name)
    # pandas fills missing cells, and does not look inside lists.
    if column.nulls is None or column.offsets:
        return column
    if not isinstance(fill, int | float | str) or isinstance(fill, str) != (column.dtype == STRING):
        if column.dtype == STRING:  # pandas mixes the types; no tensor can, so the cell stays null
            op.differs(f"{name} is text, so its nulls are not filled with {fill!r}")
            return column
        raise op.error(f"{fill!r} cannot fill {name}, which is of type {column.type}")
    values = column.values if isinstance(fill, str) or _holds(column.dtype, fill) else column.as_float()
    return replace(column, values=values.replace(column.nulls, fill), null=None, marker=None, source=None)


@operator("FillMissing")
def fill_missing(op: Site, name: str) -> Column:
    """Replaces null and NaN. `add_binary_cols` adds `NAME_filled`."""
    fill = op["fill_val"]
    return _fill(op, name, fill.get(name, 0) if isinstance(fill, dict) else fill)


@operator("Clip")
def clip(op: Site, name: str) -> Column:
    """Limits values. Nulls pass through."""
    column = op.numbers(name)
    low, high = op.get("min_value"), op.get("max_value")
    exact = all(_holds(column.dtype, bound) for bound in (low, high) if bound is not None)
    values = column.values if exact else column.as_float()
    floats = values.dtype.kind == "f"
    if low is not None:
        values = values.op("Max", values.like(low)) if floats else values.at_least(low)
    if high is not None:
        values = values.op("Min", values.like(high)) if floats else values.at_most(high)
    return column.computed(values, None if floats else column.null)


@operator("LogOp")
def log(op: Site, name: str) -> Column:
    """`log(x + 1)` in float32."""
    column = op.numbers(name)
    return column.computed((column.as_float(FLOAT32) + 1).op("Log"))


@operator("Normalize")
def normalize(op: Site, name: str) -> Column:
    """`(x - mean) / std`, or `x - mean` where the deviation is 0."""
    column, std = op.numbers(name), op["stds"][name]
    values = _floats(column) - op["means"][name]
    return column.computed((values / std if std > 0 else values).cast(op.dtype("out_dtype", FLOAT64)))
