"""Emits `Search`: the items whose vectors are nearest to each user's, among those that the filters leave."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from gen_ensemble.codegen import facts
from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.model import refuse_unknown_output
from gen_ensemble.codegen.emit.relation import Relation, TowerOutput
from gen_ensemble.codegen.emit.sources import EligiblePairs, Proposals
from gen_ensemble.codegen.emit.vectors import catalog_vectors, listed_vector, mean_vector
from gen_ensemble.codegen.evaluate import Computation
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.indexes.exact import Exact
from gen_ensemble.codegen.indexes.index import LARGEST, Index, Vectors
from gen_ensemble.codegen.indexes.ivf import Ivf
from gen_ensemble.codegen.indexes.recall import tune_under_filters
from gen_ensemble.codegen.indexes.search import every_similarity, search
from gen_ensemble.codegen.probes import expose
from gen_ensemble.codegen.tables.catalog import Catalog
from gen_ensemble.data.columns import FLOAT32, Array
from gen_ensemble.data.contract import ASIDE
from gen_ensemble.errors import Key, SpecError, listing
from gen_ensemble.ir import plan
from gen_ensemble.ir.artifacts import ItemVectors, Metric
from gen_ensemble.repository.stages import QUERY
from gen_ensemble.runtime.ensemble import Tensors

# An `ivf` index is tuned on at most this many of the sample's users.
_TUNING_USERS = 256


def emit_search(
    context: EmitContext, node: plan.Search, users: Relation, output: str | None, eligible: EligiblePairs
) -> Proposals:
    """`output` is the spec's name for the models' vector, if it gives one."""
    loaded, original, key = _item_vectors(context, node, eligible.catalog)
    _refuse_unusable(loaded, eligible.catalog, key)
    width = loaded.values.shape[1]
    towers = [users.towers[node.name]] if node.name in users.towers else []
    liked = None
    if node.like:
        liked, eligible = eligible.without_liked(node.like, node.key)
        query = mean_vector(liked, loaded, len(eligible.catalog.keys), eligible.users)
    elif node.query:
        query = listed_vector(node.query, users, eligible.users, width, (*node.key, "query"))
    elif (query := towers[0].vector).shape[1] != width:
        cause = f"the items' vectors hold {width} numbers, but the model's query {query.shape[1]}"
        raise SpecError(cause, "Use those of the model's own item tower.", key=key)
    if not towers:
        expose(f"{QUERY} {node.name}", QUERY, query)
    if isinstance(node.vectors, plan.Tower):
        towers.append(context.relation(node.vectors).towers[node.name])
    refuse_unknown_output(output, [tower.model for tower in towers], (*node.key, "output"))

    vectors = _searchable(loaded, eligible)
    del loaded
    if not len(vectors.rows):
        raise SpecError("`where` leaves none of its items", "Remove the source, or change `where`.", key=node.key)
    if vectors.metric != "l2":  # Every item ties for a query of zeros, so its result would be the catalog's first rows.
        query = query.replace(query.op("ReduceL1", [1]).equals(0), math.nan).shaped(-1, width)
    index = _index(context, node, query, vectors, eligible)
    pairs, similarity = search(index, vectors.metric, query, node.k, eligible.excluded, _allows(eligible))
    preference = every_similarity(index, vectors.metric, query.take(context.asked_user))
    if node.index:  # Its proposals need not be the nearest, so only their similarities show a wrong vector.
        context.graph.output(f"{ASIDE}{node.name}_similarity", similarity, [-1])
    return Proposals(pairs, node.k < len(vectors.rows), preference, similarity, len(vectors.rows), original, liked)


def _item_vectors(
    context: EmitContext, node: plan.Search, catalog: Catalog
) -> tuple[ItemVectors, Callable[[], tuple[Array, Array, Metric]], Key]:
    """Returns the vectors, a way for `verify` to get them again with their ids, and the key that names them."""
    if isinstance(node.vectors, plan.ScanVectors):
        loaded = node.vectors.file.load(catalog.keys)
        context.notes += loaded.notes
        return loaded, node.vectors.file.original, (*node.key, "embeddings")
    if isinstance(node.vectors, plan.Tower):
        key = (*node.key, "item_model")
        items = context.relation(node.vectors)
        compute = functools.partial(_run_item_tower, items.towers[node.name], catalog, items.max_rows)
    else:
        key = (*node.key, "embeddings")
        compute = functools.partial(catalog_vectors, node.vectors.column, catalog, key)

    def original() -> tuple[Array, Array, Metric]:
        rows, values = compute()
        return catalog.keys[rows], values, node.metric

    rows, values = compute()
    if lacking := len(catalog.keys) - len(rows):
        context.notes.append(f"The source {node.name} has no vector for {lacking:,} items, and never proposes them.")
    return ItemVectors(values, rows, np.arange(len(rows)), node.metric), original, key


def _run_item_tower(tower: TowerOutput, catalog: Catalog, max_rows: int) -> tuple[Array, Array]:
    """Returns the catalog's rows that the model can take, and their vectors."""
    vector = tower.vector
    takes_one_item = facts.one_at_a_time(vector.graph.facts([vector.name]))
    gaps = [tower.model.unanswered.mask] if tower.model.unanswered else []
    values = np.empty((len(catalog.keys), vector.shape[1]), FLOAT32)
    has_vector = np.ones(len(values), bool)
    done = 0
    for batch, *masks in catalog.stream(Computation([vector, *gaps]), 1 if takes_one_item else max_rows):
        values[done : done + len(batch)] = batch
        has_vector[done : done + len(batch)] = ~masks[0].ravel() if masks else True
        done += len(batch)
    # If it takes none, something is miswired. Their vectors are NaN, and are refused.
    if has_vector.all() or not has_vector.any():
        return np.arange(len(values)), values
    return np.flatnonzero(has_vector), values[has_vector]


def _refuse_unusable(loaded: ItemVectors, catalog: Catalog, key: Key) -> None:
    values = loaded.values
    # NaN fails both tests.
    usable = ((values.max(axis=1) <= LARGEST) & (values.min(axis=1) >= -LARGEST))[loaded.value_rows]
    if not usable.all():
        ids = listing(map(repr, catalog.keys[loaded.catalog_rows[~usable]][:4].tolist()), 3)
        remedy = "Fill the nulls among their features." if key[-1] == "item_model" else "Drop those rows, or mend them."
        raise SpecError(f"{(~usable).sum():,} vectors hold NaN, null or infinity: those of {ids}", remedy, key=key)


def _searchable(loaded: ItemVectors, eligible: EligiblePairs) -> Vectors:
    """Returns the vectors of the eligible items, in the catalog's order."""
    values = loaded.values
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


def _allows(eligible: EligiblePairs) -> Callable[[Value, Value], Value] | None:
    return eligible.eligibility.allows if eligible.eligibility.reads_the_request else None


def _index(context: EmitContext, node: plan.Search, query: Value, vectors: Vectors, eligible: EligiblePairs) -> Index:
    if node.index is None:
        return Exact(vectors)
    allows = _allows(eligible)
    find = functools.partial(
        search, metric=vectors.metric, queries=query, k=node.k, excluded=eligible.excluded, allows=allows
    )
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
    return index


def _sample_queries(query: Value, vectors: Vectors, requests: Sequence[Tensors]) -> Array:
    queries = np.concatenate([batch for (batch,) in map(Computation([query]), requests)])
    queries = queries[(np.abs(queries) <= LARGEST).all(axis=1)]
    if vectors.metric == "cosine":
        return queries / np.maximum(np.linalg.norm(queries, axis=1, keepdims=True), np.finfo(queries.dtype).tiny)
    return queries
