"""Compiles the operators that drop rows or read neighbouring rows: Dropna and DifferenceLag."""

from __future__ import annotations

import functools
import math

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.facts import Lagged
from gen_ensemble.codegen.graph import Value
from gen_ensemble.data.columns import FLOAT32, FLOAT64, INT64
from gen_ensemble.frontends.nvtabular.filled import FilledText
from gen_ensemble.frontends.nvtabular.lower import Site
from gen_ensemble.frontends.nvtabular.registry import operator


def any_null(columns: list[Column]) -> Value | None:
    """Return a `[rows, 1]` mask of the rows in which any column is null, or None if none can be.

    A list is never null, and neither is text that was filled.
    """
    masks = [column.nulls for column in columns if not column.offsets and not isinstance(column, FilledText)]
    null_masks = [mask for mask in masks if mask]
    return functools.reduce(Value.__or__, null_masks) if null_masks else None


def _complete_rows(op: Site) -> RowSpace | None:
    if not op.lowering.drop_rows:
        op.differs("no row is dropped (workflow.drop_rows)", reproduced=True)
        return None
    columns = op.inputs(op.node.selected)
    incomplete = any_null(columns)
    return columns[0].rows.where(~incomplete) if incomplete else None


@operator("Dropna", leaks=True, rows=_complete_rows)
def dropna(op: Site, name: str) -> Column:
    """Drops the rows that have a null, if `workflow.drop_rows` is on."""
    return op.input(name).within(op.once(_complete_rows))


@operator("DifferenceLag", row_wise=False)
def difference_lag(op: Site, name: str) -> Column:
    """The difference from the row `shift` earlier in the request, or NaN if that is of another partition."""
    outputs = {
        f"{input_name}_difference_lag_{shift}": (input_name, shift)
        for input_name in op.node.selected
        for shift in op["shifts"]
    }
    source, shift = outputs[name]
    column, *partition = op.scalars([source, *op["partition_cols"]])
    if column.type in ("string", "timestamp"):
        raise op.error(f"it needs numbers, but {source} is a {column.type}")
    if not column.rows.is_sequence:
        raise op.error(
            f"{source} depends on the candidate, and candidates have no order", "Lag events before a Groupby."
        )
    lagged_index = column.rows.count.arange() - shift
    has_no_lag = (lagged_index < 0) | (lagged_index >= column.rows.count)
    lagged_row = lagged_index.replace(has_no_lag, 0)
    has_no_lag = has_no_lag.unsqueeze(1)
    for key in partition:
        has_no_lag |= ~key.values.equals(key.values.take(lagged_row))
        has_no_lag = has_no_lag | key.null | key.null.take(lagged_row) if key.null else has_no_lag
    # cuDF shifts integers without rounding them to floats.
    if column.dtype == INT64 and not op.lowering.workflow.fitted_on_cpu:
        values = column.values
        has_no_lag = has_no_lag | column.null | column.null.take(lagged_row) if column.null else has_no_lag
    else:
        values = column.as_float(column.dtype if column.dtype.kind == "f" else FLOAT64)
    difference = (values - values.take(lagged_row)).cast(FLOAT32).replace(has_no_lag, math.nan)
    lagged = Lagged(abs(shift), tuple(key.source for key in partition), column.rows.parent is not None)
    difference.graph.note(difference, lagged)
    return column.computed(difference)
