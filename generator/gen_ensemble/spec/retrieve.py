"""The keys of `retrieve`, and the rules that span them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gen_ensemble.errors import Key, Problem, suggest
from gen_ensemble.sections import Columns, Count, Section, Text, matching
from gen_ensemble.spec.model import ModelSpec

SourceName = Annotated[
    str, matching(r"[A-Za-z0-9_-]{1,60}", "it goes into a step's name, so use up to 60 letters, digits, `_` and `-`")
]


class IvfSpec(Section):
    lists: Count | None = None
    """How many clusters the items are put into. Default: by their number."""
    probes: Count | None = None
    """How many of the nearest clusters a query looks into. Default: enough for a recall of 0.95 on the sample."""


class IndexSpec(Section):
    ivf: IvfSpec | None = None
    """Look only into the clusters nearest to the query."""


def _index(value: object) -> object:
    if isinstance(value, dict):
        return {name: {} if settings is None else settings for name, settings in value.items()}
    if value not in ("exact", "ivf"):
        raise ValueError("expected `exact`, `ivf`, or `{ivf: {lists: N, probes: N}}`")
    return {"ivf": {}} if value == "ivf" else {}


def _embeddings(value: object) -> object:
    column = value.get("column") if isinstance(value, dict) and len(value) == 1 else None
    if not (value is None or (value and isinstance(value, str)) or (column and isinstance(column, str))):
        raise ValueError("expected the path of a file, or `{column: NAME}` for a list column of the catalogue")
    return value


Formula = Annotated[str, Field(min_length=1)]


class SourceSpec(Section):
    column: Text | None = None
    """A list column of item ids, from the request or a table. A source has this, a `model`,
    a `query`, a `like` or a `sort`."""
    model: ModelSpec | None = None
    """The model that makes a query of each user, with the keys of the top-level `model`."""
    query: Text | None = None
    """A list column that holds the user's vector."""
    like: Text | None = None
    """A column with an item id, or a list of them. The source proposes similar items, and never those."""
    sort: Formula | None = None
    """An expression over the catalogue. The source proposes the items with its highest values."""
    neighbors: Text | None = None
    """With `like`, in place of vectors: a table with the item column, `neighbor` and `score`."""
    embeddings: Annotated[Text | dict[Literal["column"], Text] | None, BeforeValidator(_embeddings)] = None
    """The items' vectors: a table such as Parquet, a Faiss file, a NumPy `.npy` file, or `{column: NAME}` for a list
    column of the catalogue."""
    item_model: ModelSpec | None = None
    """In place of `embeddings`: the model that makes them. It is run over the catalogue at build time."""
    output: Text | None = None
    """The output of these models that is the vector, where one has several."""
    ids: Literal["raw", "encoded", "rows"] = "raw"
    """Whether `embeddings` is keyed by the items' own ids or by the workflow's codes for them. `rows` is for a file
    without ids, whose nth vector is that of the catalogue's nth row."""
    k: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """How many items to propose. It is required, except that a `column` by default proposes all."""
    metric: Literal["dot", "cosine", "l2"] = "dot"
    """What makes an item near. A Faiss file states its own."""
    index: Annotated[IndexSpec, BeforeValidator(_index, json_schema_input_type=Literal["exact", "ivf"] | IndexSpec)] = (
        IndexSpec()
    )
    """How to search. Default: `exact`."""
    when: Formula | None = None
    """A condition on the user. Where it is false, the source proposes nothing."""
    where: Formula | None = None
    """An expression that this source's items must meet, beside `retrieve.where`."""

    @property
    def embeddings_path(self) -> str | None:
        return self.embeddings if isinstance(self.embeddings, str) else None

    @property
    def embeddings_column(self) -> str | None:
        return self.embeddings["column"] if isinstance(self.embeddings, dict) else None


class ShortlistSpec(Section):
    k: Annotated[int, Field(ge=1, le=100_000)]
    """How many of each user's candidates go on to the ranker, beside the pins and the fallbacks."""
    score: Formula | None = None
    """An expression to choose them by. Default: the only output of `model`, or the only similarity."""
    model: ModelSpec | None = None
    """A cheaper model that scores every candidate, with the keys of the top-level `model`."""


class RetrieveSpec(Section):
    item: Text
    """The column of item ids. The first table with this key is the catalogue."""
    sources: Annotated[dict[SourceName, SourceSpec], Field(min_length=1)]
    """Where candidates come from, by name."""
    exclude: Columns = []
    """List columns of item ids that the user must not get."""
    where: Formula | None = None
    """An expression over raw columns, which each candidate must meet."""
    shortlist: ShortlistSpec | None = None
    """Keep only the most promising candidates for the ranker."""
    max_candidates: Annotated[int, Field(ge=1, le=2**24)] | None = None
    """The most in a request, over all its users. It limits those, and the ranker's batch. Default: 65,536."""


_SEARCH_KEYS = {"embeddings", "item_model", "output", "ids", "metric", "index"}
# By the key that says what kind a source is: the others that it takes, beside `k`, `when` and `where`.
_KINDS = {"column": set(), "model": _SEARCH_KEYS, "query": _SEARCH_KEYS, "like": _SEARCH_KEYS, "sort": set()}


def source_rules(source: dict[Any, Any], spec_path: Key) -> Iterator[Problem]:
    given = {name for name, value in source.items() if value is not None} & set(SourceSpec.model_fields)
    kind = next((name for name in _KINDS if name in given), None)
    if kind is None:
        yield Problem(
            "a source needs a `model`, a `column`, a `query`, a `like` or a `sort`", "Add one.", key=spec_path
        )
        return
    has_neighbors = kind == "like" and "neighbors" in given
    taken = {"neighbors"} if has_neighbors else _KINDS[kind]
    for name in sorted(given - taken - {kind, "k", "when", "where"}):
        described = "`neighbors`" if has_neighbors else f"a `{kind}`"
        yield Problem(f"a source with {described} does not take this key", "Remove it.", key=(*spec_path, name))
    if kind != "column" and "k" not in given:
        yield Problem("this key is required", "How many items to propose.", key=(*spec_path, "k"))
    if "embeddings" not in taken:
        return
    if len(given & {"embeddings", "item_model"}) != 1:
        choices = (
            "`embeddings`, an `item_model` or `neighbors`"
            if kind == "like"
            else "either `embeddings` or an `item_model`"
        )
        yield Problem(f"a `{kind}` needs {choices}", "Give just one.", key=spec_path)
    if not isinstance(source.get("embeddings"), str) and source.get("ids") in ("encoded", "rows"):
        yield Problem("only `embeddings` have ids, and only in a file", "Remove this key.", key=(*spec_path, "ids"))


def placement_rules(top_k: dict[Any, Any], sources: Collection[str]) -> Iterator[Problem]:
    """Yields what is wrong with `top_k.pin` and `top_k.fallback`."""
    pins = top_k["pin"] if isinstance(top_k.get("pin"), dict) else {}
    fallbacks = top_k["fallback"] if isinstance(top_k.get("fallback"), list) else []
    named = [(name, ("top_k", "pin", name)) for name in pins]
    named += [(name, ("top_k", "fallback", index)) for index, name in enumerate(fallbacks)]
    for name, key in named:
        if isinstance(name, str) and name not in sources:
            remedy = suggest(name, sources) or "Add it under `retrieve.sources`."
            yield Problem(f"there is no source {name}", remedy, key=key)
    taken = set()
    for name, positions in pins.items():
        for position in (value for value in positions if isinstance(value, int)) if isinstance(positions, list) else ():
            if position in taken:
                yield Problem(f"position {position} is pinned twice", "Give each one once.", key=("top_k", "pin", name))
            if isinstance(top_k.get("k"), int) and position > top_k["k"]:
                cause = f"a result has only {top_k['k']} positions, so none is {position}"
                yield Problem(cause, "Lower it, or raise `k`.", key=("top_k", "pin", name))
            taken.add(position)
