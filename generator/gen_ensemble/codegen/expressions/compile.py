"""Compiles an expression tree to a column, given a way to find the columns that it reads."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gen_ensemble.codegen.column import Column
from gen_ensemble.codegen.expressions.functions import FUNCTIONS
from gen_ensemble.codegen.expressions.operators import ON_NUMBERS, OPERATORS
from gen_ensemble.codegen.expressions.terms import FLOAT16, is_time
from gen_ensemble.codegen.expressions.tokens import SplitText
from gen_ensemble.data.columns import BOOL
from gen_ensemble.errors import suggest
from gen_ensemble.ir.expressions.errors import Invalid, Misused, UnknownColumn
from gen_ensemble.ir.expressions.tree import BUILT_IN, ITEM, MINUS, Call, Constant, Entries, Reference, Tree
from gen_ensemble.ir.expressions.typenames import TYPES

# A finder returns the column that a name refers to, or None if there is no such column.
Finder = Callable[[Reference], Column | None]


def compile_tree(
    tree: Tree,
    find: Finder,
    *,
    given: Mapping[Tree, Column] | None = None,
    fitted_on_cpu: bool = True,
    observed: str | None = None,
) -> Column:
    """Compile a tree that must give a column.

    `given` holds the parts of the tree that the caller has already computed. The other keywords are for a tree that
    stands for a fitted function: `observed` is the type that the function gave in fitting.
    """
    done = {id(node): given[node] for node in tree.walk() if node in given} if given else {}
    result = Compiler(find, fitted_on_cpu, done).compile(tree)
    if not isinstance(result, Column):
        raise Invalid("it must give a number, a condition, a time or text for each row")
    if observed not in (None, result.type) and _depends_on_width(tree, result):
        raise Invalid(
            f"pandas computes this in {result.type}, but the function gave {observed}, and the answer depends on "
            f"whether it cast before or after; write that cast, as in {observed}(a) + b or {observed}(a + b)"
        )
    return result


def _depends_on_width(tree: Tree, result: Column) -> bool:
    """Return whether the last step would have given other values in a wider type."""
    operator = tree.function if isinstance(tree, Call) else None
    if result.dtype == BOOL:
        return operator in ("+", MINUS)
    return result.dtype == FLOAT16 or (result.dtype.itemsize == 2 and operator in ("*", "**"))


@dataclass(frozen=True)
class Compiler:
    """Compiles trees from the leaves up, and remembers the result of every node."""

    find: Finder
    fitted_on_cpu: bool
    # The results are kept by node id, so that a shared node, such as the middle of `a < b < c`, is compiled once.
    done: dict[int, Any]

    def compile(self, tree: Tree) -> Any:
        """Return a column, a constant, or an intermediate value such as split text."""
        nodes = list(tree.bottom_up(lambda node: id(node) in self.done))
        for node in reversed(nodes):
            if isinstance(node, Call) and node.function not in OPERATORS and node.function not in FUNCTIONS:
                raise Misused(f"there is no function {node.function}. {suggest(node.function, FUNCTIONS)}", node)
        for node in nodes:
            try:
                self.done[id(node)] = self._compile_node(node, [self.done[id(child)] for child in node.children])
            except Invalid as error:
                error.node = node
                raise
            except (ArithmeticError, ValueError, TypeError) as error:
                raise Misused(f"its operands do not fit: {error}", node) from error
        return self.done[id(tree)]

    def _compile_node(self, node: Tree, values: list[Any]) -> Any:
        if isinstance(node, Constant):
            return node.value
        if isinstance(node, Entries):
            return {key.value: value.value for key, value in node.entries}
        if isinstance(node, Reference):
            return self._resolve(node)
        return self._call(node, values) if isinstance(node, Call) else values

    def _resolve(self, reference: Reference) -> Any:
        found = self.find(reference) or BUILT_IN.get(reference.name)
        if found is None:
            raise UnknownColumn(reference.name)
        return found

    def _call(self, call: Call, values: list[Any]) -> Any:
        if call.function in OPERATORS:
            return _operate(call, values)
        name = call.function
        count = len(call.arguments)
        positional = values[:count]
        named = dict(zip((key for key, _ in call.keywords), values[count:], strict=True))
        if count == 1 and isinstance(positional[0], int | float) and name in ("sqrt", "log", "exp"):
            return getattr(math, name)(positional[0])
        try:
            inspect.signature(FUNCTIONS[name]).bind(*positional, **named)
        except TypeError as error:
            raise Misused(f"wrong arguments for {name}: {error}") from error
        result = FUNCTIONS[name](*positional, **named)
        # pandas 1.5 holds every time in nanoseconds. cuDF keeps the data's unit.
        casts_time = name in ("astype", *TYPES) and any(map(is_time, values))
        if casts_time and not is_time(result) and not self.fitted_on_cpu:
            raise Invalid("a GPU fit may have counted this time in any unit; name it, as in epoch(x, 's')")
        return result


def _operate(call: Call, operands: list[Any]) -> Any:
    container = operands[0]
    if call.function == ITEM and not (
        isinstance(container, SplitText) or (isinstance(container, Column) and container.offsets)
    ):
        raise Misused(f"`{call.written or call}` is not in the language")
    if call.function in ON_NUMBERS and all(isinstance(operand, int | float) for operand in operands):
        return ON_NUMBERS[call.function](*operands)
    return OPERATORS[call.function](*operands)
