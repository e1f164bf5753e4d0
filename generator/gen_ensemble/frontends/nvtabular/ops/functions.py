"""Compiles the operators that hold the user's own code: LambdaOp, Filter and custom operators.

Each becomes an expression. It is the one that the spec gives under `workflow.functions`, or else a translation of the
pickled bytecode. Throughout this module, `x_column` is the input that `x` stands for in the expression.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.expressions.compile import Compiler, Finder, compile_tree
from gen_ensemble.codegen.expressions.terms import Zoned, cast, truth
from gen_ensemble.codegen.typecheck import TypeCheck
from gen_ensemble.data.columns import BOOL, STRING, default_marker, storage
from gen_ensemble.errors import SpecError, listing, suggest
from gen_ensemble.frontends.nvtabular.filled import FilledText
from gen_ensemble.frontends.nvtabular.integers import fail_if_rounded
from gen_ensemble.frontends.nvtabular.lower import CUSTOM, Lowering, Site
from gen_ensemble.frontends.nvtabular.proven import origin
from gen_ensemble.frontends.nvtabular.python.nulls import spelling_of
from gen_ensemble.frontends.nvtabular.python.objects import TranslationError
from gen_ensemble.frontends.nvtabular.python.translate import translate
from gen_ensemble.frontends.nvtabular.python.widening import may_round
from gen_ensemble.frontends.nvtabular.registry import operator
from gen_ensemble.frontends.nvtabular.saved import Node
from gen_ensemble.frontends.nvtabular.traits import lost_type, zone_of
from gen_ensemble.frontends.nvtabular.untranslated import Untranslated
from gen_ensemble.frontends.nvtabular.user_code import names_and_strings
from gen_ensemble.ir.expressions.errors import Invalid, UnknownColumn
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.steps import in_steps
from gen_ensemble.ir.expressions.tree import Call, Constant, Reference, Tree


def _compile_output(op: Site, name: str, x_column: str | None) -> Column | None:
    """Compile the expression for one output. Return None if neither the spec nor the pickle gives one."""
    label = op.lowering.labels[op.node]
    text = op.lowering.functions.get(label)
    key = ("workflow", "functions", label)
    if isinstance(text, dict):
        if unknown := [column for column in text if column not in op.node.outputs]:
            raise SpecError(f"it gives no column {unknown[0]}", f"It gives: {listing(op.node.outputs)}.", key=key)
        text = text.get(name)
    if op.lowering.planning:
        _refuse_unknown_zones(op)
        return None
    if text is None and (text := _translate(op, name, x_column)) is None:
        return None
    try:
        return _compile_expression(op, name, x_column, parse(text, steps=True))
    except UnknownColumn as error:
        remedy = f"{suggest(error.name, _available_columns(op))}\nPut a name that has other characters in backticks."
        raise SpecError(str(error), remedy, key=key) from error
    except Invalid as error:
        raise SpecError(
            f"cannot compile {text[:80]!r}: {error}", "See the manual's page on functions.", key=key
        ) from error


def _translate(op: Site, name: str, x_column: str | None) -> str | None:
    """Translate the pickled function, or record why it cannot be translated and return None.

    The translation is returned as text, so that what is served is exactly what `inspect` shows.
    """
    lowering = op.lowering
    workflow = op.lowering.workflow
    types = TypeCheck()
    find = _finder(op, name, x_column, False, lambda input_name: types.like(op.unplaced_input(input_name)))
    compiler = Compiler(find, workflow.fitted_on_cpu, {})
    null_of = functools.partial(_input_null_spelling, lowering, op.node)
    try:
        tree = translate(op.node, name, _available_columns(op), workflow.versions, compiler, null_of)
    except TranslationError as refusal:
        lowering.missing[op.node, name] = Untranslated(lowering.labels[op.node], str(refusal), refusal.location)
        return None
    lowering.translations[op.node, name] = in_steps(tree)
    return lowering.translations[op.node, name]


def _input_null_spelling(lowering: Lowering, node: Node, name: str) -> str | None:
    """Return how pandas spells a null in an operator's input: "None" or "nan".

    The answer is known only for a column that comes from the request, directly or through translated functions.
    """
    producer, produced_name = origin(node, name)
    if producer is None:
        return "None" if produced_name in lowering.workflow.saved_inputs else None
    if (producer, produced_name) not in lowering.translations:
        return None
    tree = parse(lowering.translations[producer, produced_name], steps=True)
    return spelling_of(
        tree, lambda column: _input_null_spelling(lowering, producer, produced_name if column.own else column.name)
    )


def _available_columns(op: Site) -> list[str]:
    """Return the names of the columns that the operator's function can read."""
    return list(dict.fromkeys([*op.node.inputs, *(column for other in op.node.upstream for column in other.outputs)]))


def _finder(op: Site, name: str, x_column: str | None, makes_times: bool, read: Callable[[str], Column]) -> Finder:
    """Return the function that resolves the column names in an expression. `read` gives an input by its name."""
    available = _available_columns(op)

    def find(reference: Reference) -> Column | None:
        input_name = reference.name
        if reference.own and x_column:
            input_name = x_column
            if x_column != name and len(op.node.selected) > 1:
                op.assumes(f"in the expression for {name}, x is {x_column}")
        elif reference.own and "x" not in available:
            raise Invalid(f"x could be any of {listing(op.node.selected)}; write the column's name in its place")
        column = read(input_name) if input_name in available else None
        if column and column.dtype == STRING and makes_times:
            op.resolver.suggest(column.source, ["2024-02-29 08:15:30", "2023-12-31 23:59:59"])
        if column and column.timestamp and lost_type(op, input_name) and not isinstance(column, Zoned):
            zone = zone_of(op, input_name, column)
            return column if zone == "" else Zoned.of(column, zone)
        return column

    return find


def _compile_expression(op: Site, name: str, x_column: str | None, tree: Tree) -> Column:
    """Check the expression's types, which also tells whether it can refuse a row, and then emit it where it belongs."""
    types = TypeCheck()
    placeholders: dict[str, Column] = {}

    def placeholder(input_name: str) -> Column:
        return placeholders.setdefault(input_name, types.like(op.unplaced_input(input_name)))

    may_refuse = types.may_refuse(_compute(op, name, x_column, tree, placeholder))
    inputs = dict(zip(placeholders, op.inputs(placeholders, may_refuse), strict=True))
    return _compute(op, name, x_column, tree, inputs.__getitem__)


def _compute(op: Site, name: str, x_column: str | None, tree: Tree, read: Callable[[str], Column]) -> Column:
    casts = tree.casts()
    on_cpu = op.lowering.workflow.fitted_on_cpu
    makes_times = bool(tree.calls("to_datetime")) or any("datetime" in spelling for spelling in casts)
    find = _finder(op, name, x_column, makes_times, read)
    observed = op.node.outputs[name].type if op.node.operator in ("UDF", "LambdaOp") else None
    if on_cpu and "str" in casts:
        tree = _with_nulls_spelled(op, x_column, tree, find)
    result = compile_tree(tree, find, fitted_on_cpu=on_cpu, observed=observed)
    if may_round(tree):
        op.lowering.may_round.add(op.node)
    return _cast_to_saved_type(op, name, result) if op.node.operator != "Filter" else result.computed(truth(result))


def _with_nulls_spelled(op: Site, x_column: str | None, tree: Tree, find: Finder) -> Tree:
    """Rewrite casts to text so that they spell out nulls, as pandas does.

    A cast whose nulls the expression fills itself is left alone.
    """
    compiler = Compiler(find, True, {})
    filled = {id(call.arguments[0]) for call in tree.calls("fillna") if call.arguments}
    rewritten: dict[int, Tree] = {}
    for node in tree.bottom_up():
        result = node.with_children([rewritten[id(child)] for child in node.children])
        if isinstance(node, Call) and node.function in ("str", "astype") and id(node) not in filled:
            text = compiler.compile(node)
            if text.dtype == STRING and text.null:
                spelling = _null_spelling(op, x_column, node.children[0], compiler.compile(node.children[0]))
                result = Call("fillna", (result, Constant(spelling)))
        rewritten[id(node)] = result
    return rewritten[id(tree)]


def _null_spelling(op: Site, x_column: str | None, tree: Tree, column: Column) -> str:
    """Return the text that pandas writes for a null in this column."""
    if isinstance(column, FilledText):
        return str(column.number)
    if column.dtype != STRING:
        return "nan"
    spelling = spelling_of(
        tree,
        lambda reference: _input_null_spelling(
            op.lowering, op.node, x_column if x_column and reference.own else reference.name
        ),
    )
    if spelling is None:
        raise Invalid("pandas may write a null here as 'None' or as 'nan'; say which, as in str(x).fillna('None')")
    return spelling


def _refuse_unknown_zones(op: Site) -> None:
    """Refuse a time whose zone is unknown, because the NVTabular engine would give it to the function in UTC."""
    for name in op.node.inputs:
        if lost_type(op, name) and op.input(name).timestamp and zone_of(op, name, op.input(name)) is None:
            raise SpecError(
                f"{op} gets {name}, which had a time zone, and nothing tells which",
                "A function that reads the calendar needs it.\n"
                f"Add `inputs: {{{op.input(name).source or name!r}: {{timezone: UTC}}}}`, with its zone.",
                key=("inputs",),
            )


def _makes_utc(op: Site) -> bool:
    """Return whether a function that gave a time with a zone can only have given it in UTC."""
    used = names_and_strings(op.node)
    if used & {"tz_convert", "astimezone", "astype"}:
        return False
    return "UTC" in used if "tz_localize" in used else "to_datetime" in used


def _cast_to_saved_type(op: Site, name: str, column: Column) -> Column:
    """Cast a function's result to the type that fitting observed, where that keeps its values.

    A custom operator only declares its type, which may be wrong.
    """
    saved_type = op.node.outputs[name].type
    was_observed = "." not in op.node.operator
    if saved_type is None and column.timestamp and not isinstance(column, Zoned) and _makes_utc(op):
        return Zoned.of(column, "UTC")
    if saved_type in (None, column.type):
        return column
    if {saved_type, column.type} & {"string", "timestamp"}:
        if was_observed:
            raise Invalid(f"it gives {column.type}, but the function gave {saved_type}")
        return column
    dtype = storage(str(saved_type))
    if was_observed and column.dtype.kind == "f" and dtype.kind != "f":
        return column.computed(fail_if_rounded(op, name, column.values))
    if column.null and column.dtype.kind == "i" and default_marker(dtype) is None:
        # A tensor of the saved type could not hold the column's nulls.
        return column
    keeps_values = (
        dtype.kind == "f" or column.dtype == BOOL or (was_observed and column.dtype.kind != "f" and dtype != BOOL)
    )
    return cast(column, dtype) if keeps_values and dtype != STRING else column


@operator("UDF", "LambdaOp", CUSTOM)
def function(op: Site, name: str) -> Column:
    """Translated from its bytecode, unless `workflow.functions` has an expression for it."""
    return _compile_output(op, name, _x_column(op, name)) or op.placeholder(name)


def _x_column(op: Site, output: str) -> str | None:
    """Return the input that `x` stands for, or None if the names leave a doubt."""
    selected = op.node.selected
    if output in selected:
        return output
    if len(selected) == 1:
        return selected[0]
    # The operator may rename all its columns alike, with a prefix or a suffix.
    for candidate in selected:
        prefix, found, suffix = output.partition(candidate)
        if found and all(prefix + other + suffix in op.node.outputs for other in selected):
            return candidate
    # Otherwise the output's name must mention exactly one input, as a whole word.
    mentioned = [
        candidate for candidate in selected if re.search(rf"(?<![^\W_]){re.escape(candidate)}(?![^\W_])", output)
    ]
    longest = max(mentioned, key=len, default="")
    return (
        longest
        if mentioned and not any(candidate in output.replace(longest, "", 1) for candidate in mentioned)
        else None
    )


def _filtered_rows(op: Site) -> RowSpace | None:
    """Return the rows that a Filter keeps, or None if rows are not dropped."""
    if not op.lowering.drop_rows:
        op.differs("no row is dropped (workflow.drop_rows)", reproduced=True)
        return None
    condition = _compile_output(op, "", op.node.selected[0] if len(op.node.selected) == 1 else None)
    if condition is None:
        placeholder = op.placeholder(op.node.selected[0])
        return placeholder.rows.where(placeholder.rows.count.arange() >= 0)
    if condition.offsets:
        raise op.error("the condition must hold one value for each row, not a list")
    return condition.rows.where(condition.values)


@operator("Filter", leaks=True, rows=_filtered_rows)
def filter_rows(op: Site, name: str) -> Column:
    """Keeps the rows that meet its expression, if `workflow.drop_rows` is on."""
    return op.input(name).within(op.once(_filtered_rows))
