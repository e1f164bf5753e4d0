"""Walks a saved workflow from its outputs, so that only what they need is compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gen_ensemble.columns import DType, storage
from gen_ensemble.errors import Error, listing
from gen_ensemble.graph.column import Column, Encoding
from gen_ensemble.graph.request import Request, Wanted
from gen_ensemble.workflow.pickled import saved_type
from gen_ensemble.workflow.saved import Declared, Node, Workflow
from gen_ensemble.workflow.tables import Stored, read_stored

Lower = Callable[["Site", str], Column]


@dataclass(frozen=True)
class Operator:
    lower: Lower
    summary: str


OPERATORS: dict[str, Operator] = {}


def operator(*names: str) -> Callable[[Lower], Lower]:
    """Register a function that computes one output column. Its docstring goes into the manual."""

    def register(lower: Lower) -> Lower:
        OPERATORS.update(dict.fromkeys(names, Operator(lower, " ".join((lower.__doc__ or "").split()))))
        return lower

    return register


@dataclass
class Lowering:
    workflow: Workflow
    request: Request
    drop_rows: bool
    hash: str | None
    # Intended differences from NVTabular's offline transform.
    differences: dict[str, None] = field(default_factory=dict)
    encodings: list[Encoding] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._columns: dict[tuple[Node, str, Site | None], Column] = {}
        self.stored = functools.cache(functools.partial(read_stored, self.workflow.folder))

    def output(self, name: str) -> Column:
        return self.column(self.workflow.output, name, None)

    def column(self, node: Node, name: str, outer: Site | None) -> Column:
        key = node, name, outer
        if key not in self._columns:
            site = Site(self, node, outer)
            if node.operator not in OPERATORS:
                raise site.error("this operator cannot be compiled", "Serve only columns that do not need it.")
            try:
                self._columns[key] = OPERATORS[node.operator].lower(site, name)
            except KeyError as error:
                raise site.error(
                    f"the saved operator holds no {error}", "Fit the workflow before saving it."
                ) from error
        return self._columns[key]


@dataclass(frozen=True, eq=False)
class Site:
    """One node of the workflow, as its lowering function sees it."""

    lowering: Lowering
    node: Node
    # The Subgraph that this node lies in.
    outer: Site | None

    def __getitem__(self, option: str) -> Any:
        return self.node.options[option]

    def get(self, option: str, default: Any = None) -> Any:
        value = self.node.options.get(option)
        return default if value is None else value

    def dtype(self, option: str, default: DType) -> DType:
        if self.get(option) is None:
            return default
        name = saved_type(self[option])
        if name is None or storage(name).kind not in "iuf":
            raise self.error(f"its {option}, {self[option]}, is not a number type")
        return storage(name)

    def input(self, name: str) -> Column:
        for node in (*self.node.parents, *self.node.dependencies):
            if name in node.outputs:
                return self.lowering.column(node, name, self.outer)
        if self.outer:
            return self.outer.input(name)
        declared = self.node.inputs[name]
        return self.lowering.request.column(name, Wanted(declared.type, declared.is_list))

    def numbers(self, name: str) -> Column:
        column = self.input(name)
        if column.type in ("string", "timestamp"):
            raise self.error(f"it needs numbers, but {name} is a {column.type}")
        return column

    def stored(self, name: str, hint: str = "") -> Stored:
        return self.lowering.stored(self.node.files[name], hint)

    def differs(self, difference: str) -> None:
        self.lowering.differences[f"{self}: {difference}"] = None

    def error(self, cause: str, remedy: str = "") -> Error:
        return Error(f"{self}: {cause}", remedy, where=self.lowering.workflow.folder)

    def __str__(self) -> str:
        return f"{self.node.operator}({listing(self.node.selected, 6)})"


def declared_inputs(node: Node) -> dict[str, Declared]:
    """The columns that a workflow reads from its input, needed or not."""
    found: dict[str, Declared] = {}
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        upstream = (*node.parents, *node.dependencies)
        found |= {n: d for n, d in node.inputs.items() if not any(n in other.outputs for other in upstream)}
        pending += [other for other in upstream if other not in seen]
        seen.update(upstream)
    return found
