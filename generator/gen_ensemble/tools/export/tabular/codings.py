"""The two ways in which a raw category reaches the model, each as an encoder of the spec and as plain Python."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gen_ensemble.ir.expressions.tree import Call, Constant, Reference, Tree
from gen_ensemble.tools.export.tabular.features import Raw, is_null

# CatBoost takes no null category. This is what `framework: catboost` and pandas' `astype(str)` make of one.
_NULL_TEXT = "nan"


@dataclass(frozen=True)
class CategoryCodes:
    """A value's code is its position. The next code is that of a null, and the one after that an unknown value's."""

    column: str
    values: tuple[Any, ...]
    takes_unknown: bool
    takes_null: bool

    def encode(self, cells: Sequence[Any]) -> list[int]:
        codes = {value: code for code, value in enumerate(self.values)}
        return [len(codes) if is_null(cell) else codes.get(cell, len(codes) + 1) for cell in cells]

    def write(self, path: Path) -> dict[str, Any]:
        """Writes its file, and returns its encoder."""
        values = [*self.values, None] if self.takes_null else self.values
        path.write_text(json.dumps(values, ensure_ascii=False), encoding="utf-8")
        keys: dict[str, Any] = {"column": self.column, "vocabulary": path.name}
        if self.takes_unknown:
            keys["unknown"] = len(self.values) + 1
        return keys


@dataclass(frozen=True)
class CategoryText:
    """A category as the text that CatBoost hashes. That of an integer is its digits."""

    raw: Raw
    is_text: bool

    def encode(self, cells: Sequence[Any]) -> list[str]:
        filled = map(self.raw.filled, cells)
        return [_NULL_TEXT if is_null(cell) else str(cell if self.is_text else int(cell)) for cell in filled]

    def expression(self) -> str:
        tree: Tree = Reference(self.raw.name)
        for missing, fill in self.raw.fills:
            if is_null(missing):
                tree = Call("fillna", (tree, Constant(fill)))
            else:
                tree = Call("where", (Call("==", (tree, Constant(missing))), Constant(fill), tree))
        if not self.is_text:
            tree = Call("astype", (Call("int64", (tree,)), Constant("str")))
        return str(Call("fillna", (tree, Constant(_NULL_TEXT))))
