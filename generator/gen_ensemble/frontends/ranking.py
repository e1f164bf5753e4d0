"""Plans a spec's `top_k`. Every `over` is the same ranking, of other rows."""

from __future__ import annotations

from gen_ensemble.frontends.artifacts import Artifacts
from gen_ensemble.ir.artifacts import keyed_by
from gen_ensemble.ir.plan import Exploration, PlanNode, TopK, Unpivot
from gen_ensemble.spec.schema import TopKSpec


def plan_ranking(top_k: TopKSpec, rows: PlanNode, artifacts: Artifacts) -> TopK:
    retrieve = artifacts.spec.retrieve
    item = retrieve.item if retrieve else top_k.item
    if top_k.over == "catalog" and item:
        tables = tuple(keyed_by([item], artifacts.tables.values()))
        rows = Unpivot(rows, item, top_k.score, top_k.ids, top_k.exclude_seen, tables)
    explore = Exploration(top_k.explore.seed, top_k.explore.temperature) if top_k.explore else None
    return TopK(rows, top_k.k, top_k.score, item, top_k.group, dict(top_k.max_per), explore)
