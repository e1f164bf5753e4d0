"""Compiles the operators that fill, clip, scale and bucket numbers. Each computes in the same precision as pandas."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT32, INT64, STRING, Array, DType, is_nan, storage
from gen_ensemble.frontends.nvtabular.filled import FilledText
from gen_ensemble.frontends.nvtabular.frames import read_sequence
from gen_ensemble.frontends.nvtabular.inert import Record
from gen_ensemble.frontends.nvtabular.integers import fail_if_rounded
from gen_ensemble.frontends.nvtabular.lower import Site
from gen_ensemble.frontends.nvtabular.pickled import to_builtin
from gen_ensemble.frontends.nvtabular.registry import operator


def _as_floats(column: Column) -> Value:
    return column.as_float(column.dtype if column.dtype.kind == "f" else FLOAT64)


def _can_hold(dtype: DType, number: float) -> bool:
    """Return whether a column of this type can hold the number."""
    if dtype.kind in "iu":
        return float(number).is_integer() and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    return dtype.kind == "f" or number in (0, 1)


def _widened(op: Site, name: str, column: Column) -> Value:
    """Return the column as floats, so that it can take a constant that its own type cannot hold."""
    return fail_if_rounded(op, name, column.as_float())


def _can_be_filled(column: Column) -> bool:
    """Return whether the column can have nulls to fill. pandas does not look inside lists."""
    return not column.offsets and not isinstance(column, FilledText)


def _fill(op: Site, name: str, fill: Any) -> Column:
    """Return a column with its nulls filled, or the `NAME_filled` flag if that is the output."""
    if name not in op.node.selected:
        column = op.input(name.removesuffix("_filled"))
        if _can_be_filled(column) and column.nulls:
            return column.computed(column.nulls)
        # No row was filled, so the flag is a condition that never holds.
        return Column((column.rows.request_rows() < 0).unsqueeze(1), column.rows)
    column = op.input(name)
    if column.nulls is None or not _can_be_filled(column) or is_nan(fill):
        return column
    if column.timestamp and isinstance(fill, Record) and fill.name in ("_unpickle_timestamp", "Timestamp"):
        # A pickled Timestamp holds nanoseconds since 1970.
        fill = fill.args[0]
    if not isinstance(fill, int | float | str) or isinstance(fill, str) != (column.dtype == STRING):
        if column.dtype == STRING:
            return FilledText(**vars(column), number=fill)
        raise op.error(f"{fill!r} cannot fill {name}, which is of type {column.type}")
    values = column.values if isinstance(fill, str) or _can_hold(column.dtype, fill) else _widened(op, name, column)
    filled = (column.source, fill) if column.source else None
    return replace(
        column, values=values.replace(column.nulls, fill), null=None, marker=None, source=None, filled=filled
    )


@operator("FillMissing", leaks=True)
def fill_missing(op: Site, name: str) -> Column:
    """Replaces null and NaN. `add_binary_cols` adds `NAME_filled`."""
    fill = op["fill_val"]
    if isinstance(fill, dict) and name in op.node.selected:
        return _fill(op, name, fill[name]) if name in fill else op.input(name)
    return _fill(op, name, fill)


@operator("Clip")
def clip(op: Site, name: str) -> Column:
    """Limits values. Nulls pass through."""
    column = op.numbers(name)
    low = op.get("min_value")
    high = op.get("max_value")
    # A bound that no value can pass is dropped, so that it leaves the type alone.
    if column.dtype.kind in "iu":
        limits = np.iinfo(column.dtype)
        low = None if low is None or low <= limits.min else low
        high = None if high is None or high >= limits.max else high
    bounds_fit = all(_can_hold(column.dtype, bound) for bound in (low, high) if bound is not None)
    values = column.values if bounds_fit else _widened(op, name, column)
    is_float = values.dtype.kind == "f"
    if low is not None:
        values = values.op("Max", values.like(low)) if is_float else values.at_least(low)
    if high is not None:
        values = values.op("Min", values.like(high)) if is_float else values.at_most(high)
    return column.computed(values, None if is_float else column.null)


@operator("LogOp", leaks=True)
def log(op: Site, name: str) -> Column:
    """`log(x + 1)` in float32."""
    column = op.numbers(name)
    # The float32 kernel rounds differently from one position in a batch to another.
    return column.computed((column.as_float(FLOAT32) + 1).cast(FLOAT64).op("Log").cast(FLOAT32))


@operator("Normalize")
def normalize(op: Site, name: str) -> Column:
    """`(x - mean) / std`, or `x - mean` where the deviation is 0."""
    column = op.numbers(name)
    std = op["stds"][name]
    values = _as_floats(column) - op["means"][name]
    return column.computed((values / std if std > 0 else values).cast(op.dtype("out_dtype", FLOAT64)))


@operator("FillMedian", leaks=True)
def fill_median(op: Site, name: str) -> Column:
    """As FillMissing, with the fitted median. An integer column becomes float64 if that is not whole."""
    return _fill(op, name, op["medians"][name] if name in op.node.selected else None)


@operator("NormalizeMinMax")
def normalize_min_max(op: Site, name: str) -> Column:
    """`(x - min) / (max - min)`, unclipped. A column that was constant gives `x / 2x`."""
    column = op.numbers(name)
    low = op["mins"][name]
    high = op["maxs"][name]
    values = _as_floats(column)
    values = (values - low) / (high - low) if high > low else values / (values * 2)
    return column.computed(values.cast(op.dtype("out_dtype", FLOAT64)))


@operator("Bucketize")
def bucketize(op: Site, name: str) -> Column:
    """The number of boundaries at or below the value. NaN takes the last bucket."""
    column = op.numbers(name)
    bounds = _boundaries(op, name)
    all_integers = column.dtype.kind != "f" and bounds.dtype.kind != "f"
    values = column.values.cast(INT64) if all_integers else column.as_float()
    axis = 1 if column.offsets else 2
    bounds_above = (values.unsqueeze(axis) < bounds).cast(INT32).sum(axis)
    bounds_above = bounds_above.replace(column.null, 0) if column.null else bounds_above
    # NumPy counts from the other end when the boundaries decrease.
    return column.computed(
        bounds_above if len(bounds) and bounds[0] > bounds[-1] else bounds_above.like(len(bounds)) - bounds_above
    )


def _boundaries(op: Site, name: str) -> Array:
    bounds = op["boundaries"]
    # The pickle keeps the boundaries in the closure of NVTabular's own lambda.
    if isinstance(bounds, Record):
        slots = bounds.state[1] if bounds.state else {}
        if not slots.get("__qualname__", "").startswith("Bucketize.__init__"):
            raise op.error("its boundaries come from a function", "Give them as a list or a dict, and fit again.")
        bounds = to_builtin(slots["__closure__"][0].args[0])
    bounds = bounds[name] if isinstance(bounds, dict) else bounds
    try:
        return read_sequence(bounds)
    except (TypeError, ValueError, LookupError) as error:
        remedy = "Give them as a list and fit again, or set `workflow.engine: nvtabular`."
        raise op.error("its boundaries are neither a list nor an array", remedy) from error


@operator("ReduceDtypeSize", leaks=True)
def reduce_dtype_size(op: Site, name: str) -> Column:
    """Casts to the fitted type. Integers beyond its range wrap around, as in NVTabular."""
    column = op.input(name)
    target = op.node.outputs[name].type
    if target in (None, column.type) or column.type in ("string", "timestamp"):
        return column
    dtype = storage(str(target))
    values = column.as_float(dtype) if dtype.kind == "f" else column.values.cast(dtype)
    return column.computed(values, None if dtype.kind == "f" else column.nulls)
