"""Operators that hold the user's own code, for which the spec gives an expression."""

from __future__ import annotations

import re

from gen_ensemble.columns import BOOL, STRING, storage
from gen_ensemble.errors import SpecError, listing, suggest
from gen_ensemble.graph.column import Column, Rows
from gen_ensemble.workflow.expressions.functions import FUNCTIONS
from gen_ensemble.workflow.expressions.parse import lower_expression
from gen_ensemble.workflow.expressions.terms import Invalid, Zoned, cast, truth
from gen_ensemble.workflow.expressions.times import CALENDAR
from gen_ensemble.workflow.lower import Site
from gen_ensemble.workflow.registry import CUSTOM, operator
from gen_ensemble.workflow.user_code import describe, function_name


def _evaluate(op: Site, name: str, own: str | None) -> Column | None:
    """None if the spec has no expression for it."""
    label, (module, function) = op.lowering.labels[op.node], function_name(op.node)
    text, key = op.lowering.functions.get(label), ("workflow", "functions", label)
    if (
        text is None
        and module.partition(".")[0] == "numpy"
        and function in FUNCTIONS
        and op.get("_param_count", 1) == 1
    ):
        text = f"{function}(x)"
    if isinstance(text, dict):
        if name not in text:
            raise SpecError(f"there is no expression for {name}", f"It gives: {listing(op.node.outputs)}.", key=key)
        text = text[name]
    if op.lowering.planning:
        _refuse_local_calendar(op)
        return None
    if text is None:
        op.lowering.missing[op.node] = label
        return None
    available = [*op.node.inputs, *(column for other in op.node.upstream for column in other.outputs)]

    def column(wanted: str, bare: bool) -> Column | None:
        wanted = own if bare and wanted == "x" and own else wanted
        found = op.input(wanted) if wanted in available else None
        if found and found.dtype == STRING and "datetime" in str(text):
            op.lowering.request.suggest(found.source, ["2024-02-29 08:15:30", "2023-12-31 23:59:59"])
        if found and found.timestamp and _is_zoned(op, wanted):
            proven = op.lowering.workflow.proven.get(found.source or "")
            return Zoned.of(found, proven.zone if proven else getattr(found, "zone", None))
        return found

    observed = op.node.outputs[name].type if op.node.operator in ("UDF", "LambdaOp") else None
    try:
        result = lower_expression(text, column, op.lowering.workflow.fitted_on_cpu, observed)
        if not isinstance(result, Column):
            raise Invalid("it must give a number, a condition, a time or text for each row")
        if result.null and op.lowering.workflow.fitted_on_cpu and re.search(r"""\bstr['"]?\s*[()]""", text):
            op.differs("nulls stay null, where pandas makes them the text 'None'; x.fillna('None') does that")
        return _as_saved(op, name, result) if op.node.operator != "Filter" else result.computed(truth(result))
    except KeyError as error:
        remedy = f"{suggest(error.args[0], available)}\nPut a name that has other characters in backticks."
        raise SpecError(f"there is no column {error.args[0]} here", remedy, key=key) from error
    except Invalid as error:
        raise SpecError(
            f"cannot compile {text[:80]!r}: {error}", "See the manual's page on functions.", key=key
        ) from error


def _is_zoned(op: Site, name: str) -> bool:
    """Of a time. Merlin saves the type of one without a zone, and `unknown` for one with."""
    schemas = [op.node.inputs, *(other.outputs for other in op.node.upstream)]
    return any(name in schema and schema[name].type is None for schema in schemas)


def _refuse_local_calendar(op: Site) -> None:
    """The NVTabular engine hands functions their times in UTC."""
    words = set(re.findall(r"\w+", " ".join(describe(op.node)[1:])))
    for name in op.node.inputs:
        if _is_zoned(op, name) and op.input(name).timestamp:
            if words & CALENDAR:
                raise SpecError(
                    f"{op} reads the calendar of {name}, which had a time zone that this engine cannot restore",
                    "Use the compiled engine, with an expression such as x.dt.tz_convert('Asia/Tokyo').dt.hour.",
                    key=("workflow", "engine"),
                )
            op.differs(f"its function gets {name} in UTC, without the time zone that it was fitted with")


def _as_saved(op: Site, name: str, column: Column) -> Column:
    """In the type that fitting observed. A custom operator only declares one, which may be wrong."""
    saved, observed = op.node.outputs[name].type, "." not in op.node.operator
    if saved in (None, column.type):
        return column
    if {saved, column.type} & {"string", "timestamp"}:
        if observed:
            raise Invalid(f"it gives {column.type}, but the function gave {saved}")
        return column
    dtype = storage(str(saved))
    keeps_values = (
        dtype.kind == "f" or column.dtype == BOOL or (observed and column.dtype.kind != "f" and dtype != BOOL)
    )
    return cast(column, dtype) if keeps_values and dtype != STRING else column


@operator("UDF", "LambdaOp", CUSTOM)
def function(op: Site, name: str) -> Column:
    """Needs an expression under `workflow.functions`, unless it is a NumPy function stored by name."""
    selected = op.node.selected
    within = sorted((one for one in selected if one in name), key=len)
    own = within[-1] if within else selected[0] if len(selected) == 1 else None
    return _evaluate(op, name, own) or op.placeholder(name)


def _filtered_rows(op: Site) -> Rows | None:
    if not op.lowering.drop_rows:
        op.differs("no row is dropped (workflow.drop_rows)", reproduced=True)
        return None
    kept = _evaluate(op, "", op.node.selected[0] if len(op.node.selected) == 1 else None)
    if kept is None:
        unknown = op.placeholder(op.node.selected[0])
        return unknown.rows.where(unknown.rows.count.arange() >= 0)
    if kept.offsets:
        raise op.error("the condition must hold one value for each row, not a list")
    return kept.rows.where(kept.values)


@operator("Filter", leaks=True, rows=_filtered_rows)
def filter_rows(op: Site, name: str) -> Column:
    """Keeps the rows that meet its expression, if `workflow.drop_rows` is on."""
    return op.input(name).within(op.once(_filtered_rows))
