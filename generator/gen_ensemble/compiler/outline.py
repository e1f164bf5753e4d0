"""The features and the stages of a recommender as plain values, which the manifest keeps for `inspect`."""

from __future__ import annotations

from typing import Any

from gen_ensemble.ir.plan import Plan, TopK
from gen_ensemble.spec.retrieve import SourceSpec
from gen_ensemble.spec.schema import Spec

_KINDS = ("column", "sort", "neighbors", "like", "query", "model")
# None of these is a path, since a repository names no file of the machine that built it.
_SOURCE_KEYS = {"column", "sort", "like", "query", "k", "when", "where"}


def outline(spec: Spec, plan: Plan) -> dict[str, Any]:
    """The plan has the score and the fallbacks that the spec leaves to a default."""
    found: dict[str, Any] = {"features": dict(spec.features)} if spec.features else {}
    retrieve = spec.retrieve
    if retrieve is None:
        return found
    stages: dict[str, Any] = {
        "item": retrieve.item,
        "sources": {name: _source(source) for name, source in retrieve.sources.items()},
        "exclude": list(retrieve.exclude),
        "where": retrieve.where,
        "shortlist": None,
    }
    for node in plan.nodes(TopK):
        model = retrieve.shortlist.model if retrieve.shortlist and node.is_shortlist else spec.model
        ranking = {"k": node.k, "score": node.score, "model": model.framework if model else None}
        if node.is_shortlist:
            stages["shortlist"] = ranking
        else:
            pins = {source: list(positions) for source, positions in node.pins.items()}
            stages["top_k"] = ranking | {"max_per": dict(node.caps), "pin": pins, "fallback": list(node.fallbacks)}
    return found | {"retrieve": stages}


def _source(source: SourceSpec) -> dict[str, Any]:
    kind = next(kind for kind in _KINDS if getattr(source, kind))
    return {"kind": kind, **source.model_dump(include=_SOURCE_KEYS, exclude_none=True)}
