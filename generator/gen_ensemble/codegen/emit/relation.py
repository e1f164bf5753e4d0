"""What a plan node becomes in the graph: rows, and ways to get their columns.

A column is emitted when something first asks for it, so what nothing reads is never compiled and never sent.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gen_ensemble.codegen.calls import without_filler
from gen_ensemble.codegen.column import Column, Encoding, RowSpace
from gen_ensemble.codegen.emit.computed import ComputedColumns, noted
from gen_ensemble.codegen.emit.pairwise import PairRows, Pairwise
from gen_ensemble.codegen.expressions.compile import Finder, compile_tree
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
from gen_ensemble.errors import Key, SpecError, located_at
from gen_ensemble.ir.artifacts import Metric
from gen_ensemble.ir.expressions.tree import Tree
from gen_ensemble.ir.suppliers import Feature, columns_of, depending_on, features_among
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

    def columns(self) -> dict[str, Column]:
        """Returns each output, and each label of a wider one, that is one value for each row."""
        rows = self.model.rows
        outputs = self.as_observed()
        values = {name: output for name, output in outputs.items() if all(size == 1 for size in output.shape[1:])}
        values |= {label: outputs[name].slice(place, place + 1, axis=1) for label, (name, place) in self.labels.items()}
        return {
            name: Column(output.slice(0, rows.count).reshape(-1, 1).shaped(-1, 1), rows)
            for name, output in values.items()
        }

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
    # The rest is for `explain`. This takes a user's number, and gives the catalog's rows with their scores.
    scores_of: Callable[[Value], tuple[Value, Value]]
    seen: Pairs | None
    # Where every position became a pair: which of them stand for an item.
    is_item: Value | None = None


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
    # By source, the names of its columns.
    source_columns: Mapping[str, Sequence[str]]
    # Those columns, and a shortlist's, for all the candidates. A rank is 0 where it is null.
    found: Mapping[str, Column]
    # The numbers of the candidates that go on from a shortlist.
    shortlisted: Value | None = None

    def stand_ins(self, users: Array, items: Array, found: Mapping[str, Array]) -> Tensors:
        """Returns values that make these pairs the candidates, all shortlisted. `found` are some of their columns."""
        given = {self.pairs.users.name: users, self.pairs.items.name: items}
        for name, values in found.items():
            given[self.found[name].values.name] = values.astype(self.found[name].dtype).reshape(-1, 1)
        return given | ({self.shortlisted.name: np.arange(len(users))} if self.shortlisted else {})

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
    # The sources' columns, the models' outputs, and the scores and ranks of earlier rankings.
    computed: Mapping[str, Column] = field(default_factory=dict)
    pairs: UserItemPairs | None = None
    # The spec's features that mix a user and an item.
    pair_features: Sequence[Feature] = ()
    # The request's columns that the encoder, the sample or the spec tells of.
    described: Collection[str] = field(kw_only=True)
    # A filter does not drop rows here. It leaves conditions, or a 1-D mask, that the next ranking obeys.
    conditions: tuple[Tree, ...] = ()
    allowed: Value | None = None
    # Whether its rows are only some of those that `raw` gives, as after a ranking.
    is_subset: bool = False

    @property
    def known_rows(self) -> RowSpace:
        assert self.rows, "no node below has decided the rows"
        return self.rows

    @property
    def known_columns(self) -> list[str]:
        """The raw columns that an artifact or the spec tells of."""
        candidates = self.pairs and self.pairs.candidates
        of_items = candidates.catalog.columns if candidates else ()
        tables = self.request_tables
        return [*of_items, *tables.suppliers, *tables.keys, *self.request.fields, *self.described]

    @functools.cached_property
    def _own_features(self) -> list[Feature]:
        of_outputs = depending_on(self.computed, features_among(self.request_tables.features.values()))
        return [*self.pair_features, *of_outputs]

    @property
    def own_columns(self) -> list[str]:
        """The columns that exist only for these rows."""
        return list(dict.fromkeys([*self.computed, *columns_of(self._own_features)]))

    @functools.cached_property
    def resolver(self) -> Resolver:
        if not self.own_columns:
            return self.raw
        return ComputedColumns(self.raw, self.known_rows, self.computed, self._own_features, self.compile)

    def compile(
        self, tree: Tree, find: Finder, given: Mapping[Tree, Column] | None = None, hidden: Collection[str] = ()
    ) -> Column:
        """`given` are subtrees that the caller has computed. `hidden` names mean something other than raw columns."""
        pairs = self.pairs
        if not (pairs and pairs.candidates):
            return compile_tree(tree, find, given=given)
        shared = [name for name, sent in self.request.fields.items() if not sent.per_row]
        of_pairs = {*hidden, *shared, *self.own_columns, *pairs.candidates.late_columns}
        one_sided = set(self.known_columns) - of_pairs
        pairwise = Pairwise(pairs.candidates.sides, pairs.users, one_sided, moves_numbers=False)
        owners = pairs.owners.within(self.known_rows).values
        return pairwise.compile(tree, PairRows(owners, pairs.items.within(self.known_rows), find, given or {}))

    def model_input(self, name: str, hint: TypeHint, key: Key) -> Column:
        """Returns an encoder's output, or else the computed or raw column of that name."""
        features = self.features
        may_be_raw = features is None or features.lets_raw_columns_pass
        may_be_raw |= name in (*self.table_columns, *self.own_columns)
        if features is None or (may_be_raw and name not in features.outputs):
            return self.converted_column(name, hint)
        column = self._on_own_rows(features.column(name, hint, key, self.resolver))
        expose(self.features_label, name, column)
        return noted(f"encoded {name}", column)

    def converted_column(self, name: str, hint: TypeHint) -> Column:
        """Returns a raw column in the type that its reader takes."""
        return noted(name, self._on_own_rows(self.resolver.broadcast(self.resolver.column(name, hint))))

    def raw_column(self, name: str, key: Key) -> Column:
        """Returns a raw column in the type that it arrives in. `key` is where the spec asks for it."""
        rows = self.known_rows
        sent = self.request.fields.get(name)
        if sent and not sent.per_row:
            shared = self.request.shared(sent).reshape(1, -1)
            repeated = shared.op("Expand", rows.count.append([1])).reshape(-1, *sent.inner)
            return Column(repeated, rows, inner=sent.inner)
        with located_at(key):
            return noted(name, self.resolver.as_sent(name, TypeHint()).within(rows))

    def scalar_column(self, name: str, key: Key) -> Column:
        column = self.raw_column(name, key)
        if column.offsets or column.inner != (1,):
            raise SpecError(f"{name} is a list, and each candidate needs a single value here", key=key)
        return column

    def _on_own_rows(self, column: Column) -> Column:
        return column.within(self.rows) if self.is_subset else column
