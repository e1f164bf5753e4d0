"""Refuses a source that could change no result, because the score is null for the items that it alone proposes."""

from __future__ import annotations

from collections.abc import Mapping

from gen_ensemble.codegen.emit.context import EmitContext
from gen_ensemble.codegen.emit.relation import Retrieval
from gen_ensemble.codegen.emit.top_k import RankedRows
from gen_ensemble.codegen.expressions.reals import REAL_FUNCTIONS
from gen_ensemble.codegen.subgraph import reads
from gen_ensemble.errors import SpecError
from gen_ensemble.ir.expressions.tree import MINUS, Call, Reference, Tree

# Each gives null if any argument is null.
_STRICT = {"+", "-", "*", "/", "//", "%", MINUS, "abs", "minimum", "maximum", "round", "clip", *REAL_FUNCTIONS}


def refuse_idle_sources(context: EmitContext, ranked: RankedRows, retrieval: Retrieval) -> None:
    """`ranked` is the last ranking. A source that only adds to the score of other sources' items is not idle."""
    deciding = [ranked.scores.name, *(value.name for value in (ranked.allowed,) if value)]
    found = {column.values.name: name for name, column in retrieval.found.items()}
    # The columns of a shortlist are followed further, to those that it reads.
    given = [value for value, name in found.items() if any(name in own for own in retrieval.source_columns.values())]
    nodes = context.graph.live_nodes(deciding, given)
    read = {found[name] for node in nodes for name in reads(node) if name in found}
    features = {feature.name: feature.tree for feature in ranked.source.pair_features}
    for stage in context.graph.annotations(RankedRows):
        ranking = stage.node
        needed = _needed(stage.formula, features)
        for source, columns in retrieval.source_columns.items():
            lacking = sorted(needed.intersection(found.values()) - {*columns, "shortlist_score", "shortlist_rank"})
            if lacking and not (source in (*ranking.pins, *ranking.fallbacks) or read.intersection(columns)):
                raise SpecError(
                    f"the items of {source} have no {lacking[0]}, so they would never be returned",
                    f"Say where they rank, as in `{lacking[0]}.fillna(0)`, or add {source} to `top_k.fallback`.",
                    key=(*ranking.key, "score"),
                )


def _needed(tree: Tree, features: Mapping[str, Tree]) -> set[str]:
    """Returns columns that must not be null for the tree to have a value."""
    if isinstance(tree, Reference):
        return _needed(features[tree.name], features) if tree.name in features else {tree.name}
    if isinstance(tree, Call) and tree.function in _STRICT:
        return {name for argument in tree.arguments for name in _needed(argument, features)}
    return set()
