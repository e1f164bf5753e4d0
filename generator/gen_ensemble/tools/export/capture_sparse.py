"""Lets a trace hold a product with a sparse matrix, by which graph networks such as LightGCN spread their embeddings.

A trace cannot keep a sparse tensor as a constant. The same product is a weighted bag of the other factor's rows.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_PRODUCTS = ("_sparse_mm", "mm", "spmm", "dsmm", "matmul", "__matmul__")


def sparse_matrices(model: torch.nn.Module) -> list[torch.Tensor]:
    held = [value for part in model.modules() for value in (*vars(part).values(), *part.buffers(recurse=False))]
    return [value for value in held if torch.is_tensor(value) and value.layout != torch.strided and value.dim() == 2]


class DenseProducts(TorchFunctionMode):  # type: ignore[misc]  # PyTorch is not type-checked
    """Computes the products with a model's own sparse matrices from dense tensors. Make it before the trace starts."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._bags = {id(matrix): _as_bags(matrix) for matrix in sparse_matrices(model)}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _PRODUCTS and len(args) == 2 and id(args[0]) in self._bags:
            columns, starts, weights = self._bags[id(args[0])]
            return torch.nn.functional.embedding_bag(columns, args[1], starts, mode="sum", per_sample_weights=weights)
        return function(*args, **(kwargs or {}))


def _as_bags(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    rows = matrix.to_sparse_csr()
    return rows.col_indices().clone(), rows.crow_indices()[:-1].clone(), rows.values().clone()
