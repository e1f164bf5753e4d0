"""The expression for one output of an operator that holds the user's code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gen_ensemble.expressions.errors import Invalid
from gen_ensemble.expressions.parse import MAX_LENGTH
from gen_ensemble.expressions.steps import in_steps
from gen_ensemble.expressions.tree import OWN, Reference, Tree
from gen_ensemble.workflow.python.frames import Frame, Selector
from gen_ensemble.workflow.python.loading import Loader, library_name
from gen_ensemble.workflow.python.machine import Machine, untranslatable
from gen_ensemble.workflow.python.objects import Class, Instance, Method, Refusal, Unknown
from gen_ensemble.workflow.python.series import Series
from gen_ensemble.workflow.saved import Node


def translate(node: Node, output: str, columns: Sequence[str], python: str, examine: Callable[[Tree], Any]) -> Tree:
    """`columns` are those of its DataFrame, and `examine` compiles a tree over them. A Filter gives its condition."""
    own = output if node.operator in ("UDF", "LambdaOp") else None
    trees: dict[str, Tree] = {name: OWN if name == own else Reference(name) for name in columns}
    machine = Machine(examine, trees[own or (node.selected or columns)[0]])
    trace = machine.trace
    frame = Frame(machine.rows, {name: Series(trace, tree, name=name) for name, tree in trees.items()})
    try:
        result = _run(node, output, machine, frame, Loader(python))
        tree = _condition(result, trees) if node.operator == "Filter" else _column(result)
        if trace.kind(tree) == "list" and not isinstance(tree, Reference):
            raise Refusal("computes with whole lists, which pandas does differently for lists and for arrays")
        examine(tree := trace.checked(tree))
    except Invalid as error:
        raise untranslatable(error, trace) from error
    except RecursionError as error:
        raise Refusal("is nested too deeply") from error
    if len(in_steps(tree)) > MAX_LENGTH:
        raise Refusal(f"comes to an expression of more than {MAX_LENGTH:,} characters, which is the limit")
    return tree


def _run(node: Node, output: str, machine: Machine, frame: Frame, loader: Loader) -> Any:
    if "." in node.operator:
        if not isinstance(definition := loader.load(node.definition), Class):
            raise Refusal("is a class that the pickle holds only by name")
        operator = Instance(definition, loader.lazily(node.options))
        result = machine.call(Method(operator, "transform"), Selector(node.selected), frame)
        if isinstance(result, Frame) and output in result.columns:
            return result.columns[output]
        raise (
            result.refusal if isinstance(result, Unknown) else Refusal(f"returns no DataFrame with the column {output}")
        )
    stored = node.options["f"]
    # `graph.json` has only names.
    function = library_name(stored["module"], stored["qualname"]) if isinstance(stored, dict) else loader.load(stored)
    if node.operator == "Filter":
        return machine.call(function, frame)
    if node.options.get("_param_count", 1) == 1:
        return machine.call(function, frame.column(output))
    # It is called for each column in turn, and may change the DataFrame for the later ones.
    names = list(node.outputs)
    return [machine.call(function, frame.column(name), frame) for name in names[: names.index(output) + 1]][-1]


def _column(result: Any) -> Tree:
    if isinstance(result, Unknown):
        result.refuse()
    if not isinstance(result, Series):
        raise Refusal("returns something that is not a column")
    if result.mask is not None:
        raise Refusal("returns only some of its rows, which could not be matched to the others")
    return result.tree


def _condition(result: Any, trees: dict[str, Tree]) -> Tree:
    if not isinstance(result, Frame):
        return _column(result)
    if any(name not in result.columns or result.columns[name].tree is not tree for name, tree in trees.items()):
        raise Refusal("changes or drops columns as it filters")
    return result.mask or result.trace.make("full", result.like, True)
