"""Plans a spec's `retrieve`: all pairs of a user and an item, filtered, of which each source proposes some."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

from gen_ensemble.errors import Key, SpecError, listing
from gen_ensemble.frontends.ambiguity import retrieval_columns
from gen_ensemble.frontends.artifacts import Artifacts
from gen_ensemble.frontends.models import SpecModel
from gen_ensemble.frontends.retrieval.delimited_ids import check_lists
from gen_ensemble.frontends.retrieval.neighbors import NeighborTable
from gen_ensemble.frontends.retrieval.vectors import EmbeddingFiles
from gen_ensemble.frontends.tables.files import located
from gen_ensemble.ir.artifacts import TableSource
from gen_ensemble.ir.expressions.formulas import formula
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.tree import Call, Tree
from gen_ensemble.ir.plan import (
    CatalogVectors,
    CrossJoin,
    Exclude,
    Filter,
    IvfIndex,
    Join,
    Neighbors,
    PlanNode,
    Project,
    Scan,
    ScanVectors,
    Search,
    Sort,
    Tower,
    Union,
    Unnest,
)
from gen_ensemble.ir.suppliers import Supplier, columns_of, depending_on
from gen_ensemble.repository.stages import FEATURES, ITEM_FEATURES
from gen_ensemble.spec.retrieve import RetrieveSpec, SourceSpec


def plan_retrieval(retrieve: RetrieveSpec, users: PlanNode, artifacts: Artifacts, scratch: Path) -> PlanNode:
    """Returns the candidates, with the encoder's features."""
    packaged = (table for table in artifacts.tables.values() if not (table.store or table.by))
    item_table = next((table for table in packaged if table.is_keyed_by(retrieve.item)), None)
    files = EmbeddingFiles(retrieve, artifacts, has_item_table=item_table is not None)
    catalog = Scan(item_table or files.ids_as_table(scratch))

    for name, source in retrieve.sources.items():
        if source.model:
            key = ("retrieve", "sources", name, "model")
            model = SpecModel(source.model, artifacts.spec.tower_step(name), key, artifacts)
            users = Tower(users, model, name, "query", source.output)

    pairs: PlanNode = CrossJoin(users, catalog, functools.partial(check_lists, retrieve, artifacts))
    if suppliers := _suppliers_of_pairs(catalog.table, artifacts):
        pairs = Join(pairs, suppliers)
    pairs = _filtered(pairs, retrieve.where, ("retrieve", "where"))
    unexcluded = pairs
    pairs = _excluding(pairs, retrieve)

    sources = []
    for name, source in retrieve.sources.items():
        own_pairs = _filtered(unexcluded, source.when, ("retrieve", "sources", name, "when"))
        own_pairs = _filtered(own_pairs, source.where, ("retrieve", "sources", name, "where"))
        own_pairs = pairs if own_pairs is unexcluded else _excluding(own_pairs, retrieve)
        sources.append(_source(name, source, own_pairs, catalog, files, artifacts))
    _check_when(retrieve, catalog.table, artifacts)
    candidates = Union(tuple(sources), retrieve.max_candidates)
    return Project(candidates, artifacts.encoder, FEATURES) if artifacts.encoder else candidates


def _source(
    name: str, source: SourceSpec, pairs: PlanNode, catalog: Scan, files: EmbeddingFiles, artifacts: Artifacts
) -> Search | Neighbors | Sort | Unnest:
    key = ("retrieve", "sources", name)
    if source.column:
        return Unnest(pairs, name, source.column, source.k)
    assert source.k
    if source.sort:
        with formula(source.sort, (*key, "sort")):
            return Sort(pairs, name, parse(source.sort), source.k)
    if source.like and source.neighbors:
        file = NeighborTable(located(artifacts.folder, source.neighbors), catalog.table.key, name)
        return Neighbors(pairs, name, file, source.like, source.k)
    vectors: ScanVectors | CatalogVectors | Tower
    if source.embeddings_column:
        vectors = CatalogVectors(source.embeddings_column)
    else:
        vectors = ScanVectors(files.of(name)) if source.embeddings else _item_tower(name, source, catalog, artifacts)
    ivf = source.index.ivf
    index = IvfIndex(ivf.lists, ivf.probes) if ivf else None
    return Search(pairs, name, vectors, source.k, source.metric, index, source.query, source.like)


def _filtered(pairs: PlanNode, condition: str | None, key: Key) -> PlanNode:
    if condition is None:
        return pairs
    with formula(condition, key):
        return Filter(pairs, tuple(_conjuncts(parse(condition))), condition, key)


def _excluding(pairs: PlanNode, retrieve: RetrieveSpec) -> PlanNode:
    return Exclude(pairs, tuple(retrieve.exclude)) if retrieve.exclude else pairs


def _suppliers_of_pairs(catalog: TableSource, artifacts: Artifacts) -> tuple[Supplier, ...]:
    """Returns the tables and features that depend on the item, or on how it was found."""
    others = [supplier for supplier in artifacts.suppliers if supplier is not catalog]
    return tuple(depending_on([catalog.key, *catalog.columns, *retrieval_columns(artifacts.spec)], others))


def _check_when(retrieve: RetrieveSpec, catalog: TableSource, artifacts: Artifacts) -> None:
    suppliers = _suppliers_of_pairs(catalog, artifacts)
    of_pairs = {catalog.key, *columns_of([catalog, *suppliers]), *retrieval_columns(artifacts.spec)}
    for name, source in retrieve.sources.items():
        read = parse(source.when).columns(of_pairs) if source.when else ()
        if wrong := [column for column in read if column in of_pairs]:
            cause = f"`when` is a condition on the user, and {listing(wrong)} depends on the item"
            raise SpecError(cause, "Put that part in the source's `where`.", key=("retrieve", "sources", name, "when"))


def _item_tower(name: str, source: SourceSpec, catalog: Scan, artifacts: Artifacts) -> Tower:
    assert source.item_model
    items = Project(catalog, artifacts.encoder, ITEM_FEATURES) if artifacts.encoder else catalog
    key = ("retrieve", "sources", name, "item_model")
    model = SpecModel(source.item_model, f"{artifacts.spec.name}_items_{name}", key, artifacts)
    return Tower(items, model, name, "item", source.output)


def _conjuncts(tree: Tree) -> Iterator[Tree]:
    """Splits a condition at each `and`, so that the passes can place the parts separately."""
    is_and = isinstance(tree, Call) and tree.function in ("and", "&")
    if isinstance(tree, Call) and is_and and all(argument.columns() for argument in tree.arguments):
        for argument in tree.arguments:
            yield from _conjuncts(argument)
    else:
        yield tree
