"""`top_k` with `over: candidates`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
from pyarrow import feather

from gen_ensemble.codegen.column import Column, RowSpace
from gen_ensemble.codegen.emit.late_filter import late_verdicts
from gen_ensemble.codegen.emit.ranking import Ranker, Ranking
from gen_ensemble.codegen.emit.response import Response, as_kept
from gen_ensemble.codegen.emit.retrieve import Retrieval
from gen_ensemble.codegen.emit.scores import Scope
from gen_ensemble.codegen.emit.sources import Sources
from gen_ensemble.codegen.graph import Value
from gen_ensemble.codegen.model_interface import Connected
from gen_ensemble.codegen.subgraph import reads
from gen_ensemble.data.columns import OUT, TypeHint
from gen_ensemble.data.contract import CATALOG, ITEM_IDS
from gen_ensemble.errors import Problems, SpecError
from gen_ensemble.repository.stages import RANKED
from gen_ensemble.spec.schema import TopKSpec


def rank_candidates(
    top_k: TopKSpec,
    keep: list[str],
    retrieval: Retrieval,
    model: Connected | None,
    outputs: Mapping[str, Value],
    sources: Sources,
    response: Response,
) -> Ranking:
    """Of `keep`, it serves the columns that the item decides."""
    catalog, candidates = retrieval.catalog, retrieval.candidates
    rows = model.rows if model else candidates.rows
    if model:
        _require_an_item_feature(model, retrieval)
    similarities = {name: column.within(rows) for name, column in retrieval.similarities.items()}
    raw = functools.partial(sources.original, rows=rows, resolver=candidates)
    labels = model.labels if model else {}
    scope = Scope(rows, outputs, labels, similarities, raw, retrieval.known)
    allowed = late_verdicts(retrieval, scope, top_k.score)
    compile_score = retrieval.formulas(rows, hidden=[*outputs, *labels, *similarities])
    scope = replace(scope, allowed=allowed, compile=compile_score)
    groups = retrieval.groups(rows, [*outputs.values(), retrieval.pairs.users])
    ranker, items = Ranker(top_k, scope, groups, catalog.item, response), candidates.items.within(rows)
    sources.graph.watched[RANKED] |= {"user": {"values": groups.index.name}, "item": items.parts()}

    # Only the winners' columns are read from the catalogue.
    chosen = ranker.best.pick(items.values, 0).reshape(-1, 1)
    winners, problems = Column(chosen, RowSpace(chosen.size())), Problems()
    ranker.add_for_winners(ITEM_IDS, catalog.at(catalog.ids, winners))
    for name in filter(catalog.columns.__contains__, dict.fromkeys(keep)):
        with problems.gather():
            column = candidates.of(name).as_sent(name, TypeHint())
            if column.offsets:
                raise SpecError(f"{name} is a list, and each result needs a single value here", key=("keep",))
            ranker.add_for_winners(name, catalog.at(column, winners), OUT)
    for name in filter(catalog.late_columns.__contains__, dict.fromkeys(keep)):
        with problems.gather():
            ranker.add(name, as_kept(scope.scalar(name, ("keep",))), OUT)
    problems.raise_any()
    listed = pa.table({catalog.item: catalog.keys})
    response.files[CATALOG] = lambda path: feather.write_feather(listed, path, "uncompressed")
    return Ranking() if allowed else Ranking(*scope.output_named(top_k.score) or ())


def _require_an_item_feature(model: Connected, retrieval: Retrieval) -> None:
    pairs = retrieval.pairs
    nodes = pairs.items.graph.live_nodes(
        (one.name for one in model.inputs.values()), [pairs.users.name, pairs.items.name]
    )
    if not any(pairs.items.name in reads(node) for node in nodes):
        raise SpecError(
            "nothing that the model takes depends on the item, so it would score all of a user's candidates alike",
            "Check that this is the ranker, and that `retrieve.item` names its item column.",
            key=("model",),
        )
