"""The lines of a draft for the sources that need no model. What the files do not prove stays a comment."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gen_ensemble.errors import listing
from gen_ensemble.models.framework import quoted
from gen_ensemble.tools.init.sources import PlainSources, Popularity

POPULAR = "popular"
IDS_QUESTION = (
    "# This file has no ids. Say which item each vector belongs to:",
    "# ids: rows  # the nth vector is the catalogue's nth row; raw or encoded if n is its id or its code",
)
_K = "k: 100  # candidates for each user"


@dataclass(frozen=True)
class DraftedSource:
    name: str
    keys: Sequence[str]
    # Why it is only a comment.
    question: str = ""

    def lines(self) -> list[str]:
        lines = [f"{self.name}:", *(f"  {key}" for key in self.keys)]
        # A column's name may hold a line break, which would end the comment.
        return [f"# {line}" for line in (" ".join(self.question.split()), *lines)] if self.question else lines


def popular_source(popularity: Popularity) -> DraftedSource:
    if popularity.column:
        # The value is an expression, in which any other name goes between backticks.
        column = popularity.column if popularity.column.isidentifier() else f"`{popularity.column}`"
        return DraftedSource(POPULAR, [f"sort: {quoted(column)}  # the highest first", _K])
    choices = f", such as one of {listing(popularity.choices)}" if popularity.choices else ""
    question = f"For users of whom nothing is known, sort the catalogue by a measure of popularity{choices}:"
    return DraftedSource(POPULAR, ["sort: COLUMN", _K], question)


def _like(item: str) -> str:
    return f"like: {quoted(item)}  # clients send one item; or name a list column, such as a history"


def _search(found: PlainSources, item: str, relative: Callable[[Path], str]) -> DraftedSource:
    questions = []
    if found.embeddings:
        keys = [f"embeddings: {relative(found.embeddings)}", *(IDS_QUESTION if found.lacks_ids else ())]
    elif len(found.vector_columns) == 1:
        keys = [f"embeddings: {{column: {quoted(found.vector_columns[0])}}}"]
    else:
        keys = ["embeddings: {column: COLUMN}"]
        questions.append(f"The items' vectors are one of {listing(found.vector_columns)}.")
    keys += [_K, "# metric: dot  # or cosine or l2, as in training"]
    if not found.queries:
        return DraftedSource("similar", [_like(item), *keys], " ".join(questions))
    if len(found.queries) > 1:
        questions.append(f"The users' vectors are one of {listing(found.queries)}.")
    query = quoted(found.queries[0]) if len(found.queries) == 1 else "COLUMN"
    return DraftedSource("nearest", [f"query: {query}", *keys], " ".join(questions))


def drafted_sources(found: PlainSources, relative: Callable[[Path], str]) -> Iterator[DraftedSource]:
    """Only one source ranks, since no file tells how to weigh two similarities."""
    ranks = False
    if found.item and (found.embeddings or found.vector_columns):
        search = _search(found, found.item, relative)
        ranks = not search.question
        yield search
    if found.item and found.neighbors:
        question = "To use the neighbours too, give a `top_k.score` that weighs both similarities:" if ranks else ""
        yield DraftedSource("together", [_like(found.item), f"neighbors: {relative(found.neighbors)}", _K], question)
    yield popular_source(found.popularity)


def fallback_lines(sources: Sequence[DraftedSource]) -> list[str]:
    """Returns the key of `top_k`. Popularity is no fallback where nothing else ranks."""
    active = [source.name for source in sources if not source.question]
    line = f"fallback: [{POPULAR}]  # fills up a short result, such as an unknown user's"
    if POPULAR not in active:
        return [f"# {line}"]
    return [line] if len(active) > 1 else []
