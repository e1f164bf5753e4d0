"""Lists the operators in PyTorch's two kinds of graph."""

from __future__ import annotations

from typing import Any

import torch


def operator_name(qualified: str) -> str:
    """Return `scatter` for `aten::scatter_`, and likewise for an operator's other variants."""
    return qualified.removeprefix("aten::").partition(".")[0].strip("_")


def script_nodes(block: Any) -> list[tuple[Any, str]]:
    """Return the nodes of a TorchScript graph, its branches and its loops, each with its operator's name."""
    nodes = []
    for node in block.nodes():
        nodes.append((node, operator_name(node.kind())))
        for inner in node.blocks():
            nodes += script_nodes(inner)
    return nodes


def writes_to_itself(module: Any) -> bool:
    """Return whether a script's `forward` may set one of its own attributes, or change one in place."""
    for node, _ in script_nodes(module.inlined_graph):
        # A schema marks the argument that an operator writes to as `(a!)`.
        if node.kind() == "prim::SetAttr" or ("!" in node.schema() and any(map(_may_be_attribute, node.inputs()))):
            return True
    return False


def _may_be_attribute(value: Any) -> bool:
    """Return whether a value may be an attribute, or a view or an element of one."""
    node = value.node()
    if node.kind() in ("prim::GetAttr", "prim::If", "prim::Loop"):
        return True
    returns_alias = node.kind().startswith("prim::") or "(" in node.schema().rpartition("->")[2]
    return returns_alias and any(map(_may_be_attribute, node.inputs()))


def exported_nodes(module: Any) -> list[tuple[Any, str]]:
    """Return the same for the graph module of a `torch.export` program."""
    return [
        (node, operator_name(node.target.name()))
        for part in _graph_modules(module)
        for node in part.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
    ]


def recompile(module: Any) -> None:
    for part in _graph_modules(module):
        part.recompile()


def _graph_modules(module: Any) -> list[Any]:
    return [part for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
