"""Guards the operators in which PyTorch fails on a negative id, before a conversion. See `models/lookups.py`.

Indexing, as in `table[ids]`, counts from the end in PyTorch as in ONNX, and is left alone.
"""

from __future__ import annotations

from typing import Any

import torch

from gen_ensemble.models.lookups import BEYOND_ANY_TABLE
from gen_ensemble.models.pytorch.graphs import exported_nodes, recompile, script_nodes

# The position of the ids among each operator's arguments.
_IDS_POSITION = {
    "embedding": 1,
    "embedding_bag": 1,
    "embedding_bag_forward_only": 1,
    "gather": 2,
    "index_add": 2,
    "index_copy": 2,
    "index_select": 2,
    "one_hot": 0,
    "scatter": 2,
    "scatter_add": 2,
    "scatter_reduce": 2,
}
# ONNX's OneHot gives zeros for an id that is too large, so its ids are first looked up among the classes.
_SCRIPTED_GUARDS = f"""
def guard(ids: Tensor):
    wide = ids.long()
    return torch.where(wide < 0, torch.tensor({BEYOND_ANY_TABLE}), wide)

def among_classes(ids: Tensor, classes: int):
    return torch.embedding(torch.arange(classes).unsqueeze(1), ids).squeeze(-1)
"""


def guard_script(graph: Any) -> None:
    """Put a guard before each lookup in a TorchScript graph."""
    guards = torch.jit.CompilationUnit(_SCRIPTED_GUARDS)
    torch._C._jit_pass_inline(graph)
    for node, name in script_nodes(graph):
        if name not in _IDS_POSITION:
            continue
        position = _IDS_POSITION[name]
        with graph.insert_point_guard(node):
            (ids,) = graph.insertGraph(guards.guard.graph, [node.inputsAt(position)])
            if name == "one_hot":
                (ids,) = graph.insertGraph(guards.among_classes.graph, [ids, node.inputsAt(1)])
        node.replaceInput(position, ids)


def guard_exported(module: Any) -> None:
    """Put a guard before each lookup in the graph module of a `torch.export` program."""
    aten = torch.ops.aten
    for node, name in exported_nodes(module):
        if name not in _IDS_POSITION:
            continue
        graph = node.graph
        position = _IDS_POSITION[name]
        ids = node.args[position]
        with graph.inserting_before(node):
            negative = graph.call_function(aten.lt.Scalar, (ids, 0))
            ids = graph.call_function(aten.masked_fill.Scalar, (ids, negative, BEYOND_ANY_TABLE))
            if name == "one_hot" and len(node.args) > 1:
                classes = graph.call_function(aten.arange.default, (node.args[1],))
                ids = graph.call_function(aten.index.Tensor, (classes, [ids]))
        node.update_arg(position, ids)
    recompile(module)
