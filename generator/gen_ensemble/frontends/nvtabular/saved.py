"""Describes a saved workflow as plain data, whichever format it was saved in."""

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
class SavedColumn:
    """A column in a saved schema."""

    type: str | None
    is_list: bool
    properties: Mapping[str, Any]


@dataclass(frozen=True)
class Traits:
    """The facts that pandas knew about a column beyond its values. A fact is None if it is not known."""

    # This says where the facts come from, such as "the sample".
    witness: str = ""
    # The zone is empty for a time that had none.
    zone: str | None = None
    # These are a category's values from lowest to highest. The tuple is empty if that is their natural order.
    order: tuple[Any, ...] | None = None


@dataclass(frozen=True)
class Proven:
    """The type of a request column that only its stored keys reveal, and the Arrow type of those keys."""

    type: str
    stored: str


class Era(enum.Enum):
    """A range of NVTabular releases that pass columns between operators in the same way."""

    DECLARED_ONLY = "before 23.04"
    # From here on, a column can flow out of an operator that does not declare it.
    FIRST_BRANCH = "23.04 to 23.06"
    # In addition, the last branch wins if several offer a column of the same name.
    LAST_BRANCH = "23.08 or later"


@dataclass(frozen=True, eq=False)
class Node:
    """One operator in the workflow's graph, with its settings and its saved schemas."""

    # This is the class name for one of NVTabular's own operators, and `module.Name` for any other.
    operator: str
    options: Mapping[str, Any]
    parents: tuple[Node, ...]
    dependencies: tuple[Node, ...]
    selected: tuple[str, ...]
    inputs: Mapping[str, SavedColumn]
    outputs: Mapping[str, SavedColumn]
    # These are the paths of vocabularies and statistics by storage name, relative to the workflow's folder.
    files: Mapping[str, str]
    subgraph: Node | None = None
    # This is the record of the operator's class, if the class was pickled by value.
    definition: Any = None
    # These are the operator's attributes as they were pickled. In `options`, by contrast, tuples have become lists and
    # NumPy's scalars have become Python's.
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def upstream(self) -> tuple[Node, ...]:
        return (*self.parents, *self.dependencies)


@dataclass(frozen=True)
class Workflow:
    """A saved workflow: its folder, the last node of its graph, and the library versions that saved it."""

    folder: Path
    output: Node
    versions: Mapping[str, str]
    proven: Mapping[str, Proven] = field(default_factory=dict)

    @functools.cached_property
    def eras(self) -> list[Era]:
        """The eras of NVTabular that may have saved the workflow.

        A build from source can call itself 0+unknown, which leaves several. Releases before 2023 were 0.x and 1.x.
        """
        if match := re.match(r"v?(\d+)\.(\d+)", str(self.versions.get("nvtabular"))):
            release = int(match[1]), int(match[2])
            if release >= (23, 8):
                return [Era.LAST_BRANCH]
            return [Era.FIRST_BRANCH if release >= (23, 4) else Era.DECLARED_ONLY]
        if (self.folder / "graph.json").is_file():
            return [Era.LAST_BRANCH]
        for node in self.nodes:
            # Categorify lost `start_index` in 23.06.
            if node.operator == "Categorify":
                return [Era.FIRST_BRANCH, Era.DECLARED_ONLY if "start_index" in node.options else Era.LAST_BRANCH]
        return list(Era)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """All nodes from the output backwards, including those inside subgraphs."""
        nodes = [self.output]
        seen = {self.output}
        for node in nodes:
            for other in (*node.upstream, *filter(None, [node.subgraph])):
                if other not in seen:
                    nodes.append(other)
                    seen.add(other)
        return nodes

    @property
    def inputs(self) -> dict[str, SavedColumn]:
        """The columns that the workflow reads, whether or not an output needs them."""
        return {
            name: replace(column, type=self.proven[name].type) if name in self.proven else column
            for name, column in self.saved_inputs.items()
        }

    @functools.cached_property
    def saved_inputs(self) -> dict[str, SavedColumn]:
        """The columns that the workflow reads, with their types as they were saved."""
        # Subgraphs are skipped, because their nodes read what the subgraph is given and not the request.
        outer_nodes = [self.output]
        for node in outer_nodes:
            outer_nodes += [other for other in dict.fromkeys(node.upstream) if other not in outer_nodes]
        return {
            name: column
            for node in outer_nodes
            for name, column in node.inputs.items()
            if not any(name in other.outputs for other in node.upstream)
        }

    @property
    def fitted_on_cpu(self) -> bool:
        """Whether the workflow was fitted on a CPU.

        A CPU fit switches `on_host` off. The saved versions tell only whether cuDF could be imported.
        """
        return "cudf" not in self.versions or any(node.options.get("on_host") is False for node in self.nodes)


def selected_columns(names: Iterable[str], by_tag: bool, inputs: Iterable[str]) -> tuple[str, ...]:
    """Return the columns of a selector. A selector that is empty, or that selects by tag, took the node's inputs."""
    named = list(names)
    return tuple(dict.fromkeys([*named, *(inputs if by_tag or not named else ())]))


def operator_name(module: str, name: str) -> str:
    return name if module.startswith(("nvtabular.", "merlin.dag.")) else f"{module}.{name}"
