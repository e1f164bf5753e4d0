"""Translates the user's code in an operator into the expression for one of its outputs.

This is the entry point of the package. It calls the user's function on symbols that stand for the operator's columns,
and checks that the result is a column that can be served.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gen_ensemble.codegen.expressions.compile import Compiler
from gen_ensemble.frontends.nvtabular.python import nulls, widening
from gen_ensemble.frontends.nvtabular.python.calls import call
from gen_ensemble.frontends.nvtabular.python.frames import Frame, Selector
from gen_ensemble.frontends.nvtabular.python.loading import Loader, library_name
from gen_ensemble.frontends.nvtabular.python.objects import Class, Instance, Method, TranslationError, Unknown
from gen_ensemble.frontends.nvtabular.python.series import RowList, Series
from gen_ensemble.frontends.nvtabular.python.tracing import Trace
from gen_ensemble.frontends.nvtabular.saved import Node
from gen_ensemble.ir.expressions.errors import Invalid
from gen_ensemble.ir.expressions.parse import MAX_LENGTH
from gen_ensemble.ir.expressions.steps import in_steps
from gen_ensemble.ir.expressions.tree import OWN, Reference, Tree


def translate(
    node: Node,
    output: str,
    columns: Sequence[str],
    versions: Mapping[str, str],
    compiler: Compiler,
    null_of: Callable[[str], str | None] = lambda name: None,
) -> Tree:
    """Return the expression for one output of a node, or the condition of a Filter.

    `columns` are the columns of the DataFrame that the function gets, and `compiler` must be able to find them.
    `null_of` tells whether an input's nulls are "None" or "nan". A function that has no expression raises
    `TranslationError`.
    """
    x_column = output if node.operator in ("UDF", "LambdaOp") else None
    trees: dict[str, Tree] = {name: OWN if name == x_column else Reference(name) for name in columns}
    trace = Trace(compiler, trees[x_column or (node.selected or columns)[0]], call, str(versions.get("pandas", "")))
    trace.null_of = lambda column: null_of(output if column.own else column.name)
    frame = Frame(Series(trace, trace.anchor), {name: Series(trace, tree, name=name) for name, tree in trees.items()})
    run = _call_transform if "." in node.operator else _call_function
    try:
        result = run(node, output, frame, Loader(str(versions.get("python", ""))))
        tree = _filter_condition(result, trees) if node.operator == "Filter" else _result_column(result)
        if trace.kind(tree) == "list" and not isinstance(tree, Reference):
            raise TranslationError("computes with whole lists, which pandas does differently for lists and for arrays")
        if trace.kind(tree) in ("duration", "other"):
            raise TranslationError("returns durations or lists of text, which have no tensor type")
        nulls.fail_on_filled_text(trace, tree)
        if not _gave_floats(node, output):
            widening.fail_if_rounded(trace, tree)
        tree = trace.with_checks(tree)
        # Compiling the finished tree finds any step that the expression language rejects.
        trace.compiled(tree)
    except Invalid as error:
        raise trace.untranslatable(error) from error
    except RecursionError as error:
        raise TranslationError("is nested too deeply") from error
    if len(in_steps(tree)) > MAX_LENGTH:
        raise TranslationError(f"comes to an expression of more than {MAX_LENGTH:,} characters, which is the limit")
    return tree


def _gave_floats(node: Node, output: str) -> bool:
    saved = node.outputs.get(output)
    return saved is not None and saved.type in ("float32", "float64")


def _call_transform(node: Node, output: str, frame: Frame, loader: Loader) -> Any:
    """Call the `transform` method of one of the user's own operators, and return the output column."""
    definition = loader.load(node.definition)
    if not isinstance(definition, Class):
        raise TranslationError("is a class that the pickle holds only by name")
    if "_param_count" in node.options and not any(
        "transform" in base.attributes for base in definition.resolution_order()
    ):
        # The operator is a subclass of LambdaOp.
        return _call_function(node, output, frame, loader)
    operator = Instance(definition, loader.lazily(node.attributes))
    result = frame.trace.call(Method(operator, "transform"), Selector(node.selected), frame)
    if isinstance(result, Unknown):
        result.refuse()
    if not isinstance(result, Frame) or output not in result.columns:
        raise TranslationError(f"returns no DataFrame with the column {output}")
    return result.columns[output]


def _call_function(node: Node, output: str, frame: Frame, loader: Loader) -> Any:
    """Call the function of a LambdaOp or a Filter."""
    stored = node.options["f"]
    trace = frame.trace
    # `graph.json` stores only the name of a function.
    function = library_name(stored["module"], stored["qualname"]) if isinstance(stored, dict) else loader.load(stored)
    if node.operator == "Filter":
        return trace.call(function, frame)
    if node.options.get("_param_count", 1) == 1:
        return trace.call(function, frame.column(output))
    # NVTabular calls the function for each column in turn, and it may change the DataFrame for the later ones.
    for name in itertools.takewhile(lambda name: name != output, node.outputs):
        trace.call(function, frame.column(name), frame)
    return trace.call(function, frame.column(output), frame)


def _result_column(result: Any) -> Tree:
    if isinstance(result, Unknown):
        result.refuse()
    if isinstance(result, RowList):
        result = result.column()
    if not isinstance(result, Series):
        raise TranslationError("returns something that is not a column")
    if result.mask is not None:
        raise TranslationError("returns only some of its rows, which could not be matched to the others")
    return result.tree


def _filter_condition(result: Any, trees: dict[str, Tree]) -> Tree:
    """Return the condition of a Filter, whose function returns either a mask or the rows that it keeps."""
    if not isinstance(result, Frame):
        return _result_column(result)
    if any(name not in result.columns or result.columns[name].tree is not tree for name, tree in trees.items()):
        raise TranslationError("changes or drops columns as it filters")
    return result.mask or result.trace.make("full", result.like, True)
