"""Walks a saved workflow from its outputs, so that only what they need is compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gen_ensemble.codegen.column import Column, Encoding, RowSpace, common_rows
from gen_ensemble.codegen.resolver import Resolver
from gen_ensemble.data.columns import INT64, DType, TypeHint, default_marker, storage
from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.frontends.nvtabular.codes import with_codes
from gen_ensemble.frontends.nvtabular.pickled import saved_type
from gen_ensemble.frontends.nvtabular.saved import Era, Node, Traits, Workflow
from gen_ensemble.frontends.nvtabular.tables import FittedTable, read_stored
from gen_ensemble.frontends.nvtabular.untranslated import Untranslated
from gen_ensemble.frontends.nvtabular.user_code import labels

T = TypeVar("T")
Lower = Callable[["Site", str], Column]
ChangeRows = Callable[["Site"], RowSpace | None]
# Stands for every operator that is not NVTabular's own.
CUSTOM = "your own operators"


@dataclass(frozen=True)
class Operator:
    lower: Lower
    summary: str
    # NVTabular's own passes on the columns that it was given but does not declare.
    leaks: bool
    # The rows that it leaves, or None where they are those that it got.
    rows: ChangeRows | None
    # Whether a row's result depends on that row alone, so that a table's rows can be computed at build time.
    row_wise: bool


@dataclass(eq=False)
class Lowering:
    workflow: Workflow
    operators: Mapping[str, Operator]
    resolver: Resolver
    drop_rows: bool
    hash: str | None
    feeds_model: bool
    functions: Mapping[str, str | dict[str, str]]
    # What the spec, and what the sample, tell of a request column.
    traits: Callable[[str], tuple[Traits, Traits]]
    # Only the tensors are wanted, so what cannot be compiled becomes a placeholder.
    planning: bool = False
    # By operator and output: what became of the user functions that are needed and that the spec does not give.
    translations: dict[tuple[Node, str], str] = field(default_factory=dict)
    missing: dict[tuple[Node, str], Untranslated] = field(default_factory=dict)
    # For each output so far, its intended differences from NVTabular's offline transform.
    differences: dict[str, list[str]] = field(default_factory=dict)
    encodings: list[Encoding] = field(default_factory=list)
    # The categories that a Groupby sorts in an order of their own, by the name that they have there.
    orders: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    # The functions in which pandas may have taken integers through floats.
    may_round: set[Node] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._done: dict[object, tuple[Any, list[str]]] = {}
        self.noted: list[str] = []
        # The differences that the NVTabular engine has too.
        self.reproduced: set[str] = set()
        # What the workflow leaves open, and how it was settled.
        self.assumed: dict[str, None] = {}
        self.labels = labels(self.workflow)
        self._site: Callable[..., Site] = functools.cache(functools.partial(Site, self))
        self.stored = functools.cache(functools.partial(read_stored, self.workflow.folder))

    def site(self, node: Node, outer: Site | None, resolver: Resolver) -> Site:
        """What is grouped is the request's events, whichever rows are served."""
        if node.operator == "Groupby" and resolver is not self.resolver:
            return self._for_the_request(node, outer)
        return self._site(node, outer, resolver)

    def _for_the_request(self, node: Node, outer: Site | None) -> Site:
        return self._site(node, outer and self._for_the_request(outer.node, outer.outer), self.resolver)

    def output(self, name: str, resolver: Resolver | None = None) -> Column:
        """Default: for the request's rows."""
        self.noted, resolver = [], resolver or self.resolver
        column = resolver.broadcast(self.site(self.workflow.output, None, resolver).output(name))
        if self.noted:
            self.differences[name] = list(dict.fromkeys(self.noted))
        return column

    @property
    def compiled(self) -> list[Node]:
        return [
            key[0].node for key in self._done if isinstance(key, tuple) and isinstance(key[1], str) and len(key) == 2
        ]

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """Compute something once, but pass its intended differences to everything that uses it."""
        if key not in self._done:
            outer, self.noted = self.noted, []
            try:
                self._done[key] = compute(), list(dict.fromkeys(self.noted))
            finally:
                self.noted = outer
        result: T = self._done[key][0]
        self.noted += self._done[key][1]
        return result


@dataclass(frozen=True, eq=False)
class Site:
    """One node of the workflow, as its lowering function sees it."""

    lowering: Lowering
    node: Node
    # The Subgraph that this node lies in.
    outer: Site | None
    resolver: Resolver
    # The columns that it has asked for so far.
    _read: dict[str, Column] = field(default_factory=dict)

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

    def once(self, compute: Callable[[Site], T]) -> T:
        return self.lowering.once((self, compute), lambda: compute(self))

    def output(self, name: str) -> Column:
        return self.lowering.once((self, name), lambda: self._lower(name))

    def _lower(self, name: str) -> Column:
        registered = self.lowering.operators.get(CUSTOM if "." in self.node.operator else self.node.operator)
        try:
            if registered is None:
                raise self.error(
                    "this operator cannot be compiled", "Leave its columns out, or use `engine: nvtabular`."
                )
            if name not in self.node.outputs and not registered.rows:
                return self.input(name)
            return with_codes(self.node, name, registered.lower(self, name), self._read)
        except KeyError as error:
            raise self.error(f"the saved operator holds no {error}", "Fit the workflow before saving it.") from error
        except Error as error:
            if not self.lowering.planning or isinstance(error, SpecError):
                raise
            return with_codes(self.node, name, self.placeholder(name, self.output_rows()), self._read)

    def placeholder(self, name: str, rows: RowSpace | None = None) -> Column:
        """A column of the saved type, which may depend on every input. It is never computed."""
        names = [*self.node.selected, *(name for node in self.node.dependencies for name in node.outputs)]
        read = list(self._aligned(names, at_build=False).values())
        declared, graph = self.node.outputs[name], self.resolver.graph
        if declared.type is None:
            raise self.error(f"the type of {name} was not saved", "Give the operator a `dtype`, and fit again.")
        label, dtype = f"unknown:{len(graph.declared)}", storage(declared.type)
        values, marker = graph.input(label, dtype, [-1]), None if dtype.kind == "f" else default_marker(dtype)
        offsets = graph.input(f"{label}:offsets", INT64, [-1]) if declared.is_list else None
        null = None if marker is None else values.equals(marker)
        return Column(values, rows or read[0].rows, offsets, null, timestamp=declared.type == "timestamp")

    def at(self, node: Node, outer: Site | None) -> Site:
        """Another node, for the same rows."""
        return self.lowering.site(node, outer, self.resolver)

    def _upstream(self, nodes: Iterable[Node]) -> list[Site]:
        return [self.at(node, self.outer) for node in nodes]

    def _yields(self, name: str) -> bool:
        """From 23.04, a column can flow out of an operator that does not declare it."""
        registered = self.lowering.operators.get(self.node.operator)
        if name in self.node.outputs or not (registered and registered.leaks):
            return name in self.node.outputs
        upstream = self._upstream(self.node.upstream)
        return self.lowering.once((self, "yields", name), lambda: any(site._yields(name) for site in upstream))

    def _offer(self, name: str, era: Era) -> Site | None:
        """The branch from which that release takes the column."""
        offers = [site for site in self._upstream(self.node.upstream) if site._yields(name)]
        if era is Era.DECLARED_ONLY:
            offers = [site for site in offers if name in site.node.outputs]
        if not offers:
            return None
        return offers[-1] if era is Era.LAST_BRANCH else offers[0]

    def input(self, name: str) -> Column:
        return self.inputs([name])[0]

    def inputs(self, names: Iterable[str], may_refuse: bool = False) -> list[Column]:
        """Returns columns that are used together, on the fewest rows over which this operator can be computed."""
        names = list(names)
        columns = self._aligned(names, self._is_row_wise and not may_refuse)
        if columns:
            common_rows(columns)
        return [columns[name] for name in names]

    def _aligned(self, names: Iterable[str], at_build: bool) -> dict[str, Column]:
        names = list(names)
        columns = self.resolver.aligned([self.unplaced_input(name) for name in names], at_build)
        self._read.update(zip(names, columns, strict=True))
        return dict(zip(names, columns, strict=True))

    @property
    def _is_row_wise(self) -> bool:
        registered = self.lowering.operators.get(self.node.operator)
        return registered is None or (registered.row_wise and not (registered.rows and self.lowering.drop_rows))

    def unplaced_input(self, name: str) -> Column:
        """Returns an input on the rows where it was made, which may be a table's."""
        workflow = self.lowering.workflow
        offers = dict.fromkeys(self._offer(name, era) for era in workflow.eras)
        column, *others = (self._input_from(offer, name) for offer in offers)
        if any(other.values is not column.values for other in others):
            raise Error(
                f"several branches offer {name} to {self}. Which one wins depends on NVTabular's release, "
                f"and {workflow.versions.get('nvtabular')!r} names none",
                'Write the release that fitted the workflow there, as in "nvtabular": "23.08.00".',
                where=workflow.folder / "metadata.json",
            )
        return column

    def _input_from(self, chosen: Site | None, name: str) -> Column:
        if chosen is None and self.outer:
            return self.outer.unplaced_input(name)
        if chosen is None:
            declared = self.node.inputs[name]
            # Stored keys are matched by value, so their type is only the default for sending the column.
            kind = None if name in self.lowering.workflow.proven else declared.type
            return self.resolver.column(name, TypeHint(kind, declared.is_list))
        column = chosen.output(name)
        if chosen.node in self.node.parents or self.node.operator == "ConcatColumns" or column.rows.position:
            return column
        rows = self.input_rows()
        if rows is None or rows.position is None:
            return column
        self.differs(f"NVTabular pairs {name} with the wrong rows once some are dropped; here each row keeps its own")
        return column.within(rows)

    def input_rows(self) -> RowSpace | None:
        """The rows that arrive here. None if they are the request's own."""
        if self.node.parents:
            return self._upstream(self.node.parents)[0].output_rows()
        return self.outer.input_rows() if self.outer else None

    def output_rows(self) -> RowSpace | None:
        registered = self.lowering.operators.get(self.node.operator)
        return (self.once(registered.rows) if registered and registered.rows else None) or self.input_rows()

    def numbers(self, name: str) -> Column:
        column = self.input(name)
        if column.type in ("string", "timestamp"):
            raise self.error(f"it needs numbers, but {name} is a {column.type}")
        return column

    def scalars(self, names: Iterable[str]) -> list[Column]:
        names = list(names)
        columns = self.inputs(names)
        for name, column in zip(names, columns, strict=True):
            if column.offsets:
                raise self.error(f"{name} is a list, and a single value is needed")
        return columns

    def stored(self, name: str, hint: str = "") -> FittedTable:
        return self.lowering.stored(self.node.files[name], hint)

    def differs(self, difference: str, reproduced: bool = False) -> None:
        self.lowering.noted.append(f"{self}: {difference}.")
        if reproduced:
            self.lowering.reproduced.add(self.lowering.noted[-1])

    def assumes(self, fact: str) -> None:
        """Tell the user of something that the workflow leaves open, and that decides answers."""
        self.lowering.assumed[f"{self}: {fact}."] = None

    def error(self, cause: str, remedy: str = "") -> Error:
        return Error(f"{self}: {cause}", remedy, where=self.lowering.workflow.folder)

    def __str__(self) -> str:
        return f"{self.node.operator}({listing(self.node.selected, 6)})"
