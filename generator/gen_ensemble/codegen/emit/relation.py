"""What a plan node becomes in the graph: rows, and ways to get their columns.

A column is emitted when something first asks for it, so what nothing reads is never compiled and never sent.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from gen_ensemble.codegen.calls import without_filler
from gen_ensemble.codegen.column import Column, Encoding, RowSpace
from gen_ensemble.codegen.features import BoundEncoder
from gen_ensemble.codegen.graph import Graph, Value
from gen_ensemble.codegen.indexes.pairs import Pairs
from gen_ensemble.codegen.model_interface import Connected
from gen_ensemble.codegen.probes import expose
from gen_ensemble.codegen.request import Request
from gen_ensemble.codegen.resolver import Resolver
from gen_ensemble.codegen.tables.candidates import Candidates
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.codegen.tables.lookups import JoinedTables
from gen_ensemble.data.columns import Array, Field, TypeHint
from gen_ensemble.errors import Key, SpecError
from gen_ensemble.ir.artifacts import Metric
from gen_ensemble.ir.expressions.tree import Tree
from gen_ensemble.runtime.ensemble import Tensors


@dataclass(frozen=True)
class ModelOutputs:
    model: Connected
    # By the model's own name. Each may end in a filler row, since a model is never called on no rows.
    values: Mapping[str, Value]
    # Names for the columns of an output that holds several scores side by side.
    labels: Mapping[str, tuple[str, int]]

    def as_observed(self) -> dict[str, Value]:
        """A ranking needs sizes that the model's file may leave open, and takes them from the sample."""
        outputs = dict(self.values)
        for name, shape in self.model.observed.items():
            values = outputs[name]
            if len(shape) == len(values.shape) and shape != values.shape:
                message = f"the model's {name} has another shape than it had for the sample"
                reshaped = values.op("Reshape", values.size().append(list(shape[1:])), label=message)
                outputs[name] = reshaped.shaped(*shape)
        return outputs

    def with_values(self, values: Mapping[str, Value]) -> ModelOutputs:
        """Returns the outputs for other rows than the model's."""
        labels = {label: target for label, target in self.labels.items() if target[0] in values}
        return ModelOutputs(replace(self.model, observed={}), values, labels)


def gather_output(values: Value, rows: RowSpace, index: Value) -> Value:
    return without_filler(values, rows).take(index).shaped(-1, *values.shape[1:])


@dataclass(frozen=True)
class TowerOutput:
    model: Connected
    vector: Value


@dataclass(frozen=True)
class ScoredItems:
    """The items of a model that scores them all."""

    output: str
    # The output that holds each score's code, where the model has ranked already.
    ids_output: str | None
    encoding: Encoding | None
    # The raw id at each position, unless the position is the id, and how ids are sent.
    ids: Array | None
    id_field: Field
    # Whether only the best-scored items became pairs.
    is_limited: bool


@dataclass(frozen=True)
class Retrieval:
    """What the sources did, as far as later nodes, `expected` and `verify` need it."""

    users: RowSpace
    pairs: Pairs
    candidates: Candidates
    request: Request
    request_tables: JoinedTables
    # The query model of each source that searches.
    towers: Mapping[str, Connected]
    # For each source that searches, a way to get the ids and vectors just as its file or item model gave them.
    original_vectors: Mapping[str, Callable[[], tuple[Array, Array, Metric]]]
    # The sources whose `k` may leave items out, each with the number of items that it searches, if it does search.
    cut_short: Mapping[str, int | None]
    # The sources that give no similarity.
    list_sources: Collection[str]

    @property
    def catalog(self) -> Catalog:
        return self.candidates.catalog

    @property
    def graph(self) -> Graph:
        return self.request.graph


@dataclass(frozen=True)
class UserItemPairs:
    """Says of rows that each is a user and an item. A user's pairs are consecutive."""

    users: RowSpace
    # Each pair's user, as a 1-D number, and its item, as a row of the catalog.
    owners: Column
    items: Column
    # It gives the item's columns, unless nothing will ask for one.
    candidates: Candidates | None
    # The most users in a request and the reason for it, unless any number will do.
    max_users: tuple[int, str] | None
    origin: Retrieval | ScoredItems
    # How many pairs each user has, if all have the same.
    width: int | None = None


@dataclass(frozen=True, eq=False)
class Relation:
    raw: Resolver
    request: Request
    # The tables that are joined to the request's own rows.
    request_tables: JoinedTables
    # The raw columns that tables supply, which a model may take beside the features.
    table_columns: Collection[str]
    # It returns the tensors from which these rows can be computed at build time.
    sample: Callable[..., Tensors]
    max_rows: int
    # They are unknown until a model has read its features, since an encoder may drop or group rows.
    rows: RowSpace | None = None
    features: BoundEncoder | None = None
    # The stage under which its features are exposed.
    features_label: str = ""
    outputs: ModelOutputs | None = None
    towers: Mapping[str, TowerOutput] = field(default_factory=dict)
    # Similarities, and the scores and ranks of earlier rankings.
    computed: Mapping[str, Column] = field(default_factory=dict)
    pairs: UserItemPairs | None = None
    # A filter does not drop rows here. It leaves conditions, or a 1-D mask, that the next ranking obeys.
    conditions: tuple[Tree, ...] = ()
    allowed: Value | None = None
    # Whether its rows are only some of those that `raw` gives, as after a ranking.
    is_subset: bool = False

    @property
    def known_rows(self) -> RowSpace:
        assert self.rows, "no node below has decided the rows"
        return self.rows

    def model_input(self, name: str, hint: TypeHint, key: Key) -> Column:
        """Returns a feature, or else the computed or raw column of that name."""
        is_feature = self.features is not None and name in self.features.outputs
        if self.is_subset and name in self.computed and not is_feature:
            return self.computed[name]
        if self.features is None or (not is_feature and name in self.table_columns):
            return self.converted_column(name, hint)
        column = self._on_own_rows(self.features.column(name, key, self.raw))
        expose(self.features_label, name, column)
        return column

    def converted_column(self, name: str, hint: TypeHint) -> Column:
        """Returns a raw column in the type that its reader takes."""
        return self._on_own_rows(self.raw.broadcast(self.raw.column(name, hint)))

    def raw_column(self, name: str, key: Key) -> Column:
        """Returns a raw column in the type that it arrives in. `key` is where the spec asks for it."""
        rows = self.known_rows
        sent = self.request.fields.get(name)
        if sent and not sent.per_row:
            shared = self.request.shared(sent).reshape(1, -1)
            repeated = shared.op("Expand", rows.count.append([1])).reshape(-1, *sent.inner)
            return Column(repeated, rows, inner=sent.inner)
        try:
            column = self.raw.as_sent(name, TypeHint())
        except SpecError as error:
            raise SpecError.of(replace(problem, key=problem.key or key) for problem in error.problems) from error
        return column.within(rows)

    def scalar_column(self, name: str, key: Key) -> Column:
        column = self.raw_column(name, key)
        if column.offsets or column.inner != (1,):
            raise SpecError(f"{name} is a list, and each candidate needs a single value here", key=key)
        return column

    def _on_own_rows(self, column: Column) -> Column:
        return column.within(self.rows) if self.is_subset else column
