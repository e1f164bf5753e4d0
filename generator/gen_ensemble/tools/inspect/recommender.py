"""Puts a recommender's sources, shortlist and ranking into words, for the page and the diagram."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from gen_ensemble.repository.stages import CANDIDATES, SHORTLIST, SOURCE

_RESULT = "result"
_PROPOSES = {
    "column": "the items in {column}",
    "sort": "the highest by {sort}",
    "neighbors": "the neighbours of {like}",
    "like": "the nearest to the items in {like}",
    "query": "the nearest to {query}",
    "model": "the nearest to its model's query",
}


def _source(source: Mapping[str, Any]) -> Iterator[str]:
    yield _PROPOSES[source["kind"]].format_map(source)
    if "k" in source:
        yield f"at most {source['k']:,}"
    yield from (f"{key} {source[key]}" for key in ("when", "where") if key in source)


def _candidates(retrieve: Mapping[str, Any]) -> Iterator[str]:
    yield f"each {retrieve['item']} that a source proposes"
    yield from (f"not in {column}" for column in retrieve["exclude"])
    if retrieve["where"]:
        yield f"where {retrieve['where']}"


def _ranking(ranking: Mapping[str, Any]) -> Iterator[str]:
    score = ranking["score"] or (ranking["model"] and f"the {ranking['model']} model")
    yield f"the best {ranking['k']:,} by {score}" if score else f"{ranking['k']:,} items, without a score"
    yield from (f"at most {most} per {column}" for column, most in ranking.get("max_per", {}).items())


def stages(retrieve: Mapping[str, Any]) -> dict[str, str]:
    """Returns what each stage does, in running order."""
    found = {f"{SOURCE} {name}": _source(source) for name, source in retrieve["sources"].items()}
    found[CANDIDATES] = _candidates(retrieve)
    if retrieve["shortlist"]:
        found[SHORTLIST] = _ranking(retrieve["shortlist"])
    found[_RESULT] = _ranking(retrieve["top_k"])
    return {name: ", ".join(parts) for name, parts in found.items()}


def placements(retrieve: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each source whose items have their places without a score, and those places."""
    for name, positions in retrieve["top_k"]["pin"].items():
        yield name, f"pinned at {', '.join(map(str, positions))}"
    for number, name in enumerate(retrieve["top_k"]["fallback"], 1):
        yield name, f"fallback {number}"


def edges(retrieve: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yields the two ends and the label of each edge between the stages."""
    yield from ((f"{SOURCE} {name}", CANDIDATES, "") for name in retrieve["sources"])
    if retrieve["shortlist"]:
        yield CANDIDATES, SHORTLIST, ""
    yield SHORTLIST if retrieve["shortlist"] else CANDIDATES, _RESULT, ""
    yield from ((f"{SOURCE} {name}", _RESULT, place) for name, place in placements(retrieve))
