"""Plans a spec's `retrieve`: all pairs of a user and an item, filtered, of which each source proposes some."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

from gen_ensemble.frontends.artifacts import Artifacts
from gen_ensemble.frontends.models import SpecModel
from gen_ensemble.frontends.retrieval.delimited_ids import check_lists
from gen_ensemble.frontends.retrieval.vectors import EmbeddingFiles
from gen_ensemble.ir.artifacts import TableSource, keyed_by
from gen_ensemble.ir.expressions.formulas import formula
from gen_ensemble.ir.expressions.parse import parse
from gen_ensemble.ir.expressions.tree import Call, Tree
from gen_ensemble.ir.plan import (
    CrossJoin,
    Exclude,
    Filter,
    IvfIndex,
    Join,
    PlanNode,
    Project,
    Scan,
    ScanVectors,
    Search,
    Tower,
    Union,
    Unnest,
)
from gen_ensemble.repository.stages import FEATURES, ITEM_FEATURES
from gen_ensemble.spec.retrieve import RetrieveSpec, SourceSpec


def plan_retrieval(retrieve: RetrieveSpec, users: PlanNode, artifacts: Artifacts, scratch: Path) -> PlanNode:
    """Returns the candidates, with the encoder's features."""
    packaged = (table for table in artifacts.tables.values() if not table.store)
    item_table = next((table for table in packaged if table.key == retrieve.item), None)
    files = EmbeddingFiles(retrieve, artifacts, has_item_table=item_table is not None)
    catalog = Scan(item_table or files.ids_as_table(scratch))

    for name, source in retrieve.sources.items():
        if source.model:
            key = ("retrieve", "sources", name, "model")
            model = SpecModel(source.model, artifacts.spec.tower_step(name), key, artifacts)
            users = Tower(users, model, name, "query", source.output)

    pairs: PlanNode = CrossJoin(users, catalog, functools.partial(check_lists, retrieve, artifacts))
    if tables := _tables_of_items(catalog.table, artifacts):
        pairs = Join(pairs, tables)
    if retrieve.where:
        with formula(retrieve.where, ("retrieve", "where")):
            pairs = Filter(pairs, tuple(_conjuncts(parse(retrieve.where))), retrieve.where)
    if retrieve.exclude:
        pairs = Exclude(pairs, tuple(retrieve.exclude))

    sources: list[Search | Unnest] = []
    for name, source in retrieve.sources.items():
        if source.column:
            sources.append(Unnest(pairs, name, source.column, source.k))
            continue
        assert source.k
        vectors = ScanVectors(files.of(name)) if source.embeddings else _item_tower(name, source, catalog, artifacts)
        ivf = source.index.ivf
        index = IvfIndex(ivf.lists, ivf.probes) if ivf else None
        sources.append(Search(pairs, vectors, name, source.k, source.metric, index))
    candidates = Union(tuple(sources), retrieve.max_candidates)
    return Project(candidates, artifacts.encoder, FEATURES) if artifacts.encoder else candidates


def _tables_of_items(catalog: TableSource, artifacts: Artifacts) -> tuple[TableSource, ...]:
    others = [table for table in artifacts.tables.values() if table is not catalog]
    return tuple(keyed_by([catalog.key, *catalog.columns], others))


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
