"""Operators that drop rows or read their neighbours."""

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
    """`[rows, 1]`. A list is never null, nor is text that was filled."""
    masks = [column.nulls for column in columns if not column.offsets and not isinstance(column, FilledText)]
    present = [mask for mask in masks if mask]
    return functools.reduce(Value.__or__, present) if present else None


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


@operator("DifferenceLag")
def difference_lag(op: Site, name: str) -> Column:
    """The difference from the row `shift` earlier in the request, or NaN if that is of another partition."""
    outputs = {f"{one}_difference_lag_{shift}": (one, shift) for one in op.node.selected for shift in op["shifts"]}
    source, shift = outputs[name]
    column, *partition = op.scalars([source, *op["partition_cols"]])
    if column.type in ("string", "timestamp"):
        raise op.error(f"it needs numbers, but {source} is a {column.type}")
    if not column.rows.is_sequence:
        raise op.error(
            f"{source} depends on the candidate, and candidates have no order", "Lag events before a Groupby."
        )
    wanted = column.rows.count.arange() - shift
    apart = (wanted < 0) | (wanted >= column.rows.count)
    other = wanted.replace(apart, 0)
    apart = apart.unsqueeze(1)
    for key in partition:
        apart |= ~key.values.equals(key.values.take(other))
        apart = apart | key.null | key.null.take(other) if key.null else apart
    if column.dtype == INT64 and not op.lowering.workflow.fitted_on_cpu:  # cuDF shifts integers without rounding
        values = column.values
        apart = apart | column.null | column.null.take(other) if column.null else apart
    else:
        values = column.as_float(column.dtype if column.dtype.kind == "f" else FLOAT64)
    difference = (values - values.take(other)).cast(FLOAT32).replace(apart, math.nan)
    lagged = Lagged(abs(shift), tuple(key.source for key in partition), column.rows.parent is not None)
    difference.graph.note(difference, lagged)
    return column.computed(difference)
