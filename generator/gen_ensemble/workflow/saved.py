"""A saved workflow as plain data, whichever format it came in."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gen_ensemble.columns import type_name


@dataclass(frozen=True)
class Declared:
    """A column in a saved schema."""

    type: str | None
    is_list: bool
    properties: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Node:
    # The class name of one of NVTabular's own operators, or else `module.Name`.
    operator: str
    options: Mapping[str, Any]
    parents: tuple[Node, ...]
    dependencies: tuple[Node, ...]
    # The selected columns. Most groups hold one.
    groups: tuple[tuple[str, ...], ...]
    inputs: Mapping[str, Declared]
    outputs: Mapping[str, Declared]
    # Vocabularies and statistics by storage name, relative to the workflow's folder.
    files: Mapping[str, str]
    subgraph: Node | None = None

    @property
    def selected(self) -> list[str]:
        return list(dict.fromkeys(name for group in self.groups for name in group))


@dataclass(frozen=True)
class Workflow:
    folder: Path
    output: Node
    versions: Mapping[str, str]


def operator_name(module: str, name: str) -> str:
    return name if module.startswith(("nvtabular.", "merlin.dag.")) else f"{module}.{name}"


def column_type(name: str) -> str | None:
    """Our name for a type as NumPy, pandas or Merlin spell it. None if it has no tensor type."""
    name = {"str": "O", "string": "O", "boolean": "bool", "bool_": "bool", "object_": "O"}.get(name, name)
    for spelling in (name, name.lower()):
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            dtype = np.dtype(spelling)
            return type_name(dtype) if dtype.kind in "biufOUM" else None
    return None
