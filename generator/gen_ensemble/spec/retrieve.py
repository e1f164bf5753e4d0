"""The keys of `retrieve`, and the rules that span them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gen_ensemble.errors import Key, Problem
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


class SourceSpec(Section):
    column: Text | None = None
    """A list column of item ids, from the request or a table. A source has this or a `model`."""
    model: ModelSpec | None = None
    """The model that makes a query of each user, with the keys of the top-level `model`."""
    embeddings: Text | None = None
    """The items' vectors: a table such as Parquet, a Faiss file, or a NumPy `.npy` file."""
    item_model: ModelSpec | None = None
    """In place of `embeddings`: the model that makes them. It is run over the catalogue at build time."""
    output: Text | None = None
    """The output of these models that is the vector, where one has several."""
    ids: Literal["raw", "encoded", "rows"] = "raw"
    """Whether `embeddings` is keyed by the items' own ids or by the workflow's codes for them. `rows` is for a file
    without ids, whose nth vector is that of the catalogue's nth row."""
    k: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """How many items to propose. Required with a `model`. Default for a `column`: all."""
    metric: Literal["dot", "cosine", "l2"] = "dot"
    """What makes an item near. A Faiss file states its own."""
    index: Annotated[IndexSpec, BeforeValidator(_index, json_schema_input_type=Literal["exact", "ivf"] | IndexSpec)] = (
        IndexSpec()
    )
    """How to search. Default: `exact`."""


class RetrieveSpec(Section):
    item: Text
    """The column of item ids. The first table with this key is the catalogue."""
    sources: Annotated[dict[SourceName, SourceSpec], Field(min_length=1)]
    """Where candidates come from, by name."""
    exclude: Columns = []
    """List columns of item ids that the user must not get."""
    where: Annotated[str, Field(min_length=1)] | None = None
    """An expression over raw columns, which each candidate must meet."""
    max_candidates: Annotated[int, Field(ge=1, le=2**24)] | None = None
    """The most in a request, over all its users. It limits those, and the ranker's batch. Default: 65,536."""


def source_rules(source: dict[Any, Any], spec_path: Key) -> Iterator[Problem]:
    given = {name for name, value in source.items() if value is not None}
    if "column" in given:
        for name in sorted(given & set(SourceSpec.model_fields) - {"column", "k"}):
            yield Problem("a source with a `column` does not take this key", "Remove it.", key=(*spec_path, name))
    elif "model" not in given:
        yield Problem("a source needs a `model` or a `column`", "Add one.", key=spec_path)
    else:
        if "k" not in given:
            yield Problem("this key is required", "How many items to propose.", key=(*spec_path, "k"))
        if len(given & {"embeddings", "item_model"}) != 1:
            yield Problem("a `model` needs either `embeddings` or an `item_model`", "Give just one.", key=spec_path)
        if "item_model" in given and source.get("ids") in ("encoded", "rows"):
            yield Problem("only `embeddings` have ids", "Remove this key.", key=(*spec_path, "ids"))
