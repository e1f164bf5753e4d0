"""The artifacts of a recommender with two stages: which is which, and the `retrieve` that follows from them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gen_ensemble.data.columns import OFFSETS, VALUES
from gen_ensemble.data.inference import UNNAMED
from gen_ensemble.errors import Error, SpecError, listing
from gen_ensemble.frontends.nvtabular.saved import Workflow
from gen_ensemble.frontends.retrieval.embeddings import read_embeddings
from gen_ensemble.frontends.tables.files import look_at
from gen_ensemble.tools.init.artifacts import framework_of, loose_files, models_in
from gen_ensemble.tools.init.keys import Drafted, draft_tables

# Towers are alike in all but their use, so only their names tell them apart. The first role that fits is taken.
_WORDS = {
    "ranker": {"ranker", "ranking", "rank"},
    "query_tower": {"query", "user"},
    "item_tower": {"item", "candidate"},
}


@dataclass(frozen=True)
class StageArtifacts:
    query_tower: Path | None = None
    item_tower: Path | None = None
    embeddings: Path | None = None
    item: str | None = None
    ranker: Path | None = None
    # By a model's file: the raw columns that it reads, where they are not simply its inputs' names.
    reads: Mapping[Path, set[str]] = field(default_factory=dict)

    @property
    def retrieves(self) -> bool:
        return bool(self.query_tower or self.item_tower or self.embeddings or self.item)


def _role(model: Path, folder: Path) -> str | None:
    words = set(re.split(r"[^a-z]+", str(model.relative_to(folder)).lower()))
    roles = [role for role, own in _WORDS.items() if words & own]
    return roles[0] if len(roles) == 1 or "ranker" in roles else None


def find_models(folder: Path, given: StageArtifacts) -> StageArtifacts:
    """`given`, and the folder's other models. Unless retrieval is asked for, their names must all speak for it."""
    named = {path.resolve() for path in (given.query_tower, given.item_tower, given.ranker) if path}
    others = [path for path in models_in(folder) if path.resolve() not in named]
    roles = [_role(path, folder) for path in others]
    if not given.retrieves and (given.ranker or len(others) < 2 or "query_tower" not in roles):
        return given
    found = {role: path for role, path in zip(roles, others, strict=True) if role and roles.count(role) == 1}
    stages = replace(
        given,
        query_tower=given.query_tower or found.get("query_tower"),
        item_tower=given.item_tower or found.get("item_tower"),
        ranker=given.ranker or found.get("ranker"),
    )
    unplaced = [path.relative_to(folder) for path in others if path not in found.values()]
    if unplaced and not (stages.query_tower and stages.ranker):
        raise SpecError(
            f"the names of its models do not tell what each is for: {listing(unplaced)}",
            "Give them with --query-tower, --item-tower and, for the ranker, --model.",
            where=folder,
        )
    return stages


def id_of_vectors(path: Path) -> str | None:
    """Returns the one column beside a list of floats, or beside several floats."""
    try:
        types = {
            field.name: field.type for field in pq.ParquetDataset(path).schema if not UNNAMED.fullmatch(field.name)
        }
    except (OSError, pa.ArrowException):
        return None
    ids = [name for name, kind in types.items() if not pa.types.is_floating(getattr(kind, "value_type", kind))]
    lists = [name for name, kind in types.items() if name not in ids and pa.types.is_nested(kind)]
    return ids[0] if len(ids) == 1 and (len(types) == 2 if lists else len(types) > 4) else None


def find_embeddings(
    folder: Path, stages: StageArtifacts, workflow: Workflow | None, tables: Sequence[Drafted]
) -> Path | None:
    """Vectors that the workflow reads are features, and those of another id than the item's are the users'."""
    item = _item(stages, tables)[0]
    read = set(workflow.inputs if workflow else ())
    found = loose_files(folder, ".faiss") + [
        path
        for path in loose_files(folder, ".parquet")
        if (key := id_of_vectors(path)) and item in (None, key) and read & set(pq.read_schema(path).names) <= {key}
    ]
    if len(found) > 1:
        names = listing(path.relative_to(folder) for path in found)
        raise SpecError(f"it holds several files of vectors: {names}", "Choose with --embeddings.", where=folder)
    return found[0] if found else None


def find_tables(folder: Path, workflow: Workflow) -> list[str]:
    """Returns the tables as `PATH:KEY`.

    A table has features that the workflow reads, for most of the ids that it was fitted on.

    The second condition tells it from a file of requests, in which each user may also appear once.
    """
    sizes = {
        name: column.properties.get("embedding_sizes", {}).get("cardinality", 0)
        for node in workflow.nodes
        if node.operator == "Categorify"
        for name, column in node.outputs.items()
    }
    found = []
    for path in loose_files(folder, ".parquet"):
        with contextlib.suppress(Error):
            if len(set(look_at(str(path))[0]) & set(workflow.inputs)) > 1:
                key = draft_tables([str(path)], sizes)[0].key
                if key in sizes and 2 * pq.read_metadata(path).num_rows >= sizes[key]:
                    found.append(f"{path}:{key}")
    return found


def _reads(stages: StageArtifacts, model: Path | None) -> set[str]:
    if model and model in stages.reads:
        return stages.reads[model]
    names = framework_of(model).reads(model) if model else ()
    return {name.removesuffix(VALUES).removesuffix(OFFSETS) for name in names}


def _item(stages: StageArtifacts, tables: Sequence[Drafted]) -> tuple[str | None, str]:
    """Returns the column of item ids, and why, or else what to choose from."""
    if stages.item:
        return stages.item, ""
    if stages.embeddings and (key := id_of_vectors(stages.embeddings)):
        return key, "the ids of the embeddings"
    keyed = {table.key: set(look_at(table.location)[0]) for table in tables if table.key}
    own = _reads(stages, stages.item_tower) - _reads(stages, stages.query_tower)
    if len(keys := [key for key, columns in keyed.items() if columns & own]) == 1:
        return keys[0], "the key of the table whose columns only the item tower reads"
    return None, "name the column of item ids" + (f", such as one of {listing(keyed)}" if keyed else "")


@dataclass(frozen=True)
class Retrieving:
    stages: StageArtifacts
    item: str | None
    # Why that is the item, or what the user can choose from.
    comment: str
    # By the tower's key in the spec: the other side's ids that it also takes.
    strangers: dict[str, list[str]]
    # Whether the embeddings have no ids, so that only the user can tell whose vectors they are.
    lacks_ids: bool = False


def lacks_ids(embeddings: Path, item: str) -> bool:
    try:
        return read_embeddings(str(embeddings), item, needs_ids=False).numbered
    except Error:  # the check of the draft reports it
        return False


def retrieving(stages: StageArtifacts, tables: Sequence[Drafted]) -> Retrieving:
    if not stages.query_tower:
        raise SpecError("retrieval needs the model that makes a query of each user", "Give it.", where="--query-tower")
    if not (stages.embeddings or stages.item_tower):
        raise SpecError("retrieval needs the items' vectors", "Give --embeddings or --item-tower.")
    if stages.embeddings and not stages.embeddings.exists():
        raise SpecError("it does not exist", "Give a Parquet, Faiss or .npy file.", where=stages.embeddings)
    item, comment = _item(stages, tables)
    if item is None:
        return Retrieving(stages, item, comment, {})
    catalog = {name for table in tables if table.key == item for name in look_at(table.location)[0]}
    users = {table.key for table in tables if table.key} - catalog - {item}
    strangers = {
        "model": sorted(_reads(stages, stages.query_tower) & {item}),
        "item_model": [] if stages.embeddings else sorted(_reads(stages, stages.item_tower) & users),
    }
    is_numbered = stages.embeddings is not None and lacks_ids(stages.embeddings, item)
    return Retrieving(stages, item, comment, {key: names for key, names in strangers.items() if names}, is_numbered)
