"""Compiles the operators that look values up in a fitted or external table."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.data.columns import FLOAT32, INT32, INT64
from gen_ensemble.frontends.nvtabular.frames import read_frame
from gen_ensemble.frontends.nvtabular.inert import Record
from gen_ensemble.frontends.nvtabular.joins import Match, gather_column, match
from gen_ensemble.frontends.nvtabular.lower import Site
from gen_ensemble.frontends.nvtabular.registry import operator
from gen_ensemble.frontends.nvtabular.tables import FittedTable


def _match_stored(op: Site, stored: FittedTable) -> Match:
    """Match the rows against a table of statistics, once for all the outputs that read it.

    `graph.json` does not record how the columns were grouped, so the keys are taken from the file.
    """

    def compute() -> Match:
        keys = [name for name in stored.table.column_names if name in op.node.selected]
        matched = match(op, op.scalars(keys), [stored.column(name) for name in keys])
        if not matched.unique:
            raise op.error(f"{stored.path.name} repeats a key", "Fit it again.")
        return matched

    return op.lowering.once((op, stored.path), compute)


@operator("TargetEncoding")
def target_encoding(op: Site, name: str) -> Column:
    """`(sum + p * mean) / (count + p)` over all training rows, without folds. Unseen keys get the mean."""
    means = op.get("target_mean") or op["means"]
    separator = op["name_sep"]
    targets = means if isinstance(means, dict) else op.get("target_cols") or op.node.dependencies[0].outputs
    outputs = {f"TE_{group}_{target}": (group, target) for group in op.node.files for target in targets}
    if name not in outputs:
        raise op.error(f"{name} depends on a row's position, so it cannot be served", "Leave it out.")
    if op["kfold"] > 1:
        op.differs(
            "it is served without folds, where NVTabular leaves out a fold chosen by each row's position",
            reproduced=True,
        )
    group, target = outputs[name]
    stored = op.stored(group)
    smooth = op["p_smooth"]
    mean = means[target] if isinstance(means, dict) else means
    total, count = (stored.column(separator.join([group, *parts])).to_numpy() for parts in ([target, "sum"], ["count"]))
    with np.errstate(invalid="ignore", divide="ignore"):
        values = (total + smooth * mean) / (count + smooth)
    matched = _match_stored(op, stored)
    dtype = op.dtype("out_dtype", FLOAT32)
    return Column(matched.gather(np.where(np.isnan(values), mean, values).astype(dtype), mean), matched.rows)


@operator("JoinGroupby")
def join_groupby(op: Site, name: str) -> Column:
    """The fitted statistic of the row's key. An unseen key gives null, or a `count` of 0."""
    groups = sorted((group for group in op.node.files if name.startswith(group)), key=len, reverse=True)
    tables = [op.stored(group) for group in groups or [name]]
    stored = next((table for table in tables if name in table.table.column_names), tables[0])
    values = stored.column(name)
    matched = _match_stored(op, stored)
    statistic = name.rpartition(op["name_sep"])[2]
    if statistic == "count":
        op.differs("an unseen key has the count 0, where NVTabular fails or gives null")
        return Column(matched.gather(values.to_numpy().astype(INT32), 0), matched.rows)
    if statistic in ("mean", "std", "var"):
        values = values.cast(pa.float32(), safe=False)
    return gather_column(op, values.take(matched.order), matched.found, matched.rows)


@dataclass(frozen=True)
class _ExternalJoin:
    """The result of matching rows against the table of a JoinExternal."""

    # The table's rows are sorted by the number of their key.
    table: pa.Table
    # For each output row, this is an index into the table. Its shape is `[rows, 1]`.
    index: Value
    rows: RowSpace
    changes_rows: bool


def _as_list(columns: str | list[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else columns


def _require_columns(op: Site, table: pa.Table, names: list[str]) -> None:
    for name in names:
        if name not in table.column_names:
            remedy = "Convert it to numbers, text or times, and fit again."
            raise op.error(f"the external table's column {name} has a type that no tensor can hold", remedy)


def _join_external_table(op: Site) -> _ExternalJoin:
    try:
        if not isinstance(op.get("_ext_cache"), Record):
            raise ValueError("it was not saved with the workflow")
        table = read_frame(op["_ext_cache"])
    except ValueError as error:
        remedy = "Fit with `cache='host'`, the default, and transform at least once before saving."
        raise op.error(f"the external table cannot be used: {error}", remedy) from error
    _require_columns(op, table, _as_list(op["on_ext"]))
    matched = match(op, op.scalars(_as_list(op["on"])), [table[name] for name in _as_list(op["on_ext"])])
    table = table.take(matched.order)
    found = matched.found
    rows = matched.rows
    drops_unmatched = op["how"] == "inner" and op.lowering.drop_rows
    if op["how"] == "inner" and not drops_unmatched:
        op.differs("rows without a match are kept, with nulls (workflow.drop_rows)", reproduced=True)
    if matched.unique and not drops_unmatched:
        return _ExternalJoin(table, found, rows, False)
    if not matched.unique and (op.lowering.feeds_model or not op.lowering.drop_rows):
        raise op.error("the external table repeats a key, so rows would multiply", "Remove the repeats and fit again.")
    # The extra entry at the end is for rows without a match. Each gives no row, or one row of nulls.
    sizes = np.bincount(matched.numbers).astype(INT64)
    starts = np.append(np.cumsum(sizes) - sizes, -1)
    sizes = np.append(sizes, 0 if drops_unmatched else 1)
    found = found.reshape(-1)
    constant = found.graph.constant
    index, offsets = ragged.spans(constant(starts).take(found), constant(sizes).take(found))
    repeated = rows.select(ragged.owners(offsets))
    if not matched.unique:
        repeated = replace(repeated, bound=None, weight=None)
    return _ExternalJoin(table, index.unsqueeze(1), repeated, True)


def _external_rows(op: Site) -> RowSpace | None:
    external = op.once(_join_external_table)
    return external.rows if external.changes_rows else None


@operator("JoinExternal", leaks=True, rows=_external_rows)
def join_external(op: Site, name: str) -> Column:
    """Joins the table that was cached in the workflow. An inner join drops rows if `workflow.drop_rows` is on."""
    external = op.once(_join_external_table)
    if name not in op.node.inputs and name in op.node.outputs:
        _require_columns(op, external.table, [name])
    if name in op.node.selected or name not in external.table.column_names:
        return op.input(name).within(_external_rows(op))
    return gather_column(op, external.table[name], external.index, external.rows)
