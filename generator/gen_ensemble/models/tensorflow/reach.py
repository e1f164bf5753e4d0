"""Which inputs a function's outputs depend on. Merlin's towers each take the other's id too, and never read it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


def reached_inputs(function: Any) -> set[str]:
    """The names of those placeholders, for a concrete function."""
    definition = function.graph.as_graph_def()
    library = {one.signature.name: one for one in definition.library.function}

    @functools.cache
    def arguments(name: str, output: int) -> list[int]:
        body = library[name]
        met = _reached(body.node_def, [body.ret[body.signature.output_arg[output].name]], arguments)
        return [place for place, argument in enumerate(body.signature.input_arg) if argument.name in met]

    return _reached(definition.node, [one.name for one in function.outputs], arguments)


def _reached(nodes: Iterable[Any], tensors: list[str], arguments: Callable[[str, int], list[int]]) -> set[str]:
    """A tensor is NODE, NODE:NUMBER or NODE:LIST:NUMBER. `^NODE` only orders, and carries no value."""
    by_name, seen = {node.name: node for node in nodes}, set()
    while tensors:
        tensor = tensors.pop()
        name, *rest = tensor.split(":")
        if tensor not in seen and (node := by_name.get(name)):
            if node.op in _CALLS:
                tensors += [node.input[at] for at in arguments(node.attr["f"].func.name, int(rest[-1]) if rest else 0)]
            else:
                tensors += node.input
        seen.add(tensor)
    return {tensor.partition(":")[0] for tensor in seen}
