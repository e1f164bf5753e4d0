"""Plans a spec's `top_k` and `shortlist`. Every `over` is the same ranking, of other rows."""

from __future__ import annotations

from gen_ensemble.errors import Key, SpecError, listing
from gen_ensemble.frontends.artifacts import Artifacts
from gen_ensemble.frontends.models import SpecModel
from gen_ensemble.ir.plan import Exploration, PlanNode, Predict, TopK, Unpivot
from gen_ensemble.ir.suppliers import depending_on
from gen_ensemble.repository.stages import SHORTLIST, SHORTLIST_MODEL
from gen_ensemble.spec.retrieve import RetrieveSpec
from gen_ensemble.spec.schema import Spec, TopKSpec


def plan_ranking(top_k: TopKSpec, rows: PlanNode, artifacts: Artifacts) -> TopK:
    spec = artifacts.spec
    item = spec.retrieve.item if spec.retrieve else top_k.item
    if top_k.over == "catalog" and item:
        suppliers = tuple(depending_on([item], artifacts.suppliers))
        rows = Unpivot(rows, item, top_k.score, top_k.ids, top_k.exclude_seen, suppliers)
    explore = Exploration(top_k.explore.seed, top_k.explore.temperature) if top_k.explore else None
    score = top_k.score
    if score is None and spec.retrieve and not spec.model:
        score = _only_similarity(spec, ("top_k",)) if _ranks_by_similarity(spec) else "shortlist_score"
    pins, fallbacks = _placed_sources(spec)
    return TopK(rows, top_k.k, score, item, top_k.group, dict(top_k.max_per), explore, pins=pins, fallbacks=fallbacks)


def plan_shortlist(retrieve: RetrieveSpec, candidates: PlanNode, artifacts: Artifacts) -> PlanNode:
    spec = artifacts.spec
    shortlist = retrieve.shortlist
    if shortlist is None:
        return candidates
    key = ("retrieve", "shortlist")
    score = shortlist.score
    if shortlist.model:
        model = SpecModel(shortlist.model, f"{spec.name}_shortlist", (*key, "model"), artifacts)
        candidates = Predict(candidates, model, SHORTLIST_MODEL)
    elif score is None and (score := _only_similarity(spec, key)) is None:
        raise SpecError("no source gives a similarity to choose by", "Give a `score` or a `model`.", key=key)
    pins, fallbacks = _placed_sources(spec)
    return TopK(
        candidates,
        shortlist.k,
        score,
        retrieve.item,
        name="shortlist",
        label=SHORTLIST,
        pins=pins,
        fallbacks=fallbacks,
        is_shortlist=True,
        key=key,
    )


def _placed_sources(spec: Spec) -> tuple[dict[str, tuple[int, ...]], tuple[str, ...]]:
    """Returns the pins and the fallbacks. Where nothing would score a list's items, they are fallbacks too."""
    assert spec.top_k
    pins = {source: tuple(sorted(positions)) for source, positions in spec.top_k.pin.items()}
    fallbacks = list(spec.top_k.fallback)
    if spec.retrieve and _ranks_by_similarity(spec):
        fallbacks += [name for name, source in spec.retrieve.sources.items() if source.column and name not in pins]
    return pins, tuple(dict.fromkeys(fallbacks))


def _similarities(spec: Spec) -> list[str]:
    """Returns those of the sources that are neither pins nor fallbacks."""
    assert spec.retrieve and spec.top_k
    placed = {*spec.top_k.pin, *spec.top_k.fallback}
    sources = spec.retrieve.sources
    return [f"{name}_similarity" for name, source in sources.items() if not (source.column or name in placed)]


def _ranks_by_similarity(spec: Spec) -> bool:
    """Where no one similarity is the default score, a shortlist's own order is."""
    assert spec.retrieve and spec.top_k
    if spec.model or spec.top_k.score:
        return False
    return not spec.retrieve.shortlist or len(_similarities(spec)) == 1


def _only_similarity(spec: Spec, key: Key) -> str | None:
    """Returns the similarity of the one source that ranks, or None if every source has its place without a score."""
    similarities = _similarities(spec)
    if len(similarities) > 1:
        cause = f"there is no model, and several similarities: {listing(similarities)}"
        remedy = "Give an expression to rank by, or list all but one of these sources in `top_k.fallback`."
        raise SpecError(cause, remedy, key=(*key, "score"))
    return similarities[0] if similarities else None
