"""`retrieve`: each user's candidates, as a row space below the users'."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gen_ensemble.codegen import facts
from gen_ensemble.codegen.calls import call_model
from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.emit.eligibility import Eligibility
from gen_ensemble.codegen.emit.id_lists import Lists
from gen_ensemble.codegen.emit.pairwise import PairRows, Pairwise
from gen_ensemble.codegen.emit.sources import Sources, View
from gen_ensemble.codegen.evaluate import Computation, evaluate
from gen_ensemble.codegen.expressions.compile import Finder
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.exact import Exact
from gen_ensemble.codegen.indexes.index import LARGEST, Vectors
from gen_ensemble.codegen.indexes.ivf import Ivf
from gen_ensemble.codegen.indexes.pairs import Pairs, first_of_each, union
from gen_ensemble.codegen.indexes.recall import tune_under_filters
from gen_ensemble.codegen.indexes.search import search
from gen_ensemble.codegen.kernels import ragged
from gen_ensemble.codegen.kernels.segments import Groups
from gen_ensemble.codegen.model_interface import Connected
from gen_ensemble.codegen.tables.candidates import Candidates, UserItemResolver
from gen_ensemble.data.columns import INT64, Array
from gen_ensemble.data.contract import ASIDE, SPLIT_IT
from gen_ensemble.errors import SpecError
from gen_ensemble.frontends.models import connect_model
from gen_ensemble.frontends.retrieval.vectors import Items, refuse_unknown_output, vector_of
from gen_ensemble.ir.expressions.tree import Tree
from gen_ensemble.repository.stages import CANDIDATES, FEATURES, QUERY, SOURCE
from gen_ensemble.runtime.ensemble import Tensors
from gen_ensemble.spec.retrieve import RetrieveSpec, SourceSpec
from gen_ensemble.spec.schema import Spec

_MOST_CANDIDATES = 65_536
# What the limit on users expects of a list that has no `k`. A request with more in all is told to split.
_USUAL_LIST = 64
_SAMPLE_PAIRS = 16


@dataclass(frozen=True)
class _Tower:
    model: Connected
    query: Value


class Retrieval:
    def __init__(self, spec: Spec, retrieve: RetrieveSpec, sources: Sources, folder: Path, scratch: Path) -> None:
        self._spec, self._retrieve, self.sources, self._graph = spec, retrieve, sources, sources.graph
        self._folder, self._scratch = folder, scratch
        self.items = Items(spec, retrieve, sources, folder, scratch)
        self.catalog, self.notes = self.items.catalog, self.items.notes
        self._most_users, self._most_candidates = _limits(retrieve, spec.serving.max_rows)
        if not sources.groups_rows:
            sources.request.limit(self._most_users, "retrieve.max_candidates")

        self.towers = {name: self._tower(name, one) for name, one in retrieve.sources.items() if one.model}
        self._lists = Lists(sources, self.catalog, self.notes)
        columns = {
            name: self._lists.read(one.column, ("retrieve", "sources", name, "column"))
            for name, one in retrieve.sources.items()
            if one.column
        }
        self.users = self._find_users(list(columns.values()))
        self._sides = sides = UserItemResolver(sources.raw, self.catalog)
        self.known = [*self.catalog.columns, *sources.known]
        self.eligible = Eligibility(retrieve.where, sides, self.users, self.known)
        unwanted = [self._lists.read(name, ("retrieve", "exclude", at)) for at, name in enumerate(retrieve.exclude)]
        excluded = [self._lists.pairs(one, self.users) for one in unwanted]
        self._excluded = union(excluded)[0] if len(excluded) > 1 else next(iter(excluded), None)

        # The sources whose `k` may leave items out, each with the number of items that it searches, if it does search.
        self.cut_short: dict[str, int | None] = {}
        proposed, similarities = {}, {}
        for name, source in retrieve.sources.items():
            if name in columns:
                proposed[name] = self._from_list(columns[name], source.k)
                if source.k and source.k < self.eligible.listed.sum():
                    self.cut_short[name] = None
            else:
                proposed[name], similarities[name] = self._from_search(name, source)
                if source.index.ivf:  # its proposals need not be the nearest, so only these show a wrong vector
                    self._graph.output(f"{ASIDE}{name}_similarity", similarities[name], [-1])
            self._watch(f"{SOURCE} {name}", proposed[name], similarities.get(name))
        self.pairs, places = union(list(proposed.values()))
        self._watch(CANDIDATES, self.pairs)
        self.candidates = Candidates(sides, self._space())
        rows, own = self.candidates.rows, dict(zip(proposed, places, strict=True))
        self.similarities = {
            f"{name}_similarity": Column(
                ragged.scatter(rows.count, own[name], one, "none", math.nan).unsqueeze(1), rows
            )
            for name, one in similarities.items()
        }
        raw = [*self.catalog.columns, *sources.raw.suppliers]
        self.view = View(self.candidates, raw, FEATURES, self._sample, self._most_candidates)

    def _tower(self, name: str, source: SourceSpec) -> _Tower:
        spec, sources, place = self._spec, self.sources, ("retrieve", "sources", name, "model")
        assert source.model
        step, label = f"{spec.name}_query_{name}", f"{QUERY} {name}"
        model = connect_model(source.model, step, place, spec, sources, sources.view, self._folder, self._scratch)
        results = call_model(f"{QUERY}_{name}", model.step, model.inputs, spec.serving.fuse, model.sent_shapes)
        query = vector_of(model, results, source.output, place)
        self._graph.watched[label][QUERY] = {"values": query.name}
        self.notes += [f"The model of {name}: {note}" for note in model.notes]
        if self.catalog.item in sources.request.origins(Column(query, model.rows)) and not model.rows.keys:
            self.notes.append(
                f"The model of {name} reads {self.catalog.item}, so each request must carry one. Merlin's "
                "`Tags.USER_ID` selects every id: if that was the cause, train again without the item's."
            )
        return _Tower(model, query)

    def _find_users(self, lists: Sequence[Column]) -> RowSpace:
        """The towers' rows. Without one, the workflow's groups or the request's rows."""
        if not self.towers:
            return self.sources.groups() or lists[0].rows
        (first, tower), *others = self.towers.items()
        for name, other in others:
            if other.model.rows.count is not tower.model.rows.count:
                cause = f"the workflow drops or groups rows differently for this model and that of {first}"
                raise SpecError(cause, "Feed both from the same branch.", key=("retrieve", "sources", name, "model"))
        return tower.model.rows

    def _from_list(self, column: Column, k: int | None) -> Pairs:
        pairs = self._lists.pairs(column, self.users)
        if not self.eligible.listed.all():
            pairs = pairs.where(self._graph.constant(self.eligible.listed).take(pairs.items))
        if holds := self.eligible.holds(pairs.users, pairs.items):
            pairs = pairs.where(holds)
        if self._excluded:
            pairs = pairs.without(self._excluded)
        return first_of_each(pairs, self.users.count, k) if k else pairs

    def _from_search(self, name: str, source: SourceSpec) -> tuple[Pairs, Value]:
        query, eligible = self.towers[name].query, self.eligible
        codes = eligible.codes if eligible.reads_the_request else None
        vectors = self.items.vectors(name, source, query.shape[1], eligible.listed, codes)
        models = [model for model in (self.towers[name].model, self.items.models.get(name)) if model]
        refuse_unknown_output(source.output, models, ("retrieve", "sources", name, "output"))
        if vectors is None:
            cause = "`where` leaves none of its items"
            raise SpecError(cause, "Remove the source, or change `where`.", key=("retrieve", "sources", name))
        assert source.k
        if source.k < len(vectors.rows):
            self.cut_short[name] = len(vectors.rows)
        allows = eligible.allows if eligible.reads_the_request else None
        find = functools.partial(
            search, metric=vectors.metric, queries=query, k=source.k, excluded=self._excluded, allows=allows
        )
        if (ivf := source.index.ivf) is None:
            return find(Exact(vectors))
        each = 1 if facts.one_at_a_time(self._graph.facts([query.name])) else self._most_users
        requests = self.sources.samples(256, each)
        index = Ivf(vectors, ivf.lists, ivf.probes, _queries(query, vectors, requests), source.k)
        recall = None
        if allows or self._excluded:
            recall = tune_under_filters(index, Exact(vectors), find, requests, may_probe_more=ivf.probes is None)
        measured_on = "the sample" if self._spec.sample else "generated requests"
        if recall is not None:
            measured_on += ", under `exclude` and `where`"
        elif allows or self._excluded:
            measured_on += ", without the filters, which leave those users no item"
        self.notes.append(
            f"The source {name} probes {index.probes:,} of {index.lists:,} lists. Its recall against exact search is "
            f"{index.recall(source.k) if recall is None else recall:.3f} on {measured_on}."
        )
        return find(index)

    def _watch(self, stage: str, pairs: Pairs, similarity: Value | None = None) -> None:
        values = {"user": pairs.users, "item": pairs.items, "similarity": similarity}
        self._graph.watched[stage] |= {name: {"values": one.name} for name, one in values.items() if one}

    def _space(self) -> Column:
        """Each candidate's row of the catalogue."""
        count = self.pairs.users.size()
        if not all(source.k for source in self._retrieve.sources.values()):
            message = f"a request has at most {self._most_candidates} candidates (retrieve.max_candidates){SPLIT_IT}"
            count = count.unless(count > self._most_candidates, message)
        rows = RowSpace(count, self._most_candidates, self.users, self.pairs.users, is_sequence=False)
        return Column(self.pairs.items.unsqueeze(1), rows)

    def _sample(self, generated: bool = False) -> Tensors:
        """With made-up candidates, since the filters may leave a sample none."""
        request = self.sources.sample(generated, 1 if facts.one_at_a_time(self._graph.facts()) else self._most_users)
        users = int(evaluate([self.users.count], request)[0][0])
        count = min(_SAMPLE_PAIRS, self._most_candidates) if users else 0
        listed = np.flatnonzero(self.eligible.listed)
        items = listed[np.linspace(0, len(listed) - 1, count).astype(INT64)]
        return request | {
            self.pairs.users.name: np.arange(count) * min(users, count) // max(count, 1),
            self.pairs.items.name: items,
        }

    def formulas(
        self, rows: RowSpace, hidden: Collection[str] = ()
    ) -> Callable[[Tree, Finder, Mapping[Tree, Column]], Column]:
        """Compiles expressions for the candidates in `rows`. `hidden` names mean something other than raw columns."""
        shared = [name for name, field in self.sources.request.fields.items() if not field.per_row]
        names = set(self.known) - {*hidden, *shared, *self.catalog.late_columns}
        pairwise = Pairwise(self._sides, self.users, names, moves_numbers=False)
        users, items = self._owners(rows), self.candidates.items.within(rows)
        return lambda tree, find, computed: pairwise.compile(tree, PairRows(users, items, find, computed))

    def _owners(self, rows: RowSpace) -> Value:
        """1-D: the user of each of these candidates."""
        return replace(self.candidates.items, values=self.pairs.users).within(rows).values

    def groups(self, rows: RowSpace, scored: Sequence[Value]) -> Groups:
        """Each user's share of the rows that are ranked. `scored` are the values that they are ranked by."""
        graph, most, why = self._graph, self._most_users, "retrieve.max_candidates"
        if facts.one_at_a_time(graph.facts(one.name for one in (*scored, rows.count))):
            most, why = 1, "a model takes one for each call"
        count = self.users.count
        if most < self.sources.request.max_rows:
            count = count.unless(count > most, f"a request holds at most {most} users ({why}){SPLIT_IT}")
        owners = self._owners(rows)
        sizes = ragged.scatter(count, owners, owners * 0 + 1, "add")
        graph.note(sizes, facts.Limited(most))
        return Groups(owners, sizes)


def _queries(query: Value, vectors: Vectors, requests: Sequence[Tensors]) -> Array:
    queries = np.concatenate([one for (one,) in map(Computation([query]), requests)])
    queries = queries[(np.abs(queries) <= LARGEST).all(axis=1)]
    if vectors.metric == "cosine":
        return queries / np.maximum(np.linalg.norm(queries, axis=1, keepdims=True), np.finfo(queries.dtype).tiny)
    return queries


def _limits(retrieve: RetrieveSpec, max_rows: int) -> tuple[int, int]:
    """The most users and the most candidates in a request. An ensemble cannot loop, so the ranker takes all."""
    ks = [source.k for source in retrieve.sources.values()]
    sure, each = sum(filter(None, ks)), sum(k or _USUAL_LIST for k in ks)
    most = retrieve.max_candidates or max(_MOST_CANDIDATES, each)
    if most < sure:
        cause = f"one user alone may have {sure:,}"
        raise SpecError(cause, "Raise it, or lower the sources' `k`.", key=("retrieve", "max_candidates"))
    users = min(max(most // each, 1), max_rows)
    return users, users * each if all(ks) else most
