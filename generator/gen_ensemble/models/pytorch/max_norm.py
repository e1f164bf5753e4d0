"""Handles embeddings with `max_norm`, which scale down a table's rows in place as they look them up.

Scaling every row beforehand gives the same answers, and leaves a conversion nothing to do for each request.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from gen_ensemble.errors import SpecError
from gen_ensemble.models.onnx_file import unconvertible
from gen_ensemble.models.pytorch.graphs import exported_nodes, operator_name, recompile, script_nodes

RENORM = "embedding_renorm"
# A row that was scaled may come out a rounding error too long.
_SLACK = 1.0001


@dataclass(frozen=True)
class NormLimit:
    # The parameter or buffer. None for a table that the model computes in each call.
    table: str | None
    max_norm: float
    norm_type: float
    # Whether anything reads the table without this limit, as a tied output layer does.
    is_bypassed: bool = False


def _address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _tables(module: Any) -> dict[str, Any]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _exceeds(table: Any, max_norm: float, norm_type: float) -> bool:
    return bool((table.norm(norm_type, dim=1) > max_norm * _SLACK).any())


def declared_limits(module: Any) -> list[NormLimit]:
    """Return the limits of a script's embeddings that have rows above them.

    `torch.jit.script` takes the scaling for dead code and removes it, but keeps each embedding's settings.
    """
    limits = []
    for prefix, part in module.named_modules():
        if not all(part._c.hasattr(name) for name in ("max_norm", "norm_type", "weight")):
            continue
        max_norm = part._c.getattr("max_norm")
        norm_type = part._c.getattr("norm_type")
        if max_norm is not None and _exceeds(part.weight, max_norm, norm_type):
            limits.append(NormLimit(f"{prefix}.weight".lstrip("."), max_norm, norm_type))
    return limits


class _Watcher(TorchDispatchMode):  # type: ignore[misc]
    """Notes the limits that a run applies to tables with rows above them, and what else reads those tables."""

    def __init__(self, declared: Collection[int]) -> None:
        """`declared` are the addresses of tables whose every lookup counts as limited."""
        super().__init__()
        self._declared = declared
        self.limited: dict[tuple[int, float, float], Any] = {}
        self.read_unlimited: set[int] = set()
        self._about_to_look_up: int | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and skipping the compiler starts by importing it, which takes seconds."""
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(operator.name())
        if name == RENORM:
            table, _, max_norm, norm_type = args
            self._about_to_look_up = _address(table)
            if _exceeds(table, max_norm, norm_type):
                self.limited[_address(table), max_norm, norm_type] = table
        elif name.startswith("embedding") and _address(args[0]) in (self._about_to_look_up, *self._declared):
            self._about_to_look_up = None
        elif not operator.is_view:
            tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            self.read_unlimited.update(_address(tensor) for tensor in tensors if tensor.layout == torch.strided)
        return operator(*args, **(kwargs or {}))


def find_limits(module: Any, run: Callable[[], object], declared: list[NormLimit]) -> list[NormLimit]:
    """Return the limits that take effect when `run` calls the module, which that changes."""
    stated = {_address(_tables(module)[str(limit.table)]): limit for limit in declared}
    with _Watcher(stated) as watcher:
        run()
    addresses = [address for address, _, _ in watcher.limited]
    limits = [replace(limit, is_bypassed=address in watcher.read_unlimited) for address, limit in stated.items()]
    for (address, max_norm, norm_type), table in watcher.limited.items():
        name = next((name for name, stored in _tables(module).items() if stored.is_set_to(table)), None)
        is_bypassed = address in watcher.read_unlimited or addresses.count(address) > 1
        limits.append(NormLimit(name, max_norm, norm_type, is_bypassed and name is not None))
    return limits


def refuse_bypassed(limits: list[NormLimit]) -> None:
    for limit in limits:
        if limit.is_bypassed:
            raise SpecError(
                f"the model looks {limit.table} up with `max_norm`, which rewrites its rows, and reads it in another "
                "way too, so its answers would depend on the earlier requests",
                "Look every row up once before saving the model, as in `table(torch.arange(table.num_embeddings))`.",
                key=("model", "path"),
            )


def apply_limits(module: Any, limits: list[NormLimit]) -> None:
    for limit in limits:
        if limit.table is None:
            raise unconvertible(
                "it applies `max_norm` to a table that is not a parameter or a buffer",
                "Scale the table with `torch.renorm` instead.",
            )
        table = _tables(module)[limit.table].detach()
        torch.embedding_renorm_(table, torch.arange(len(table)), limit.max_norm, limit.norm_type)


def drop_from_script(graph: Any) -> None:
    """Remove the scaling from a graph whose tables `apply_limits` has scaled."""
    for node, name in script_nodes(graph):
        if name == RENORM:
            node.output().replaceAllUsesWith(node.inputsAt(0))
            node.destroy()


def drop_from_exported(module: Any) -> None:
    """Do as `drop_from_script` does, to a program's graph module."""
    for node, name in exported_nodes(module):
        if name == RENORM:
            node.replace_all_uses_with(node.args[0])
            node.graph.erase_node(node)
    recompile(module)
