"""Emits `Search` and `Unnest`: the pairs that one source proposes, among those that the filters leave."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gen_ensemble.codegen import facts
from gen_ensemble.codegen.column import RowSpace
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.eligibility import Eligibility
from gen_ensemble.codegen.emit.id_lists import IdLists
from gen_ensemble.codegen.emit.model import refuse_unknown_output
from gen_ensemble.codegen.emit.relation import TowerOutput
from gen_ensemble.codegen.evaluate import Computation
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.exact import Exact
from gen_ensemble.codegen.indexes.index import LARGEST, Vectors
from gen_ensemble.codegen.indexes.ivf import Ivf
from gen_ensemble.codegen.indexes.pairs import Pairs, first_of_each
from gen_ensemble.codegen.indexes.recall import tune_under_filters
from gen_ensemble.codegen.indexes.search import search
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.data.columns import FLOAT32, Array
from gen_ensemble.data.contract import ASIDE
from gen_ensemble.errors import Key, SpecError, listing
from gen_ensemble.ir import plan
from gen_ensemble.ir.artifacts import ItemVectors, Metric
from gen_ensemble.runtime.ensemble import Tensors

# An `ivf` index is tuned on at most this many of the sample's users.
_TUNING_USERS = 256


@dataclass(frozen=True)
class EligiblePairs:
    """The pairs that a source may pick from. They are never listed."""

    users: RowSpace
    max_users: int
    catalog: Catalog
    lists: IdLists
    eligibility: Eligibility
    excluded: Pairs | None


@dataclass(frozen=True)
class Proposals:
    pairs: Pairs
    # Whether `k` may leave eligible items out.
    is_cut_short: bool
    # These are set for a source that searches.
    similarity: Value | None = None
    searched_items: int | None = None
    original_vectors: Callable[[], tuple[Array, Array, Metric]] | None = None


def emit_unnest(context: EmitContext, node: plan.Unnest, eligible: EligiblePairs) -> Proposals:
    mask = eligible.eligibility.eligible_mask
    pairs = eligible.lists.pairs(eligible.lists.of_source(node), eligible.users)
    if not mask.all():
        pairs = pairs.where(context.graph.constant(mask).take(pairs.items))
    if holds := eligible.eligibility.holds(pairs.users, pairs.items):
        pairs = pairs.where(holds)
    if eligible.excluded:
        pairs = pairs.without(eligible.excluded)
    if node.k is None:
        return Proposals(pairs, is_cut_short=False)
    return Proposals(first_of_each(pairs, eligible.users.count, node.k), is_cut_short=bool(node.k < mask.sum()))


def emit_search(
    context: EmitContext, node: plan.Search, query: TowerOutput, output: str | None, eligible: EligiblePairs
) -> Proposals:
    """`output` is the spec's name for the models' vector, if it gives one."""
    key = ("retrieve", "sources", node.name)
    catalog = eligible.catalog
    models = [query.model]
    if isinstance(node.vectors, plan.Tower):
        items = context.relation(node.vectors)
        models.append(items.towers[node.name].model)
        values = _run_item_tower(items.towers[node.name].vector, catalog, items.max_rows)
        all_rows = np.arange(len(values))
        loaded = ItemVectors(values, all_rows, all_rows, node.metric)
        # They are computed again rather than kept, since only `verify` asks for them.
        again = functools.partial(_run_item_tower, items.towers[node.name].vector, catalog, items.max_rows)
        original = lambda: (catalog.keys, again(), node.metric)  # noqa: E731
        vectors = _searchable(loaded, query.vector.shape[1], eligible, (*key, "item_model"))
    else:
        loaded = node.vectors.file.load(catalog.keys)
        original = node.vectors.file.original
        context.notes += loaded.notes
        vectors = _searchable(loaded, query.vector.shape[1], eligible, (*key, "embeddings"))
    del loaded
    refuse_unknown_output(output, models, (*key, "output"))
    if not len(vectors.rows):
        raise SpecError("`where` leaves none of its items", "Remove the source, or change `where`.", key=key)
    pairs, similarity = _search(context, node, query.vector, vectors, eligible)
    if node.index:  # Its proposals need not be the nearest, so only their similarities show a wrong vector.
        context.graph.output(f"{ASIDE}{node.name}_similarity", similarity, [-1])
    return Proposals(pairs, node.k < len(vectors.rows), similarity, len(vectors.rows), original)


def _run_item_tower(vector: Value, catalog: Catalog, max_rows: int) -> Array:
    takes_one_item = facts.one_at_a_time(vector.graph.facts([vector.name]))
    values = np.empty((len(catalog.keys), vector.shape[1]), FLOAT32)
    done = 0
    for (batch,) in catalog.stream(Computation([vector]), 1 if takes_one_item else max_rows):
        values[done : done + len(batch)] = batch
        done += len(batch)
    return values


def _searchable(loaded: ItemVectors, query_width: int, eligible: EligiblePairs, key: Key) -> Vectors:
    """Checks the vectors, and returns those of the eligible items in the catalog's order."""
    values = loaded.values
    if values.shape[1] != query_width:
        cause = f"the items' vectors hold {values.shape[1]} numbers, but the model's query {query_width}"
        raise SpecError(cause, "Use those of the model's own item tower.", key=key)
    # NaN fails both tests.
    usable = ((values.max(axis=1) <= LARGEST) & (values.min(axis=1) >= -LARGEST))[loaded.value_rows]
    if not usable.all():
        ids = listing(map(repr, eligible.catalog.keys[loaded.catalog_rows[~usable]][:4].tolist()), 3)
        remedy = "Fill the nulls among their features." if key[-1] == "item_model" else "Drop those rows, or mend them."
        raise SpecError(f"{(~usable).sum():,} vectors hold NaN, null or infinity: those of {ids}", remedy, key=key)
    eligibility = eligible.eligibility
    order = np.argsort(loaded.catalog_rows)
    order = order[eligibility.eligible_mask[loaded.catalog_rows[order]]]
    catalog_rows = loaded.catalog_rows[order]
    if not np.array_equal(loaded.value_rows[order], np.arange(len(values))):
        values = values[loaded.value_rows[order]]
    if loaded.metric == "cosine":
        lengths = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64))[:, None]
        values = values / np.where(lengths > 0, lengths, 1).astype(FLOAT32)
    codes = eligibility.codes[catalog_rows] if eligibility.reads_the_request else None
    return Vectors(values, catalog_rows, loaded.metric, codes)


def _search(
    context: EmitContext, node: plan.Search, query: Value, vectors: Vectors, eligible: EligiblePairs
) -> tuple[Pairs, Value]:
    allows = eligible.eligibility.allows if eligible.eligibility.reads_the_request else None
    find = functools.partial(
        search, metric=vectors.metric, queries=query, k=node.k, excluded=eligible.excluded, allows=allows
    )
    if node.index is None:
        return find(Exact(vectors))
    users_each = 1 if facts.one_at_a_time(context.graph.facts([query.name])) else eligible.max_users
    requests = context.samples.requests(_TUNING_USERS, users_each)
    index = Ivf(vectors, node.index.lists, node.index.probes, _sample_queries(query, vectors, requests), node.k)
    recall = None
    measured_on = "the sample" if context.samples.location else "generated requests"
    if allows or eligible.excluded:
        recall = tune_under_filters(index, Exact(vectors), find, requests, may_probe_more=node.index.probes is None)
        measured_on += (
            ", without the filters, which leave those users no item"
            if recall is None
            else ", under `exclude` and `where`"
        )
    context.notes.append(
        f"The source {node.name} probes {index.probes:,} of {index.lists:,} lists. Its recall against exact search is "
        f"{index.recall(node.k) if recall is None else recall:.3f} on {measured_on}."
    )
    return find(index)


def _sample_queries(query: Value, vectors: Vectors, requests: Sequence[Tensors]) -> Array:
    queries = np.concatenate([batch for (batch,) in map(Computation([query]), requests)])
    queries = queries[(np.abs(queries) <= LARGEST).all(axis=1)]
    if vectors.metric == "cosine":
        return queries / np.maximum(np.linalg.norm(queries, axis=1, keepdims=True), np.finfo(queries.dtype).tiny)
    return queries
