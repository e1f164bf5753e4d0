"""The logical plan: an immutable graph of relational nodes that says what a pipeline computes, and not how.

Every node gives rows and columns. A row has up to three kinds of column, whose names may coincide:

- raw columns, from the request or a table, which rules and `keep` read;
- features, from an encoder, which models read;
- computed columns, such as a model's output, a similarity or an earlier ranking's score, which formulas read first.

A node's `label` names the stage under which tools can ask a built repository for that node's columns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

from gen_ensemble.data.columns import Array
from gen_ensemble.errors import Key
from gen_ensemble.ir.artifacts import ColumnTypes, Encoder, Metric, ModelAdapter, NeighborFile, TableSource, VectorFile
from gen_ensemble.ir.expressions.tree import Tree
from gen_ensemble.ir.suppliers import Supplier, columns_of
from gen_ensemble.repository.stages import MODEL, RANKED

N = TypeVar("N", bound="PlanNode")


@dataclass(frozen=True, eq=False)
class PlanNode:
    """Nodes are compared by identity, so one that has several parents is computed once."""

    @property
    def children(self) -> list[PlanNode]:
        values = (getattr(self, attribute.name) for attribute in fields(self))
        flattened = (item for value in values for item in (value if isinstance(value, tuple) else [value]))
        return [item for item in flattened if isinstance(item, PlanNode)]

    def with_children(self: N, change: Callable[[PlanNode], PlanNode]) -> N:
        """Returns the node with each child changed, or itself if no child differs."""

        def changed(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            return change(value) if isinstance(value, PlanNode) else value

        result = replace(self, **{attribute.name: changed(getattr(self, attribute.name)) for attribute in fields(self)})
        return self if result.children == self.children else result

    def walk(self) -> Iterator[PlanNode]:
        """Yields this node and all below it, each once."""
        found: list[PlanNode] = [self]
        for node in found:
            yield node
            found += [child for child in dict.fromkeys(node.children) if child not in found]


@dataclass(frozen=True, eq=False)
class Input(PlanNode):
    """The request's rows. It has whatever raw column something reads and no table supplies."""

    max_rows: int
    # The spec key that a refusal of more rows names.
    limited_by: str = "serving.max_rows"


@dataclass(frozen=True, eq=False)
class Scan(PlanNode):
    """The rows of a table."""

    table: TableSource
    # Whether a feature that the table alone decides is computed at build time.
    precomputed: bool = False


@dataclass(frozen=True, eq=False)
class Join(PlanNode):
    """Adds raw columns: left joins of tables, each by its key, and features. Any of them may read the others."""

    input: PlanNode
    suppliers: tuple[Supplier, ...]
    # Whether a feature that one table alone decides is computed at build time.
    precomputed: bool = False


@dataclass(frozen=True, eq=False)
class Project(PlanNode):
    """Adds an encoder's features."""

    input: PlanNode
    encoder: Encoder
    label: str


@dataclass(frozen=True, eq=False)
class Predict(PlanNode):
    """Adds a model's outputs as computed columns."""

    input: PlanNode
    model: ModelAdapter
    label: str = MODEL


@dataclass(frozen=True, eq=False)
class Tower(PlanNode):
    """Adds one vector to each user or each item, for the source that searches with it."""

    input: PlanNode
    model: ModelAdapter
    source: str
    side: Literal["query", "item"]
    # The model's output that is the vector, where it has several.
    output: str | None = None


@dataclass(frozen=True, eq=False)
class CrossJoin(PlanNode):
    """Every pair of a user and an item. The pairs are never listed: a source picks some of them."""

    users: PlanNode
    catalog: PlanNode
    # It gets the catalog's ids, and refuses a file whose lists of them would be misread.
    check_ids: Callable[[Array], None] = lambda ids: None


@dataclass(frozen=True, eq=False)
class Filter(PlanNode):
    """Keeps the rows that meet every condition. Null counts as false."""

    input: PlanNode
    conditions: tuple[Tree, ...]
    # The whole condition as the spec has it, for messages.
    text: str
    key: Key = ("retrieve", "where")


@dataclass(frozen=True, eq=False)
class Exclude(PlanNode):
    """Drops the pairs whose item is in one of the user's list columns."""

    input: PlanNode
    columns: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class ScanVectors(PlanNode):
    """Item vectors from a file."""

    file: VectorFile


@dataclass(frozen=True, eq=False)
class CatalogVectors(PlanNode):
    """Item vectors from a list column of the catalog."""

    column: str


@dataclass(frozen=True)
class IvfIndex:
    lists: int | None = None
    probes: int | None = None


@dataclass(frozen=True, eq=False)
class CandidateSource(PlanNode):
    """Proposes some of each user's pairs, in order, and adds `NAME_rank` and `NAME_similarity`."""

    input: PlanNode
    name: str
    # Conditions that read those two columns, and so apply after its `k`.
    kept_if: tuple[Tree, ...] = field(default=(), kw_only=True)

    @property
    def columns(self) -> tuple[str, ...]:
        return (f"{self.name}_rank", f"{self.name}_similarity")

    @property
    def key(self) -> Key:
        return ("retrieve", "sources", self.name)


@dataclass(frozen=True, eq=False)
class Search(CandidateSource):
    """Keeps each user's `k` pairs whose item is nearest to the user's vector."""

    vectors: ScanVectors | CatalogVectors | Tower
    k: int
    # A file may state its own.
    metric: Metric = "dot"
    # None means an exact search.
    index: IvfIndex | None = None
    # The user's vector is a list column, or the mean vector of the items in a column. With neither, it is a tower's.
    query: str | None = None
    like: str | None = None


@dataclass(frozen=True, eq=False)
class Neighbors(CandidateSource):
    """Keeps each user's `k` pairs whose item has the highest sum of scores as a neighbour of the items in `like`."""

    file: NeighborFile
    like: str
    k: int


@dataclass(frozen=True, eq=False)
class Sort(CandidateSource):
    """Keeps each user's `k` pairs whose item has the highest value of an expression over the catalog."""

    by: Tree
    k: int


@dataclass(frozen=True, eq=False)
class Unnest(CandidateSource):
    """Keeps the pairs whose item is in the user's list column, or the first `k` of them. It has no similarity."""

    column: str
    k: int | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return (f"{self.name}_rank",)


@dataclass(frozen=True, eq=False)
class Union(PlanNode):
    """Each pair that any source proposes, once. These are the candidates."""

    sources: tuple[Search | Neighbors | Sort | Unnest, ...]
    # How many one request may have. `passes.request_size` fills in both.
    max_candidates: int | None = None
    max_users: int | None = None


@dataclass(frozen=True, eq=False)
class Unpivot(PlanNode):
    """Turns a model's score for every item into a pair for each row and item."""

    input: PlanNode
    # The request's column of item ids, whose vocabulary says which item a position stands for.
    item: str
    # The output that holds the scores, or a formula that reads it.
    score: str | None = None
    # The output that holds each score's item, where the model has ranked already.
    ids: str | None = None
    exclude_seen: bool = False
    # The tables and features that read the item.
    suppliers: tuple[Supplier, ...] = ()
    # If the ranking is by the output itself, only so many of a row's best items are needed.
    limit: int | None = None


@dataclass(frozen=True)
class Exploration:
    # The column whose value decides the noise.
    seed: str
    temperature: float


@dataclass(frozen=True, eq=False)
class TopK(PlanNode):
    """Keeps the best `k` rows of each user or group, or of all, and adds `NAME_score` and `NAME_rank`."""

    input: PlanNode
    k: int
    # A computed column or a formula. Without one, it is the model's only output, or else there is no score.
    score: str | None = None
    item: str | None = None
    group: str | None = None
    # By column, how many rows of one value a result may hold.
    caps: Mapping[str, int] = field(default_factory=dict)
    explore: Exploration | None = None
    name: str = "top_k"
    label: str = RANKED
    # By source, the positions from 1 of its first items.
    pins: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # The sources whose items fill up a short result, in order.
    fallbacks: tuple[str, ...] = ()
    # A shortlist passes the pins and the fallbacks on beside its best `k`, for a later ranking to place.
    is_shortlist: bool = False
    key: Key = ("top_k",)


@dataclass(frozen=True, eq=False)
class Select(PlanNode):
    """The response: a ranking, a model's outputs, or else features."""

    input: PlanNode
    features: tuple[str, ...] = ()
    # Raw columns to return beside those.
    keep: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class SelectCandidates(Select):
    """A response with a row for each candidate that a ranker would get, and its raw columns in `keep`."""

    # Whether the spec has a ranker. A feature or a condition that reads an unknown name then waits for its outputs.
    has_ranker: bool = False


@dataclass(frozen=True)
class Plan:
    name: str
    root: Select
    column_types: ColumnTypes
    # The file of request rows that models are tried on. Without one, rows are generated.
    sample: str | None = None

    def nodes(self, kind: type[N]) -> list[N]:
        return [node for node in self.root.walk() if isinstance(node, kind)]

    def rewritten(self, rule: Callable[[PlanNode], PlanNode]) -> Plan:
        """Applies a rule to each node, after its children. A node that has several parents stays shared."""
        done: dict[PlanNode, PlanNode] = {}

        def visit(node: PlanNode) -> PlanNode:
            if node not in done:
                done[node] = rule(node.with_children(visit))
            return done[node]

        return replace(self, root=self.root.with_children(visit))

    def replacing(self, old: PlanNode, new: PlanNode) -> Plan:
        """Returns the plan with `new` wherever `old` stood. `new` may contain `old`."""
        return self.rewritten(lambda node: new if node is old else node)


def cross_join_under(pairs: PlanNode) -> CrossJoin:
    """Returns the pairs that a source picks from, before any filter or join."""
    while isinstance(pairs, CandidateSource | Exclude | Filter | Join):
        pairs = pairs.input
    if not isinstance(pairs, CrossJoin):
        raise ValueError("a source must pick from a CrossJoin")
    return pairs


def catalog_parts(catalog: PlanNode) -> tuple[TableSource, list[Supplier]]:
    """Returns the catalog's own table, and what is joined to it."""
    match catalog:
        case Scan(table):
            return table, []
        case Join(below, suppliers):
            table, joined = catalog_parts(below)
            return table, [*joined, *suppliers]
        case Filter(below):
            return catalog_parts(below)
    raise ValueError("a catalog must be a Scan, with joins and filters")


def catalog_columns(catalog: PlanNode) -> list[str]:
    table, joined = catalog_parts(catalog)
    return [table.key, *columns_of([table, *joined])]
