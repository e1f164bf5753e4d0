"""A saved workflow as plain data, whichever format it came in."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gen_ensemble.ir.expressions.typenames import column_type as column_type


@dataclass(frozen=True)
class Declared:
    """A column in a saved schema."""

    type: str | None
    is_list: bool
    properties: Mapping[str, Any]


@dataclass(frozen=True)
class Traits:
    """What pandas knew of a column beyond its values, and what tells it. None where nothing does."""

    witness: str = ""
    # Empty for a time that had none.
    zone: str | None = None
    # A category's values from lowest to highest. Empty where that is their natural order.
    order: tuple[Any, ...] | None = None


@dataclass(frozen=True)
class Proven:
    """A request column's type, where only its stored keys tell it."""

    type: str
    stored: str


class Era(enum.Enum):
    """The releases of NVTabular that pass columns between operators alike."""

    DECLARED_ONLY = "before 23.04"
    FIRST_BRANCH = "23.04 to 23.06"  # a column can flow out of an operator that does not declare it
    LAST_BRANCH = "23.08 or later"  # and of branches that offer one name, the last wins


@dataclass(frozen=True, eq=False)
class Node:
    # The class name of one of NVTabular's own operators, or else `module.Name`.
    operator: str
    options: Mapping[str, Any]
    parents: tuple[Node, ...]
    dependencies: tuple[Node, ...]
    selected: tuple[str, ...]
    inputs: Mapping[str, Declared]
    outputs: Mapping[str, Declared]
    # Vocabularies and statistics by storage name, relative to the workflow's folder.
    files: Mapping[str, str]
    subgraph: Node | None = None
    # The record of a class that was pickled by value.
    definition: Any = None
    # Its instance's attributes as they were pickled. In `options`, tuples are lists and NumPy's scalars are Python's.
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def upstream(self) -> tuple[Node, ...]:
        return (*self.parents, *self.dependencies)


@dataclass(frozen=True)
class Workflow:
    folder: Path
    output: Node
    versions: Mapping[str, str]
    proven: Mapping[str, Proven] = field(default_factory=dict)

    @functools.cached_property
    def eras(self) -> list[Era]:
        """Those that may have saved it. A build from source can call itself 0+unknown. Before 2023 came 0.x and 1.x."""
        if match := re.match(r"v?(\d+)\.(\d+)", str(self.versions.get("nvtabular"))):
            release = int(match[1]), int(match[2])
            if release >= (23, 8):
                return [Era.LAST_BRANCH]
            return [Era.FIRST_BRANCH if release >= (23, 4) else Era.DECLARED_ONLY]
        if (self.folder / "graph.json").is_file():
            return [Era.LAST_BRANCH]
        for node in self.nodes:
            if node.operator == "Categorify":  # it lost `start_index` in 23.06
                return [Era.FIRST_BRANCH, Era.DECLARED_ONLY if "start_index" in node.options else Era.LAST_BRANCH]
        return list(Era)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """From the output backwards, with those inside subgraphs."""
        found = [self.output]
        seen = {self.output}
        for node in found:
            for other in (*node.upstream, *filter(None, [node.subgraph])):
                if other not in seen:
                    found.append(other)
                    seen.add(other)
        return found

    @property
    def inputs(self) -> dict[str, Declared]:
        """The columns that it reads, whether or not an output needs them."""
        return {
            name: replace(column, type=self.proven[name].type) if name in self.proven else column
            for name, column in self.saved_inputs.items()
        }

    @functools.cached_property
    def saved_inputs(self) -> dict[str, Declared]:
        outer = [self.output]  # a subgraph's nodes read what is given to it, not the request
        for node in outer:
            outer += [other for other in dict.fromkeys(node.upstream) if other not in outer]
        return {
            name: column
            for node in outer
            for name, column in node.inputs.items()
            if not any(name in other.outputs for other in node.upstream)
        }

    @property
    def fitted_on_cpu(self) -> bool:
        """A CPU fit switches `on_host` off. The versions tell only whether cuDF could be imported."""
        return "cudf" not in self.versions or any(node.options.get("on_host") is False for node in self.nodes)


def with_tagged(names: Iterable[str], by_tag: bool, inputs: Iterable[str]) -> tuple[str, ...]:
    """A selector's columns. One that is empty, or selects by tag, took the node's inputs."""
    named = list(names)
    return tuple(dict.fromkeys([*named, *(inputs if by_tag or not named else ())]))


def operator_name(module: str, name: str) -> str:
    return name if module.startswith(("nvtabular.", "merlin.dag.")) else f"{module}.{name}"
