"""Operators that hold the user's own code, which is translated unless the spec gives an expression."""

from __future__ import annotations

import functools
import re

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.expressions.compile import Compiler, Finder, compile_tree
from gen_ensemble.codegen.expressions.terms import Zoned, cast, truth
from gen_ensemble.data.columns import BOOL, STRING, default_marker, storage
from gen_ensemble.errors import SpecError, listing, suggest
from gen_ensemble.frontends.nvtabular.filled import FilledText
from gen_ensemble.frontends.nvtabular.integers import unrounded
from gen_ensemble.frontends.nvtabular.lower import CUSTOM, Lowering, Site
from gen_ensemble.frontends.nvtabular.proven import origin
from gen_ensemble.frontends.nvtabular.python.nulls import spelling_of
from gen_ensemble.frontends.nvtabular.python.objects import Refusal
from gen_ensemble.frontends.nvtabular.python.translate import translate
from gen_ensemble.frontends.nvtabular.python.widening import may_round
from gen_ensemble.frontends.nvtabular.registry import operator
from gen_ensemble.frontends.nvtabular.saved import Node
from gen_ensemble.frontends.nvtabular.traits import lost_type, zone_of
from gen_ensemble.frontends.nvtabular.untranslated import Untranslated
from gen_ensemble.frontends.nvtabular.user_code import words
from gen_ensemble.ir.expressions.errors import Invalid, UnknownColumn
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.steps import in_steps
from gen_ensemble.ir.expressions.tree import Call, Constant, Reference, Tree


def _evaluate(op: Site, name: str, own: str | None) -> Column | None:
    """None if the spec has no expression for it, and the pickle gives none."""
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
    if text is None and (text := _translated(op, name, own)) is None:
        return None
    try:
        return _compiled(op, name, own, parse(text, steps=True))
    except UnknownColumn as error:
        remedy = f"{suggest(error.name, _available(op))}\nPut a name that has other characters in backticks."
        raise SpecError(str(error), remedy, key=key) from error
    except Invalid as error:
        raise SpecError(
            f"cannot compile {text[:80]!r}: {error}", "See the manual's page on functions.", key=key
        ) from error


def _translated(op: Site, name: str, own: str | None) -> str | None:
    """As text, so that what is served is just what `inspect` shows."""
    lowering = op.lowering
    workflow = op.lowering.workflow
    compiler = Compiler(_finder(op, name, own, makes_times=False), workflow.fitted_on_cpu, {})
    null_of = functools.partial(_null_of, lowering, op.node)
    try:
        tree = translate(op.node, name, _available(op), workflow.versions, compiler, null_of)
    except Refusal as refusal:
        lowering.missing[op.node, name] = Untranslated(lowering.labels[op.node], str(refusal), refusal.place)
        return None
    lowering.translations[op.node, name] = in_steps(tree)
    return lowering.translations[op.node, name]


def _null_of(lowering: Lowering, node: Node, name: str) -> str | None:
    """How pandas spells a null in an operator's input, if it comes from the request through translated functions."""
    maker, made = origin(node, name)
    if maker is None:
        return "None" if made in lowering.workflow.saved_inputs else None
    if (maker, made) not in lowering.translations:
        return None
    tree = parse(lowering.translations[maker, made], steps=True)
    return spelling_of(tree, lambda column: _null_of(lowering, maker, made if column.own else column.name))


def _available(op: Site) -> list[str]:
    return list(dict.fromkeys([*op.node.inputs, *(column for other in op.node.upstream for column in other.outputs)]))


def _finder(op: Site, name: str, own: str | None, makes_times: bool) -> Finder:
    available = _available(op)

    def find(reference: Reference) -> Column | None:
        wanted = reference.name
        if reference.own and own:
            wanted = own
            if own != name and len(op.node.selected) > 1:
                op.assumes(f"in the expression for {name}, x is {own}")
        elif reference.own and "x" not in available:
            raise Invalid(f"x could be any of {listing(op.node.selected)}; write the column's name in its place")
        found = op.input(wanted) if wanted in available else None
        if found and found.dtype == STRING and makes_times:
            op.resolver.suggest(found.source, ["2024-02-29 08:15:30", "2023-12-31 23:59:59"])
        if found and found.timestamp and lost_type(op, wanted) and not isinstance(found, Zoned):
            zone = zone_of(op, wanted, found)
            return found if zone == "" else Zoned.of(found, zone)
        return found

    return find


def _compiled(op: Site, name: str, own: str | None, tree: Tree) -> Column:
    casts = tree.casts()
    on_cpu = op.lowering.workflow.fitted_on_cpu
    find = _finder(op, name, own, bool(tree.calls("to_datetime")) or any("datetime" in spelling for spelling in casts))
    observed = op.node.outputs[name].type if op.node.operator in ("UDF", "LambdaOp") else None
    if on_cpu and "str" in casts:
        tree = _with_nulls_spelled(op, own, tree, find)
    result = compile_tree(tree, find, fitted_on_cpu=on_cpu, observed=observed)
    if may_round(tree):
        op.lowering.may_round.add(op.node)
    return _as_saved(op, name, result) if op.node.operator != "Filter" else result.computed(truth(result))


def _with_nulls_spelled(op: Site, own: str | None, tree: Tree, find: Finder) -> Tree:
    """pandas writes a null as text too. A cast that the expression fills itself is left alone."""
    compiler = Compiler(find, True, {})
    filled = {id(call.arguments[0]) for call in tree.calls("fillna") if call.arguments}
    rewritten: dict[int, Tree] = {}
    for node in tree.bottom_up():
        result = node.with_children([rewritten[id(child)] for child in node.children])
        if isinstance(node, Call) and node.function in ("str", "astype") and id(node) not in filled:
            text = compiler.compile(node)
            if text.dtype == STRING and text.null:
                spelling = _spelling(op, own, node.children[0], compiler.compile(node.children[0]))
                result = Call("fillna", (result, Constant(spelling)))
        rewritten[id(node)] = result
    return rewritten[id(tree)]


def _spelling(op: Site, own: str | None, tree: Tree, column: Column) -> str:
    if isinstance(column, FilledText):
        return str(column.number)
    if column.dtype != STRING:
        return "nan"
    spelling = spelling_of(tree, lambda read: _null_of(op.lowering, op.node, own if own and read.own else read.name))
    if spelling is None:
        raise Invalid("pandas may write a null here as 'None' or as 'nan'; say which, as in str(x).fillna('None')")
    return spelling


def _refuse_unknown_zones(op: Site) -> None:
    """The NVTabular engine would hand a function its time in UTC."""
    for name in op.node.inputs:
        if lost_type(op, name) and op.input(name).timestamp and zone_of(op, name, op.input(name)) is None:
            raise SpecError(
                f"{op} gets {name}, which had a time zone, and nothing tells which",
                "A function that reads the calendar needs it.\n"
                f"Add `inputs: {{{op.input(name).source or name!r}: {{timezone: UTC}}}}`, with its zone.",
                key=("inputs",),
            )


def _makes_utc(op: Site) -> bool:
    """Whether a function that gave a time with a zone can only have given it in UTC."""
    used = words(op.node)
    if used & {"tz_convert", "astimezone", "astype"}:
        return False
    return "UTC" in used if "tz_localize" in used else "to_datetime" in used


def _as_saved(op: Site, name: str, column: Column) -> Column:
    """In the type that fitting observed. A custom operator only declares one, which may be wrong."""
    saved = op.node.outputs[name].type
    observed = "." not in op.node.operator
    if saved is None and column.timestamp and not isinstance(column, Zoned) and _makes_utc(op):
        return Zoned.of(column, "UTC")
    if saved in (None, column.type):
        return column
    if {saved, column.type} & {"string", "timestamp"}:
        if observed:
            raise Invalid(f"it gives {column.type}, but the function gave {saved}")
        return column
    dtype = storage(str(saved))
    if observed and column.dtype.kind == "f" and dtype.kind != "f":
        return column.computed(unrounded(op, name, column.values))
    if column.null and column.dtype.kind == "i" and default_marker(dtype) is None:
        return column  # a tensor of the saved type could not hold its nulls
    keeps_values = (
        dtype.kind == "f" or column.dtype == BOOL or (observed and column.dtype.kind != "f" and dtype != BOOL)
    )
    return cast(column, dtype) if keeps_values and dtype != STRING else column


@operator("UDF", "LambdaOp", CUSTOM)
def function(op: Site, name: str) -> Column:
    """Translated from its bytecode, unless `workflow.functions` has an expression for it."""
    return _evaluate(op, name, _own_column(op, name)) or op.placeholder(name)


def _own_column(op: Site, output: str) -> str | None:
    """The input that `x` stands for, unless the names leave a doubt."""
    selected = op.node.selected
    if output in selected:
        return output
    if len(selected) == 1:
        return selected[0]
    for one in selected:  # the operator renames all its columns alike
        before, found, after = output.partition(one)
        if found and all(before + other + after in op.node.outputs for other in selected):
            return one
    named = [one for one in selected if re.search(rf"(?<![^\W_]){re.escape(one)}(?![^\W_])", output)]
    longest = max(named, key=len, default="")
    return longest if named and not any(one in output.replace(longest, "", 1) for one in named) else None


def _filtered_rows(op: Site) -> RowSpace | None:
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
